"""Dividing a cache call evenly among the SMs, from lengths that only the GPU knows (stream-K).

A tile's rows are tokens of one sequence times the query heads of one key head. A few neighbouring tiles form a bundle,
and as many programs form a team, which reads the same pages at the same time. All bundles are laid end to end by their
cost in blocks of keys, and each team takes an equal share. A piece is the part of a tile that lies in a share, so only
a program's first and last piece can be less than a whole tile. cache_results.py merges those.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.access import span_of
from ..common.features import Features
from ..common.paging import count_keys
from ..common.visibility import key_bounds, live_keys

_CUT_COST = gl.constexpr(2)  # in blocks: writing pieces and merging them
_AT_ONCE = gl.constexpr(128)  # sequences
_RUN = gl.constexpr(8)  # blocks start on a multiple of this, since gather.py looks up one page for as many keys


class Batch(NamedTuple):
    lengths: Any
    offsets: Any
    count: Any
    seq_q: Any
    new: Any
    capacity: Any
    kv_heads: Any
    TEAM: Any  # its programs
    TILE_COST: Any  # these two are a CacheTile's
    LEAST_COST: Any
    GROUP: Any
    ROWS: Any
    KEYS: Any


class Sequence(NamedTuple):
    queries: Any
    keys: Any
    overflows: Any
    row_tiles: Any  # of each key head
    bundles: Any
    cost: Any  # of a bundle, on average


class Cursor(NamedTuple):
    """How far a program has come."""

    batch: Any
    at: Any  # the cost that lies before it in this sequence
    left: Any  # of its share. 0 at the end
    share: Any


class Piece(NamedTuple):
    batch: Any
    kv_head: Any
    row: Any
    queries: Any
    keys: Any
    overflows: Any
    origin: Any  # of its first block
    start: Any  # of its keys
    end: Any
    blocks: Any  # at least one, which keeps every partition in step
    is_first: Any  # of its tile
    later: Any  # how many pieces of its tile follow


@gluon.jit
def _sequence(B: Batch, F: Features, batch: gl.tensor) -> Sequence:
    queries = span_of(B.offsets, batch, B.seq_q)
    keys, overflows = count_keys(B.lengths, batch, B.new if B.offsets is None else B.new * queries.length, B.capacity)
    row_tiles, middle = gl.cdiv(queries.length * B.GROUP, B.ROWS), keys - (queries.length + 1) // 2
    start, end = live_keys(F, batch, keys)
    start, end = key_bounds(F, start, end, middle, middle)
    cost = gl.maximum(gl.cdiv(gl.maximum(end - start, 1), B.KEYS) + B.TILE_COST, B.LEAST_COST)
    return Sequence(queries, keys, overflows, row_tiles, gl.cdiv(row_tiles * B.kv_heads, B.TEAM), cost)


@gluon.jit
def _costs(B: Batch, F: Features, first: gl.tensor) -> tuple[gl.tensor, ...]:
    """Of the sequences from `first` on: that of all their bundles, and that of one."""
    batch = first + gl.arange(0, _AT_ONCE, gl.BlockedLayout([1], [32], [4], [0]))
    sequence = _sequence(B, F, gl.minimum(batch, B.count - 1))
    cost = gl.where(batch < B.count, sequence.cost, 0)
    return cost * sequence.bundles, cost


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def start_of_share(B: Batch, F: Features) -> Cursor:
    total, longest = gl.to_tensor(0), gl.to_tensor(1)
    for first in range(0, B.count, _AT_ONCE):
        costs, each = _costs(B, F, first)
        total, longest = total + gl.sum(costs, axis=0), gl.maximum(longest, gl.max(each, axis=0))
    share = gl.cdiv(total, gl.num_programs(0) // B.TEAM)
    uncut = gl.cdiv(share, longest) * longest  # which cuts no tile if the sequences are equally long
    share = gl.where(uncut - share <= _CUT_COST, uncut, share)

    begin, batch, passed, earlier = (
        gl.program_id(0) // B.TEAM * share,
        gl.to_tensor(0),
        gl.to_tensor(0),
        gl.to_tensor(0),
    )
    for first in range(0, B.count, _AT_ONCE):
        costs, each = _costs(B, F, first)
        is_passed = earlier + gl.associative_scan(costs, 0, _add) <= begin
        batch, passed = batch + gl.sum(is_passed.to(gl.int32), axis=0), passed + gl.sum(costs * is_passed, axis=0)
        earlier += gl.sum(costs, axis=0)
    return _skip_idle(B, F, Cursor(batch, begin - passed, gl.maximum(gl.minimum(total - begin, share), 0), share))


@gluon.jit
def _tile_at(B: Batch, sequence: Sequence, at: gl.tensor) -> gl.tensor:
    return at // sequence.cost * B.TEAM + gl.program_id(0) % B.TEAM


@gluon.jit
def _past_bundle(sequence: Sequence, cursor: Cursor) -> Cursor:
    step = gl.minimum(sequence.cost - cursor.at % sequence.cost, cursor.left)
    step = gl.where(sequence.bundles == 0, 0, step)
    is_over = cursor.at + step == sequence.bundles * sequence.cost
    at = gl.where(is_over, 0, cursor.at + step)
    return Cursor(cursor.batch + is_over.to(gl.int32), at, cursor.left - step, cursor.share)


@gluon.jit
def _skip_idle(B: Batch, F: Features, cursor: Cursor) -> Cursor:
    """Passes the sequences without queries, and the bundles that are too small to have a tile for this program."""
    batch, at, left, share = cursor
    is_idle = left > 0
    while is_idle:
        sequence = _sequence(B, F, batch)
        is_idle = _tile_at(B, sequence, at) >= sequence.row_tiles * B.kv_heads
        if is_idle:
            batch, at, left, share = _past_bundle(sequence, Cursor(batch, at, left, share))
            is_idle = left > 0
    return Cursor(batch, at, left, share)


@gluon.jit
def _row_tile(B: Batch, sequence: Sequence, tile: gl.tensor) -> gl.tensor:
    """Bundles come from the two ends in turn, so that under a causal mask every two have the average cost."""
    rank, whole = tile % sequence.row_tiles, sequence.row_tiles // B.TEAM
    bundle = rank // B.TEAM
    turned = gl.where(bundle % 2 == 0, bundle // 2, whole - 1 - bundle // 2)
    return gl.where(bundle < whole, rank + (turned - bundle) * B.TEAM, rank)


@gluon.jit
def _block_at(at: gl.tensor, cost: gl.tensor, blocks: gl.tensor) -> gl.tensor:
    """The same fraction of a tile's own blocks. A product of integers could overflow."""
    return gl.where(at == cost, blocks, gl.minimum((at * (blocks / cost)).to(gl.int32), blocks))


