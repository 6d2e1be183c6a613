"""dQ for head dims above 128. Tiles are the forward pass's: 128 queries, which visit their keys from last to first."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from ..common.scores import LOG2E
from .backward import FIRST, SECOND
from .chunks import await_sums, start_dots, start_sums, write_sums, zero_chunks
from .features import UNSPECIALISED, Features, Peaks, any_peaks, below_peaks, capped, slope_of
from .forward import Work, work_of
from .products import FREE_BARRIER, acc_layout, between, distances, pack, pair_arrive, pair_sync, row_numbers
from .rings import fill, first_step, new_blocks, new_ring, release, wait_until_full
from .schedule import Schedule, count_tiles, draw_tile, new_mailbox, receive_tile
from .workspace import first_block_of

KEYS = gl.constexpr(64)


class Rings(NamedTuple):
    q: Any  # a slot per consumer, like d_out
    k: Any
    v: Any
    d_out: Any
    mailbox: Any


class Queries(NamedTuple):
    """A consumer's 64."""

    lse: Any
    delta: Any
    position: Any  # of the first
    slope: Any
    peaks: Any
    has_peaks: Any


@gluon.jit
def _producer(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    d_out_desc: tma.tensor_descriptor, rings: Rings, schedule: Schedule, F: Features,
) -> None:  # fmt: skip
    turn, step = first_step(), first_step()
    tile = draw_tile(rings.mailbox, turn, schedule)
    while tile < count_tiles(schedule, F.offsets_q):
        work = work_of(tile, schedule, F, rings)
        kv_head = work.head // F.group
        for block in range(work.last_block, work.first_block - 1, -1):
            fill(rings.k, step, k_desc, work.keys, kv_head, block * KEYS)
            if block == work.last_block:
                for i in gl.static_range(2):
                    fill(rings.q, 2 * turn + i, q_desc, work.queries, work.head, work.row + 64 * i)
            fill(rings.v, step, v_desc, work.keys, kv_head, block * KEYS)
            if block == work.last_block:
                for i in gl.static_range(2):
                    fill(rings.d_out, 2 * turn + i, d_out_desc, work.queries, work.head, work.row + 64 * i)
            step += 1
        turn += 1
        tile = draw_tile(rings.mailbox, turn, schedule)


@gluon.jit
def _hide_keys(weights: gl.tensor, F: Features, centre: gl.tensor, start: gl.tensor, end: gl.tensor) -> gl.tensor:
    """`centre` is the column at which row 0 stands. Columns from `start` to `end` have real keys."""
    needs_mask = end < KEYS
    if F.key_start is not None:
        needs_mask |= start > 0
    if F.right is not None:
        needs_mask |= centre + F.right < KEYS - 1
    if F.left is not None:
        needs_mask |= centre + 63 > F.left
    if needs_mask:
        centres = centre + row_numbers(weights)
        ends = end if F.right is None else gl.minimum(centres + F.right + 1, end)
        if F.left is None:
            weights = between(weights, None if F.key_start is None else start, ends, 0.0)
        else:
            weights = between(weights, gl.maximum(centres - F.left, start), ends, 0.0)
    return weights


