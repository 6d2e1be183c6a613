"""A consumer's 64 rows of a cache call, which are tokens times query heads: their scores, and their totals."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnhub.call.faults import REPORTED_LENGTH

from ..common.features import Features
from ..common.paging import OVERFLOW, PAGE_NUMBER, has_bad_page, report
from ..common.scores import head_of, modify_scores
from ..common.softmax import softmax_totals
from ..common.visibility import hide_before, hide_from, key_bounds
from .gather import Table
from .products import acc_layout, column_numbers
from .stream_k import Batch, Piece

_REPORTED_LENGTH = gl.constexpr(REPORTED_LENGTH)


class Context(NamedTuple):
    """What the scores of a piece depend on."""

    head: Any
    tokens: Any
    origin: Any
    start: Any
    end: Any
    full_start: Any  # every row sees the keys from here to `full_end`
    full_end: Any
    k_scale: Any


@gluon.jit
def context_of(B: Batch, F: Features, piece: Piece, row: gl.tensor, k_scale: gl.tensor) -> Context:
    rows = row + gl.arange(0, 64, gl.SliceLayout(1, acc_layout(B.KEYS)))[:, None]
    head = head_of(F, piece.batch, piece.kv_head * B.GROUP + rows % B.GROUP, piece.queries.length, piece.keys)
    last_token = gl.minimum((row + 63) // B.GROUP, piece.queries.length - 1)
    full_start, full_end = key_bounds(F, piece.start, piece.end, head.shift + last_token, head.shift + row // B.GROUP)
    return Context(head, rows // B.GROUP, piece.origin, piece.start, piece.end, full_start, full_end, k_scale)


@gluon.jit
def scores_of_block(dots: gl.tensor, F: Features, context: Context, block: gl.tensor, MASK: gl.constexpr) -> gl.tensor:
    head, tokens, origin, start, end, full_start, full_end, k_scale = context
    key, columns = origin + block * dots.shape[1], column_numbers(dots)
    scores, _ = modify_scores(dots * k_scale, F, head, 0, key, tokens, columns)
    if MASK and (key < full_start) | (key + dots.shape[1] > full_end):
        positions = head.shift - key + tokens
        starts, ends = key_bounds(F, start - key, end - key, positions, positions)
        if F.left is not None or F.key_start is not None:
            scores = hide_before(scores, columns, starts, -float("inf"))
        scores = hide_from(scores, columns, ends, -float("inf"))
    return scores


@gluon.jit
def check_piece(Faults: gl.tensor, T: Table, B: Batch, piece: Piece) -> gl.tensor:
    """Whether its sequence overflows, or one of its pages does not exist. Either is reported."""
    is_bad = piece.overflows
    report(Faults, OVERFLOW, is_bad & (gl.load(B.lengths + piece.batch) != _REPORTED_LENGTH))
    if T is not None:
        lanes = gl.arange(0, 512, gl.BlockedLayout([1], [32], [4], [0]))
        has_no_page = has_bad_page(T, T.stride, T.count, piece.batch, piece.start, piece.end, lanes)
        report(Faults, PAGE_NUMBER, has_no_page)
        is_bad |= has_no_page
    return is_bad


@gluon.jit
def totals_of(
    B: Batch, F: Features, piece: Piece, row: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor, is_bad: gl.tensor
) -> tuple[gl.tensor, ...]:
    """`softmax_totals`. The sinks join a tile's first piece only."""
    sink = None
    if F.sinks is not None:
        heads = piece.kv_head * B.GROUP + (row + gl.arange(0, 64, row_max.type.layout)) % B.GROUP
        sink = gl.where(piece.is_first, gl.load(F.sinks + heads), -float("inf"))
    return softmax_totals(row_max, gl.where(is_bad, float("nan"), row_sum), F.softmax_scale, sink)