@gluon.jit
def piece_at(B: Batch, F: Features, cursor: Cursor) -> Piece:
    """Only while `cursor.left` is above 0."""
    sequence = _sequence(B, F, cursor.batch)
    queries, keys, overflows, row_tiles, _, cost = sequence
    tile = _tile_at(B, sequence, cursor.at)
    row, shift = _row_tile(B, sequence, tile) * B.ROWS, keys - queries.length
    last_token = gl.minimum((row + B.ROWS - 1) // B.GROUP, queries.length - 1)
    start, end = live_keys(F, cursor.batch, keys)
    start, end = key_bounds(F, start, end, shift + row // B.GROUP, shift + last_token)
    origin, low = start // _RUN * _RUN, cursor.at % cost
    blocks = gl.cdiv(gl.maximum(end - origin, 0), B.KEYS)
    high = gl.minimum(low + cursor.left, cost)
    first_block, end_block = _block_at(low, cost, blocks), _block_at(high, cost, blocks)
    origin, end = origin + first_block * B.KEYS, gl.minimum(origin + end_block * B.KEYS, end)
    return Piece(
        cursor.batch, tile // row_tiles, row, queries, keys, overflows, origin, gl.maximum(origin, start), end,
        gl.maximum(end_block - first_block, 1), low == 0, gl.cdiv(cost - high, cursor.share),
    )  # fmt: skip


@gluon.jit
def advance(B: Batch, F: Features, cursor: Cursor) -> Cursor:
    return _skip_idle(B, F, _past_bundle(_sequence(B, F, cursor.batch), cursor))
