"""What the three backward kernels share: two numbers per query, and the gradient of a tile of scores."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnhub.plugin import Problem

from .launch import ceil_div
from .scores import kept

ALIGNMENT = tl.constexpr(16)


class Statistics(NamedTuple):
    """The exponent offset and delta = sum(out * d_out) - d_lse of each query, which the dQ kernel writes.

    Both are (H, tokens), with every sequence padded to 16 so that loads are vectorised whatever the lengths.
    """

    offsets: Any
    deltas: Any
    head_stride: Any


def new_statistics(problem: Problem, device: torch.device) -> Statistics:
    stride = (ceil_div(problem.tokens_q, ALIGNMENT.value) + problem.batch) * ALIGNMENT.value
    offsets, deltas = torch.empty((2, problem.heads * stride), dtype=torch.float32, device=device)
    return Statistics(offsets, deltas, stride)


@triton.jit
def statistics_rows(S, Offsets, span, head, q0, ROWS: tl.constexpr):
    """Where a block's statistics lie, and which of them exist, padding included."""
    first = tl.cast(span.batch, tl.int64) * span.length if Offsets is None else tl.cast(span.first, tl.int64)
    start = tl.cast(head, tl.int64) * S.head_stride + (first // ALIGNMENT + span.batch) * ALIGNMENT
    rows = q0 + tl.arange(0, ROWS)
    return start + rows, rows < tl.cdiv(span.length, ALIGNMENT) * ALIGNMENT


@triton.jit
def load_statistics(S, Offsets, span, head, q0, ROWS: tl.constexpr):
    at, exists = statistics_rows(S, Offsets, span, head, q0, ROWS)
    return tl.load(S.offsets + at, mask=exists, other=float("inf")), tl.load(S.deltas + at, mask=exists, other=0.0)


@triton.jit
def score_gradients(F, head, q0, k0, rows, columns, weights, d_weights, delta):
    """The gradient of the scores, and the weights that dropout keeps (not yet rescaled)."""
    survivors = weights
    if F.seed is not None:
        keep = kept(F, head, q0, k0, rows, columns)
        survivors, d_weights = tl.where(keep, weights, 0.0), tl.where(keep, d_weights, 0.0) * F.keep_scale
    return weights * (d_weights - delta), survivors


@triton.jit
def through_softcap(F, d_scores, capped):
    if F.cap_input is not None:
        d_scores *= 1 - capped * capped
    return d_scores
