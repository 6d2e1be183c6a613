"""common/scores.py and common/visibility.py on wgmma accumulators, whose indices need a layout."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.features import Features
from ..common.scores import Head, modify_scores
from ..common.softmax import weights_from
from ..common.visibility import NOWHERE, hide_before, hide_from, hide_masked, key_bounds, key_window, query_window
from .products import column_numbers, fresh, row_numbers


@gluon.jit
def scores_of(
    dots: gl.tensor, F: Features, head: Head, q0: gl.tensor, k0: gl.tensor, KEYS_ARE_ROWS: gl.constexpr = False
) -> tuple[gl.tensor, ...]:
    """`modify_scores` of an accumulator."""
    if KEYS_ARE_ROWS:
        queries, keys = column_numbers(dots), row_numbers(dots)
    else:
        queries, keys = row_numbers(dots), column_numbers(dots)
    return modify_scores(dots, F, head, q0, k0, queries, keys)


class Peaks(NamedTuple):
    """See common/large_lse.py. `pointer` is None if no row can have one, as under a softcap.

    Where they `exist`, a kernel replaces its dots by `scores_of(dots) - peaks`, in a branch that is seldom taken. A
    score function cannot be applied twice, so under one the branch comes after it.
    """

    pointer: Any
    exist: Any


@gluon.jit
def any_peaks(HasPeaks: gl.tensor) -> gl.tensor:
    return gl.to_tensor(False) if HasPeaks is None else gl.load(HasPeaks) != 0


@gluon.jit
def _load_peaks(
    x: gl.tensor, P: Peaks, head: Head, first: gl.tensor, q0: gl.tensor, KEYS_ARE_ROWS: gl.constexpr
) -> gl.tensor:
    Own = P.pointer + fresh(first + q0)
    if KEYS_ARE_ROWS:
        peaks = gl.load(Own + gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout)))[None, :]
    else:  # a tile of queries may end past the workspace's last block
        peaks = gl.load(Own + gl.minimum(row_numbers(x), fresh(head.length - q0) - 1))
    return peaks


@gluon.jit
def subtract_peaks(
    dots: gl.tensor, F: Features, head: Head, P: Peaks, first: gl.tensor, q0: gl.tensor, k0: gl.tensor,
    KEYS_ARE_ROWS: gl.constexpr = False,
) -> gl.tensor:  # fmt: skip
    """`first` is where the workspace has the head's first query."""
    if P.pointer is not None and F.score_mod is None and P.exist:
        dots = scores_of(dots, F, head, q0, k0, KEYS_ARE_ROWS)[0] - _load_peaks(dots, P, head, first, q0, KEYS_ARE_ROWS)
    return dots


@gluon.jit
def recompute_weights(
    dots: gl.tensor, lse: gl.tensor, F: Features, head: Head, P: Peaks, first: gl.tensor, q0: gl.tensor, k0: gl.tensor,
    KEYS_ARE_ROWS: gl.constexpr = False,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    """From what `subtract_peaks` gave: the weights, not yet masked, and what `modify_scores_gradient` needs."""
    if P.pointer is not None and F.score_mod is None and F.slopes is not None:  # ALiBi may have come with the peaks
        slope = gl.where(P.exist, 0.0, head.slope)
        head = Head(head.batch, head.index, head.length, head.shift, slope, head.query_stream, head.key_stream)
    scores, saved = scores_of(dots, F, head, q0, k0, KEYS_ARE_ROWS)
    if P.pointer is not None and F.score_mod is not None and P.exist:
        scores -= _load_peaks(scores, P, head, first, q0, KEYS_ARE_ROWS)
    return weights_from(F, scores, lse), saved


@gluon.jit
def hide_masked_if(
    is_partial: gl.tensor, x: gl.tensor, F: Features, head: Head, q0: gl.tensor, k0: gl.tensor, value: gl.tensor,
    KEYS_ARE_ROWS: gl.constexpr = False,
) -> gl.tensor:  # fmt: skip
    if F.mask_mod is not None and is_partial:
        # What a function makes of the tile's own indices would otherwise hold registers through all blocks.
        if KEYS_ARE_ROWS:
            x = hide_masked(x, F, head, q0, fresh(k0), column_numbers(x), row_numbers(x), value)
        else:
            x = hide_masked(x, F, head, fresh(q0), k0, row_numbers(x), column_numbers(x), value)
    return x


@gluon.jit
def hide_keys(
    x: gl.tensor, F: Features, start: gl.tensor, end: gl.tensor, diagonal: gl.tensor, value: gl.tensor
) -> gl.tensor:
    """Masks a (queries, keys) block. The key range is from column `start` to `end`; row 0 stands at `diagonal`."""
    positions = diagonal + row_numbers(x)
    starts, ends = key_bounds(F, start, end, positions, positions)
    if F.left is not None or F.key_start is not None:
        x = hide_before(x, column_numbers(x), starts, value)
    return hide_from(x, column_numbers(x), ends, value)


@gluon.jit
def hide_keys_if_any(
    x: gl.tensor, F: Features, start: gl.tensor, end: gl.tensor, diagonal: gl.tensor, value: gl.tensor
) -> gl.tensor:
    """`hide_keys`, behind a branch that skips a block in which all is visible."""
    full_start, full_end = key_window(F, diagonal + 63, diagonal)
    needs_mask = (end < x.shape[1]) | (full_start > 0) | (full_end < x.shape[1])
    if F.key_start is not None:
        needs_mask |= start > 0
    if needs_mask:
        x = hide_keys(x, F, start, end, diagonal, value)
    return x


@gluon.jit
def hide_queries_if_any(x: gl.tensor, F: Features, start: gl.tensor, end: gl.tensor, diagonal: gl.tensor) -> gl.tensor:
    """The same with zeros for a (keys, queries) block, in which the key range is from row `start` to `end`."""
    full_start, full_end = query_window(F, diagonal + 63, diagonal)
    if (start > 0) | (end < 64) | (full_start > 0) | (full_end < x.shape[1]):
        rows = row_numbers(x)
        # Without a window the mask is the same for every block, and would be kept in a predicate a score.
        is_live = (rows >= start) & (rows < fresh(end))
        if F.left is None and F.right is None:
            x = gl.where(is_live, x, 0.0)
        else:
            starts, ends = query_window(F, diagonal + rows, diagonal + rows)
            x = hide_before(x, column_numbers(x), gl.where(is_live, starts, NOWHERE), 0.0)
            if F.left is not None:
                x = hide_from(x, column_numbers(x), ends, 0.0)
    return x
