"""`sdpa-efficient`: PyTorch's memory-efficient kernel."""

import torch
from torch import Tensor

from attnhub.plugin import Forward, Found, Gradients, Problem, Tensors

from .cutlass_family import CutlassAdapter, Operands
from .probes import try_both_passes

_FORWARD = torch.ops.aten._efficient_attention_forward.default
_BACKWARD = torch.ops.aten._efficient_attention_backward.default
_NO_MASK, _CAUSAL_FROM_BOTTOM_RIGHT = 0, 2


class SdpaEfficient(CutlassAdapter):
    def probe(self, device: torch.device) -> Found:
        try_both_passes(self, device)
        return Found(torch.__version__)

    def run_forward(self, problem: Problem, tensors: Tensors, operands: Operands) -> Forward:
        bounds = (problem.seq_q, problem.seq_k) if problem.call == "packed" else (None, None)
        out, lse, seed, offset, _, _ = _FORWARD(
            *operands, tensors.cu_seqlens_q, tensors.cu_seqlens_k, *bounds, problem.dropout_p, _mask_type(problem),
            problem.needs_lse, scale=problem.scale, window_size=_keys_in_window(problem),
        )  # fmt: skip
        return Forward(out, lse, (seed, offset) if problem.dropout_p else ())

    def run_backward(
        self, problem: Problem, tensors: Tensors, operands: Operands, saved: Forward, d_out: Tensor
    ) -> Gradients:
        seed, offset = saved.rng_state or (torch.zeros((), dtype=torch.int64, device="cpu"),) * 2
        gradients = _BACKWARD(
            d_out, *operands, saved.out, tensors.cu_seqlens_q, tensors.cu_seqlens_k, problem.seq_q, problem.seq_k,
            saved.lse, problem.dropout_p, seed, offset, _mask_type(problem), problem.bias_grad, scale=problem.scale,
            num_splits_key=1 if problem.deterministic else None,
        )  # fmt: skip
        return Gradients(*gradients)


def _mask_type(problem: Problem) -> int:
    return _CAUSAL_FROM_BOTTOM_RIGHT if problem.right == 0 else _NO_MASK


def _keys_in_window(problem: Problem) -> int | None:
    return None if problem.left is None else problem.left + 1
