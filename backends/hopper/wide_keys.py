"""dK, dV or both, for head dims above 128. Tiles are the narrow backward pass's: 128 keys, which visit their queries.

Scores are (keys, queries). A visit leaves its last product to the next one, where it runs beside other work.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from ..common.features import Features
from ..common.scores import head_of, modify_scores_gradient
from ..common.visibility import live_keys
from .chunks import await_sums, start_dots, start_sums, write_sums, zero_chunks
from .key_tiles import Shared, first_visit, next_visit, producer, work_of
from .products import FIRST, FREE_BARRIER, SECOND, acc_layout, pack, pair_arrive, pair_sync
from .rings import first_step, new_blocks, new_ring, release, slot_of, wait_until_full
from .schedule import UNSPECIALISED, Schedule, block_at, count_tiles, is_partial, new_mailbox, receive_tile
from .scores import Peaks, any_peaks, hide_masked_if, hide_queries_if_any, recompute_weights, subtract_peaks

QUERIES = gl.constexpr(64)
DK, DV, BOTH = gl.constexpr(1), gl.constexpr(2), gl.constexpr(3)  # what a launch computes


class Keys(NamedTuple):
    """A consumer's 64."""

    work: Any
    first: Any
    position: Any  # of the first, among the queries
    first_live: Any
    end_live: Any
    peaks: Any
    q_blocks: Any  # of each head in the workspace


@gluon.jit
def _per_query(statistic: gl.shared_memory_descriptor, sh: Shared, step: gl.tensor) -> gl.tensor:
    return statistic.index(slot_of(sh.q, step)).load(gl.SliceLayout(0, acc_layout(QUERIES)))[None, :]


