"""dK, dV or both, for head dims above 128. Tiles are the narrow backward pass's: 128 keys, which visit their queries.

Scores are (keys, queries). A visit leaves its last product to the next one, where it runs beside other work.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from ..common.scores import LOG2E
from ..common.visibility import live_keys
from .backward import FIRST, SECOND, first_visit, hide_queries, next_visit, work_of
from .chunks import await_sums, start_dots, start_sums, write_sums, zero_chunks
from .compat import tma_load
from .features import UNSPECIALISED, Features, Peaks, any_peaks, below_peaks, capped, slope_of
from .products import FREE_BARRIER, acc_layout, distances, fresh, pack, pair_arrive, pair_sync
from .rings import fill, first_step, new_blocks, new_ring, release, slot_of, wait_until_full
from .schedule import Schedule, count_tiles, draw_tile, new_mailbox, receive_tile

QUERIES = gl.constexpr(64)
DK, DV, BOTH = gl.constexpr(1), gl.constexpr(2), gl.constexpr(3)  # what a launch computes


class Shared(NamedTuple):
    q: Any
    k: Any  # a slot per consumer, like v
    v: Any
    d_out: Any
    mailbox: Any
    lse: Any  # under Q's barriers, like delta
    delta: Any


class Keys(NamedTuple):
    """A consumer's 64."""

    batch: Any
    centre: Any  # the query that stands at the first
    first_live: Any
    end_live: Any
    peaks: Any
    has_peaks: Any
    q_blocks: Any  # of each head in the workspace
    base_block: Any


