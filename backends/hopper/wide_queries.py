"""dQ for head dims above 128. Tiles are the forward pass's: 128 queries, which visit their keys from last to first."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from ..common.features import Features
from ..common.scores import head_of, modify_scores_gradient
from .chunks import await_sums, start_dots, start_sums, write_sums, zero_chunks
from .forward import Work, work_of
from .products import FIRST, FREE_BARRIER, SECOND, acc_layout, pack, pair_arrive, pair_sync
from .rings import fill, first_step, new_blocks, new_ring, release, wait_until_full
from .schedule import (
    UNSPECIALISED,
    Schedule,
    block_at,
    count_tiles,
    is_partial,
    new_mailbox,
    next_dynamic_tile,
    receive_tile,
    shift_if_unseen,
)
from .scores import Peaks, any_peaks, hide_keys_if_any, hide_masked_if, recompute_weights, subtract_peaks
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
    workspace: Any  # where it has the head's first query
    first: Any
    head: Any


@gluon.jit
def _producer(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    d_out_desc: tma.tensor_descriptor, rings: Rings, S: Schedule, F: Features,
) -> None:  # fmt: skip
    turn, step = first_step(), first_step()
    tile = next_dynamic_tile(rings.mailbox, turn, S)
    while tile < count_tiles(S, S.offsets_q):
        work = work_of(tile, S, F, rings)
        kv_head, shift = work.head // S.group, shift_if_unseen(F, work.listed, work.keys.length)
        for visit in range(work.last_visit, work.first_visit - 1, -1):
            block = block_at(F, work.listed, visit)
            fill(rings.k, step, k_desc, work.keys, kv_head, block * KEYS + shift)
            if visit == work.last_visit:
                for i in gl.static_range(2):
                    fill(rings.q, 2 * turn + i, q_desc, work.queries, work.head, work.row + 64 * i)
            fill(rings.v, step, v_desc, work.keys, kv_head, block * KEYS + shift)
            if visit == work.last_visit:
                for i in gl.static_range(2):
                    fill(rings.d_out, 2 * turn + i, d_out_desc, work.queries, work.head, work.row + 64 * i)
            step += 1
        turn += 1
        tile = next_dynamic_tile(rings.mailbox, turn, S)


@gluon.jit
def _key_block(
    dq: gl.tuple, d_scores: gl.tensor, step: gl.tensor, rings: Rings, F: Features, P: Peaks, work: Work,
    mine: Queries, visit: gl.tensor, ME: gl.constexpr,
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

    key = block_at(F, work.listed, visit) * KEYS
    dots = subtract_peaks(warpgroup_mma_wait(1, deps=[dots]), F, mine.head, P, mine.workspace, mine.first, key)
    weights, saved = recompute_weights(dots, mine.lse[:, None], F, mine.head, P, mine.workspace, mine.first, key)
    weights, diagonal = modify_scores_gradient(weights, F, saved), mine.head.shift + mine.first - key
    weights = hide_masked_if(is_partial(F, work.listed, visit), weights, F, mine.head, mine.first, key, 0.0)
    weights = hide_keys_if_any(weights, F, work.key_start - key, work.key_end - key, diagonal, 0.0)

    d_weights = warpgroup_mma_wait(0, deps=[d_weights])
    release(rings.v, step)
    return dq, pack(weights * (d_weights - mine.delta[:, None]), rings.k.buffers.dtype)


@gluon.jit
def _consumer(
    dq_desc: tma.tensor_descriptor, Statistics: gl.tensor, q_blocks: gl.tensor,
    staging: gl.shared_memory_descriptor, rings: Rings, S: Schedule, F: Features, P: Peaks, ME: gl.constexpr,
    REUSE_INPUT_BUFFER: gl.constexpr,
) -> None:  # fmt: skip
    if ME == SECOND:
        pair_arrive(FREE_BARRIER)
    turn, step = first_step(), first_step()
    tile = receive_tile(rings.mailbox, turn)
    while tile < count_tiles(S, S.offsets_q):
        work = work_of(tile, S, F, rings)
        row, own = work.row + 64 * ME, 2 * turn + ME
        rows = row + gl.arange(0, 64, gl.SliceLayout(1, acc_layout(KEYS)))
        first = (work.head * q_blocks + first_block_of(S.offsets_q, work.batch, S.seq_q, 64)) * 64
        at = first + rows
        lse = gl.load(Statistics + at, mask=rows < work.queries.length, other=0.0)
        delta = gl.load(Statistics + S.heads * q_blocks * 64 + at, mask=rows < work.queries.length, other=0.0)
        wait_until_full(rings.q, own)
        wait_until_full(rings.d_out, own)
        head = head_of(F, work.batch, work.head, work.queries.length, work.keys.length)
        mine = Queries(lse, delta, first, row, head)

        dq, d_scores = _key_block(zero_chunks(rings.k), None, step, rings, F, P, work, mine, work.last_visit, ME)
        for visit in range(work.last_visit - 1, work.first_visit - 1, -1):
            step += 1
            dq, d_scores = _key_block(dq, d_scores, step, rings, F, P, work, mine, visit, ME)
        dq = start_sums(d_scores, rings.k, step, dq)
        release(rings.q, own)
        if not REUSE_INPUT_BUFFER:
            release(rings.d_out, own)
        dq = await_sums(dq, 0)
        release(rings.k, step)

        write_sums(dq_desc, staging.index(ME), dq, F.scale, work.queries, work.head, row)
        if REUSE_INPUT_BUFFER:
            tma.store_wait(0)
            release(rings.d_out, own)
        step += 1
        turn += 1
        tile = receive_tile(rings.mailbox, turn)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=[*UNSPECIALISED, "q_blocks"])
def wide_queries_kernel(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    d_out_desc: tma.tensor_descriptor, dq_desc: tma.tensor_descriptor, Statistics: gl.tensor, F: Features,
    peaks: gl.tensor, has_peaks: gl.tensor, q_blocks: gl.tensor,
    tile_map: gl.tensor, batches: gl.tensor, heads: gl.tensor, blocks: gl.tensor, longest_first: gl.tensor,
    group: gl.tensor, offsets_q: gl.tensor, offsets_k: gl.tensor, seq_q: gl.tensor, seq_k: gl.tensor, lists: gl.tuple,
    CHUNKS: gl.constexpr,
) -> None:  # fmt: skip
    # At 256 the operands fill shared memory even with short rings, so dQ leaves through the buffer of dO.
    REUSE_INPUT_BUFFER: gl.constexpr = v_desc.block_shape[-1] == 256
    S = Schedule(tile_map, batches, heads, blocks, longest_first, group, offsets_q, offsets_k, seq_q, seq_k, lists)
    P = Peaks(peaks, any_peaks(has_peaks))
    rings = Rings(
        new_ring(q_desc, 2, 1, CHUNKS), new_ring(k_desc, 2 if REUSE_INPUT_BUFFER else 3, 2, CHUNKS),
        new_ring(v_desc, 1 if REUSE_INPUT_BUFFER else 3, 2), new_ring(d_out_desc, 2, 1), new_mailbox(2),
    )  # fmt: skip
    staging = rings.d_out.buffers if REUSE_INPUT_BUFFER else new_blocks(dq_desc, 2)
    fence_async_shared()
    gl.warp_specialize([
        (_consumer, (dq_desc, Statistics, q_blocks, staging, rings, S, F, P, FIRST, REUSE_INPUT_BUFFER)),
        (_consumer, (dq_desc, Statistics, q_blocks, staging, rings, S, F, P, SECOND, REUSE_INPUT_BUFFER)),
        (_producer, (q_desc, k_desc, v_desc, d_out_desc, rings, S, F)),
    ], [4, 1], [240, 24])  # fmt: skip
