"""The backward pass for head dims up to 128: one kernel, five matrix products a block.

A tile is 128 keys of one head, 64 per consumer warpgroup. dK and dV stay in registers while the tile visits every
block of queries, of every head in the group, that sees those keys. Scores are (keys, queries), so P and dS feed dV and
dK straight from registers.

dQ is summed in float32 by TMA reductions, in whatever order the tiles arrive. A deterministic call fixes that order:
two more warps do the reductions, and each waits until the tile of the preceding keys has added to the same piece.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from attnhub.plugin import Forward, Gradients, Problem, Tensors

from ..common.launch import allocate, ceil_div, launch
from ..common.scores import LOG2E
from ..common.visibility import NOWHERE, live_keys
from .compat import Descriptor, tma_add, tma_load, view_as_block
from .descriptors import Place, describe, place_of
from .features import UNSPECIALISED, Features, Peaks, any_peaks, below_peaks, capped, features_of, slope_of, unused
from .products import (
    FREE_BARRIER,
    acc_layout,
    between,
    distances,
    execute,
    fresh,
    pair_sync,
    row_numbers,
    start_accumulate,
    start_product,
    zero_acc,
)
from .rings import (
    Ring,
    acquire,
    as_matrix,
    fill,
    first_step,
    new_ring,
    peek,
    publish,
    release,
    ring_of,
    slot_of,
    wait_until_free,
    wait_until_full,
    write_block,
)
from .schedule import Schedule, count_tiles, draw_tile, locate_tile, new_mailbox, plan_tiles, receive_tile
from .workspace import finish, first_block_of, prepare, sum_copies

KEYS = gl.constexpr(128)
FIRST, SECOND = gl.constexpr(0), gl.constexpr(1)  # the consumers
# Tiles of one head must start a few microseconds apart, or each would wait for the one before it.
ORDERED_BAND = gl.constexpr(4)

_L2_SHARE = 16 * 2**20
_TRIANGLE_WIDTH = 384  # of all the heads that a tile visits
STATISTICS_LAYOUT = gl.NVMMASharedLayout(0, 32, rank=1)
_SUMS_LAYOUT = gl.NVMMASharedLayout(128, 32)


class Shared(NamedTuple):
    q: Any
    k: Any
    v: Any
    d_out: Any
    mailbox: Any
    lse: Any
    delta: Any
    d_scores: Any


class Work(NamedTuple):
    batch: Any
    kv_head: Any  # counting each copy of a key head, see `heads_per_tile`
    queries: Any
    keys: Any
    key: Any
    first_block: Any
    end_block: Any
    base_block: Any  # the sequence's first in the workspace


@gluon.jit
def _block_range(
    F: Features, queries: Place, keys: Place, key: gl.tensor, QUERIES: gl.constexpr
) -> tuple[gl.tensor, ...]:
    """The blocks of queries that see the tile at `key`: at least one, which keeps every partition in step."""
    centre, first, end = key + queries.length - keys.length, gl.to_tensor(0), queries.length
    if F.right is not None:
        first = gl.maximum(centre - F.right, 0) // QUERIES
    if F.left is not None:
        end = gl.minimum(centre + KEYS + F.left, end)
    return first, gl.maximum(gl.cdiv(end, QUERIES), first + 1)


@gluon.jit
def work_of(tile: gl.tensor, schedule: Schedule, F: Features, QUERIES: gl.constexpr, ORDERED: gl.constexpr) -> Work:
    batch, kv_head, rank, _ = locate_tile(schedule, F.offsets_k, tile, ORDERED_BAND if ORDERED else 1)
    queries, keys = place_of(F.offsets_q, batch, F.longest_q), place_of(F.offsets_k, batch, F.longest_k)
    first, end = _block_range(F, queries, keys, rank * KEYS, QUERIES)
    if F.right is not None and F.offsets_q is not None:  # a sequence may have keys and no queries
        first, end = gl.where(queries.length > 0, first, 0), gl.where(queries.length > 0, end, 1)
    if not ORDERED and (F.key_start is not None or F.key_end is not None):
        key_start, key_end = live_keys(F, batch, keys.length)
        end = gl.where((rank * KEYS + KEYS > key_start) & (rank * KEYS < key_end), end, first + 1)
    base_block = first_block_of(F.offsets_q, batch, F.longest_q, QUERIES)
    return Work(batch, kv_head, queries, keys, rank * KEYS, first, end, base_block)


@gluon.jit
def first_visit(work: Work, F: Features, ORDERED: gl.constexpr) -> tuple[gl.tensor, ...]:
    """(head, block, number of visits)."""
    visits = F.group * (work.end_block - work.first_block)
    return work.kv_head * F.group, work.end_block - 1 if ORDERED else work.first_block, visits


@gluon.jit
def next_visit(
    head: gl.tensor, block: gl.tensor, work: Work, F: Features, ORDERED: gl.constexpr
) -> tuple[gl.tensor, ...]:
    if ORDERED:  # from the last block down, all heads at each: then neighbouring tiles visit pieces in one order
        wraps = head + 1 == (work.kv_head + 1) * F.group
        head, block = gl.where(wraps, head + 1 - F.group, head + 1), block - wraps.to(gl.int32)
    else:  # head after head, which keeps more of dQ in L2
        wraps = block + 1 == work.end_block
        head, block = head + wraps.to(gl.int32), gl.where(wraps, work.first_block, block + 1)
    return head, block


@gluon.jit
def _producer(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    d_out_desc: tma.tensor_descriptor, statistics_desc: tma.tensor_descriptor, blocks: gl.tensor, copies: gl.tensor,
    sh: Shared,
    schedule: Schedule, F: Features, ORDERED: gl.constexpr,
) -> None:  # fmt: skip
    QUERIES: gl.constexpr = q_desc.block_shape[2]
    turn, step = first_step(), first_step()
    tile = draw_tile(sh.mailbox, turn, schedule)
    while tile < count_tiles(schedule, F.offsets_k):
        work = work_of(tile, schedule, F, QUERIES, ORDERED)
        head, block, visits = first_visit(work, F, ORDERED)
        for visit in range(visits):
            fill(sh.q, step, q_desc, work.queries, head, block * QUERIES, 2 * statistics_desc.block_type.nbytes)
            slot = slot_of(sh.q, step)  # the LSE and delta share Q's barriers
            at = (head * blocks + work.base_block + block) * QUERIES
            tma_load(statistics_desc, [at], sh.q.full.index(slot), sh.lse.index(slot))
            tma_load(statistics_desc, [at + statistics_desc.shape[0] // 2], sh.q.full.index(slot), sh.delta.index(slot))
            if visit == 0:  # after Q, whose slot is free sooner
                fill(sh.k, turn, k_desc, work.keys, work.kv_head // copies, work.key)
                fill(sh.v, turn, v_desc, work.keys, work.kv_head // copies, work.key)
            fill(sh.d_out, step, d_out_desc, work.queries, head, block * QUERIES)
            head, block = next_visit(head, block, work, F, ORDERED)
            step += 1
        turn += 1
        tile = draw_tile(sh.mailbox, turn, schedule)


@gluon.jit
def _dq_writer(
    sums_desc: tma.tensor_descriptor, Turns: gl.tensor, blocks: gl.tensor, staging: Ring, sh: Shared,
    schedule: Schedule, F: Features, ME: gl.constexpr,
) -> None:  # fmt: skip
    """`Turns` holds, for each piece of dQ, the first key that has yet to add to it."""
    QUERIES: gl.constexpr = sh.d_scores.shape[2]
    turn, step = first_step(), first_step()
    tile = receive_tile(sh.mailbox, turn, 1)
    while tile < count_tiles(schedule, F.offsets_k):
        work = work_of(tile, schedule, F, QUERIES, True)
        head, block, visits = first_visit(work, F, True)
        shared_end = gl.where(work.key > 0, _block_range(F, work.queries, work.keys, work.key - KEYS, QUERIES)[1], 0)
        for _ in range(visits):
            piece = (head * blocks + work.base_block + block) * 2 + ME
            if block < shared_end:
                while gl.atomic_add(Turns + piece, 0, sem="acquire") < work.key:
                    pass
            wait_until_full(staging, step)
            execute("fence.proxy.async.global;")
            tma_add(sums_desc, [piece * staging.buffers.shape[0], 0], staging.buffers)
            tma.store_wait(0)
            release(staging, step)
            execute("cp.async.bulk.wait_group 0; fence.proxy.async.global;")  # store_wait covers only the reading
            gl.atomic_max(Turns + piece, work.key + KEYS, sem="release")
            head, block = next_visit(head, block, work, F, True)
            step += 1
        turn += 1
        tile = receive_tile(sh.mailbox, turn, 1)


@gluon.jit
def _peek_again(ring: Ring, turn: gl.tensor) -> gl.shared_memory_descriptor:
    """Like peek, but the address looks new each time. Otherwise 24 matrix descriptors are hoisted, and spill."""
    return as_matrix(ring.buffers.index(fresh(slot_of(ring, turn))))


@gluon.jit
def hide_queries(
    weights: gl.tensor, F: Features, centre: gl.tensor, first_live: gl.tensor, end_live: gl.tensor
) -> gl.tensor:
    """`centre` is the column whose query stands at row 0's key. Rows from `first_live` to `end_live` have real keys."""
    needs_mask = (first_live > 0) | (end_live < 64)
    if F.right is not None:
        needs_mask |= centre + 63 > F.right
    if F.left is not None:
        needs_mask |= centre + F.left < weights.shape[1] - 1
    if needs_mask:
        rows = row_numbers(weights)
        # Without a band the mask is the same for every block, and would be kept in a predicate a score.
        is_live = (rows >= first_live) & (rows < fresh(end_live))
        if F.left is None and F.right is None:
            weights = gl.where(is_live, weights, 0.0)
        else:
            starts = gl.where(is_live, 0 if F.right is None else centre + rows - F.right, NOWHERE)
            weights = between(weights, starts, None if F.left is None else centre + rows + F.left + 1, 0.0)
    return weights