@gluon.jit
def _producer(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    d_out_desc: tma.tensor_descriptor, statistics_desc: tma.tensor_descriptor, q_blocks: gl.tensor, copies: gl.tensor,
    sh: Shared, schedule: Schedule, F: Features, WANTED: gl.constexpr,
) -> None:  # fmt: skip
    turn, step = first_step(), first_step()
    tile = draw_tile(sh.mailbox, turn, schedule)
    while tile < count_tiles(schedule, F.offsets_k):
        work = work_of(tile, schedule, F, QUERIES, False)
        head, block, visits = first_visit(work, F, False)
        for visit in range(visits):
            fill(sh.q, step, q_desc, work.queries, head, block * QUERIES, 2 * statistics_desc.block_type.nbytes)
            slot, at = slot_of(sh.q, step), (head * q_blocks + work.base_block + block) * QUERIES
            tma_load(statistics_desc, [at], sh.q.full.index(slot), sh.lse.index(slot))
            tma_load(statistics_desc, [at + statistics_desc.shape[0] // 2], sh.q.full.index(slot), sh.delta.index(slot))
            if visit == 0:
                for i in gl.static_range(2):
                    fill(sh.k, 2 * turn + i, k_desc, work.keys, work.kv_head // copies, work.key + 64 * i)
            fill(sh.d_out, step, d_out_desc, work.queries, head, block * QUERIES)
            if WANTED != DV and visit == 0:
                for i in gl.static_range(2):
                    fill(sh.v, 2 * turn + i, v_desc, work.keys, work.kv_head // copies, work.key + 64 * i)
            head, block = next_visit(head, block, work, F, False)
            step += 1
        turn += 1
        tile = draw_tile(sh.mailbox, turn, schedule)


@gluon.jit
def _per_query(statistic: gl.shared_memory_descriptor, sh: Shared, step: gl.tensor) -> gl.tensor:
    return statistic.index(slot_of(sh.q, step)).load(gl.SliceLayout(0, acc_layout(QUERIES)))[None, :]


@gluon.jit
def _weights(
    dots: gl.tensor, step: gl.tensor, sh: Shared, F: Features, mine: Keys, head: gl.tensor, block: gl.tensor,
    WANTED: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """P. For dK it comes multiplied by the softcap's derivative."""
    slope, centre = slope_of(F, mine.batch, head), mine.centre - block * QUERIES
    if mine.peaks is not None and mine.has_peaks:
        first = fresh((head * mine.q_blocks + mine.base_block + block) * QUERIES)
        peaks = gl.load(mine.peaks + first + gl.arange(0, QUERIES, gl.SliceLayout(0, acc_layout(QUERIES))))
        dots, slope = below_peaks(dots, peaks[None, :], F, slope, centre), 0.0
    scores = capped(dots, F)
    exponents = scores * (F.unit * LOG2E) - _per_query(sh.lse, sh, step)
    if F.slopes is not None:
        exponents -= slope * LOG2E * distances(scores, centre)
    weights = gl.exp2(exponents)
    if F.cap_input is not None and WANTED != DV:
        gl.static_assert(WANTED == DK)
        weights *= 1 - scores * scores
    return hide_queries(weights, F, centre, mine.first_live, mine.end_live)


@gluon.constexpr_function
def _widen_asm(dtype: gl.dtype) -> str:
    if dtype.is_bf16():
        return "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    return "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"


@gluon.jit
def _widen(packed: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """The float32 values of what `pack` gave. Impure, so that they take no registers before they are needed."""
    return gl.inline_asm_elementwise(_widen_asm(dtype), "=r,=r,r,r", [packed], gl.float32, is_pure=False, pack=2)


@gluon.jit
def _visit_for_dk(
    dk: gl.tuple, d_scores: gl.tensor, step: gl.tensor, sh: Shared, F: Features, mine: Keys, head: gl.tensor,
    block: gl.tensor, ME: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    pair_sync(FREE_BARRIER + ME)  # the consumers take turns on the tensor cores
    if d_scores is not None:  # first, because the next load waits for this slot
        dk = start_sums(d_scores, sh.q, step - 1, dk)
    dots = start_dots(sh.k, ME, sh.q, step)
    if d_scores is not None:
        dk = await_sums(dk, len(dk))
        release(sh.q, step - 1)
    d_weights = start_dots(sh.v, ME, sh.d_out, step)
    pair_arrive(FREE_BARRIER + 1 - ME)

    weights = _weights(warpgroup_mma_wait(1, deps=[dots]), step, sh, F, mine, head, block, DK)
    d_weights = warpgroup_mma_wait(0, deps=[d_weights])
    release(sh.d_out, step)
    return dk, pack(weights * (d_weights - _per_query(sh.delta, sh, step)), sh.q.buffers.dtype)


@gluon.jit
def _visit_for_dv(
    dv: gl.tuple, last_weights: gl.tensor, step: gl.tensor, sh: Shared, F: Features, mine: Keys, head: gl.tensor,
    block: gl.tensor, ME: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    pair_sync(FREE_BARRIER + ME)
    dots = start_dots(sh.k, ME, sh.q, step)
    if last_weights is not None:
        wait_until_full(sh.d_out, step - 1)
        dv = start_sums(last_weights, sh.d_out, step - 1, dv)
    pair_arrive(FREE_BARRIER + 1 - ME)

    dots = warpgroup_mma_wait(0 if last_weights is None else 1, deps=[dots])
    weights = _weights(dots, step, sh, F, mine, head, block, DV)
    release(sh.q, step)
    if last_weights is not None:
        dv = await_sums(dv, 0)
        release(sh.d_out, step - 1)
    return dv, pack(weights, sh.q.buffers.dtype)


@gluon.jit
def _visit_for_both(
    dk: gl.tuple, dv: gl.tuple, d_scores: gl.tensor, step: gl.tensor, sh: Shared, F: Features, mine: Keys,
    head: gl.tensor, block: gl.tensor, ME: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    """Products can use 208 registers: dK, dV, one block in float32 and one packed. So dS starts from the rounded P."""
    DTYPE: gl.constexpr = sh.q.buffers.dtype
    pair_sync(FREE_BARRIER + ME)
    dots = start_dots(sh.k, ME, sh.q, step)
    if d_scores is not None:
        dk = start_sums(d_scores, sh.q, step - 1, dk)
    pair_arrive(FREE_BARRIER + 1 - ME)

    dots = warpgroup_mma_wait(0 if d_scores is None else len(dk), deps=[dots])
    weights = _weights(dots, step, sh, F, mine, head, block, BOTH)
    if d_scores is not None:
        dk = await_sums(dk, 0)
        release(sh.q, step - 1)
    wait_until_full(sh.d_out, step)
    rounded = pack(weights, DTYPE)

    pair_sync(FREE_BARRIER + ME)
    d_weights = start_dots(sh.v, ME, sh.d_out, step)
    dv = start_sums(rounded, sh.d_out, step, dv)
    pair_arrive(FREE_BARRIER + 1 - ME)

    d_weights = warpgroup_mma_wait(1, deps=[d_weights]) - _per_query(sh.delta, sh, step)
    dv = await_sums(dv, 0)
    release(sh.d_out, step)
    wait_until_full(sh.q, step)  # never blocks; without its branch ptxas widens P early, and serialises every product
    return dk, dv, pack(_widen(rounded, DTYPE) * d_weights, DTYPE)


@gluon.jit
def _visit(
    dk: gl.tuple, dv: gl.tuple, left_over: gl.tensor, step: gl.tensor, sh: Shared, F: Features, mine: Keys,
    head: gl.tensor, block: gl.tensor, ME: gl.constexpr, WANTED: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    """`left_over` is the packed operand of the product that the last visit left, or None on a tile's first."""
    if WANTED == DK:
        dk, packed = _visit_for_dk(dk, left_over, step, sh, F, mine, head, block, ME)
    elif WANTED == DV:
        dv, packed = _visit_for_dv(dv, left_over, step, sh, F, mine, head, block, ME)
    else:
        dk, dv, packed = _visit_for_both(dk, dv, left_over, step, sh, F, mine, head, block, ME)
    return dk, dv, packed


@gluon.jit
def _consumer(
    dk_desc: tma.tensor_descriptor, dv_desc: tma.tensor_descriptor, scale: gl.tensor, q_blocks: gl.tensor,
    staging: gl.shared_memory_descriptor, sh: Shared, schedule: Schedule, F: Features, P: Peaks, ME: gl.constexpr,
    WANTED: gl.constexpr, BORROWS: gl.constexpr,
) -> None:  # fmt: skip
    if ME == SECOND:
        pair_arrive(FREE_BARRIER)
    turn, step = first_step(), first_step()
    tile = receive_tile(sh.mailbox, turn)
    while tile < count_tiles(schedule, F.offsets_k):
        work = work_of(tile, schedule, F, QUERIES, False)
        key, own = work.key + 64 * ME, 2 * turn + ME
        key_start, key_end = live_keys(F, work.batch, work.keys.length)
        head, block, visits = first_visit(work, F, False)
        wait_until_full(sh.k, own)
        if WANTED != DV:
            wait_until_full(sh.v, own)
        centre = key + work.queries.length - work.keys.length
        first_live = 0 if F.key_start is None else key_start - key
        mine = Keys(work.batch, centre, first_live, key_end - key, P.pointer, P.exist, q_blocks, work.base_block)

        dk, dv = zero_chunks(sh.q), zero_chunks(sh.d_out)
        dk, dv, left_over = _visit(dk, dv, None, step, sh, F, mine, head, block, ME, WANTED)
        for _ in range(visits - 1):
            head, block = next_visit(head, block, work, F, False)
            step += 1
            dk, dv, left_over = _visit(dk, dv, left_over, step, sh, F, mine, head, block, ME, WANTED)
        release(sh.k, own)
        if WANTED == DV:
            wait_until_full(sh.d_out, step)
            dv = await_sums(start_sums(left_over, sh.d_out, step, dv), 0)
            release(sh.d_out, step)
        else:
            if not BORROWS:
                release(sh.v, own)
            dk = await_sums(start_sums(left_over, sh.q, step, dk), 0)
            release(sh.q, step)
            write_sums(dk_desc, staging.index(ME), dk, scale, work.keys, work.kv_head, key)
            if BORROWS:
                tma.store_wait(0)
                release(sh.v, own)
        if WANTED != DK:
            write_sums(dv_desc, staging.index(ME), dv, 1.0, work.keys, work.kv_head, key)
        step += 1
        turn += 1
        tile = receive_tile(sh.mailbox, turn)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=[*UNSPECIALISED, "q_blocks", "copies"])
def wide_keys_kernel(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    d_out_desc: tma.tensor_descriptor, statistics_desc: tma.tensor_descriptor, dk_desc: tma.tensor_descriptor,
    dv_desc: tma.tensor_descriptor, peaks: gl.tensor, has_peaks: gl.tensor, q_blocks: gl.tensor, copies: gl.tensor,
    scale: gl.tensor, plan: gl.tensor,
    batches: gl.tensor, heads: gl.tensor, blocks: gl.tensor, mixed_tiles: gl.tensor, offsets_q: gl.tensor,
    offsets_k: gl.tensor, longest_q: gl.tensor, longest_k: gl.tensor, group: gl.tensor, unit: gl.tensor,
    left: gl.tensor, right: gl.tensor, key_start: gl.tensor, key_end: gl.tensor, cap_input: gl.tensor,
    slopes: gl.tensor, slopes_stride: gl.tensor, CHUNKS: gl.constexpr, WANTED: gl.constexpr,
) -> None:  # fmt: skip
    # At 256 the operands fill shared memory even with short rings, so the result leaves through the buffer of V.
    BORROWS: gl.constexpr = v_desc.block_shape[-1] == 256 and WANTED == DK
    SLOTS: gl.constexpr = 2 if v_desc.block_shape[-1] == 256 else 3
    F = Features(
        offsets_q, offsets_k, longest_q, longest_k, group, unit, left, right, key_start, key_end, cap_input, slopes,
        slopes_stride,
    )  # fmt: skip
    schedule, P = Schedule(plan, batches, heads, blocks, mixed_tiles), Peaks(peaks, any_peaks(has_peaks))
    k_ring = new_ring(k_desc, 2, 1, CHUNKS)
    sh = Shared(
        new_ring(q_desc, SLOTS, 2, CHUNKS), k_ring, k_ring if WANTED == DV else new_ring(v_desc, 2, 1),
        new_ring(d_out_desc, 1 if BORROWS else SLOTS, 2), new_mailbox(2),
        gl.allocate_shared_memory(gl.float32, [SLOTS, QUERIES], statistics_desc.layout),
        gl.allocate_shared_memory(gl.float32, [SLOTS, QUERIES], statistics_desc.layout),
    )  # fmt: skip
    staging = sh.v.buffers if BORROWS else new_blocks(dv_desc, 2)
    fence_async_shared()
    gl.warp_specialize([
        (_consumer, (dk_desc, dv_desc, scale, q_blocks, staging, sh, schedule, F, P, FIRST, WANTED, BORROWS)),
        (_consumer, (dk_desc, dv_desc, scale, q_blocks, staging, sh, schedule, F, P, SECOND, WANTED, BORROWS)),
        (_producer, (q_desc, k_desc, v_desc, d_out_desc, statistics_desc, q_blocks, copies, sh, schedule, F, WANTED)),
    ], [4, 1], [240, 24])  # fmt: skip
