"""The forward pass. A tile is 64 queries per consumer warpgroup, all of one head, and one warp feeds them by TMA.

Key blocks are visited from last to first, so those on the causal edge come first.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from attnhub.plugin import Forward, Problem, Tensors

from ..common.access import NO_LSE, new_lse, new_output
from ..common.features import Features
from ..common.scores import head_of
from ..common.softmax import softmax_end
from ..common.visibility import key_bounds, live_keys
from ..support.layout import aligned
from .descriptors import describe, place_of
from .key_blocks import walk_key_blocks
from .prepared import Prepared
from .products import FREE_BARRIER, pair_arrive
from .rings import fill, first_step, new_blocks, new_ring, release, write_block
from .schedule import (
    UNSPECIALISED,
    Schedule,
    block_at,
    count_tiles,
    is_partial,
    listed_visits,
    locate_tile,
    make_schedule,
    new_mailbox,
    next_tile,
    receive_tile,
    shift_if_unseen,
)
from .scores import hide_keys, hide_keys_if_any, hide_masked_if, scores_of
from .softmax import scale_rows


class Rings(NamedTuple):
    q: Any
    k: Any
    v: Any
    mailbox: Any


class Work(NamedTuple):
    batch: Any
    head: Any
    queries: Any
    keys: Any
    row: Any
    key_start: Any
    key_end: Any
    first_visit: Any  # see `block_at`
    last_visit: Any
    listed: Any


@gluon.jit
def work_of(tile: gl.tensor, S: Schedule, F: Features, rings: Rings) -> Work:
    """A tile that sees no key still visits one block, all masked, which keeps every partition in step."""
    ROWS: gl.constexpr = 64 * rings.q.full.shape[0]
    KEYS: gl.constexpr = rings.k.buffers.shape[3]
    batch, head, rank, blocks = locate_tile(S, S.offsets_q, tile)
    queries, keys = place_of(S.offsets_q, batch, S.seq_q), place_of(S.offsets_k, batch, S.seq_k)
    row = (blocks - 1 - rank) * ROWS
    key_start, key_end = live_keys(F, batch, keys.length)
    if F.mask_mod is None:
        position = row + keys.length - queries.length
        start, end = key_bounds(F, key_start, key_end, position, position + ROWS - 1)
        listed, first, last = 0, start // KEYS, gl.maximum(end - 1, start) // KEYS
    else:
        listed, visits = listed_visits(S, batch, head, blocks - 1 - rank)
        first, last = 0, visits - 1
    return Work(batch, head, queries, keys, row, key_start, key_end, first, last, listed)


@gluon.jit
def _producer(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor, rings: Rings,
    S: Schedule, static_schedule: gl.tensor, F: Features,
) -> None:  # fmt: skip
    CONSUMERS: gl.constexpr = rings.q.full.shape[0]
    KEYS: gl.constexpr = rings.k.buffers.shape[3]
    tiles, turn, step = count_tiles(S, S.offsets_q), first_step(), first_step()
    tile = next_tile(rings.mailbox, turn, S, static_schedule)
    while tile < tiles:
        work = work_of(tile, S, F, rings)
        kv_head, shift = work.head // S.group, shift_if_unseen(F, work.listed, work.keys.length)
        fill(rings.k, step, k_desc, work.keys, kv_head, block_at(F, work.listed, work.last_visit) * KEYS + shift)
        for i in gl.static_range(CONSUMERS):
            fill(rings.q, turn * CONSUMERS + i, q_desc, work.queries, work.head, work.row + 64 * i)
        for visit in range(work.last_visit, work.first_visit - 1, -1):  # K runs one block ahead of V
            if visit > work.first_visit:
                fill(rings.k, step + 1, k_desc, work.keys, kv_head, block_at(F, work.listed, visit - 1) * KEYS)
            fill(rings.v, step, v_desc, work.keys, kv_head, block_at(F, work.listed, visit) * KEYS + shift)
            step += 1
        turn += 1
        tile = next_tile(rings.mailbox, turn, S, static_schedule)


@gluon.jit
def _scores(dots: gl.tensor, F: Features, context: gl.tuple, visit: gl.tensor, MASK: gl.constexpr) -> gl.tensor:
    work, head, row = context  # `row` is this warpgroup's first query
    key = block_at(F, work.listed, visit) * dots.shape[1]
    scores, _ = scores_of(dots, F, head, row, key)
    start, end, diagonal = work.key_start - key, work.key_end - key, head.shift + row - key
    if F.mask_mod is not None:
        scores = hide_masked_if(is_partial(F, work.listed, visit), scores, F, head, row, key, -float("inf"))
        scores = hide_keys_if_any(scores, F, start, end, diagonal, -float("inf"))
    elif MASK:
        scores = hide_keys(scores, F, start, end, diagonal, -float("inf"))
    return scores


@gluon.jit
def _consumer(
    out_desc: tma.tensor_descriptor, Lse: gl.tensor, lse_stride: gl.tensor,
    staging: gl.shared_memory_descriptor, rings: Rings, S: Schedule, F: Features, ME: gl.constexpr,
) -> None:  # fmt: skip
    CONSUMERS: gl.constexpr = rings.q.full.shape[0]
    KEYS: gl.constexpr = rings.k.buffers.shape[3]
    if ME == CONSUMERS - 1:
        pair_arrive(FREE_BARRIER)
    tiles, turn, step = count_tiles(S, S.offsets_q), first_step(), first_step()
    tile = receive_tile(rings.mailbox, turn)
    while tile < tiles:
        work = work_of(tile, S, F, rings)
        row = work.row + 64 * ME
        head = head_of(F, work.batch, work.head, work.queries.length, work.keys.length)
        start, end = key_bounds(F, work.key_start, work.key_end, head.shift + row + 63, head.shift + row)
        visits = work.first_visit, work.last_visit, gl.cdiv(start, KEYS), end // KEYS
        out, row_max, row_sum, step = walk_key_blocks(
            step, rings, F, _scores, (work, head, row), visits, turn * CONSUMERS + ME, ME, F.mask_mod is None
        )
        sink = None if F.sinks is None else gl.load(F.sinks + work.head)
        factor, lse = softmax_end(row_max, row_sum, F.softmax_scale, sink)
        if S.offsets_q is None:
            lse_start = (work.batch * S.heads + work.head).to(gl.int64) * lse_stride
        else:
            lse_start = work.head.to(gl.int64) * lse_stride + (work.queries.end - work.queries.length)
        rows = row + gl.arange(0, 64, row_max.type.layout)
        gl.store(Lse + lse_start + rows, lse, mask=rows < gl.minimum(work.queries.length, lse_stride))
        turn += 1
        tile = receive_tile(rings.mailbox, turn)
        out = scale_rows(warpgroup_mma_wait(0, deps=[out]), factor)
        release(rings.v, step)
        write_block(out_desc, staging.index(ME), out, work.queries, work.head, row)
        step += 1
    tma.store_wait(0)


@gluon.jit(do_not_specialize=[*UNSPECIALISED, "lse_stride", "static_schedule"])
def forward_kernel(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    out_desc: tma.tensor_descriptor, Lse: gl.tensor, lse_stride: gl.tensor, F: Features, static_schedule: gl.tensor,
    tile_map: gl.tensor, batches: gl.tensor, heads: gl.tensor, blocks: gl.tensor, longest_first: gl.tensor,
    group: gl.tensor, offsets_q: gl.tensor, offsets_k: gl.tensor, seq_q: gl.tensor, seq_k: gl.tensor, lists: gl.tuple,
    CONSUMERS: gl.constexpr, CHUNKS: gl.constexpr,
) -> None:  # fmt: skip
    S = Schedule(tile_map, batches, heads, blocks, longest_first, group, offsets_q, offsets_k, seq_q, seq_k, lists)
    rings = Rings(
        new_ring(q_desc, CONSUMERS, 1, CHUNKS), new_ring(k_desc, 2, CONSUMERS, CHUNKS), new_ring(v_desc, 2, CONSUMERS),
        new_mailbox(CONSUMERS),
    )  # fmt: skip
    staging = new_blocks(out_desc, CONSUMERS)
    fence_async_shared()
    # The two lists give the warps and registers of every partition but the first, which gets what is left.
    if CONSUMERS == 2:
        gl.warp_specialize([
            (_consumer, (out_desc, Lse, lse_stride, staging, rings, S, F, gl.constexpr(0))),
            (_consumer, (out_desc, Lse, lse_stride, staging, rings, S, F, gl.constexpr(1))),
            (_producer, (q_desc, k_desc, v_desc, rings, S, static_schedule, F)),
        ], [4, 1], [232, 40])  # fmt: skip
    else:
        gl.warp_specialize([
            (_consumer, (out_desc, Lse, lse_stride, staging, rings, S, F, gl.constexpr(0))),
            (_consumer, (out_desc, Lse, lse_stride, staging, rings, S, F, gl.constexpr(1))),
            (_consumer, (out_desc, Lse, lse_stride, staging, rings, S, F, gl.constexpr(2))),
            (_producer, (q_desc, k_desc, v_desc, rings, S, static_schedule, F)),
        ], [4, 4, 1], [160, 160, 32])  # fmt: skip


def forward(prepared: Prepared, problem: Problem, tensors: Tensors) -> Forward:
    q, k, v = aligned(tensors.q), aligned(tensors.k), aligned(tensors.v)
    config = prepared.configs.forward(problem)
    features, feature_traits = bound = prepared.features.bind(problem, tensors)
    consumers, keys, chunks, chunk_width, value_width, staging_width = tile = config.tile
    out, lse = new_output(problem, q), new_lse(problem, q) if prepared.needs_lse else None
    lse_arguments = NO_LSE if lse is None else (lse, problem.tokens_q if prepared.is_packed else problem.seq_q)
    grid, schedule = make_schedule(prepared, problem, tensors, bound, config, (64 * consumers, keys))
    arguments = (
        describe(q, 64, chunk_width), describe(k, keys, chunk_width), describe(v, keys, value_width),
        describe(out, 64, staging_width), *lse_arguments, features, config.static_schedule, *schedule, consumers,
        chunks,
    )  # fmt: skip
    prepared.launcher.launch(forward_kernel, grid, arguments, q.get_device(), (tile, feature_traits))
    return Forward(out, lse)
