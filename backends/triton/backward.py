"""The backward pass: one kernel for dQ, then one for dK and dV. Without atomics it is deterministic, and it
is faster than one kernel that adds into dQ. Only the gradients of a score function's tensors take atomics."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnhub.plugin import Forward, Gradients, Problem, Tensors

from ..common.access import Rows, load_tile, locate, lse_offset, rows_of, span_of, store_tile
from ..common.direct_launch import traits
from ..common.features import Features
from ..common.large_lse import has_large_rows, sink_weights, split_lse, subtract_peaks
from ..common.launch import ceil_div
from ..common.scores import head_of, modify_scores, modify_scores_gradient
from ..common.softmax import exponent_offset, weights_from
from ..common.splits import new_parts, sum_splits
from ..common.visibility import (
    hide_keys,
    hide_masked,
    hide_queries,
    live_span,
    load_keys,
    visible_keys,
    visible_queries,
)
from ..functions.binder import with_gradients
from ..functions.tile_lists import TileLists, entry_at, list_of, list_tiles, steps_of
from ..support.captured import finish_gradients, new_gradients
from .bias_gradient import bias_gradient
from .gradient_steps import (
    Statistics,
    load_peaks,
    load_statistics,
    new_statistics,
    score_gradients,
    statistics_rows,
    store_statistics,
)
from .prepared import Prepared


@triton.jit
def _head_of_part(head: tl.tensor, splits: tl.tensor) -> tl.tensor:
    return head if splits is None else head * splits + tl.program_id(1)


@triton.jit(do_not_specialize=["max_seqlen_q", "max_seqlen_k", "heads", "group", "lse_stride", "splits"])
def dq_kernel(
    Q: Rows, K: Rows, V: Rows, DOut: Rows, S: Statistics, OffsetsQ: tl.tensor, OffsetsK: tl.tensor, F: Features,
    max_seqlen_q: tl.tensor, max_seqlen_k: tl.tensor, heads: tl.tensor, group: tl.tensor, Out: Rows, DQ: Rows,
    Lse: tl.tensor, DLse: tl.tensor, DSinks: tl.tensor, lse_stride: tl.tensor, splits: tl.tensor, L: TileLists,
    D: tl.constexpr, DV: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """Every split of the keys writes the same statistics."""
    blocks = tl.cdiv(max_seqlen_q, BQ)
    batch, h, block = locate(blocks, heads, F.heads_outermost)
    q0 = (blocks - 1 - block) * BQ
    queries, keys = span_of(OffsetsQ, batch, max_seqlen_q), span_of(OffsetsK, batch, max_seqlen_k)
    if q0 >= queries.length:
        return
    head = head_of(F, batch, h, queries.length, keys.length)
    rows, columns = tl.arange(0, BQ), tl.arange(0, BK)[None, :]
    position = head.shift + q0
    visible = visible_keys(F, batch, keys.length, position + rows, position, position + BQ - 1)

    at, exists = lse_offset(OffsetsQ, queries, h, heads, lse_stride) + q0 + rows, rows < queries.length - q0
    lse = tl.load(Lse + at, mask=exists, other=float("-inf"))
    q, d_out = load_tile(Q, queries, h, q0, BQ, D), load_tile(DOut, queries, h, q0, BQ, DV)
    delta = tl.sum(load_tile(Out, queries, h, q0, BQ, DV).to(tl.float32) * d_out.to(tl.float32), 1)
    if DLse is not None:
        delta -= tl.load(DLse + at, mask=lse != float("-inf"), other=0.0)
    peaks, has_peaks = tl.zeros([BQ], tl.float32), False if F.large_lse is None else has_large_rows(lse, F)
    if F.large_lse is not None and has_peaks:
        peaks, lse = split_lse(lse, S.has_peaks, q, K, F, queries, keys, h, group, q0, BK)
    if DSinks is not None:
        part = (tl.cast(batch, tl.int64) * heads + h) * blocks + block
        tl.store(DSinks + part, -tl.sum(sink_weights(F, h, peaks, lse) * delta))
    offset, live = exponent_offset(lse), live_span(F, keys)
    store_statistics(S, statistics_rows(S, OffsetsQ, queries, h, q0, BQ), offset, delta, peaks)

    dq = tl.zeros([BQ, D], tl.float32)
    Tiles = None if L is None else list_of(L, batch, h, q0 // BQ)
    start, end = steps_of(Tiles, visible, tl.program_id(1), splits, BK)
    entry = None if L is None else entry_at(Tiles, start, end, BK)
    for step in range(start, end, BK):
        k0 = step if L is None else (entry >> 1) * BK
        k, v = load_keys(K, F, live, h // group, k0, BK, D), load_keys(V, F, live, h // group, k0, BK, DV)
        dots = tl.dot(q, k.T, input_precision=F.precision)
        scores, saved = modify_scores(dots, F, head, q0, k0, rows[:, None], columns)
        if F.bias is not None or has_peaks:
            scores = subtract_peaks(scores, F, peaks[:, None])
        d_weights = tl.dot(d_out, v.T, input_precision=F.precision)
        weights = hide_keys(weights_from(F, scores, offset[:, None]), F, visible, k0, 0.0)
        if L is not None:
            if entry & 1:
                weights = hide_masked(weights, F, head, q0, k0, rows[:, None], columns, 0.0)
            entry = entry_at(Tiles, step + BK, end, BK)
        d_scores, _ = score_gradients(F, head, q0, k0, rows[:, None], columns, weights, d_weights, delta[:, None])
        if F.score_mod is not None:
            F.score_mod(saved[1], batch, h, q0 + rows[:, None], k0 + columns, F.score_values, d_scores)
        d_dots = modify_scores_gradient(d_scores, F, saved)
        dq = tl.dot(d_dots.to(k.dtype), k, dq, input_precision=F.precision)
    store_tile(DQ, queries, _head_of_part(h, splits), q0, dq * F.scale)


@triton.jit(do_not_specialize=["max_seqlen_q", "max_seqlen_k", "heads", "splits"])  # a constant group of 1 drops a loop
def dkv_kernel(
    Q: Rows, K: Rows, V: Rows, DOut: Rows, S: Statistics, OffsetsQ: tl.tensor, OffsetsK: tl.tensor, F: Features,
    max_seqlen_q: tl.tensor, max_seqlen_k: tl.tensor, heads: tl.tensor, group: tl.tensor, DK: Rows, DValues: Rows,
    splits: tl.tensor, L: TileLists, D: tl.constexpr, DV: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles of scores are (keys, queries) here, so that none has to be transposed in registers.

    Either result may be None; the compiler then drops what only that one needs.
    """
    batch, kv_head, block = locate(tl.cdiv(max_seqlen_k, BK), heads // group, F.heads_outermost)
    k0 = block * BK
    queries, keys = span_of(OffsetsQ, batch, max_seqlen_q), span_of(OffsetsK, batch, max_seqlen_k)
    if k0 >= keys.length:
        return
    tl.assume(max_seqlen_q > 0)  # a path that skips the loop can make ptxas serialise its products
    rows, columns = tl.arange(0, BQ)[None, :], tl.arange(0, BK)[:, None]
    visible = visible_queries(F, batch, queries.length, keys.length, k0, BK)

    live, has_peaks = live_span(F, keys), False if S.has_peaks is None else tl.load(S.has_peaks) != 0
    k, v = load_keys(K, F, live, kv_head, k0, BK, D), load_keys(V, F, live, kv_head, k0, BK, DV)
    dk, dv = tl.zeros([BK, D], tl.float32), tl.zeros([BK, DV], tl.float32)
    start, end = steps_of(None, visible, tl.program_id(1), splits, BQ)
    for member in range(group):
        h = kv_head * group + member
        head = head_of(F, batch, h, queries.length, keys.length)
        if L is not None:  # each head may have its own list
            Tiles = list_of(L, batch, h, block)
            start, end = steps_of(Tiles, visible, tl.program_id(1), splits, BQ)
            entry = entry_at(Tiles, start, end, BQ)
        for step in range(start, end, BQ):
            q0 = step if L is None else (entry >> 1) * BQ
            q, d_out = load_tile(Q, queries, h, q0, BQ, D), load_tile(DOut, queries, h, q0, BQ, DV)
            offset, delta = load_statistics(S, OffsetsQ, queries, h, q0, BQ)
            dots = tl.dot(k, q.T, input_precision=F.precision)
            scores, saved = modify_scores(dots, F, head, q0, k0, rows, columns)
            if F.bias is not None or has_peaks:
                scores -= load_peaks(S, OffsetsQ, queries, h, q0, BQ)[None, :]
            # After the branch and before the exponentials, so that ptxas runs those beside this product.
            d_weights = tl.dot(v, d_out.T, input_precision=F.precision)
            weights = hide_queries(weights_from(F, scores, offset[None, :]), F, visible, q0)
            if L is not None:
                if entry & 1:
                    weights = hide_masked(weights, F, head, q0, k0, rows, columns, 0.0)
                entry = entry_at(Tiles, step + BQ, end, BQ)
            d_scores, kept = score_gradients(F, head, q0, k0, rows, columns, weights, d_weights, delta[None, :])
            if DValues is not None:
                dv = tl.dot(kept.to(q.dtype), d_out, dv, input_precision=F.precision)
            if DK is not None:
                d_dots = modify_scores_gradient(d_scores, F, saved)
                dk = tl.dot(d_dots.to(q.dtype), q, dk, input_precision=F.precision)
    if DK is not None:
        store_tile(DK, keys, _head_of_part(kv_head, splits), k0, dk * F.scale)
    if DValues is not None:
        store_tile(DValues, keys, _head_of_part(kv_head, splits), k0, dv if F.seed is None else dv * F.keep_scale)


def backward(
    prepared: Prepared, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
) -> Gradients:
    q, k, v, lse = tensors.q, tensors.k, tensors.v, saved.lse
    assert lse is not None
    (tile, q_splits, _, _), (dkv_tile, k_splits, _, _), dv_tile = prepared.configs.backward(problem)
    launcher, device, batch, heads = prepared.launcher, q.get_device(), problem.batch, problem.heads
    dq = new_parts(q, q_splits, torch.float32)
    dk, dv = new_parts(k, k_splits, torch.float32), new_parts(v, k_splits, torch.float32)
    own, seq_q, seq_k = prepared.layouts, problem.seq_q, problem.seq_k
    (*operands, out_rows), layouts = rows_of((q, own.q), (k, own.k), (v, own.v), (d_out, own.out), (saved.out, own.out))
    rows_q, rows_k = (0, 0) if prepared.is_packed else (seq_q, seq_k)
    dq_rows, dq_layout = own.q.parts(dq, rows_q, q_splits)
    (dk_rows, dk_layout), (dv_rows, dv_layout) = own.k.parts(dk, rows_k, k_splits), own.v.parts(dv, rows_k, k_splits)
    features, feature_traits = prepared.features.bind(problem, tensors)
    totals = None
    if problem.score_mod_grad:
        totals = new_gradients(tensors.score_mod, torch.float32)
        features = with_gradients(features, tensors, totals)
    statistics = new_statistics(problem, features, tile.queries, lse)
    offsets_q, offsets_k = tensors.cu_seqlens_q, tensors.cu_seqlens_k
    shared = *operands, statistics, offsets_q, offsets_k, features, seq_q, seq_k, heads, prepared.group
    others = traits((lse, d_lse, offsets_q, offsets_k) if prepared.is_packed else (lse, d_lse))
    variant = layouts, dq_layout, dk_layout, dv_layout, feature_traits, others, tile, statistics.stride >> 31
    widths = prepared.width, prepared.value_width

    blocks = ceil_div(seq_q, tile.queries)
    sink_parts = lse.new_zeros(size=(batch, heads, blocks)) if problem.sinks_grad else None
    lists = problem.block_mask and list_tiles(launcher, problem, tensors, features, variant, tile)
    arguments = (
        *shared, out_rows, dq_rows, lse, d_lse, sink_parts, rows_q or problem.tokens_q,
        q_splits if q_splits > 1 else None, lists, *widths, tile.queries, tile.keys,
    )  # fmt: skip
    launcher.launch(dq_kernel, (blocks * batch * heads, q_splits, 1), arguments, device, variant, tile)

    launches: Any = ((dkv_tile, dk_rows, dv_rows),)
    if dv_tile:
        launches = (dkv_tile, dk_rows, None), (dv_tile, None, dv_rows)
    for tile, dk_part, dv_part in launches:
        grid = ceil_div(seq_k, tile.keys) * batch * problem.kv_heads, k_splits, 1
        lists = problem.block_mask and list_tiles(launcher, problem, tensors, features, variant, tile, by_keys=True)
        splits = k_splits if k_splits > 1 else None
        arguments = *shared, dk_part, dv_part, splits, lists, *widths, tile.queries, tile.keys
        launcher.launch(dkv_kernel, grid, arguments, device, (variant, dk_part is None, dv_part is None), tile)

    (dq,), (dk, dv) = sum_splits(launcher, (dq,), (q,), q_splits), sum_splits(launcher, (dk, dv), (k, v), k_splits)
    d_bias = bias_gradient(prepared, problem, (*operands, statistics, features), variant) if problem.bias_grad else None
    d_sinks = None if sink_parts is None else sink_parts.sum((0, 2))
    gradients = Gradients(dq, dk, dv, d_bias, d_sinks)
    return gradients if totals is None else gradients.with_score_mod(finish_gradients(tensors.score_mod, totals))
