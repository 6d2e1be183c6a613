"""The tangents of the output and the LSE, from the saved output and LSE of any backend's forward pass.

With P the weights and tS the tangent of the scores, tLSE = rowsum(P * tS) and tO = (P * tS) V + P tV - tLSE * O.
That is five products, one accumulator and no running maximum. A tangent that is None compiles away with its product.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnhub.call.tangents import Tangents
from attnhub.plugin import Forward, Problem, Tensors

from ..common.access import Layouts, Rows, load_tile, locate, lse_offset, new_like, rows_of, span_of, store_tile
from ..common.direct_launch import traits
from ..common.features import FeatureBinder, Features
from ..common.large_lse import has_large_rows, sink_weights, split_lse, subtract_peaks
from ..common.launch import ceil_div, launcher_for, padded
from ..common.scores import apply_dropout, head_of, load_bias, modify_scores, modify_scores_gradient
from ..common.softmax import exponent_offset, weights_from
from ..common.tiles import Family, Tile
from ..common.visibility import hide_keys, live_span, load_keys, visible_keys

_WIDEST_ROW = 512  # bytes. Wider heads leave no room in shared memory for six tiles


@triton.jit(do_not_specialize=["max_seqlen_q", "max_seqlen_k", "heads", "group", "lse_stride"])
def tangent_kernel(
    Q: Rows, K: Rows, V: Rows, Out: Rows, TQ: Rows, TK: Rows, TV: Rows, TOut: Rows, Lse: tl.tensor, TLse: tl.tensor,
    OffsetsQ: tl.tensor, OffsetsK: tl.tensor, F: Features, TBias: Features, TSinks: tl.tensor, max_seqlen_q: tl.tensor,
    max_seqlen_k: tl.tensor, heads: tl.tensor, group: tl.tensor, lse_stride: tl.tensor, D: tl.constexpr,
    DV: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr, HAS_T_BIAS: tl.constexpr,
) -> None:  # fmt: skip
    """`TBias` is `F` with the bias's tangent in place of the bias. Triton 3.6 cannot compare it with None."""
    blocks = tl.cdiv(max_seqlen_q, BQ)
    batch, h, block = locate(blocks, heads, F.heads_outermost)
    q0 = (blocks - 1 - block) * BQ  # the longest causal rows first
    queries, keys = span_of(OffsetsQ, batch, max_seqlen_q), span_of(OffsetsK, batch, max_seqlen_k)
    if q0 >= queries.length:
        return
    head = head_of(F, batch, h, queries.length, keys.length)
    rows, columns = tl.arange(0, BQ), tl.arange(0, BK)[None, :]
    position = head.shift + q0
    visible = visible_keys(F, batch, keys.length, position + rows, position, position + BQ - 1)

    at, exists = lse_offset(OffsetsQ, queries, h, heads, lse_stride) + q0 + rows, rows < queries.length - q0
    lse = tl.load(Lse + at, mask=exists, other=float("-inf"))
    q = load_tile(Q, queries, h, q0, BQ, D)
    t_q = None if TQ is None else load_tile(TQ, queries, h, q0, BQ, D)
    peaks, has_peaks = tl.zeros([BQ], tl.float32), False if F.large_lse is None else has_large_rows(lse, F)
    if F.large_lse is not None and has_peaks:
        peaks, lse = split_lse(lse, None, q, K, F, queries, keys, h, group, q0, BK)
    offset, live = exponent_offset(lse), live_span(F, keys)

    t_out, t_lse = tl.zeros([BQ, DV], tl.float32), tl.zeros([BQ], tl.float32)
    if TSinks is not None:
        t_lse = sink_weights(F, h, peaks, lse) * tl.load(TSinks + h)
    for k0 in range(visible.start // BK * BK, visible.end, BK):
        k = load_keys(K, F, live, h // group, k0, BK, D)
        dots = tl.dot(q, k.T, input_precision=F.precision)
        scores, saved = modify_scores(dots, F, head, q0, k0, rows[:, None], columns)
        if F.bias is not None or has_peaks:
            scores = subtract_peaks(scores, F, peaks[:, None])
        t_scores = tl.zeros([BQ, BK], tl.float32)
        if TQ is not None:
            t_scores = tl.dot(t_q, k.T, t_scores, input_precision=F.precision)
        if TK is not None:
            t_k = load_keys(TK, F, live, h // group, k0, BK, D)
            t_scores = tl.dot(q, t_k.T, t_scores, input_precision=F.precision)
        weights = hide_keys(weights_from(F, scores, offset[:, None]), F, visible, k0, 0.0)
        if TQ is not None or TK is not None or HAS_T_BIAS:
            t_scores = modify_scores_gradient(t_scores * F.scale, F, saved)
            if HAS_T_BIAS:  # it may be NaN where the bias is hidden
                t_bias = load_bias(TBias, head, q0, k0, rows[:, None], columns).to(tl.float32)
                t_scores += tl.where(weights == 0, 0.0, t_bias)
            moved = weights * t_scores
            t_lse += tl.sum(moved, 1)
            moved = apply_dropout(moved, F, head, q0, k0, rows[:, None], columns)
            v = load_keys(V, F, live, h // group, k0, BK, DV)
            t_out = tl.dot(moved.to(v.dtype), v, t_out, input_precision=F.precision)
        if TV is not None:
            kept = apply_dropout(weights, F, head, q0, k0, rows[:, None], columns)
            t_v = load_keys(TV, F, live, h // group, k0, BK, DV)
            t_out = tl.dot(kept.to(t_v.dtype), t_v, t_out, input_precision=F.precision)

    if F.seed is not None:
        t_out *= F.keep_scale
    t_out -= t_lse[:, None] * load_tile(Out, queries, h, q0, BQ, DV).to(tl.float32)
    store_tile(TOut, queries, h, q0, t_out)
    tl.store(TLse + at, t_lse, mask=exists)


def fits(problem: Problem) -> bool:
    return max(problem.dim, problem.dim_v) * problem.dtype.itemsize <= _WIDEST_ROW


def tile_for(problem: Problem, family: Family) -> Tile:
    """That of the dQ kernel, which walks the keys in the same way. A step loads twice as much, so it takes half the
    keys, except of narrow heads: there it has room, and with half ptxas would serialise the products."""
    queries, keys, warps, stages = family.tiles_for(problem).dq[:4]
    is_narrow = problem.dtype != torch.float32 and max(problem.dim, problem.dim_v) <= 64
    return Tile(queries, keys if is_narrow else max(keys // 2, 16), warps, stages)


def tangent(
    family: Family, problem: Problem, tensors: Tensors, saved: Forward, direction: Tangents
) -> tuple[Tensor, Tensor]:
    q, lse, offsets, layouts = tensors.q, saved.lse, (tensors.cu_seqlens_q, tensors.cu_seqlens_k), Layouts(problem)
    assert lse is not None
    binder, tile, is_packed = FeatureBinder(problem, family), tile_for(problem, family), problem.call == "packed"
    own = layouts.q, layouts.k, layouts.v
    operands, operand_traits = rows_of(*zip((*tensors[:3], saved.out), (*own, layouts.out), strict=True))
    moving = [None if x is None else rows_of((x, layout)) for x, layout in zip(direction, own, strict=False)]
    t_out, t_lse = new_like(saved.out), torch.empty_like(lse)
    out_rows, out_traits = layouts.out.result(t_out, 0 if is_packed else problem.seq_q)
    features, feature_traits = binder.bind(problem, tensors)
    t_bias: Any = (None, None)
    if direction.bias is not None:
        t_bias = binder.bind(problem, tensors._replace(bias=direction.bias))
    t_sinks = None if direction.sinks is None else direction.sinks.contiguous()
    arguments = (
        *operands, *(each and each[0][0] for each in moving), out_rows, lse, t_lse, *offsets, features, t_bias[0],
        t_sinks, problem.seq_q, problem.seq_k, problem.heads, problem.heads // problem.kv_heads,
        problem.tokens_q if is_packed else problem.seq_q, padded(problem.dim), padded(problem.dim_v), *tile[:2],
        direction.bias is not None,
    )  # fmt: skip
    variant = (
        operand_traits, *(each and each[1] for each in moving), out_traits, feature_traits, t_bias[1],
        traits((lse, t_sinks, *offsets)),
    )  # fmt: skip
    grid = ceil_div(problem.seq_q, tile.queries) * problem.batch * problem.heads, 1, 1
    launcher_for(problem, binder.fixed_traits).launch(tangent_kernel, grid, arguments, q.get_device(), variant, tile)
    return t_out, t_lse
