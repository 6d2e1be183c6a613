"""`fa4`: FlashAttention-4. It compiles for seconds on first use, so the probe launches nothing."""

import inspect
from importlib import metadata
from typing import Any

import flash_attn.cute.interface as interface
import torch
from torch import Tensor

from attnhub.plugin import CacheTensors, Forward, Found, Gradients, Problem, Tensors

from .flash_family import FlashAdapter, operands


class FlashAttention4(FlashAdapter):
    def probe(self, device: torch.device) -> Found:
        if "dlse" not in inspect.signature(interface._flash_attn_bwd).parameters:
            raise RuntimeError("flash_attn.cute is an early copy, such as the one inside flash-attn 2")
        if len({torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}) > 1:
            raise RuntimeError("it compiles for one architecture a process, and this machine has several")
        return Found(metadata.version("flash-attn-4"))

    def run_forward(self, problem: Problem, tensors: Tensors) -> Forward:
        out, lse, *_ = interface._flash_attn_fwd(
            **operands(problem, tensors), **_keywords(problem, tensors.sinks), softcap=problem.softcap, return_lse=True
        )
        return _with_nan_sinks(Forward(out, lse), tensors.sinks)

    def run_backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        dq, dk, dv, *d_sinks = interface._flash_attn_bwd(
            **operands(problem, tensors), **_keywords(problem, tensors.sinks), softcap=problem.softcap or 0.0,
            out=saved.out, lse=saved.lse, dout=d_out, dlse=d_lse, deterministic=problem.deterministic,
        )  # fmt: skip
        return Gradients(dq, dk, dv, sinks=d_sinks[0] if problem.sinks_grad else None)

    def run_cache(self, problem: Problem, tensors: CacheTensors) -> Forward:
        out, lse, *_ = interface._flash_attn_fwd(
            q=tensors.q, k=tensors.k_cache, v=tensors.v_cache, seqused_k=tensors.cache_lengths,
            page_table=tensors.page_table, cu_seqlens_q=tensors.cu_seqlens_q, max_seqlen_q=problem.seq_q,
            **_keywords(problem, tensors.sinks), softcap=problem.softcap, return_lse=True,
        )  # fmt: skip
        return _with_nan_sinks(Forward(out, lse), tensors.sinks)


def _with_nan_sinks(result: Forward, sinks: Tensor | None) -> Forward:
    """The kernel leaves a row unnormalised when its sink is NaN. One channel is marked, to spare a whole pass."""
    if sinks is not None:
        result.out[..., 0].masked_fill_(sinks.isnan(), torch.nan)
    return result


def _keywords(problem: Problem, sinks: Tensor | None) -> dict[str, Any]:
    causal = problem.left is None and problem.right == 0
    return {
        "softmax_scale": problem.scale, "causal": causal, "window_size_left": problem.left,
        "window_size_right": None if causal else problem.right, "learnable_sink": sinks,
    }  # fmt: skip