@gluon.jit
def _stage_dq(staging: gl.shared_memory_descriptor, dq: gl.tensor) -> None:
    """Store a 64 x 64 piece in register order: 16-byte stores with no bank conflicts."""
    staging.store(dq.reshape([4, 2, 8, 8, 4, 2]).permute([3, 0, 2, 4, 1, 5]).reshape(staging.shape))
    fence_async_shared()


@gluon.jit
def _consumer(
    dk_desc: tma.tensor_descriptor, dv_desc: tma.tensor_descriptor, sums_desc: tma.tensor_descriptor, blocks: gl.tensor,
    scale: gl.tensor, staging: Ring, sh: Shared, schedule: Schedule, F: Features, P: Peaks, ME: gl.constexpr,
    ORDERED: gl.constexpr,
) -> None:  # fmt: skip
    WIDTH: gl.constexpr = dk_desc.block_shape[3]
    QUERIES: gl.constexpr = sh.d_scores.shape[2]
    PER_QUERY: gl.constexpr = gl.SliceLayout(0, acc_layout(QUERIES))
    turn, step = first_step(), first_step()
    tile = receive_tile(sh.mailbox, turn)
    while tile < count_tiles(schedule, F.offsets_k):
        work = work_of(tile, schedule, F, QUERIES, ORDERED)
        key = work.key + 64 * ME
        key_start, key_end = live_keys(F, work.batch, work.keys.length)
        centre = key + work.queries.length - work.keys.length
        head, block, visits = first_visit(work, F, ORDERED)
        dk, dv = zero_acc(WIDTH), zero_acc(WIDTH)
        dots = start_product(acquire(sh.k, turn).slice(64 * ME, 64), acquire(sh.q, step).permute([1, 0]))
        dots = warpgroup_mma_wait(0, deps=[dots])
        wait_until_full(sh.v, turn)

        # Each stretch of elementwise work below runs beside one of this warpgroup's own products.
        for remaining in range(visits, 0, -1):
            slope = slope_of(F, work.batch, head)
            if P.pointer is not None and P.exist:
                first = fresh((head * blocks + work.base_block + block) * QUERIES)
                peaks = gl.load(P.pointer + first + gl.arange(0, QUERIES, PER_QUERY))
                dots, slope = below_peaks(dots, peaks[None, :], F, slope, centre - block * QUERIES), 0.0
            k, v = _peek_again(sh.k, turn), _peek_again(sh.v, turn)
            d_out = acquire(sh.d_out, step)
            d_weights = start_product(v.slice(64 * ME, 64), d_out.permute([1, 0]))
            scores = capped(dots, F)
            exponents = scores * (F.unit * LOG2E) - sh.lse.index(slot_of(sh.q, step)).load(PER_QUERY)[None, :]
            if F.slopes is not None:
                exponents -= slope * LOG2E * distances(scores, centre - block * QUERIES)
            first_live = 0 if F.key_start is None else key_start - key
            weights = hide_queries(gl.exp2(exponents), F, centre - block * QUERIES, first_live, key_end - key)

            dv = start_accumulate(weights.to(d_out.dtype), d_out, dv)
            if F.cap_input is not None:
                weights *= 1 - scores * scores
            d_weights = warpgroup_mma_wait(1, deps=[d_weights])
            delta = sh.delta.index(slot_of(sh.q, step)).load(PER_QUERY)
            d_scores = (weights * (d_weights - delta[None, :])).to(d_out.dtype)
            both = sh.d_scores.index((step & 1).to(gl.int32))  # two buffers, so one barrier a block is enough
            both.slice(64 * ME, 64).store(d_scores)

            dk = start_accumulate(d_scores, peek(sh.q, step), dk)
            fence_async_shared()
            pair_sync(FREE_BARRIER)
            if WIDTH == 128:
                dq = start_product(both.permute([1, 0]), k.slice(64 * ME, 64, dim=1))
            else:
                dq = start_product(both.slice(64 * ME, 64, dim=1).permute([1, 0]), k)
            dv, dk = warpgroup_mma_wait(1, deps=[dv, dk])
            release(sh.d_out, step)
            release(sh.q, step)

            # The dots of the next block. After the last one this multiplies stale data, which nobody reads.
            dots = start_product(k.slice(64 * ME, 64), acquire(sh.q, step + 1, remaining > 1).permute([1, 0]))
            dq = warpgroup_mma_wait(1, deps=[dq])
            tma.store_wait(0)
            if ORDERED:
                wait_until_free(staging, step)
                _stage_dq(staging.buffers, dq)
                publish(staging, step)
            else:
                _stage_dq(staging.buffers, dq)
                piece = (head * blocks + work.base_block + block) * 2 + ME
                tma_add(sums_desc, [piece * staging.buffers.shape[0], 0], staging.buffers)
            dots = warpgroup_mma_wait(0, deps=[dots])  # left running into the next iteration, ptxas serialises all
            head, block = next_visit(head, block, work, F, ORDERED)
            step += 1

        release(sh.v, turn)
        release(sh.k, turn)
        if ORDERED:
            wait_until_free(staging, step)
        write_block(dv_desc, view_as_block(staging.buffers, dv_desc), dv, work.keys, work.kv_head, key)
        write_block(dk_desc, view_as_block(staging.buffers, dk_desc), dk * scale, work.keys, work.kv_head, key)
        turn += 1
        tile = receive_tile(sh.mailbox, turn)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=[*UNSPECIALISED, "q_blocks", "copies"])
