"""The conversions that the FlashAttention family shares: flash-attn 2, 3 and 4, and PyTorch's fork of 2."""

from typing import Any

import torch
from torch import Tensor

from attnhub.plugin import Backend, CacheTensors, Forward, Gradients, Problem, Tensors

from ..common.acceleration import triton_works
from ..support import cache
from ..support.additive import finite_lse
from ..support.indices import first_seen_keys
from ..support.layout import aligned, with_aligned_operands


class FlashAdapter(Backend):
    """A subclass makes the three calls, on aligned tensors. It may give an empty row an LSE of +inf."""

    def run_forward(self, problem: Problem, tensors: Tensors) -> Forward:
        raise NotImplementedError

    def run_backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        raise NotImplementedError

    def run_cache(self, problem: Problem, tensors: CacheTensors) -> Forward:
        """Only reads. `cache_lengths` counts every key, and it, `cache_starts` and all page ids are within range."""
        raise NotImplementedError

    def forward(self, problem: Problem, tensors: Tensors) -> Forward:
        return _tidied(self.run_forward(problem, with_aligned_operands(tensors)), problem)

    def backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        if d_lse is not None and saved.lse is not None and problem.may_have_empty_rows:
            d_lse = d_lse.masked_fill(saved.lse == -torch.inf, 0)
        saved = Forward(saved.out, finite_lse(saved.lse, problem), saved.rng_state)
        return self.run_backward(problem, with_aligned_operands(tensors), saved, aligned(d_out), d_lse)

    def cache(self, problem: Problem, tensors: CacheTensors) -> Forward:
        # Their own appends check no bounds, and each turns queries by a rule of its own.
        if problem.appends and triton_works(tensors.q.device):
            from ..common.append import append
        else:
            append = cache.append
        counts = cache.key_counts(tensors)
        starts = None if tensors.cache_starts is None else first_seen_keys(tensors, counts, None)
        prepared = tensors._replace(
            q=aligned(append(problem, tensors)), cache_lengths=counts, cache_starts=starts,
            page_table=cache.readable_pages(tensors),
        )  # fmt: skip
        return _tidied(self.run_cache(problem, prepared), problem)


def sides(problem: Problem) -> tuple[int, int]:
    """The window, with -1 for an open side."""
    return -1 if problem.left is None else problem.left, -1 if problem.right is None else problem.right


def first_keys_to_read(problem: Problem, tensors: CacheTensors) -> Tensor | None:
    """`cache_starts`, moved up to the window if what lies behind that may be NaN: a kernel reads whole tiles."""
    if problem.left is None or problem.finite_cache:
        return tensors.cache_starts
    return first_seen_keys(tensors, tensors.cache_lengths, problem.left)


def operands(problem: Problem, tensors: Tensors) -> dict[str, Any]:
    """q, k, v and any offsets, under the names that flash-attn 2, 3 and 4 share."""
    keywords: dict[str, Any] = {"q": tensors.q, "k": tensors.k, "v": tensors.v}
    if problem.call == "packed":
        keywords |= {"cu_seqlens_q": tensors.cu_seqlens_q, "cu_seqlens_k": tensors.cu_seqlens_k}
        keywords |= {"max_seqlen_q": problem.seq_q, "max_seqlen_k": problem.seq_k}
    return keywords


def new_gradients(tensors: Tensors) -> Gradients:
    q, k, v = tensors[:3]
    return Gradients(q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape))


def _tidied(result: Forward, problem: Problem) -> Forward:
    out, lse, rng_state = result
    if not problem.needs_lse:
        lse = None
    if lse is not None and problem.may_have_empty_rows:
        lse.nan_to_num_(nan=torch.nan, posinf=-torch.inf, neginf=-torch.inf)
    if lse is not None and problem.returns_lse:  # they give a NaN row the LSE of an empty one, which merge would drop
        lse.masked_fill_(out[..., 0].isnan().mT, torch.nan)
    return Forward(out, lse, rng_state)
