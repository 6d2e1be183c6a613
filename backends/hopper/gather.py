"""The warps that feed a cache call's consumers.

They copy with cp.async, a row at a time, where TMA would need pages of whole blocks. It also writes zeros for the slots
that are not read: those may hold NaN, which a weight of 0 would not cancel.
"""

import math
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ..common.access import Rows, Span, head_pointer
from ..common.features import Features
from ..common.float8 import Float8, widen
from ..common.paging import Cache, find_slots, slot_offsets
from .compat import copy_async, publish_copies
from .key_blocks import Operands
from .rings import Ring, acquire, first_step, peek, publish, release, ring_of, slot_of, wait_until_free
from .stream_k import Batch, Cursor, Piece, advance, piece_at

_THREADS = gl.constexpr(128)


class Table(NamedTuple):
    """A Pages with more fields. A dense cache has None."""

    table: Any
    size: Any
    stride: Any
    count: Any  # of the pages in the cache


@gluon.constexpr_function
def _shared_layout(width: int, dtype: gl.dtype) -> gl.NVMMASharedLayout:
    bits = dtype.primitive_bitwidth
    return gl.NVMMASharedLayout(min(width * bits // 8, 128), bits, rank=4)


@gluon.constexpr_function
def _copy_layout(rows: int, width: int, dtype: gl.dtype) -> gl.BlockedLayout:
    """Up to 8 threads share a row, with 16 bytes each at a time. A thread's rows are neighbours."""
    each = 128 // dtype.primitive_bitwidth
    threads = min(width // each, 8)
    return gl.BlockedLayout([rows * threads // 128, each], [32 // threads, threads], [4, 1], [1, 0])


@gluon.constexpr_function
def _run_layout(copies: gl.BlockedLayout, page_size: int) -> gl.BlockedLayout:
    """For (runs, rows of a run, columns). A run is as many of a thread's rows as are sure to lie on one page."""
    rows, each = copies.size_per_thread
    groups, threads = copies.threads_per_warp
    run = math.gcd(rows, page_size)
    return gl.BlockedLayout([rows // run, run, each], [groups, 1, threads], [4, 1, 1], [2, 1, 0])


@gluon.jit
def new_gathered_ring(
    dtype: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr, SLOTS: gl.constexpr, READERS: gl.constexpr,
    CHUNKS: gl.constexpr = 1, WRITERS: gl.constexpr = _THREADS,
) -> Ring:  # fmt: skip
    buffers = gl.allocate_shared_memory(dtype, [SLOTS * CHUNKS, 1, 1, ROWS, WIDTH], _shared_layout(WIDTH, dtype))
    return ring_of(buffers, SLOTS, READERS, WRITERS)


@gluon.jit
def _gather(ring: Ring, step: gl.tensor, starts: gl.tensor, live: gl.tensor, WIDTH: gl.constexpr) -> None:
    """Fills a slot from `starts`, a column of pointers to rows of this width."""
    COLUMNS: gl.constexpr = ring.buffers.shape[4]
    wait_until_free(ring, step)
    for chunk in gl.static_range(ring.buffers.shape[0] // ring.full.shape[0]):
        columns = chunk * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, starts.type.layout))[None, :]
        inside = live[:, None] if (chunk + 1) * COLUMNS <= WIDTH else live[:, None] & (columns < WIDTH)
        copy_async(peek(ring, step, chunk), starts + columns, inside)
    publish_copies(ring.full.index(slot_of(ring, step)), increment_count=False)


@gluon.jit
def _gather_keys(ring: Ring, step: gl.tensor, C: Cache, T: Table, piece: Piece, block: gl.tensor) -> None:
    KEYS: gl.constexpr = ring.buffers.shape[3]
    LAYOUT: gl.constexpr = _copy_layout(KEYS, ring.buffers.shape[4], ring.buffers.dtype)
    RUNS: gl.constexpr = _run_layout(LAYOUT, KEYS if T is None else T.size)
    RUN: gl.constexpr = RUNS.size_per_thread[1]
    key = piece.origin + block * KEYS
    firsts = key + RUN * gl.arange(0, KEYS // RUN, gl.SliceLayout(1, gl.SliceLayout(2, RUNS)))
    is_live = (firsts + RUN > piece.start) & (firsts < piece.end)
    page, slot = find_slots(T, 0 if T is None else T.stride, piece.batch, firsts.to(gl.uint32), is_live)
    if T is not None:  # the consumers report a page that does not exist
        page = gl.minimum(page.to(gl.uint32), (T.count - 1).to(gl.uint32)).to(gl.int64)
    within = gl.arange(0, RUN, gl.SliceLayout(0, gl.SliceLayout(2, RUNS))).to(gl.int64) * C.slot_stride
    offsets = (slot_offsets(C, page, slot, piece.kv_head)[:, None] + within[None, :]).reshape([KEYS])
    offsets = gl.multiple_of(gl.convert_layout(offsets, gl.SliceLayout(1, LAYOUT), assert_trivial=True), C.alignment)
    rows = gl.arange(0, KEYS, gl.SliceLayout(1, LAYOUT))
    live = (rows >= piece.start - key) & (rows < piece.end - key)
    _gather(ring, step, C.pointer + offsets[:, None], live, C.width)


@gluon.jit
def _gather_queries(ring: Ring, step: gl.tensor, Q: Rows, piece: Piece, row: gl.tensor, GROUP: gl.constexpr) -> None:
    rows = row + gl.arange(0, 64, gl.SliceLayout(1, _copy_layout(64, ring.buffers.shape[4], ring.buffers.dtype)))
    tokens = Span(piece.batch, piece.queries.first + rows // GROUP, piece.queries.length)
    starts = head_pointer(Q, tokens, piece.kv_head * GROUP + rows % GROUP)
    _gather(ring, step, starts[:, None], rows < piece.queries.length * GROUP, Q.width)


@gluon.jit
def producer(
    Q: Rows, K: Cache, V: Cache, T: Table, rings: Operands, B: Batch, F: Features, cursor: Cursor,
    LOADS_V: gl.constexpr,
) -> None:  # fmt: skip
    SLOTS: gl.constexpr = rings.q.full.shape[0]
    turn, step = first_step(), first_step()
    while cursor.left > 0:
        piece = piece_at(B, F, cursor)
        _gather_keys(rings.k, step, K, T, piece, piece.blocks - 1)
        for i in range(SLOTS):
            _gather_queries(rings.q, turn * SLOTS + i, Q, piece, piece.row + 64 * i, B.GROUP)
        for block in range(piece.blocks - 1, -1, -1):  # K runs one block ahead of V
            if block > 0:
                _gather_keys(rings.k, step + 1, K, T, piece, block - 1)
            if LOADS_V:
                _gather_keys(rings.v, step, V, T, piece, block)
            step += 1
        turn, cursor = turn + 1, advance(B, F, cursor)


@gluon.jit
def _widen_slot(stored: Ring, wide: Ring, step: gl.tensor, Q8: Float8) -> None:
    THREADS: gl.constexpr = min(stored.buffers.shape[4] // 8, 16)  # to a row, so that no two share a bank
    codes = acquire(stored, step).load(gl.BlockedLayout([1, 8], [32 // THREADS, THREADS], [4, 1], [1, 0]))
    wait_until_free(wide, step)
    peek(wide, step).store(widen(codes, Q8, wide.buffers.dtype))
    fence_async_shared()
    release(stored, step)
    publish(wide, step)


@gluon.jit
def widener(stored: Operands, wide: Operands, Q8: Float8, B: Batch, F: Features, cursor: Cursor) -> None:
    """Stands between the producer and the consumer of an FP8 cache."""
    step = first_step()
    while cursor.left > 0:
        piece = piece_at(B, F, cursor)
        for _ in range(piece.blocks):
            _widen_slot(stored.k, wide.k, step, Q8)
            _widen_slot(stored.v, wide.v, step, Q8)
            step += 1
        cursor = advance(B, F, cursor)