@gluon.jit
def _key_block(
    dq: gl.tuple, d_scores: gl.tensor, step: gl.tensor, rings: Rings, F: Features, work: Work, mine: Queries,
    key: gl.tensor, ME: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    """dS of one block of keys, together with dS @ K of the block before it, if `d_scores` has one."""
    pair_sync(FREE_BARRIER + ME)  # the consumers take turns on the tensor cores
    if d_scores is not None:
        dq = start_sums(d_scores, rings.k, step - 1, dq)
    dots = start_dots(rings.q, ME, rings.k, step)
    if d_scores is not None:
        dq = await_sums(dq, len(dq))
        release(rings.k, step - 1)
    d_weights = start_dots(rings.d_out, ME, rings.v, step)
    pair_arrive(FREE_BARRIER + 1 - ME)

    dots, slope = warpgroup_mma_wait(1, deps=[dots]), mine.slope
    if mine.peaks is not None and mine.has_peaks:
        dots, slope = below_peaks(dots, mine.peaks[:, None], F, slope, mine.position - key), 0.0
    scores = capped(dots, F)
    exponents = scores * (F.unit * LOG2E) - mine.lse[:, None]
    if F.slopes is not None:
        exponents -= slope * LOG2E * distances(scores, mine.position - key)
    weights = gl.exp2(exponents)
    if F.cap_input is not None:
        weights *= 1 - scores * scores
    weights = _hide_keys(weights, F, mine.position - key, work.key_start - key, work.key_end - key)

    d_weights = warpgroup_mma_wait(0, deps=[d_weights])
    release(rings.v, step)
    return dq, pack(weights * (d_weights - mine.delta[:, None]), rings.k.buffers.dtype)


@gluon.jit
def _consumer(
    dq_desc: tma.tensor_descriptor, Statistics: gl.tensor, q_blocks: gl.tensor, scale: gl.tensor,
    staging: gl.shared_memory_descriptor, rings: Rings, schedule: Schedule, F: Features, P: Peaks, ME: gl.constexpr,
    BORROWS: gl.constexpr,
) -> None:  # fmt: skip
    if ME == SECOND:
        pair_arrive(FREE_BARRIER)
    turn, step = first_step(), first_step()
    tile = receive_tile(rings.mailbox, turn)
    while tile < count_tiles(schedule, F.offsets_q):
        work = work_of(tile, schedule, F, rings)
        row, own = work.row + 64 * ME, 2 * turn + ME
        rows = row + gl.arange(0, 64, gl.SliceLayout(1, acc_layout(KEYS)))
        at = (work.head * q_blocks + first_block_of(F.offsets_q, work.batch, F.longest_q, 64)) * 64 + rows
        lse = gl.load(Statistics + at, mask=rows < work.queries.length, other=0.0)
        delta = gl.load(Statistics + schedule.heads * q_blocks * 64 + at, mask=rows < work.queries.length, other=0.0)
        wait_until_full(rings.q, own)
        wait_until_full(rings.d_out, own)
        position = row + work.keys.length - work.queries.length
        peaks = None if P.pointer is None else gl.load(P.pointer + at, mask=rows < work.queries.length, other=0.0)
        mine = Queries(lse, delta, position, slope_of(F, work.batch, work.head), peaks, P.exist)

        dq, d_scores = _key_block(zero_chunks(rings.k), None, step, rings, F, work, mine, work.last_block * KEYS, ME)
        for block in range(work.last_block - 1, work.first_block - 1, -1):
            step += 1
            dq, d_scores = _key_block(dq, d_scores, step, rings, F, work, mine, block * KEYS, ME)
        dq = start_sums(d_scores, rings.k, step, dq)
        release(rings.q, own)
        if not BORROWS:
            release(rings.d_out, own)
        dq = await_sums(dq, 0)
        release(rings.k, step)

        write_sums(dq_desc, staging.index(ME), dq, scale, work.queries, work.head, row)
        if BORROWS:
            tma.store_wait(0)
            release(rings.d_out, own)
        step += 1
        turn += 1
        tile = receive_tile(rings.mailbox, turn)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=[*UNSPECIALISED, "q_blocks"])
def wide_queries_kernel(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    d_out_desc: tma.tensor_descriptor, dq_desc: tma.tensor_descriptor, Statistics: gl.tensor, peaks: gl.tensor,
    has_peaks: gl.tensor, q_blocks: gl.tensor,
    scale: gl.tensor, plan: gl.tensor, batches: gl.tensor, heads: gl.tensor, blocks: gl.tensor, mixed_tiles: gl.tensor,
    offsets_q: gl.tensor, offsets_k: gl.tensor, longest_q: gl.tensor, longest_k: gl.tensor, group: gl.tensor,
    unit: gl.tensor, left: gl.tensor, right: gl.tensor, key_start: gl.tensor, key_end: gl.tensor, cap_input: gl.tensor,
    slopes: gl.tensor, slopes_stride: gl.tensor, CHUNKS: gl.constexpr,
) -> None:  # fmt: skip
    # At 256 the operands fill shared memory even with short rings, so dQ leaves through the buffer of dO.
    BORROWS: gl.constexpr = v_desc.block_shape[-1] == 256
    F = Features(
        offsets_q, offsets_k, longest_q, longest_k, group, unit, left, right, key_start, key_end, cap_input, slopes,
        slopes_stride,
    )  # fmt: skip
    schedule, P = Schedule(plan, batches, heads, blocks, mixed_tiles), Peaks(peaks, any_peaks(has_peaks))
    rings = Rings(
        new_ring(q_desc, 2, 1, CHUNKS), new_ring(k_desc, 2 if BORROWS else 3, 2, CHUNKS),
        new_ring(v_desc, 1 if BORROWS else 3, 2), new_ring(d_out_desc, 2, 1), new_mailbox(2),
    )  # fmt: skip
    staging = rings.d_out.buffers if BORROWS else new_blocks(dq_desc, 2)
    fence_async_shared()
    gl.warp_specialize([
        (_consumer, (dq_desc, Statistics, q_blocks, scale, staging, rings, schedule, F, P, FIRST, BORROWS)),
        (_consumer, (dq_desc, Statistics, q_blocks, scale, staging, rings, schedule, F, P, SECOND, BORROWS)),
        (_producer, (q_desc, k_desc, v_desc, d_out_desc, rings, schedule, F)),
    ], [4, 1], [240, 24])  # fmt: skip
