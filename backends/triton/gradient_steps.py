"""What the three backward kernels share: a few numbers per query, and the gradient of a tile of scores."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnhub.plugin import Problem

from ..common.access import Span
from ..common.features import Features
from ..common.launch import ceil_div, constant, new_tuple
from ..common.scores import Head, apply_dropout


class Statistics(NamedTuple):
    """What the dQ kernel writes for each query: the exponent offset, delta = sum(out * d_out) - d_lse, and the peak of
    large_lse.py.

    They are (H, planes, tokens), with each sequence padded to whole blocks of that kernel, so that loads need no mask.
    """

    pointer: Any
    stride: Any
    block: Any
    has_peaks: Any  # one flag, or None if the peaks are subtracted always or never


_PLANES = tl.constexpr(3)


def new_statistics(problem: Problem, features: Features, block: int, lse: torch.Tensor) -> Statistics:
    is_dense = problem.call == "dense"
    blocks = problem.batch * ceil_div(problem.seq_q, block) if is_dense else problem.tokens_q // block + problem.batch
    values = lse.new_empty(size=(problem.heads * _PLANES.value * blocks * block,))
    needs_flag = features.large_lse and features.bias is None
    has_peaks = lse.new_zeros(size=(1,), dtype=torch.int32) if needs_flag else None
    return new_tuple(Statistics, (values, blocks * block, constant(block), has_peaks))


@triton.jit
def statistics_rows(
    S: Statistics, Offsets: tl.tensor, span: Span, head: tl.tensor, q0: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    block = span.batch * tl.cdiv(span.length, S.block) if Offsets is None else span.first // S.block + span.batch
    return tl.cast(head, tl.int64) * _PLANES * S.stride + tl.cast(block, tl.int64) * S.block + q0 + tl.arange(0, ROWS)


@triton.jit
def store_statistics(S: Statistics, at: tl.tensor, offset: tl.tensor, delta: tl.tensor, peaks: tl.tensor) -> None:
    tl.store(S.pointer + at, offset)
    tl.store(S.pointer + S.stride + at, delta)
    tl.store(S.pointer + S.stride + S.stride + at, peaks)


@triton.jit
def load_statistics(
    S: Statistics, Offsets: tl.tensor, span: Span, head: tl.tensor, q0: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    at = statistics_rows(S, Offsets, span, head, q0, ROWS)
    return tl.load(S.pointer + at), tl.load(S.pointer + S.stride + at)


@triton.jit
def load_peaks(
    S: Statistics, Offsets: tl.tensor, span: Span, head: tl.tensor, q0: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """The sum is in another order than above: one shared with those loads is carried round the loop, and spills."""
    return tl.load(S.pointer + S.stride + S.stride + q0 + statistics_rows(S, Offsets, span, head, 0, ROWS))


@triton.jit
def score_gradients(
    F: Features, head: Head, q0: tl.tensor, k0: tl.tensor, rows: tl.tensor, columns: tl.tensor, weights: tl.tensor,
    d_weights: tl.tensor, delta: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The gradient of the scores, and the weights that dropout keeps (not yet rescaled)."""
    kept = apply_dropout(weights, F, head, q0, k0, rows, columns)
    if F.seed is None:  # noqa: SIM108
        d_scores = weights * (d_weights - delta)
    else:
        d_scores = kept * (d_weights * F.keep_scale) - weights * delta
    return d_scores, kept