@gluon.jit
def _weights(
    dots: gl.tensor, step: gl.tensor, sh: Shared, F: Features, mine: Keys, head: gl.tensor, visit: gl.tensor,
    WANTED: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """P. For dK it comes multiplied by the derivative of the scores."""
    work, key = mine.work, mine.first
    own = head_of(F, work.batch, head, work.queries.length, work.keys.length)
    row, first = block_at(F, work.listed, visit) * QUERIES, (head * mine.q_blocks + work.base_block) * QUERIES
    dots = subtract_peaks(dots, F, own, mine.peaks, first, row, key, True)
    weights, saved = recompute_weights(dots, _per_query(sh.lse, sh, step), F, own, mine.peaks, first, row, key, True)
    gl.static_assert((F.cap_input is None and F.score_mod is None) or WANTED != BOTH)
    if WANTED == DK:
        weights = modify_scores_gradient(weights, F, saved)
    weights = hide_masked_if(is_partial(F, work.listed, visit), weights, F, own, row, key, 0.0, True)
    return hide_queries_if_any(weights, F, mine.first_live, mine.end_live, mine.position - row)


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
    visit: gl.tensor, ME: gl.constexpr,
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

    weights = _weights(warpgroup_mma_wait(1, deps=[dots]), step, sh, F, mine, head, visit, DK)
    d_weights = warpgroup_mma_wait(0, deps=[d_weights])
    release(sh.d_out, step)
    return dk, pack(weights * (d_weights - _per_query(sh.delta, sh, step)), sh.q.buffers.dtype)


@gluon.jit
def _visit_for_dv(
    dv: gl.tuple, last_weights: gl.tensor, step: gl.tensor, sh: Shared, F: Features, mine: Keys, head: gl.tensor,
    visit: gl.tensor, ME: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    pair_sync(FREE_BARRIER + ME)
    dots = start_dots(sh.k, ME, sh.q, step)
    if last_weights is not None:
        wait_until_full(sh.d_out, step - 1)
        dv = start_sums(last_weights, sh.d_out, step - 1, dv)
    pair_arrive(FREE_BARRIER + 1 - ME)

    dots = warpgroup_mma_wait(0 if last_weights is None else 1, deps=[dots])
    weights = _weights(dots, step, sh, F, mine, head, visit, DV)
    release(sh.q, step)
    if last_weights is not None:
        dv = await_sums(dv, 0)
        release(sh.d_out, step - 1)
    return dv, pack(weights, sh.q.buffers.dtype)


@gluon.jit
def _visit_for_both(
    dk: gl.tuple, dv: gl.tuple, d_scores: gl.tensor, step: gl.tensor, sh: Shared, F: Features, mine: Keys,
    head: gl.tensor, visit: gl.tensor, ME: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    """Products can use 208 registers: dK, dV, one block in float32 and one packed. So dS starts from the rounded P."""
    DTYPE: gl.constexpr = sh.q.buffers.dtype
    pair_sync(FREE_BARRIER + ME)
    dots = start_dots(sh.k, ME, sh.q, step)
    if d_scores is not None:
        dk = start_sums(d_scores, sh.q, step - 1, dk)
    pair_arrive(FREE_BARRIER + 1 - ME)

    dots = warpgroup_mma_wait(0 if d_scores is None else len(dk), deps=[dots])
    weights = _weights(dots, step, sh, F, mine, head, visit, BOTH)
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
    head: gl.tensor, visit: gl.tensor, ME: gl.constexpr, WANTED: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    """`left_over` is the packed operand of the product that the last visit left, or None on a tile's first."""
    if WANTED == DK:
        dk, packed = _visit_for_dk(dk, left_over, step, sh, F, mine, head, visit, ME)
    elif WANTED == DV:
        dv, packed = _visit_for_dv(dv, left_over, step, sh, F, mine, head, visit, ME)
    else:
        dk, dv, packed = _visit_for_both(dk, dv, left_over, step, sh, F, mine, head, visit, ME)
    return dk, dv, packed


@gluon.jit
def _consumer(
    dk_desc: tma.tensor_descriptor, dv_desc: tma.tensor_descriptor, q_blocks: gl.tensor,
    staging: gl.shared_memory_descriptor, sh: Shared, S: Schedule, F: Features, P: Peaks, ME: gl.constexpr,
    WANTED: gl.constexpr, REUSE_INPUT_BUFFER: gl.constexpr,
) -> None:  # fmt: skip
    if ME == SECOND:
        pair_arrive(FREE_BARRIER)
    turn, step = first_step(), first_step()
    tile = receive_tile(sh.mailbox, turn)
    while tile < count_tiles(S, S.offsets_k):
        work = work_of(tile, S, F, QUERIES, False)
        key, own = work.key + 64 * ME, 2 * turn + ME
        key_start, key_end = live_keys(F, work.batch, work.keys.length)
        head, visit, visits = first_visit(work, False)
        wait_until_full(sh.k, own)
        if WANTED != DV:
            wait_until_full(sh.v, own)
        position = key + work.queries.length - work.keys.length
        first_live = 0 if F.key_start is None else key_start - key
        mine = Keys(work, key, position, first_live, key_end - key, P, q_blocks)

        dk, dv = zero_chunks(sh.q), zero_chunks(sh.d_out)
        dk, dv, left_over = _visit(dk, dv, None, step, sh, F, mine, head, visit, ME, WANTED)
        for _ in range(visits - 1):
            head, visit = next_visit(head, visit, work, False)
            step += 1
            dk, dv, left_over = _visit(dk, dv, left_over, step, sh, F, mine, head, visit, ME, WANTED)
        release(sh.k, own)
        if WANTED == DV:
            wait_until_full(sh.d_out, step)
            dv = await_sums(start_sums(left_over, sh.d_out, step, dv), 0)
            release(sh.d_out, step)
        else:
            if not REUSE_INPUT_BUFFER:
                release(sh.v, own)
            dk = await_sums(start_sums(left_over, sh.q, step, dk), 0)
            release(sh.q, step)
            write_sums(dk_desc, staging.index(ME), dk, F.scale, work.keys, work.kv_head, key)
            if REUSE_INPUT_BUFFER:
                tma.store_wait(0)
                release(sh.v, own)
        if WANTED != DK:
            write_sums(dv_desc, staging.index(ME), dv, 1.0, work.keys, work.kv_head, key)
        step += 1
        turn += 1
        tile = receive_tile(sh.mailbox, turn)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=[*UNSPECIALISED, "q_blocks", "splits"])
def wide_keys_kernel(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    d_out_desc: tma.tensor_descriptor, statistics_desc: tma.tensor_descriptor, dk_desc: tma.tensor_descriptor,
    dv_desc: tma.tensor_descriptor, F: Features, peaks: gl.tensor, has_peaks: gl.tensor, q_blocks: gl.tensor,
    splits: gl.tensor,
    tile_map: gl.tensor, batches: gl.tensor, heads: gl.tensor, blocks: gl.tensor, longest_first: gl.tensor,
    group: gl.tensor, offsets_q: gl.tensor, offsets_k: gl.tensor, seq_q: gl.tensor, seq_k: gl.tensor, lists: gl.tuple,
    CHUNKS: gl.constexpr, WANTED: gl.constexpr,
) -> None:  # fmt: skip
    # At 256 the operands fill shared memory even with short rings, so the result leaves through the buffer of V.
    REUSE_INPUT_BUFFER: gl.constexpr = v_desc.block_shape[-1] == 256 and WANTED == DK
    SLOTS: gl.constexpr = 2 if v_desc.block_shape[-1] == 256 else 3
    LOADS_V: gl.constexpr = WANTED != DV
    S = Schedule(tile_map, batches, heads, blocks, longest_first, group, offsets_q, offsets_k, seq_q, seq_k, lists)
    P = Peaks(peaks, any_peaks(has_peaks))
    k_ring = new_ring(k_desc, 2, 1, CHUNKS)
    sh = Shared(
        new_ring(q_desc, SLOTS, 2, CHUNKS), k_ring, new_ring(v_desc, 2, 1) if LOADS_V else k_ring,
        new_ring(d_out_desc, 1 if REUSE_INPUT_BUFFER else SLOTS, 2), new_mailbox(2),
        gl.allocate_shared_memory(gl.float32, [SLOTS, QUERIES], statistics_desc.layout),
        gl.allocate_shared_memory(gl.float32, [SLOTS, QUERIES], statistics_desc.layout),
    )  # fmt: skip
    staging = sh.v.buffers if REUSE_INPUT_BUFFER else new_blocks(dv_desc, 2)
    fence_async_shared()
    gl.warp_specialize([
        (_consumer, (dk_desc, dv_desc, q_blocks, staging, sh, S, F, P, FIRST, WANTED, REUSE_INPUT_BUFFER)),
        (_consumer, (dk_desc, dv_desc, q_blocks, staging, sh, S, F, P, SECOND, WANTED, REUSE_INPUT_BUFFER)),
        (producer, (q_desc, k_desc, v_desc, d_out_desc, statistics_desc, q_blocks, splits, sh, S, F,
                    gl.constexpr(False), LOADS_V)),
    ], [4, 1], [240, 24])  # fmt: skip
