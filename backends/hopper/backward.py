"""The backward pass for head dims up to 128: one kernel, five matrix products a block.

A tile is 128 keys of one head, 64 per consumer warpgroup. dK and dV stay in registers while the tile visits every
block of queries, of every head in the group, that sees those keys. Scores are (keys, queries), so P and dS feed dV and
dK straight from registers.

dQ is summed in float32 by TMA reductions, in whatever order the tiles arrive. A deterministic call fixes that order:
two more warps do the reductions, and each waits until the tile of the preceding keys has added to the same piece.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from attnhub.plugin import Forward, Gradients, Problem, Tensors

from ..common.features import Features
from ..common.scores import head_of, modify_scores_gradient
from ..common.splits import new_parts, sum_splits
from ..common.visibility import live_keys
from .compat import tma_add, view_as_block
from .config import BACKWARD_ROWS
from .descriptors import describe
from .key_tiles import KEYS, Shared, first_visit, next_visit, producer, query_blocks, work_of
from .prepared import Prepared
from .products import (
    FIRST,
    FREE_BARRIER,
    SECOND,
    acc_layout,
    execute,
    fresh,
    pair_sync,
    start_accumulate,
    start_product,
    zero_acc,
)
from .rings import (
    Ring,
    acquire,
    as_matrix,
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
from .schedule import (
    UNSPECIALISED,
    Schedule,
    block_at,
    count_tiles,
    is_partial,
    make_schedule,
    new_mailbox,
    receive_tile,
)
from .scores import Peaks, any_peaks, hide_masked_if, hide_queries_if_any, recompute_weights, subtract_peaks
from .workspace import postprocess, preprocess


@gluon.jit
def _dq_writer(
    sums_desc: tma.tensor_descriptor, Turns: gl.tensor, blocks: gl.tensor, staging: Ring, sh: Shared,
    S: Schedule, F: Features, ME: gl.constexpr,
) -> None:  # fmt: skip
    """`Turns` holds, for each piece of dQ, the first key that has yet to add to it."""
    QUERIES: gl.constexpr = sh.lse.shape[1]
    turn, step = first_step(), first_step()
    tile = receive_tile(sh.mailbox, turn, 1)
    while tile < count_tiles(S, S.offsets_k):
        work = work_of(tile, S, F, QUERIES, True)
        head, block, visits = first_visit(work, True)
        shared_end = gl.where(work.key > 0, query_blocks(F, work.queries, work.keys, work.key - KEYS, QUERIES)[1], 0)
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
            head, block = next_visit(head, block, work, True)
            step += 1
        turn += 1
        tile = receive_tile(sh.mailbox, turn, 1)


@gluon.jit
def _peek_again(ring: Ring, turn: gl.tensor) -> gl.shared_memory_descriptor:
    """Like peek, but the address looks new each time. Otherwise 24 matrix descriptors are hoisted, and spill."""
    return as_matrix(ring.buffers.index(fresh(slot_of(ring, turn))))


@gluon.jit
def _stage_dq(staging: gl.shared_memory_descriptor, dq: gl.tensor) -> None:
    """Store a 64 x 64 piece in register order: 16-byte stores with no bank conflicts."""
    staging.store(dq.reshape([4, 2, 8, 8, 4, 2]).permute([3, 0, 2, 4, 1, 5]).reshape(staging.shape))
    fence_async_shared()


@gluon.jit
def _consumer(
    dk_desc: tma.tensor_descriptor, dv_desc: tma.tensor_descriptor, sums_desc: tma.tensor_descriptor, blocks: gl.tensor,
    staging: Ring, d_scores_buffers: gl.shared_memory_descriptor, sh: Shared, S: Schedule, F: Features, P: Peaks,
    ME: gl.constexpr, DETERMINISTIC: gl.constexpr,
) -> None:  # fmt: skip
    WIDTH: gl.constexpr = dk_desc.block_shape[3]
    QUERIES: gl.constexpr = sh.lse.shape[1]
    PER_QUERY: gl.constexpr = gl.SliceLayout(0, acc_layout(QUERIES))
    turn, step = first_step(), first_step()
    tile = receive_tile(sh.mailbox, turn)
    while tile < count_tiles(S, S.offsets_k):
        work = work_of(tile, S, F, QUERIES, DETERMINISTIC)
        key = work.key + 64 * ME
        key_start, key_end = live_keys(F, work.batch, work.keys.length)
        position = key + work.queries.length - work.keys.length
        head, visit, visits = first_visit(work, DETERMINISTIC)
        dk, dv = zero_acc(WIDTH), zero_acc(WIDTH)
        dots = start_product(acquire(sh.k, turn).slice(64 * ME, 64), acquire(sh.q, step).permute([1, 0]))
        dots = warpgroup_mma_wait(0, deps=[dots])
        wait_until_full(sh.v, turn)

        # Each stretch of elementwise work below runs beside one of this warpgroup's own products.
        for remaining in range(visits, 0, -1):
            own = head_of(F, work.batch, head, work.queries.length, work.keys.length)
            block, first = block_at(F, work.listed, visit), head * blocks + work.base_block
            is_masked, row = is_partial(F, work.listed, visit), block * QUERIES
            dots = subtract_peaks(dots, F, own, P, first * QUERIES, row, key, True)
            k, v = _peek_again(sh.k, turn), _peek_again(sh.v, turn)
            d_out = acquire(sh.d_out, step)
            d_weights = start_product(v.slice(64 * ME, 64), d_out.permute([1, 0]))
            lse = sh.lse.index(slot_of(sh.q, step)).load(PER_QUERY)[None, :]
            weights, saved = recompute_weights(dots, lse, F, own, P, first * QUERIES, row, key, True)
            weights = hide_masked_if(is_masked, weights, F, own, row, key, 0.0, True)
            first_live = 0 if F.key_start is None else key_start - key
            weights = hide_queries_if_any(weights, F, first_live, key_end - key, position - row)

            dv = start_accumulate(weights.to(d_out.dtype), d_out, dv)
            weights = modify_scores_gradient(weights, F, saved)
            d_weights = warpgroup_mma_wait(1, deps=[d_weights])
            delta = sh.delta.index(slot_of(sh.q, step)).load(PER_QUERY)
            d_scores = (weights * (d_weights - delta[None, :])).to(d_out.dtype)
            both = d_scores_buffers.index((step & 1).to(gl.int32))  # two, so one barrier a block is enough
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
            if DETERMINISTIC:
                wait_until_free(staging, step)
                _stage_dq(staging.buffers, dq)
                publish(staging, step)
            else:
                _stage_dq(staging.buffers, dq)
                piece = (first + block) * 2 + ME
                tma_add(sums_desc, [piece * staging.buffers.shape[0], 0], staging.buffers)
            dots = warpgroup_mma_wait(0, deps=[dots])  # left running into the next iteration, ptxas serialises all
            head, visit = next_visit(head, visit, work, DETERMINISTIC)
            step += 1

        release(sh.v, turn)
        release(sh.k, turn)
        if DETERMINISTIC:
            wait_until_free(staging, step)
        write_block(dv_desc, view_as_block(staging.buffers, dv_desc), dv, work.keys, work.kv_head, key)
        write_block(dk_desc, view_as_block(staging.buffers, dk_desc), dk * F.scale, work.keys, work.kv_head, key)
        turn += 1
        tile = receive_tile(sh.mailbox, turn)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=[*UNSPECIALISED, "q_blocks", "splits"])
def backward_kernel(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor,
    d_out_desc: tma.tensor_descriptor, statistics_desc: tma.tensor_descriptor, dk_desc: tma.tensor_descriptor,
    dv_desc: tma.tensor_descriptor, sums_desc: tma.tensor_descriptor, Turns: gl.tensor, F: Features, peaks: gl.tensor,
    has_peaks: gl.tensor, q_blocks: gl.tensor, splits: gl.tensor,
    tile_map: gl.tensor, batches: gl.tensor, heads: gl.tensor, blocks: gl.tensor, longest_first: gl.tensor,
    group: gl.tensor, offsets_q: gl.tensor, offsets_k: gl.tensor, seq_q: gl.tensor, seq_k: gl.tensor, lists: gl.tuple,
) -> None:  # fmt: skip
    QUERIES: gl.constexpr = q_desc.block_shape[2]
    DETERMINISTIC: gl.constexpr = Turns is not None
    S = Schedule(tile_map, batches, heads, blocks, longest_first, group, offsets_q, offsets_k, seq_q, seq_k, lists)
    P = Peaks(peaks, any_peaks(has_peaks))
    sh = Shared(
        new_ring(q_desc, 2, 2), new_ring(k_desc, 1, 2), new_ring(v_desc, 1, 2), new_ring(d_out_desc, 2, 2),
        new_mailbox(4 if DETERMINISTIC else 2),
        gl.allocate_shared_memory(gl.float32, [2, QUERIES], statistics_desc.layout),
        gl.allocate_shared_memory(gl.float32, [2, QUERIES], statistics_desc.layout),
    )  # fmt: skip
    ds = gl.allocate_shared_memory(q_desc.dtype, [2, KEYS, QUERIES], gl.NVMMASharedLayout(128, 16))
    piece0 = gl.allocate_shared_memory(gl.float32, sums_desc.block_shape, sums_desc.layout)
    piece1 = gl.allocate_shared_memory(gl.float32, sums_desc.block_shape, sums_desc.layout)
    if DETERMINISTIC:
        staging0, staging1 = ring_of(piece0, 1, 1), ring_of(piece1, 1, 1)
    else:  # nothing would wait on their barriers
        staging0, staging1 = Ring(piece0, None, None), Ring(piece1, None, None)
    fence_async_shared()
    if DETERMINISTIC:
        gl.warp_specialize([
            (_consumer, (dk_desc, dv_desc, sums_desc, q_blocks, staging0, ds, sh, S, F, P, FIRST, DETERMINISTIC)),
            (_consumer, (dk_desc, dv_desc, sums_desc, q_blocks, staging1, ds, sh, S, F, P, SECOND, DETERMINISTIC)),
            (producer, (q_desc, k_desc, v_desc, d_out_desc, statistics_desc, q_blocks, splits, sh, S, F, DETERMINISTIC,
                        gl.constexpr(True))),
            (_dq_writer, (sums_desc, Turns, q_blocks, staging0, sh, S, F, FIRST)),
            (_dq_writer, (sums_desc, Turns, q_blocks, staging1, sh, S, F, SECOND)),
        ], [4, 1, 1, 1], [240, 24, 24, 24])  # fmt: skip
    else:
        gl.warp_specialize([
            (_consumer, (dk_desc, dv_desc, sums_desc, q_blocks, staging0, ds, sh, S, F, P, FIRST, DETERMINISTIC)),
            (_consumer, (dk_desc, dv_desc, sums_desc, q_blocks, staging1, ds, sh, S, F, P, SECOND, DETERMINISTIC)),
            (producer, (q_desc, k_desc, v_desc, d_out_desc, statistics_desc, q_blocks, splits, sh, S, F, DETERMINISTIC,
                        gl.constexpr(True))),
        ], [4, 1], [240, 24])  # fmt: skip


def backward(
    prepared: Prepared, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
) -> Gradients:
    q, k, v, config = tensors.q, tensors.k, tensors.v, prepared.configs.backward(problem, tensors.block_mask)
    queries, _, width, _ = config.tile
    features, variant = bound = prepared.features.bind(problem, tensors)
    workspace, d_sinks = preprocess(prepared, problem, tensors, bound, saved, d_out, d_lse, config.tile)
    tile = queries, BACKWARD_ROWS
    grid, schedule = make_schedule(prepared, problem, tensors, bound, config, tile, True, workspace.counter(0))
    dk, dv = new_parts(k, config.splits, k.dtype), new_parts(v, config.splits, v.dtype)
    arguments = (
        describe(q, queries, width), describe(k, BACKWARD_ROWS, width), describe(v, BACKWARD_ROWS, width),
        describe(d_out, queries, width), workspace.describe_statistics(), describe(dk, 64, width),
        describe(dv, 64, width), workspace.describe_sums(), workspace.turns, features, workspace.peaks,
        workspace.has_peaks, workspace.blocks, config.splits, *schedule,
    )  # fmt: skip
    prepared.launcher.launch(backward_kernel, grid, arguments, q.get_device(), variant)
    dk, dv = sum_splits(prepared.launcher, (dk, dv), (k, v), config.splits)
    return Gradients(postprocess(prepared, problem, tensors, workspace), dk, dv, None, d_sinks)
