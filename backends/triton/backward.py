"""The backward pass: one kernel for dQ, then one for dK and dV. Without atomics it is always deterministic, and it
is faster than one kernel that adds into dQ."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnhub.plugin import Forward, Gradients, Problem, Tensors

from ..common.access import Rows, load_tile, locate, lse_offset, rows_of, span_of, store_tile
from ..common.large_lse import below_peaks, has_large_rows, sink_weights, split_lse
from ..common.launch import allocate, ceil_div, launch, padded
from ..common.scores import Features, features_of, head_of, modify
from ..common.softmax import exponent_offset, weights_from
from ..common.tiles import Family, Tile
from ..common.visibility import hide_keys, hide_queries, keys_in_reach, live_span, load_keys, queries_in_reach
from .bias_gradient import bias_gradient
from .gradient_steps import (
    Statistics,
    load_peaks,
    load_statistics,
    new_statistics,
    score_gradients,
    statistics_rows,
    store_statistics,
    through_softcap,
)


@triton.jit(do_not_specialize=["longest_q", "longest_k", "heads", "group", "lse_stride"])
def dq_kernel(
    Q: Rows, K: Rows, V: Rows, DOut: Rows, S: Statistics, OffsetsQ: tl.tensor, OffsetsK: tl.tensor, F: Features,
    longest_q: tl.tensor, longest_k: tl.tensor, heads: tl.tensor, group: tl.tensor, Out: Rows, DQ: Rows, Lse: tl.tensor,
    DLse: tl.tensor, DSinks: tl.tensor, lse_stride: tl.tensor, D: tl.constexpr, DV: tl.constexpr, BQ: tl.constexpr,
    BK: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(longest_q, BQ)
    batch, h, block = locate(blocks, heads, F.heads_outermost)
    q0 = (blocks - 1 - block) * BQ
    queries, keys = span_of(OffsetsQ, batch, longest_q), span_of(OffsetsK, batch, longest_k)
    if q0 >= queries.length:
        return
    head = head_of(F, batch, h, queries.length, keys.length)
    rows, columns = tl.arange(0, BQ), tl.arange(0, BK)[None, :]
    reach = keys_in_reach(F, batch, keys.length, head.shift + q0 + rows, head.shift + q0, head.shift + q0 + BQ - 1)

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
    for k0 in range(reach.start // BK * BK, reach.end, BK):
        k, v = load_keys(K, F, live, h // group, k0, BK, D), load_keys(V, F, live, h // group, k0, BK, DV)
        dots = tl.dot(q, k.T, input_precision=F.precision)
        scores, capped = modify(dots, F, head, q0, k0, rows[:, None], columns)
        if F.bias is not None or has_peaks:
            scores = below_peaks(scores, F, peaks[:, None])
        d_weights = tl.dot(d_out, v.T, input_precision=F.precision)
        weights = hide_keys(weights_from(F, scores, offset[:, None]), F, reach, k0, 0.0)
        d_scores, _ = score_gradients(F, head, q0, k0, rows[:, None], columns, weights, d_weights, delta[:, None])
        dq = tl.dot(through_softcap(F, d_scores, capped).to(k.dtype), k, dq, input_precision=F.precision)
    store_tile(DQ, queries, h, q0, dq * F.scale)


@triton.jit(do_not_specialize=["longest_q", "longest_k", "heads"])  # a group of 1 is specialised, which drops a loop
def dkv_kernel(
    Q: Rows, K: Rows, V: Rows, DOut: Rows, S: Statistics, OffsetsQ: tl.tensor, OffsetsK: tl.tensor, F: Features,
    longest_q: tl.tensor, longest_k: tl.tensor, heads: tl.tensor, group: tl.tensor, DK: Rows, DValues: Rows,
    D: tl.constexpr, DV: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles of scores are (keys, queries) here, so that none has to be transposed in registers.

    Either result may be None; the compiler then drops what only that one needs.
    """
    batch, kv_head, block = locate(tl.cdiv(longest_k, BK), heads // group, F.heads_outermost)
    k0 = block * BK
    queries, keys = span_of(OffsetsQ, batch, longest_q), span_of(OffsetsK, batch, longest_k)
    if k0 >= keys.length:
        return
    tl.assume(longest_q > 0)  # a path that skips the loop can make ptxas serialise its products
    rows, columns = tl.arange(0, BQ)[None, :], tl.arange(0, BK)[:, None]
    reach = queries_in_reach(F, batch, queries.length, keys.length, k0, BK)

    live, has_peaks = live_span(F, keys), False if S.has_peaks is None else tl.load(S.has_peaks) != 0
    k, v = load_keys(K, F, live, kv_head, k0, BK, D), load_keys(V, F, live, kv_head, k0, BK, DV)
    dk, dv = tl.zeros([BK, D], tl.float32), tl.zeros([BK, DV], tl.float32)
    for member in range(group):
        h = kv_head * group + member
        head = head_of(F, batch, h, queries.length, keys.length)
        for q0 in range(reach.start // BQ * BQ, reach.end, BQ):
            q, d_out = load_tile(Q, queries, h, q0, BQ, D), load_tile(DOut, queries, h, q0, BQ, DV)
            offset, delta = load_statistics(S, OffsetsQ, queries, h, q0, BQ)
            dots = tl.dot(k, q.T, input_precision=F.precision)
            scores, capped = modify(dots, F, head, q0, k0, rows, columns)
            if F.bias is not None or has_peaks:
                scores -= load_peaks(S, OffsetsQ, queries, h, q0, BQ)[None, :]
            # After the branch and before the exponentials, so that ptxas runs those beside this product.
            d_weights = tl.dot(v, d_out.T, input_precision=F.precision)
            weights = hide_queries(weights_from(F, scores, offset[None, :]), F, reach, q0)
            d_scores, survivors = score_gradients(F, head, q0, k0, rows, columns, weights, d_weights, delta[None, :])
            if DValues is not None:
                dv = tl.dot(survivors.to(q.dtype), d_out, dv, input_precision=F.precision)
            if DK is not None:
                dk = tl.dot(through_softcap(F, d_scores, capped).to(q.dtype), q, dk, input_precision=F.precision)
    if DK is not None:
        store_tile(DK, keys, kv_head, k0, dk * F.scale)
    if DValues is not None:
        store_tile(DValues, keys, kv_head, k0, dv if F.seed is None else dv * F.keep_scale)


def backward(
    problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None, family: Family
) -> Gradients:
    assert saved.lse is not None
    tiles, (q, k, v) = family.tiles_for(problem), tensors[:3]
    dq, dk, dv = allocate(q, q.shape), allocate(k, k.shape), allocate(v, v.shape)
    operands = rows_of(q), rows_of(k), rows_of(v), rows_of(d_out), new_statistics(problem, tiles.dq.queries, q)
    features = features_of(problem, tensors, family)
    shared = (
        *operands, tensors.cu_seqlens_q, tensors.cu_seqlens_k, features,
        problem.seq_q, problem.seq_k, problem.heads, problem.heads // problem.kv_heads,
    )  # fmt: skip
    dims = padded(problem.dim), padded(problem.dim_v)

    tile, blocks = tiles.dq, ceil_div(problem.seq_q, tiles.dq.queries)
    sink_parts = (
        allocate(q, (problem.batch, problem.heads, blocks), torch.float32, zeroed=True) if problem.sinks_grad else None
    )
    launch(
        dq_kernel, (blocks * problem.batch * problem.heads,), *shared, rows_of(saved.out), rows_of(dq), saved.lse,
        d_lse, sink_parts, saved.lse.shape[-1], *dims, tile.queries, tile.keys, tile=tile,
    )  # fmt: skip
    launches: list[tuple[Tile, Rows | None, Rows | None]] = [(tiles.dkv, rows_of(dk), rows_of(dv))]
    if tiles.dv:
        launches = [(tiles.dkv, rows_of(dk), None), (tiles.dv, None, rows_of(dv))]
    for tile, *results in launches:
        launch(
            dkv_kernel, (ceil_div(problem.seq_k, tile.keys) * problem.batch * problem.kv_heads,), *shared, *results,
            *dims, tile.queries, tile.keys, tile=tile,
        )  # fmt: skip
    d_bias = bias_gradient(problem, operands, features, tiles.bias) if problem.bias_grad else None
    return Gradients(dq, dk, dv, d_bias, None if sink_parts is None else sink_parts.sum((0, 2)))
