"""`sdpa-flash`: PyTorch's fork of flash-attn 2. Unlike the public call, its raw operators align causal bottom-right."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import current_flash_attention_impl

from attnhub.plugin import CacheTensors, Forward, Found, Gradients, Problem, Tensors

from .flash_family import FlashAdapter, first_keys_to_read, sides
from .probes import try_both_passes

_FORWARD = torch.ops.aten._flash_attention_forward.default
_BACKWARD = torch.ops.aten._flash_attention_backward.default


class SdpaFlash(FlashAdapter):
    def probe(self, device: torch.device) -> Found:
        try_both_passes(self, device)
        return Found(torch.__version__)

    def run_forward(self, problem: Problem, tensors: Tensors) -> Forward:
        out, lse, rng_state, unused, _ = _FORWARD(
            *tensors[:3], tensors.cu_seqlens_q, tensors.cu_seqlens_k, problem.seq_q, problem.seq_k, problem.dropout_p,
            problem.right == 0, False, **_keywords(problem),
        )  # fmt: skip
        return Forward(out, lse, (rng_state, unused) if problem.dropout_p else ())

    def run_backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        rng_state, unused = saved.rng_state or (d_out.new_empty(2, dtype=torch.uint64),) * 2
        gradients = _BACKWARD(
            d_out, *tensors[:3], saved.out, saved.lse, tensors.cu_seqlens_q, tensors.cu_seqlens_k, problem.seq_q,
            problem.seq_k, problem.dropout_p, problem.right == 0, rng_state, unused, **_keywords(problem),
        )  # fmt: skip
        return Gradients(*gradients)

    def run_cache(self, problem: Problem, tensors: CacheTensors) -> Forward:
        """A cache is a packed batch whose sequences do not use all of their rows."""
        q, capacity = tensors.q, tensors.k_cache.shape[1]
        steps = torch.arange(problem.batch + 1, dtype=torch.int32, device=q.device)
        offsets_k, lengths = steps * capacity, tensors.cache_lengths
        if (starts := first_keys_to_read(problem, tensors)) is not None:
            offsets_k, lengths = offsets_k + torch.nn.functional.pad(starts, (0, 1)), lengths - starts
        out, lse, *_ = _FORWARD(
            q.flatten(0, 1), tensors.k_cache.flatten(0, 1), tensors.v_cache.flatten(0, 1), steps * problem.seq_q,
            offsets_k, problem.seq_q, capacity, 0.0, problem.right == 0, False, **_keywords(problem),
            seqused_k=lengths,
        )  # fmt: skip
        return Forward(out.view(q.shape), lse.view(problem.heads, problem.batch, -1).transpose(0, 1))


def _keywords(problem: Problem) -> dict[str, Any]:
    if (replacement := current_flash_attention_impl()) is not None:
        raise RuntimeError(f"torch's flash operators have been replaced by {replacement}, which has another contract")
    if problem.left is None and not problem.right:
        return {"scale": problem.scale}
    left, right = sides(problem)
    return {"scale": problem.scale, "window_size_left": left, "window_size_right": right}
