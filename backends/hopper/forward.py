"""The forward pass. A tile is 64 queries per consumer warpgroup, all of one head, and one warp feeds them by TMA.

Key blocks are visited from last to first, so those on the causal edge come first.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from attnhub.plugin import Forward, Problem, Tensors

from ..common.access import NO_LSE, new_lse, new_output
from ..common.features import Features
from ..common.scores import Head, head_of
from ..common.softmax import lowest_score, softmax_end
from ..common.visibility import key_bounds, live_keys
from ..support.layout import aligned
from .descriptors import describe, place_of
from .prepared import Prepared
from .products import (
    FREE_BARRIER,
    any_in_warp,
    pack,
    pair_arrive,
    pair_sync,
    start_accumulate,
    start_product,
    unpack,
    zero_acc,
)
from .rings import acquire, fill, first_step, new_blocks, new_ring, peek, release, wait_until_full, write_block
from .schedule import (
    UNSPECIALISED,
    Schedule,
    count_tiles,
    locate_tile,
    make_schedule,
    new_mailbox,
    next_tile,
    receive_tile,
)
from .scores import hide_keys, scores_of
from .softmax import LARGEST_SUM, partial_sums, raise_reference, reference_at, scale_rows, weights_of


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
    first_block: Any
    last_block: Any


@gluon.jit
def work_of(tile: gl.tensor, S: Schedule, F: Features, rings: Rings) -> Work:
    """A tile that sees no key still visits one block, all masked, which keeps every partition in step."""
    ROWS: gl.constexpr = 64 * rings.q.full.shape[0]
    KEYS: gl.constexpr = rings.k.buffers.shape[3]
    batch, head, rank, blocks = locate_tile(S, S.offsets_q, tile)
    queries, keys = place_of(S.offsets_q, batch, S.seq_q), place_of(S.offsets_k, batch, S.seq_k)
    row = (blocks - 1 - rank) * ROWS
    key_start, key_end = live_keys(F, batch, keys.length)
    position = row + keys.length - queries.length
    start, end = key_bounds(F, key_start, key_end, position, position + ROWS - 1)
    last_block = gl.maximum(end - 1, start) // KEYS
    return Work(batch, head, queries, keys, row, key_start, key_end, start // KEYS, last_block)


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
        kv_head = work.head // S.group
        fill(rings.k, step, k_desc, work.keys, kv_head, work.last_block * KEYS)
        for i in gl.static_range(CONSUMERS):
            fill(rings.q, turn * CONSUMERS + i, q_desc, work.queries, work.head, work.row + 64 * i)
        for block in range(work.last_block, work.first_block - 1, -1):  # K runs one block ahead of V
            if block > work.first_block:
                fill(rings.k, step + 1, k_desc, work.keys, kv_head, (block - 1) * KEYS)
            fill(rings.v, step, v_desc, work.keys, kv_head, block * KEYS)
            step += 1
        turn += 1
        tile = next_tile(rings.mailbox, turn, S, static_schedule)


@gluon.jit
def _start_dots(rings: Rings, q_step: gl.tensor, k_step: gl.tensor) -> gl.tensor:
    dots = start_product(peek(rings.q, q_step), peek(rings.k, k_step).permute([1, 0]))
    for chunk in gl.static_range(1, rings.k.buffers.shape[0] // rings.k.full.shape[0]):
        k = peek(rings.k, k_step, chunk).permute([1, 0])
        dots = warpgroup_mma(peek(rings.q, q_step, chunk), k, dots, is_async=True)
    return dots


@gluon.jit
def _scores(
    dots: gl.tensor, F: Features, work: Work, head: Head, row: gl.tensor, key: gl.tensor, MASK: gl.constexpr
) -> gl.tensor:
    """`row` is this warpgroup's first query, and `key` is the block's first."""
    scores, _ = scores_of(dots, F, head, row, key)
    if MASK:
        scores = hide_keys(scores, F, work.key_start - key, work.key_end - key, head.shift + row - key, -float("inf"))
    return scores


@gluon.jit
def _key_block(
    state: gl.tuple, rings: Rings, F: Features, work: Work, head: Head, row: gl.tensor, block: gl.tensor,
    ME: gl.constexpr, MASK: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    """The scores and softmax of one block of keys, together with P @ V of the block before it."""
    DTYPE: gl.constexpr = rings.v.buffers.dtype
    out, packed, reference, sums, step = state
    wait_until_full(rings.k, step + 1)
    pair_sync(FREE_BARRIER + ME)  # the consumers take turns on the tensor cores
    dots = _start_dots(rings, first_step() + ME, step + 1)
    out = start_accumulate(unpack(packed, DTYPE), acquire(rings.v, step), out)
    pair_arrive(FREE_BARRIER + (ME + 1) % rings.q.full.shape[0])

    dots = warpgroup_mma_wait(1, deps=[dots])
    release(rings.k, step + 1)
    scores = _scores(dots, F, work, head, row, block * dots.shape[1], MASK)
    weights = weights_of(scores, reference)
    out = warpgroup_mma_wait(0, deps=[out])
    release(rings.v, step)
    packed, added = pack(weights, DTYPE), partial_sums(weights)
    if any_in_warp(added > LARGEST_SUM):
        reference, rescale = raise_reference(reference, scores, added, F.softmax_scale)
        weights = weights_of(scores, reference)
        packed, added = pack(weights, DTYPE), partial_sums(weights)
        out, sums = scale_rows(out, rescale), scale_rows(sums, rescale)
    return out, packed, reference, sums + added, step + 1


@gluon.jit
def _consumer(
    out_desc: tma.tensor_descriptor, Lse: gl.tensor, lse_stride: gl.tensor,
    staging: gl.shared_memory_descriptor, rings: Rings, S: Schedule, F: Features, ME: gl.constexpr,
) -> None:  # fmt: skip
    CONSUMERS: gl.constexpr = rings.q.full.shape[0]
    KEYS: gl.constexpr = rings.k.buffers.shape[3]
    DTYPE: gl.constexpr = rings.v.buffers.dtype
    if ME == CONSUMERS - 1:
        pair_arrive(FREE_BARRIER)
    tiles, turn, step = count_tiles(S, S.offsets_q), first_step(), first_step()
    tile = receive_tile(rings.mailbox, turn)
    while tile < tiles:
        work = work_of(tile, S, F, rings)
        row = work.row + 64 * ME
        head = head_of(F, work.batch, work.head, work.queries.length, work.keys.length)

        wait_until_full(rings.q, turn * CONSUMERS + ME)
        wait_until_full(rings.k, step)
        dots = warpgroup_mma_wait(0, deps=[_start_dots(rings, first_step() + ME, step)])
        release(rings.k, step)
        scores = _scores(dots, F, work, head, row, work.last_block * KEYS, True)
        reference = reference_at(gl.maximum(gl.max(scores, axis=1), lowest_score(F.softmax_scale)), F.softmax_scale)
        weights = weights_of(scores, reference)
        state = (zero_acc(rings.v.buffers.shape[4]), pack(weights, DTYPE), reference, partial_sums(weights), step)

        # Blocks from `full_start` up to `full_end` need no mask.
        start, end = key_bounds(F, work.key_start, work.key_end, head.shift + row + 63, head.shift + row)
        full_start, full_end = work.first_block, work.last_block
        if F.right is not None:
            full_end = gl.minimum(gl.maximum(end // KEYS, work.first_block), full_end)
            for block in range(work.last_block - 1, full_end - 1, -1):
                state = _key_block(state, rings, F, work, head, row, block, ME, True)
        if F.left is not None or F.key_start is not None:
            full_start = gl.minimum(gl.cdiv(start, KEYS), full_end)
        for block in range(full_end - 1, full_start - 1, -1):
            state = _key_block(state, rings, F, work, head, row, block, ME, False)
        if F.left is not None or F.key_start is not None:
            for block in range(full_start - 1, work.first_block - 1, -1):
                state = _key_block(state, rings, F, work, head, row, block, ME, True)
        release(rings.q, turn * CONSUMERS + ME)

        out, packed, reference, sums, step = state
        row_max = reference.row_max
        out = start_accumulate(unpack(packed, DTYPE), acquire(rings.v, step), out)
        row_sum = gl.convert_layout(gl.sum(sums, axis=1), row_max.type.layout)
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
    group: gl.tensor, offsets_q: gl.tensor, offsets_k: gl.tensor, seq_q: gl.tensor, seq_k: gl.tensor,
    CONSUMERS: gl.constexpr, CHUNKS: gl.constexpr,
) -> None:  # fmt: skip
    S = Schedule(tile_map, batches, heads, blocks, longest_first, group, offsets_q, offsets_k, seq_q, seq_k)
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
    config, (features, feature_traits) = prepared.configs.forward(problem), prepared.features.bind(problem, tensors)
    consumers, keys, chunks, chunk_width, value_width, staging_width = tile = config.tile
    out, lse = new_output(problem, q), new_lse(problem, q) if prepared.needs_lse else None
    lse_arguments = NO_LSE if lse is None else (lse, problem.tokens_q if prepared.is_packed else problem.seq_q)
    grid, schedule = make_schedule(prepared, problem, tensors, config, 64 * consumers)
    arguments = (
        describe(q, 64, chunk_width), describe(k, keys, chunk_width), describe(v, keys, value_width),
        describe(out, 64, staging_width), *lse_arguments, features, config.static_schedule, *schedule, consumers,
        chunks,
    )  # fmt: skip
    prepared.launcher.launch(forward_kernel, grid, arguments, q.get_device(), (tile, feature_traits))
    return Forward(out, lse)
