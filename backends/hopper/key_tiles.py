"""What the two kernels for dK and dV share: a tile of 128 keys, the blocks of queries that it visits, and its producer.

Scores are (keys, queries) in both.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..common.features import Features
from ..common.visibility import live_keys, query_bounds
from .compat import tma_load
from .config import BACKWARD_ROWS
from .descriptors import Place, place_of
from .rings import fill, first_step, slot_of
from .schedule import (
    Schedule,
    block_at,
    count_tiles,
    listed_visits,
    locate_firsts_first,
    locate_tile,
    next_dynamic_tile,
    shift_if_unseen,
)
from .workspace import first_block_of

KEYS = gl.constexpr(BACKWARD_ROWS)
# Deterministic tiles of one head must start a few microseconds apart, or each would wait for the one before it.
_DETERMINISTIC_INTERLEAVE = gl.constexpr(4)


class Shared(NamedTuple):
    q: Any
    k: Any  # one slot for the tile, or one per consumer, like v
    v: Any
    d_out: Any
    mailbox: Any
    lse: Any  # under Q's barriers, like delta
    delta: Any


class Work(NamedTuple):
    batch: Any
    kv_head: Any  # counting each split of a GQA group
    group: Any  # the query heads that the tile visits
    queries: Any
    keys: Any
    key: Any
    first_visit: Any  # see `block_at`
    end_visit: Any
    listed: Any  # the same for each head that the tile visits
    base_block: Any  # the sequence's first in the workspace


@gluon.jit
def query_blocks(
    F: Features, queries: Place, keys: Place, key: gl.tensor, QUERIES: gl.constexpr
) -> tuple[gl.tensor, ...]:
    """The blocks of queries that see the tile at `key`: at least one, which keeps every partition in step."""
    position = key + queries.length - keys.length
    start, end = query_bounds(F, gl.to_tensor(0), queries.length, position, position + KEYS - 1)
    return start // QUERIES, gl.maximum(gl.cdiv(end, QUERIES), start // QUERIES + 1)


@gluon.jit
def work_of(tile: gl.tensor, S: Schedule, F: Features, QUERIES: gl.constexpr, DETERMINISTIC: gl.constexpr) -> Work:
    if F.mask_mod is None:
        batch, kv_head, rank, _ = locate_tile(S, S.offsets_k, tile, _DETERMINISTIC_INTERLEAVE if DETERMINISTIC else 1)
    else:
        batch, kv_head, rank, _ = locate_firsts_first(S, tile)
    queries, keys = place_of(S.offsets_q, batch, S.seq_q), place_of(S.offsets_k, batch, S.seq_k)
    if F.mask_mod is None:
        listed = 0
        first, end = query_blocks(F, queries, keys, rank * KEYS, QUERIES)
        if F.right is not None and S.offsets_q is not None:  # a sequence may have keys and no queries
            first, end = gl.where(queries.length > 0, first, 0), gl.where(queries.length > 0, end, 1)
        if not DETERMINISTIC and (F.key_start is not None or F.key_end is not None):
            key_start, key_end = live_keys(F, batch, keys.length)
            end = gl.where((rank * KEYS + KEYS > key_start) & (rank * KEYS < key_end), end, first + 1)
    else:
        first = 0
        listed, end = listed_visits(S, batch, kv_head * S.group, rank)
    base_block = first_block_of(S.offsets_q, batch, S.seq_q, QUERIES)
    return Work(batch, kv_head, S.group, queries, keys, rank * KEYS, first, end, listed, base_block)


@gluon.jit
def first_visit(work: Work, DETERMINISTIC: gl.constexpr) -> tuple[gl.tensor, ...]:
    """(head, visit, number of visits to all heads)."""
    visits = work.group * (work.end_visit - work.first_visit)
    return work.kv_head * work.group, work.end_visit - 1 if DETERMINISTIC else work.first_visit, visits


@gluon.jit
def next_visit(head: gl.tensor, visit: gl.tensor, work: Work, DETERMINISTIC: gl.constexpr) -> tuple[gl.tensor, ...]:
    if DETERMINISTIC:  # from the last block down, all heads at each: then neighbouring tiles visit pieces in one order
        wraps = head + 1 == (work.kv_head + 1) * work.group
        head, visit = gl.where(wraps, head + 1 - work.group, head + 1), visit - wraps.to(gl.int32)
    else:  # head after head, which keeps more of dQ in L2
        wraps = visit + 1 == work.end_visit
        head, visit = head + wraps.to(gl.int32), gl.where(wraps, work.first_visit, visit + 1)
    return head, visit


@gluon.jit
def producer(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    d_out_desc: tma.tensor_descriptor, statistics_desc: tma.tensor_descriptor, q_blocks: gl.tensor, splits: gl.tensor,
    sh: Shared, S: Schedule, F: Features, DETERMINISTIC: gl.constexpr, LOADS_V: gl.constexpr,
) -> None:  # fmt: skip
    QUERIES: gl.constexpr = q_desc.block_shape[2]
    PARTS: gl.constexpr = sh.k.full.shape[0]
    turn, step = first_step(), first_step()
    tile = next_dynamic_tile(sh.mailbox, turn, S)
    while tile < count_tiles(S, S.offsets_k):
        work = work_of(tile, S, F, QUERIES, DETERMINISTIC)
        head, visit, visits = first_visit(work, DETERMINISTIC)
        key = work.key + shift_if_unseen(F, work.listed, work.keys.length)
        for done in range(visits):
            block = block_at(F, work.listed, visit)
            fill(sh.q, step, q_desc, work.queries, head, block * QUERIES, 2 * statistics_desc.block_type.nbytes)
            slot, at = slot_of(sh.q, step), (head * q_blocks + work.base_block + block) * QUERIES
            tma_load(statistics_desc, [at], sh.q.full.index(slot), sh.lse.index(slot))
            tma_load(statistics_desc, [at + statistics_desc.shape[0] // 2], sh.q.full.index(slot), sh.delta.index(slot))
            if done == 0:  # after Q, whose slot is free sooner
                for i in gl.static_range(PARTS):
                    fill(sh.k, PARTS * turn + i, k_desc, work.keys, work.kv_head // splits, key + 64 * i)
            fill(sh.d_out, step, d_out_desc, work.queries, head, block * QUERIES)
            if LOADS_V and done == 0:
                for i in gl.static_range(PARTS):
                    fill(sh.v, PARTS * turn + i, v_desc, work.keys, work.kv_head // splits, key + 64 * i)
            head, visit = next_visit(head, visit, work, DETERMINISTIC)
            step += 1
        turn += 1
        tile = next_dynamic_tile(sh.mailbox, turn, S)