def backward_kernel(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    d_out_desc: tma.tensor_descriptor, statistics_desc: tma.tensor_descriptor, dk_desc: tma.tensor_descriptor,
    dv_desc: tma.tensor_descriptor, sums_desc: tma.tensor_descriptor, Turns: gl.tensor, peaks: gl.tensor,
    has_peaks: gl.tensor, q_blocks: gl.tensor, copies: gl.tensor, scale: gl.tensor,
    plan: gl.tensor, batches: gl.tensor, heads: gl.tensor, blocks: gl.tensor, mixed_tiles: gl.tensor,
    offsets_q: gl.tensor, offsets_k: gl.tensor, longest_q: gl.tensor, longest_k: gl.tensor, group: gl.tensor,
    unit: gl.tensor, left: gl.tensor, right: gl.tensor, key_start: gl.tensor, key_end: gl.tensor, cap_input: gl.tensor,
    slopes: gl.tensor, slopes_stride: gl.tensor,
) -> None:  # fmt: skip
    QUERIES: gl.constexpr = q_desc.block_shape[2]
    ORDERED: gl.constexpr = Turns is not None
    F = Features(
        offsets_q, offsets_k, longest_q, longest_k, group, unit, left, right, key_start, key_end, cap_input, slopes,
        slopes_stride,
    )  # fmt: skip
    schedule, P = Schedule(plan, batches, heads, blocks, mixed_tiles), Peaks(peaks, any_peaks(has_peaks))
    sh = Shared(
        new_ring(q_desc, 2, 2), new_ring(k_desc, 1, 2), new_ring(v_desc, 1, 2), new_ring(d_out_desc, 2, 2),
        new_mailbox(4 if ORDERED else 2),
        gl.allocate_shared_memory(gl.float32, [2, QUERIES], statistics_desc.layout),
        gl.allocate_shared_memory(gl.float32, [2, QUERIES], statistics_desc.layout),
        gl.allocate_shared_memory(q_desc.dtype, [2, KEYS, QUERIES], gl.NVMMASharedLayout(128, 16)),
    )  # fmt: skip
    piece0 = gl.allocate_shared_memory(gl.float32, sums_desc.block_shape, sums_desc.layout)
    piece1 = gl.allocate_shared_memory(gl.float32, sums_desc.block_shape, sums_desc.layout)
    if ORDERED:
        staging0, staging1 = ring_of(piece0, 1, 1), ring_of(piece1, 1, 1)
    else:  # nothing would wait on their barriers
        staging0, staging1 = Ring(piece0, None, None), Ring(piece1, None, None)
    fence_async_shared()
    if ORDERED:
        gl.warp_specialize([
            (_consumer, (dk_desc, dv_desc, sums_desc, q_blocks, scale, staging0, sh, schedule, F, P, FIRST, ORDERED)),
            (_consumer, (dk_desc, dv_desc, sums_desc, q_blocks, scale, staging1, sh, schedule, F, P, SECOND, ORDERED)),
            (_producer, (q_desc, k_desc, v_desc, d_out_desc, statistics_desc, q_blocks, copies, sh, schedule, F,
                         ORDERED)),
            (_dq_writer, (sums_desc, Turns, q_blocks, staging0, sh, schedule, F, FIRST)),
            (_dq_writer, (sums_desc, Turns, q_blocks, staging1, sh, schedule, F, SECOND)),
        ], [4, 1, 1, 1], [240, 24, 24, 24])  # fmt: skip
    else:
        gl.warp_specialize([
            (_consumer, (dk_desc, dv_desc, sums_desc, q_blocks, scale, staging0, sh, schedule, F, P, FIRST, ORDERED)),
            (_consumer, (dk_desc, dv_desc, sums_desc, q_blocks, scale, staging1, sh, schedule, F, P, SECOND, ORDERED)),
            (_producer, (q_desc, k_desc, v_desc, d_out_desc, statistics_desc, q_blocks, copies, sh, schedule, F,
                         ORDERED)),
        ], [4, 1], [240, 24])  # fmt: skip


