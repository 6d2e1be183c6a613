"""Summing again the rows whose LSE is too large: see support/large_lse.py.

The kernel that first reads the LSE splits it into the row's largest score, its peak, and the rest. It sets a flag if it
has done so for any row, and only then do the kernels after it subtract the peaks from their scores. With a bias, where
such rows are common, they always do.
"""

import triton
import triton.language as tl

from .access import Rows, Span, load_tile
from .features import Features
from .scores import LOG2E, head_of, modify_scores
from .softmax import LOWEST
from .visibility import hide_keys, hide_masked, visible_keys


@triton.jit
def _large_rows(lse: tl.tensor, F: Features) -> tl.tensor:
    return (tl.abs(lse) > F.large_lse) & (tl.abs(lse) < float("inf"))


@triton.jit
def has_large_rows(lse: tl.tensor, F: Features) -> tl.tensor:
    return tl.max(_large_rows(lse, F).to(tl.int32)) != 0


@triton.jit
def split_lse(
    lse: tl.tensor, HasPeaks: tl.tensor, q: tl.tensor, K: Rows, F: Features, queries: Span, keys: Span, h: tl.tensor,
    group: tl.tensor, q0: tl.tensor, BK: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Each row's peak and the rest of its LSE, which takes a pass over the keys. An ordinary row gives (0, lse)."""
    BQ: tl.constexpr = q.shape[0]
    if HasPeaks is not None:
        tl.store(HasPeaks, 1)
    head, rows, columns = head_of(F, keys.batch, h, queries.length, keys.length), tl.arange(0, BQ), tl.arange(0, BK)
    position = head.shift + q0
    visible = visible_keys(F, keys.batch, keys.length, position + rows, position, position + BQ - 1)
    row_max, row_sum = tl.full([BQ], LOWEST, tl.float32), tl.zeros([BQ], tl.float32)
    if F.sinks is not None:
        row_max = tl.maximum(row_max, tl.load(F.sinks + h) / F.softmax_scale)
        row_sum = sink_weights(F, h, row_max, row_sum)
    for k0 in tl.range(visible.start // BK * BK, visible.end, BK, num_stages=1):
        k = load_tile(K, keys, h // group, k0, BK, q.shape[1])
        # A score must have the very bits that dV's kernel will find, and split float32 products do not commute.
        if F.precision == "ieee":
            dots = tl.dot(q, k.T, input_precision=F.precision)
        else:
            dots = tl.dot(k, q.T, input_precision=F.precision).T
        scores, _ = modify_scores(dots, F, head, q0, k0, rows[:, None], columns[None, :])
        scores = hide_keys(scores, F, visible, k0, float("-inf"))
        scores = hide_masked(scores, F, head, q0, k0, rows[:, None], columns[None, :], float("-inf"))
        # Not softmax_step, whose `row_max * factor` would round away the very bits that this pass is for.
        new_max, factor = tl.maximum(row_max, tl.max(scores, 1)), F.softmax_scale * LOG2E
        weights = tl.exp2((scores - new_max[:, None]) * factor)
        row_max, row_sum = new_max, row_sum * tl.exp2((row_max - new_max) * factor) + tl.sum(weights, 1)
    is_large = _large_rows(lse, F)
    return tl.where(is_large, row_max, 0.0), tl.where(is_large, tl.log(tl.maximum(row_sum, 1.0)), lse)


@triton.jit
def sink_weights(F: Features, h: tl.tensor, peaks: tl.tensor, lse: tl.tensor) -> tl.tensor:
    below_peak = tl.load(F.sinks + h) / F.softmax_scale - peaks
    return tl.where(lse == float("-inf"), 0.0, tl.exp(below_peak * F.softmax_scale - lse))


@triton.jit
def subtract_peaks(scores: tl.tensor, F: Features, peaks: tl.tensor) -> tl.tensor:
    """For (queries, keys) tiles, where a float32 score may pass its peak by one ulp and overflow the exponential."""
    scores -= peaks
    if F.precision != "ieee":
        scores = tl.where((peaks != 0) & (scores > 0), 0.0, scores)
    return scores
