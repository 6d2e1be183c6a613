"""The consumers of a latent cache, whose output of 512 columns is too wide for one warpgroup's registers.

Both have the same 64 rows and half of the columns. The leader computes the weights, and hands them to the follower.
Shared memory has room for only two blocks of keys, so each block is finished before the next is begun.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from ..common.access import Rows
from ..common.features import Features
from ..common.softmax import lowest_score, softmax_step
from .cache_results import Results, store_columns, store_totals
from .cache_rows import check_piece, context_of, scores_of_block, totals_of
from .chunks import await_sums, start_dots
from .gather import Table, new_gathered_ring
from .key_blocks import Operands
from .products import acc_layout, start_accumulate, zero_acc
from .rings import Ring, acquire, first_step, peek, publish, release, wait_until_free, wait_until_full
from .softmax import scale_rows
from .stream_k import Batch, Cursor, Piece, advance, piece_at


class Handover(NamedTuple):
    """For each block: its weights, and the factor for the output so far. After a piece's last: the final factor."""

    weights: Any
    factors: Any  # under the barriers of the weights


@gluon.jit
def new_handover(dtype: gl.constexpr, KEYS: gl.constexpr) -> Handover:
    factors = gl.allocate_shared_memory(gl.float32, [64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Handover(new_gathered_ring(dtype, 64, KEYS, 1, 1, WRITERS=1), factors)


@gluon.jit
def _zeros(CHUNKS: gl.constexpr) -> gl.tuple:
    out: gl.tuple = ()
    for _ in gl.static_range(CHUNKS):
        out += (zero_acc(64),)
    return out


@gluon.jit
def _accumulate(
    out: gl.tuple, weights: gl.tensor, rescale: gl.tensor, keys: Ring, step: gl.tensor, ME: gl.constexpr
) -> gl.tuple:
    scaled: gl.tuple = ()
    for chunk in gl.static_range(len(out)):
        scaled += (scale_rows(out[chunk], rescale),)
    started: gl.tuple = ()
    for chunk in gl.static_range(len(out)):
        started += (start_accumulate(weights, peek(keys, step, ME * len(out) + chunk), scaled[chunk]),)
    out = await_sums(started, 0)
    release(keys, step)
    return out


@gluon.jit
def _store(Out: Rows, R: Results, B: Batch, piece: Piece, out: gl.tuple, factor: gl.tensor, ME: gl.constexpr) -> None:
    for chunk in gl.static_range(len(out)):
        store_columns(Out, R, B, piece, piece.row, 64 * (ME * len(out) + chunk), scale_rows(out[chunk], factor))


@gluon.jit
def leader(
    Out: Rows, R: Results, Faults: gl.tensor, T: Table, rings: Operands, H: Handover, B: Batch, F: Features,
    cursor: Cursor, CHUNKS: gl.constexpr,
) -> None:  # fmt: skip
    turn, step = first_step(), first_step()
    while cursor.left > 0:
        piece = piece_at(B, F, cursor)
        is_bad, context = check_piece(Faults, T, B, piece), context_of(B, F, piece, piece.row, 1.0)
        out, row_sum = _zeros(CHUNKS), gl.zeros([64], gl.float32, gl.SliceLayout(1, acc_layout(B.KEYS)))
        row_max = row_sum + lowest_score(F.softmax_scale)
        wait_until_full(rings.q, turn)
        for block in range(piece.blocks - 1, -1, -1):
            dots = warpgroup_mma_wait(0, deps=[start_dots(rings.q, 0, rings.k, step)])
            if block == 0:
                release(rings.q, turn)
            scores = scores_of_block(dots, F, context, block, True)
            weights, rescale, row_max, row_sum = softmax_step(scores, row_max, row_sum, F.softmax_scale)
            rounded = weights.to(rings.k.buffers.dtype)
            wait_until_free(H.weights, step + turn)
            peek(H.weights, step + turn).store(rounded)
            H.factors.store(rescale)
            publish(H.weights, step + turn)
            out = _accumulate(out, rounded, rescale, rings.k, step, 0)
            step += 1
        factor, peak, total = totals_of(B, F, piece, piece.row, row_max, row_sum, is_bad)
        wait_until_free(H.weights, step + turn)
        H.factors.store(factor)
        publish(H.weights, step + turn)
        store_totals(Out, R, B, piece, piece.row, peak, total)
        _store(Out, R, B, piece, out, factor, 0)
        turn, cursor = turn + 1, advance(B, F, cursor)


@gluon.jit
def follower(
    Out: Rows, R: Results, rings: Operands, H: Handover, B: Batch, F: Features, cursor: Cursor, CHUNKS: gl.constexpr
) -> None:
    PER_ROW: gl.constexpr = gl.SliceLayout(1, acc_layout(64))
    turn, step = first_step(), first_step()
    while cursor.left > 0:
        piece = piece_at(B, F, cursor)
        out = _zeros(CHUNKS)
        for _ in range(piece.blocks):
            wait_until_full(rings.k, step)
            weights = acquire(H.weights, step + turn).load(gl.DotOperandLayout(0, acc_layout(64), 2))
            rescale = H.factors.load(PER_ROW)
            release(H.weights, step + turn)
            out = _accumulate(out, weights, rescale, rings.k, step, 1)
            step += 1
        wait_until_full(H.weights, step + turn)
        factor = H.factors.load(PER_ROW)
        release(H.weights, step + turn)
        _store(Out, R, B, piece, out, factor, 1)
        turn, cursor = turn + 1, advance(B, F, cursor)
