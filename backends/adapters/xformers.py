"""`xformers`: its CUTLASS operators, pinned. Left to itself, it would pick kernels with other contracts."""

from typing import Any

import torch
import xformers
import xformers.ops
from torch import Tensor

from attnhub.plugin import Forward, Found, Gradients, Problem, Tensors

from .cutlass_family import CutlassAdapter, Operands
from .probes import try_both_passes


class Xformers(CutlassAdapter):
    def probe(self, device: torch.device) -> Found:
        if not hasattr(xformers.ops, "memory_efficient_attention"):
            raise RuntimeError(f"xformers {xformers.__version__} has no attention operators without a real mslk build")
        try_both_passes(self, device)
        return Found(xformers.__version__)

    def run_forward(self, problem: Problem, tensors: Tensors, operands: Operands) -> Forward:
        inputs = _inputs(problem, tensors, operands)
        out, context = xformers.ops.fmha.cutlass.FwOp.apply(inputs, needs_gradient=problem.needs_lse)
        return Forward(out, None) if context is None else Forward(out, context.lse, context.rng_state or ())

    def run_backward(
        self, problem: Problem, tensors: Tensors, operands: Operands, saved: Forward, d_out: Tensor
    ) -> Gradients:
        fmha = xformers.ops.fmha
        context = fmha.common.Context(lse=saved.lse, out=saved.out, rng_state=saved.rng_state or None)
        found = fmha.cutlass.BwOp.apply(context, _inputs(problem, tensors, operands), d_out)
        return Gradients(found.dq, found.dk, found.dv, found.db)


def _inputs(problem: Problem, tensors: Tensors, operands: Operands) -> Any:
    q, k, v, scores = operands
    # xformers reads from this flag whether to compute the gradient of the bias.
    bias = _mask(problem, tensors) if scores is None else scores.detach().requires_grad_(problem.bias_grad)
    return xformers.ops.fmha.common.Inputs(q, k, v, attn_bias=bias, p=problem.dropout_p, scale=problem.scale)


def _mask(problem: Problem, tensors: Tensors) -> Any:
    masks, causal = xformers.ops.fmha.attn_bias, problem.right == 0
    if problem.call == "packed":
        # Its constructors want the lengths on the host, but the operators read only these two fields.
        queries = masks._SeqLenInfo(tensors.cu_seqlens_q, problem.seq_q, min_seqlen=0, seqstart_py=[])
        keys = masks._SeqLenInfo(tensors.cu_seqlens_k, problem.seq_k, min_seqlen=0, seqstart_py=[])
        return (masks.BlockDiagonalCausalFromBottomRightMask if causal else masks.BlockDiagonalMask)(queries, keys)
    if problem.left is not None:
        return masks.LowerTriangularFromBottomRightLocalAttentionMask(problem.left + 1)
    return masks.LowerTriangularFromBottomRightMask() if causal else None
