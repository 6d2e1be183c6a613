"""Storing what a cache call found. A whole tile goes to the output. Pieces go to `parts`, and a second launch merges.

Each program has two places in `parts`: for a piece that goes on with a tile, and for one that begins it. A place holds
the output of each row, and after all of those come the rows' peaks and then their sums, as in common/split_kv.py.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.access import Rows, Span, head_pointer, lse_offset, span_of
from ..common.softmax import LOWEST
from .products import await_earlier_kernel, column_numbers, row_numbers
from .stream_k import Batch, Piece

RECORD = gl.constexpr(4)  # words for each program: the later pieces of a tile that it began, and which tile that is


class Results(NamedTuple):
    lse: Any
    lse_stride: Any  # 0 if no LSE is wanted
    parts: Any
    records: Any


@gluon.jit
def _part_rows(B: Batch, piece: Piece, rows: gl.tensor) -> gl.tensor:
    return (2 * gl.program_id(0) + piece.is_first.to(gl.int32)) * B.ROWS + rows - piece.row


@gluon.jit
def store_columns(
    Out: Rows, R: Results, B: Batch, piece: Piece, row: gl.tensor, column: gl.constexpr, out: gl.tensor
) -> None:
    WIDTH: gl.constexpr = Out.width
    rows, columns = row + row_numbers(out), column + column_numbers(out)
    inside = rows < piece.queries.length * B.GROUP
    if column + out.shape[1] > WIDTH:
        inside &= columns < WIDTH
    if piece.is_first & (piece.later == 0):
        tokens = Span(piece.batch, piece.queries.first + rows // B.GROUP, piece.queries.length)
        pointers = head_pointer(Out, tokens, piece.kv_head * B.GROUP + rows % B.GROUP) + columns
        gl.store(pointers, out.to(Out.pointer.dtype.element_ty), mask=inside)
    else:
        gl.store(R.parts + _part_rows(B, piece, rows) * WIDTH + columns, out, mask=inside, eviction_policy="evict_last")


@gluon.jit
def store_totals(
    Out: Rows, R: Results, B: Batch, piece: Piece, row: gl.tensor, peak: gl.tensor, total: gl.tensor
) -> None:
    rows, all_rows = row + gl.arange(0, 64, peak.type.layout), 2 * gl.num_programs(0) * B.ROWS
    exists = rows < piece.queries.length * B.GROUP
    if piece.is_first & (piece.later == 0):
        heads = piece.kv_head * B.GROUP + rows % B.GROUP
        at = lse_offset(B.offsets, piece.queries, heads, B.kv_heads * B.GROUP, R.lse_stride) + rows // B.GROUP
        gl.store(R.lse + at, peak + gl.log(total), mask=exists & (R.lse_stride != 0))
    else:
        Peaks = R.parts + all_rows * Out.width + _part_rows(B, piece, rows)
        gl.store(Peaks, peak, mask=exists)
        gl.store(Peaks + all_rows, total, mask=exists)
        if piece.is_first & (row == piece.row):
            record = R.records + RECORD * gl.program_id(0)
            gl.store(record, piece.later)
            gl.store(record + 1, piece.batch)
            gl.store(record + 2, piece.kv_head)
            gl.store(record + 3, piece.row)


@gluon.jit(do_not_specialize=["lse_stride", "seq_q", "kv_heads", "team"])
def merge_pieces_kernel(
    Out: Rows, Lse: gl.tensor, lse_stride: gl.tensor, Parts: gl.tensor, Records: gl.tensor, Offsets: gl.tensor,
    seq_q: gl.tensor, kv_heads: gl.tensor, team: gl.tensor, GROUP: gl.constexpr, TILE_ROWS: gl.constexpr,
    PIECES: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr,
) -> None:  # fmt: skip
    """A program merges some rows and columns of the tile that the first kernel's program of its number began."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 1, 32], [1, 4, 1], [2, 1, 0])  # no thread needs another
    PLANE: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    await_earlier_kernel()
    record = Records + RECORD * gl.program_id(0)
    later, batch, kv_head, row = gl.load(record), gl.load(record + 1), gl.load(record + 2), gl.load(record + 3)
    if later == 0:
        return
    queries, all_rows = span_of(Offsets, batch, seq_q), 2 * gl.num_programs(0) * TILE_ROWS
    own = gl.program_id(1) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, PLANE))[:, None]
    columns = gl.program_id(2) * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, PLANE))[None, :]
    exists = row + own < queries.length * GROUP
    inside = exists & (columns < Out.width)
    out, total = gl.zeros([ROWS, COLUMNS], gl.float32, PLANE), gl.zeros([ROWS, 1], gl.float32, PLANE)
    peak = total + LOWEST
    for first in range(0, later + 1, PIECES):
        pieces = first + gl.arange(0, PIECES, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
        parts = (2 * (gl.program_id(0) + pieces * team) + (pieces == 0)) * TILE_ROWS + own[None, :, :]
        is_there = (pieces <= later) & exists[None, :, :]
        sources = Parts + parts * Out.width + columns[None, :, :]
        outs = gl.load(sources, mask=is_there & inside[None, :, :], other=0.0, eviction_policy="evict_first")
        peaks = gl.load(Parts + all_rows * Out.width + parts, mask=is_there, other=LOWEST)
        totals = gl.load(Parts + all_rows * (Out.width + 1) + parts, mask=is_there, other=0.0)
        new_peak = gl.maximum(peak, gl.max(peaks, axis=0))
        weights, rescale = gl.exp(peaks - new_peak[None, :, :]) * totals, gl.exp(peak - new_peak)
        out = out * rescale + gl.sum(outs * weights, axis=0)
        peak, total = new_peak, total * rescale + gl.sum(weights, axis=0)
    out *= 1 / gl.where(total == 0, 1.0, total)
    heads, tokens = kv_head * GROUP + (row + own) % GROUP, (row + own) // GROUP
    pointers = head_pointer(Out, Span(batch, queries.first + tokens, queries.length), heads) + columns
    gl.store(pointers, out.to(Out.pointer.dtype.element_ty), mask=inside)
    at = lse_offset(Offsets, queries, heads, kv_heads * GROUP, lse_stride) + tokens
    gl.store(Lse + at, peak + gl.log(total), mask=exists & (lse_stride != 0) & (gl.program_id(2) == 0))
