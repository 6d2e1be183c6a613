"""Attention over a cache, paged or not: decoding, drafts, chunks of a prompt, and any mixture of them.

One program runs on each SM. stream_k.py gives it its work, and gather.py feeds its consumers.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from attnhub.call.faults import fault_flags
from attnhub.plugin import CacheTensors, Forward, Problem

from ..common.access import NO_LSE, Rows, new_lse, new_output, rows_of
from ..common.features import Features
from ..common.float8 import BYTE, Float8, bind_float8, load_scales
from ..common.launch import Pointer, ceil_div
from ..common.paging import Cache, Pages, bind_cache, new_tokens
from ..support.cache import with_latent_defaults
from ..support.layout import aligned
from .cache_config import CachePrepared
from .cache_results import RECORD, Results, merge_pieces_kernel, store_columns, store_totals
from .cache_rows import check_piece, context_of, scores_of_block, totals_of
from .gather import Table, new_gathered_ring, producer, widener
from .key_blocks import Operands, walk_key_blocks
from .latent import follower, leader, new_handover
from .products import FIRST, FREE_BARRIER, SECOND, await_earlier_kernel, pair_arrive
from .rings import first_step, release
from .softmax import scale_rows
from .stream_k import Batch, Cursor, advance, piece_at, start_of_share

_YES, _NO = gl.constexpr(True), gl.constexpr(False)


@gluon.jit
def _consumer(
    Out: Rows, R: Results, Faults: gl.tensor, T: Table, Q8: Float8, rings: Operands, B: Batch, F: Features,
    cursor: Cursor, ME: gl.constexpr, IS_FP8: gl.constexpr,
) -> None:  # fmt: skip
    CONSUMERS: gl.constexpr = rings.q.full.shape[0]
    if ME == SECOND:
        pair_arrive(FREE_BARRIER)
    turn, step = first_step(), first_step()
    while cursor.left > 0:
        piece = piece_at(B, F, cursor)
        row, is_bad = piece.row + 64 * ME, check_piece(Faults, T, B, piece)
        k_scale, v_scale = load_scales(Q8, piece.batch, piece.kv_head) if IS_FP8 else (1.0, 1.0)
        context = context_of(B, F, piece, row, k_scale)
        start, end = context.full_start - piece.origin, context.full_end - piece.origin
        blocks = 0, piece.blocks - 1, gl.cdiv(start, B.KEYS), end // B.KEYS
        out, row_max, row_sum, step = walk_key_blocks(  # one consumer waits for the memory, and gains by less code
            step, rings, F, scores_of_block, context, blocks, turn * CONSUMERS + ME, ME, CONSUMERS > 1
        )
        factor, peak, total = totals_of(B, F, piece, row, row_max, row_sum, is_bad)
        out = scale_rows(warpgroup_mma_wait(0, deps=[out]), factor * v_scale)
        release(rings.v, step)
        store_totals(Out, R, B, piece, row, peak, total)
        store_columns(Out, R, B, piece, row, 0, out)
        turn, step, cursor = turn + 1, step + 1, advance(B, F, cursor)


@gluon.jit
def _begin(B: Batch, R: Results, F: Features) -> Cursor:
    await_earlier_kernel()
    gl.store(R.records + RECORD * gl.program_id(0), 0)
    return start_of_share(B, F)


@gluon.jit
def _run(
    Q: Rows, K: Cache, V: Cache, T: Table, B: Batch, R: Results, Out: Rows, F: Features, Q8: Float8, Faults: gl.tensor,
    SLOTS: gl.constexpr, CHUNKS: gl.constexpr, WIDTH: gl.constexpr, VALUE_WIDTH: gl.constexpr, LATENT: gl.constexpr,
) -> None:  # fmt: skip
    DTYPE: gl.constexpr = Q.pointer.dtype.element_ty
    CONSUMERS: gl.constexpr = B.ROWS // 64
    KEYS: gl.constexpr = B.KEYS
    q_ring = new_gathered_ring(DTYPE, 64, WIDTH, CONSUMERS, 1, CHUNKS)
    if LATENT:
        k_ring = new_gathered_ring(DTYPE, KEYS, WIDTH, SLOTS, 2, CHUNKS)
        rings, H = Operands(q_ring, k_ring, k_ring), new_handover(DTYPE, KEYS)
        HALF: gl.constexpr = VALUE_WIDTH // 128  # in chunks
        cursor = _begin(B, R, F)
        gl.warp_specialize([
            (leader, (Out, R, Faults, T, rings, H, B, F, cursor, HALF)),
            (follower, (Out, R, rings, H, B, F, cursor, HALF)),
            (producer, (Q, K, V, T, rings, B, F, cursor, _NO)),
        ], [4, 4], [208, 72])  # fmt: skip
    elif K.pointer.dtype.element_ty == BYTE:
        stored = Operands(
            q_ring, new_gathered_ring(BYTE, KEYS, WIDTH, SLOTS, 1), new_gathered_ring(BYTE, KEYS, VALUE_WIDTH, SLOTS, 1)
        )
        rings = Operands(
            q_ring, new_gathered_ring(DTYPE, KEYS, WIDTH, 1, 1, WRITERS=1),
            new_gathered_ring(DTYPE, KEYS, VALUE_WIDTH, 2, 1, WRITERS=1),
        )  # fmt: skip
        cursor = _begin(B, R, F)
        gl.warp_specialize([
            (_consumer, (Out, R, Faults, T, Q8, rings, B, F, cursor, FIRST, _YES)),
            (widener, (stored, rings, Q8, B, F, cursor)),
            (producer, (Q, K, V, T, stored, B, F, cursor, _YES)),
        ], [4, 4], [160, 104])  # fmt: skip
    else:
        rings = Operands(
            q_ring, new_gathered_ring(DTYPE, KEYS, WIDTH, SLOTS, CONSUMERS, CHUNKS),
            new_gathered_ring(DTYPE, KEYS, VALUE_WIDTH, SLOTS, CONSUMERS),
        )  # fmt: skip
        cursor = _begin(B, R, F)
        if CONSUMERS == 1:
            gl.warp_specialize([
                (_consumer, (Out, R, Faults, T, Q8, rings, B, F, cursor, FIRST, _NO)),
                (producer, (Q, K, V, T, rings, B, F, cursor, _YES)),
            ], [4], [240])  # fmt: skip
        else:
            gl.warp_specialize([
                (_consumer, (Out, R, Faults, T, Q8, rings, B, F, cursor, FIRST, _NO)),
                (_consumer, (Out, R, Faults, T, Q8, rings, B, F, cursor, SECOND, _NO)),
                (producer, (Q, K, V, T, rings, B, F, cursor, _YES)),
            ], [4, 4], [216, 72])  # fmt: skip


@gluon.jit(
    do_not_specialize=[
        "capacity", "pages", "table_stride", "lse_stride", "seq_q", "new", "kv_heads", "batches",
    ]
)  # fmt: skip
def cache_kernel(
    K: Cache, V: Cache, P: Pages, Lengths: gl.tensor, Offsets: gl.tensor, capacity: gl.tensor, pages: gl.tensor,
    table_stride: gl.tensor, Q: Rows, F: Features, Q8: Float8, Faults: gl.tensor, Out: Rows, Lse: gl.tensor,
    lse_stride: gl.tensor, Parts: gl.tensor, Records: gl.tensor, seq_q: gl.tensor, new: gl.tensor, kv_heads: gl.tensor,
    batches: gl.tensor, TEAM: gl.constexpr, GROUP: gl.constexpr, ROWS: gl.constexpr, KEYS: gl.constexpr,
    SLOTS: gl.constexpr, CHUNKS: gl.constexpr, WIDTH: gl.constexpr, VALUE_WIDTH: gl.constexpr, LATENT: gl.constexpr,
    TILE_COST: gl.constexpr, LEAST_COST: gl.constexpr,
) -> None:  # fmt: skip
    _run(  # a tuple keeps its constants as an argument, and not in a variable
        Q, K, V, None if P is None else Table(P.table, P.size, table_stride, pages),
        Batch(Lengths, Offsets, batches, seq_q, new, capacity, kv_heads, TEAM, TILE_COST, LEAST_COST, GROUP, ROWS,
              KEYS),
        Results(Lse, lse_stride, Parts, Records), Out, F, Q8, Faults, SLOTS, CHUNKS, WIDTH, VALUE_WIDTH, LATENT,
    )  # fmt: skip


def cache(prepared: CachePrepared, problem: Problem, tensors: CacheTensors) -> Forward:
    """Appends the new tokens, if any, and attends to the cache."""
    if problem.latent:
        tensors = with_latent_defaults(problem, tensors)
    cache_arguments, cache_variant = bound = bind_cache(tensors, prepared.layouts)
    q = aligned(prepared.appender.append(problem, tensors, bound) if prepared.appender else tensors.q)
    tile, team, merge_tile = prepared.config(problem)
    programs, seq_q, device = prepared.num_sms // team * team, problem.seq_q, q.get_device()
    out, lse = new_output(problem, q), new_lse(problem, q) if prepared.needs_lse else None
    floats = 2 * programs * tile.rows * (problem.dim_v + 2)
    parts = q.new_empty(size=(floats + RECORD.value * programs,), dtype=torch.float32)
    (q_rows,), q_layout = rows_of((q, prepared.layouts.q))
    out_rows, out_layout = prepared.layouts.out.result(out, 0 if problem.packed_queries else seq_q)
    lse_arguments = NO_LSE if lse is None else (lse, problem.tokens_q if problem.packed_queries else seq_q)
    results = out_rows, *lse_arguments, parts, Pointer(torch.int32, parts.data_ptr() + 4 * floats)
    features, feature_traits = prepared.features.bind_cache(tensors)
    float8, scale_traits = bind_float8(problem, tensors)
    arguments = (
        *cache_arguments, q_rows, features, float8, fault_flags(q.is_cuda), *results, seq_q, new_tokens(tensors),
        problem.kv_heads, problem.batch, team, prepared.group, *tile,
    )  # fmt: skip
    variant = cache_variant, q_layout, out_layout, feature_traits, scale_traits, tile, team
    launch = prepared.launcher.launch
    launch(cache_kernel, (programs, 1, 1), arguments, device, variant, overlaps=True)

    _, rows, columns = merge_tile
    grid = programs, ceil_div(min(seq_q * prepared.group, tile.rows), rows), ceil_div(problem.dim_v, columns)
    arguments = *results, tensors.cu_seqlens_q, seq_q, problem.kv_heads, team, prepared.group, tile.rows, *merge_tile
    launch(merge_pieces_kernel, grid, arguments, device, (variant, merge_tile), overlaps=True)
    return Forward(out, lse)