def heads_per_tile(problem: Problem, width: int, processors: int) -> int:
    """How many query heads of a group one tile visits. If not all, each part gets its own dK and dV, summed afterwards.

    That costs a pass over memory. It pays when Q, dO and dQ of the whole group overflow L2, or tiles are too few.
    """
    group, tiles = problem.heads // problem.kv_heads, ceil_div(problem.tokens_k, KEYS.value) * problem.heads
    queries = problem.seq_q if problem.left is None else min(problem.seq_q, problem.left + processors * KEYS.value // 8)
    fitting = [
        members
        for members in range(group, 1, -1)
        if group % members == 0 and members * queries * width * 8 <= _L2_SHARE and tiles >= 2 * processors * members
    ]
    # On a causal triangle, tiles go through the heads at different paces, so several groups are in L2 at once.
    if problem.right is not None and 2 * min(problem.seq_q, problem.left or problem.seq_q) > problem.seq_k:
        narrow = [members for members in fitting if members * width <= _TRIANGLE_WIDTH]
        # Ordered tiles of a single head are so short that they mostly wait for each other.
        fitting = narrow or (fitting[-1:] if problem.deterministic else [])
    return fitting[0] if fitting else 1


def backward(
    problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None, processors: int
) -> Gradients:
    q, k, v = tensors[:3]
    # Either way each consumer computes a 64 x 64 piece of a block's dQ.
    queries, width = (128, 64) if max(problem.dim, problem.dim_v) <= 64 else (64, 128)
    workspace, d_sinks = prepare(problem, tensors, saved, d_out, d_lse, queries, width)
    statistics, sums = workspace.statistics, workspace.dq_sums
    turns = None
    if problem.deterministic:
        turns = allocate(q, (problem.heads, workspace.blocks, 2), torch.int32, zeroed=True)
    members, keys = heads_per_tile(problem, width, processors), KEYS.value
    heads, features = problem.heads // members, features_of(problem, tensors)._replace(group=members)
    plan, blocks = plan_tiles(k, tensors.cu_seqlens_k, problem.seq_k, keys)
    dk, dv = (allocate(x, (*x.shape[:-2], heads, x.shape[-1])) for x in (k, v))
    launch(
        backward_kernel, (min(processors, blocks * heads),),
        describe(q, queries, width), describe(k, keys, width), describe(v, keys, width),
        describe(d_out, queries, width),
        Descriptor(statistics, statistics.shape, [1], [queries], STATISTICS_LAYOUT),
        describe(dk, 64, width), describe(dv, 64, width),
        Descriptor(sums, sums.shape, [32, 1], [128, 32], _SUMS_LAYOUT), turns, workspace.peaks, workspace.has_peaks,
        workspace.blocks, heads // problem.kv_heads, problem.scale, plan, problem.batch, heads,
        ceil_div(problem.seq_k, keys), 1 if problem.right is None else processors, *features,
        variant=(problem.dtype, width, unused(features), problem.deterministic, workspace.peaks is None),
    )  # fmt: skip
    if heads > problem.kv_heads:
        dk, dv = (sum_copies(x, problem.kv_heads) for x in (dk, dv))
    return Gradients(finish(problem, tensors, workspace), dk, dv, sinks=d_sinks)
