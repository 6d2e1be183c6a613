"""The forward pass. A tile is 64 queries per consumer warpgroup, all of one head, and one warp feeds them by TMA.

Key blocks are visited from last to first, so those on the causal edge come first.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from attnhub.plugin import Forward, Problem, Tensors

from ..common.launch import NullPointer, ceil_div, launch
from ..common.softmax import lowest_score, softmax_end
from ..common.visibility import live_keys
from ..support.layout import aligned
from .descriptors import describe, place_of
from .features import UNSPECIALISED, Features, capped, features_of, slope_of, unused
from .products import (
    FREE_BARRIER,
    any_in_warp,
    between,
    distances,
    pack,
    pair_arrive,
    pair_sync,
    row_numbers,
    start_accumulate,
    start_product,
    unpack,
    zero_acc,
)
from .rings import acquire, fill, first_step, new_blocks, new_ring, peek, release, wait_until_full, write_block
from .schedule import Schedule, count_tiles, deal_or_draw_tile, locate_tile, new_mailbox, plan_tiles, receive_tile
from .shapes import order_for, shape_for
from .softmax import LARGEST_SUM, origin_at, partial_sums, raise_origin, scale_rows, weights_of

_NO_LSE = NullPointer(torch.float32), 0  # a stride of 0 skips the store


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
def work_of(tile: gl.tensor, schedule: Schedule, F: Features, rings: Rings) -> Work:
    """A tile that sees no key still visits one block, all masked, which keeps every partition in step."""
    ROWS: gl.constexpr = 64 * rings.q.full.shape[0]
    KEYS: gl.constexpr = rings.k.buffers.shape[3]
    batch, head, rank, blocks = locate_tile(schedule, F.offsets_q, tile)
    queries, keys = place_of(F.offsets_q, batch, F.longest_q), place_of(F.offsets_k, batch, F.longest_k)
    row = (blocks - 1 - rank) * ROWS
    key_start, key_end = live_keys(F, batch, keys.length)
    start, end, position = key_start, key_end, row + keys.length - queries.length
    if F.left is not None:
        start = gl.maximum(start, position - F.left)
    if F.right is not None:
        end = gl.minimum(end, position + ROWS + F.right)
    last_block = gl.maximum(end - 1, start) // KEYS
    return Work(batch, head, queries, keys, row, key_start, key_end, start // KEYS, last_block)


@gluon.jit
def _producer(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor, rings: Rings,
    schedule: Schedule, is_dealt: gl.tensor, F: Features,
) -> None:  # fmt: skip
    CONSUMERS: gl.constexpr = rings.q.full.shape[0]
    KEYS: gl.constexpr = rings.k.buffers.shape[3]
    tiles, turn, step = count_tiles(schedule, F.offsets_q), first_step(), first_step()
    tile = deal_or_draw_tile(rings.mailbox, turn, schedule, is_dealt)
    while tile < tiles:
        work = work_of(tile, schedule, F, rings)
        kv_head = work.head // F.group
        fill(rings.k, step, k_desc, work.keys, kv_head, work.last_block * KEYS)
        for i in gl.static_range(CONSUMERS):
            fill(rings.q, turn * CONSUMERS + i, q_desc, work.queries, work.head, work.row + 64 * i)
        for block in range(work.last_block, work.first_block - 1, -1):  # K runs one block ahead of V
            if block > work.first_block:
                fill(rings.k, step + 1, k_desc, work.keys, kv_head, (block - 1) * KEYS)
            fill(rings.v, step, v_desc, work.keys, kv_head, block * KEYS)
            step += 1
        turn += 1
        tile = deal_or_draw_tile(rings.mailbox, turn, schedule, is_dealt)


@gluon.jit
def _start_dots(rings: Rings, q_step: gl.tensor, k_step: gl.tensor) -> gl.tensor:
    dots = start_product(peek(rings.q, q_step), peek(rings.k, k_step).permute([1, 0]))
    for chunk in gl.static_range(1, rings.k.buffers.shape[0] // rings.k.full.shape[0]):
        k = peek(rings.k, k_step, chunk).permute([1, 0])
        dots = warpgroup_mma(peek(rings.q, q_step, chunk), k, dots, is_async=True)
    return dots


@gluon.jit
def _scores(
    dots: gl.tensor, F: Features, work: Work, position: gl.tensor, slope: gl.tensor, key: gl.tensor, MASK: gl.constexpr
) -> gl.tensor:
    """`position` is that of this warpgroup's first query, and `key` is the block's first."""
    scores = capped(dots, F)
    if F.slopes is not None:
        scores -= slope * distances(scores, position - key)
    if MASK:
        centres, starts, ends = position - key + row_numbers(scores), None, work.key_end - key
        if F.left is not None:
            starts = gl.maximum(centres - F.left, work.key_start - key)
        elif F.key_start is not None:
            starts = work.key_start - key
        if F.right is not None:
            ends = gl.minimum(centres + F.right + 1, ends)
        scores = between(scores, starts, ends, -float("inf"))
    return scores


@gluon.jit
def _key_block(
    state: gl.tuple, rings: Rings, F: Features, work: Work, position: gl.tensor, slope: gl.tensor, block: gl.tensor,
    ME: gl.constexpr, MASK: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    """The scores and softmax of one block of keys, together with P @ V of the block before it."""
    DTYPE: gl.constexpr = rings.v.buffers.dtype
    out, packed, origin, sums, step = state
    wait_until_full(rings.k, step + 1)
    pair_sync(FREE_BARRIER + ME)  # the consumers take turns on the tensor cores
    dots = _start_dots(rings, first_step() + ME, step + 1)
    out = start_accumulate(unpack(packed, DTYPE), acquire(rings.v, step), out)
    pair_arrive(FREE_BARRIER + (ME + 1) % rings.q.full.shape[0])

    dots = warpgroup_mma_wait(1, deps=[dots])
    release(rings.k, step + 1)
    scores = _scores(dots, F, work, position, slope, block * dots.shape[1], MASK)
    weights = weights_of(scores, origin)
    out = warpgroup_mma_wait(0, deps=[out])
    release(rings.v, step)
    packed, added = pack(weights, DTYPE), partial_sums(weights)
    if any_in_warp(added > LARGEST_SUM):
        origin, decay = raise_origin(origin, scores, added, F.unit)
        weights = weights_of(scores, origin)
        packed, added = pack(weights, DTYPE), partial_sums(weights)
        out, sums = scale_rows(out, decay), scale_rows(sums, decay)
    return out, packed, origin, sums + added, step + 1


@gluon.jit
def _consumer(
    out_desc: tma.tensor_descriptor, Lse: gl.tensor, lse_stride: gl.tensor, Sinks: gl.tensor,
    staging: gl.shared_memory_descriptor, rings: Rings, schedule: Schedule, F: Features, ME: gl.constexpr,
) -> None:  # fmt: skip
    CONSUMERS: gl.constexpr = rings.q.full.shape[0]
    KEYS: gl.constexpr = rings.k.buffers.shape[3]
    DTYPE: gl.constexpr = rings.v.buffers.dtype
    if ME == CONSUMERS - 1:
        pair_arrive(FREE_BARRIER)
    tiles, turn, step = count_tiles(schedule, F.offsets_q), first_step(), first_step()
    tile = receive_tile(rings.mailbox, turn)
    while tile < tiles:
        work = work_of(tile, schedule, F, rings)
        row = work.row + 64 * ME
        position, slope = row + work.keys.length - work.queries.length, slope_of(F, work.batch, work.head) / F.unit

        wait_until_full(rings.q, turn * CONSUMERS + ME)
        wait_until_full(rings.k, step)
        dots = warpgroup_mma_wait(0, deps=[_start_dots(rings, first_step() + ME, step)])
        release(rings.k, step)
        scores = _scores(dots, F, work, position, slope, work.last_block * KEYS, True)
        origin = origin_at(gl.maximum(gl.max(scores, axis=1), lowest_score(F.unit)), F.unit)
        weights = weights_of(scores, origin)
        state = (zero_acc(rings.v.buffers.shape[4]), pack(weights, DTYPE), origin, partial_sums(weights), step)

        # Blocks from `whole_start` up to `whole_end` need no mask.
        whole_start, whole_end = work.first_block, work.last_block
        if F.right is not None:
            whole_end = gl.minimum(gl.maximum((position + F.right + 1) // KEYS, work.first_block), whole_end)
            for block in range(work.last_block - 1, whole_end - 1, -1):
                state = _key_block(state, rings, F, work, position, slope, block, ME, True)
        if F.left is not None:
            whole_start = gl.minimum(gl.cdiv(gl.maximum(position + 63 - F.left, work.key_start), KEYS), whole_end)
        elif F.key_start is not None:
            whole_start = gl.minimum(gl.cdiv(work.key_start, KEYS), whole_end)
        for block in range(whole_end - 1, whole_start - 1, -1):
            state = _key_block(state, rings, F, work, position, slope, block, ME, False)
        if F.left is not None or F.key_start is not None:
            for block in range(whole_start - 1, work.first_block - 1, -1):
                state = _key_block(state, rings, F, work, position, slope, block, ME, True)
        release(rings.q, turn * CONSUMERS + ME)

        out, packed, origin, sums, step = state
        top = origin.top
        out = start_accumulate(unpack(packed, DTYPE), acquire(rings.v, step), out)
        total = gl.convert_layout(gl.sum(sums, axis=1), top.type.layout)
        factor, lse = softmax_end(top, total, F.unit, None if Sinks is None else gl.load(Sinks + work.head))
        if F.offsets_q is None:
            lse_start = (work.batch * schedule.heads + work.head).to(gl.int64) * lse_stride
        else:
            lse_start = work.head.to(gl.int64) * lse_stride + (work.queries.end - work.queries.length)
        rows = row + gl.arange(0, 64, top.type.layout)
        gl.store(Lse + lse_start + rows, lse, mask=rows < gl.minimum(work.queries.length, lse_stride))
        turn += 1
        tile = receive_tile(rings.mailbox, turn)
        out = scale_rows(warpgroup_mma_wait(0, deps=[out]), factor)
        release(rings.v, step)
        write_block(out_desc, staging.index(ME), out, work.queries, work.head, row)
        step += 1
    tma.store_wait(0)


@gluon.jit(do_not_specialize=[*UNSPECIALISED, "lse_stride", "Sinks", "is_dealt"])
def forward_kernel(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    out_desc: tma.tensor_descriptor, Lse: gl.tensor, lse_stride: gl.tensor, Sinks: gl.tensor, plan: gl.tensor,
    batches: gl.tensor, heads: gl.tensor, blocks: gl.tensor, mixed_tiles: gl.tensor, is_dealt: gl.tensor,
    offsets_q: gl.tensor, offsets_k: gl.tensor, longest_q: gl.tensor, longest_k: gl.tensor, group: gl.tensor,
    unit: gl.tensor, left: gl.tensor, right: gl.tensor, key_start: gl.tensor, key_end: gl.tensor, cap_input: gl.tensor,
    slopes: gl.tensor, slopes_stride: gl.tensor, CONSUMERS: gl.constexpr, CHUNKS: gl.constexpr,
) -> None:  # fmt: skip
    F = Features(
        offsets_q, offsets_k, longest_q, longest_k, group, unit, left, right, key_start, key_end, cap_input, slopes,
        slopes_stride,
    )  # fmt: skip
    schedule = Schedule(plan, batches, heads, blocks, mixed_tiles)
    rings = Rings(
        new_ring(q_desc, CONSUMERS, 1, CHUNKS), new_ring(k_desc, 2, CONSUMERS, CHUNKS), new_ring(v_desc, 2, CONSUMERS),
        new_mailbox(CONSUMERS),
    )  # fmt: skip
    staging = new_blocks(out_desc, CONSUMERS)
    fence_async_shared()
    # The two lists give the warps and registers of every partition but the first, which gets what is left.
    if CONSUMERS == 2:
        gl.warp_specialize([
            (_consumer, (out_desc, Lse, lse_stride, Sinks, staging, rings, schedule, F, gl.constexpr(0))),
            (_consumer, (out_desc, Lse, lse_stride, Sinks, staging, rings, schedule, F, gl.constexpr(1))),
            (_producer, (q_desc, k_desc, v_desc, rings, schedule, is_dealt, F)),
        ], [4, 1], [232, 40])  # fmt: skip
    else:
        gl.warp_specialize([
            (_consumer, (out_desc, Lse, lse_stride, Sinks, staging, rings, schedule, F, gl.constexpr(0))),
            (_consumer, (out_desc, Lse, lse_stride, Sinks, staging, rings, schedule, F, gl.constexpr(1))),
            (_consumer, (out_desc, Lse, lse_stride, Sinks, staging, rings, schedule, F, gl.constexpr(2))),
            (_producer, (q_desc, k_desc, v_desc, rings, schedule, is_dealt, F)),
        ], [4, 4, 1], [160, 160, 32])  # fmt: skip


def forward(problem: Problem, tensors: Tensors, processors: int) -> Forward:
    q, k, v = aligned(tensors.q), aligned(tensors.k), aligned(tensors.v)
    shape, features, heads = shape_for(problem, processors), features_of(problem, tensors), problem.heads
    batch, rows = ((problem.batch,), problem.seq_q) if problem.call == "dense" else ((), problem.tokens_q)
    out = q.new_empty(size=(*batch, rows, heads, problem.dim_v))
    lse = q.new_empty(size=(*batch, heads, rows), dtype=torch.float32) if problem.needs_lse else None
    is_dealt, mixed_tiles = order_for(problem, shape, processors)
    plan, blocks = plan_tiles(q, tensors.cu_seqlens_q, problem.seq_q, shape.rows, is_dealt)
    launch(
        forward_kernel, (min(processors, blocks * heads),),
        describe(q, 64, shape.chunk_width), describe(k, shape.keys, shape.chunk_width),
        describe(v, shape.keys, shape.value_width), describe(out, 64, shape.staging_width),
        *(_NO_LSE if lse is None else (lse, rows)), tensors.sinks, plan, problem.batch, heads,
        ceil_div(problem.seq_q, shape.rows), mixed_tiles, is_dealt, *features, shape.consumers, shape.chunks,
        variant=(problem.dtype, shape, unused(features), problem.sinks),
    )  # fmt: skip
    return Forward(out, lse)
