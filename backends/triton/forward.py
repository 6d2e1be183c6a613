"""The forward pass of dense and packed calls."""

import triton
import triton.language as tl

from attnhub.plugin import Forward, Problem, Tensors

from ..common.access import (
    NO_LSE,
    Rows,
    load_tile,
    locate,
    lse_offset,
    new_lse,
    new_output,
    rows_of,
    span_of,
    store_tile,
)
from ..common.direct_launch import traits
from ..common.features import Features
from ..common.launch import ceil_div, new_tuple
from ..common.scores import apply_dropout, head_of, modify_scores
from ..common.softmax import lowest_score, softmax_end, softmax_step
from ..common.visibility import hide_keys, live_span, load_keys, visible_keys
from .prepared import Prepared


@triton.jit(do_not_specialize=["max_seqlen_q", "max_seqlen_k", "heads", "group", "lse_stride"])
def forward_kernel(
    Q: Rows, K: Rows, V: Rows, Out: Rows, Lse: tl.tensor, OffsetsQ: tl.tensor, OffsetsK: tl.tensor, F: Features,
    max_seqlen_q: tl.tensor, max_seqlen_k: tl.tensor, heads: tl.tensor, group: tl.tensor, lse_stride: tl.tensor,
    D: tl.constexpr, DV: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr, SPLIT: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(max_seqlen_q, BQ)
    batch, h, block = locate(blocks, heads, F.heads_outermost)
    q0 = (blocks - 1 - block) * BQ  # the longest causal rows first
    queries, keys = span_of(OffsetsQ, batch, max_seqlen_q), span_of(OffsetsK, batch, max_seqlen_k)
    if q0 >= queries.length:
        return
    column = tl.program_id(1) * DV if SPLIT else 0
    head = head_of(F, batch, h, queries.length, keys.length)
    rows, columns = tl.arange(0, BQ), tl.arange(0, BK)[None, :]
    position = head.shift + q0
    visible = visible_keys(F, batch, keys.length, position + rows, position, position + BQ - 1)

    q, live = load_tile(Q, queries, h, q0, BQ, D), live_span(F, keys)
    out, row_sum = tl.zeros([BQ, DV], tl.float32), tl.zeros([BQ], tl.float32)
    row_max = row_sum + lowest_score(F.softmax_scale)
    for k0 in range(visible.start // BK * BK, visible.end, BK):
        k = load_keys(K, F, live, h // group, k0, BK, D)
        dots = tl.dot(q, k.T, input_precision=F.precision)
        scores, _ = modify_scores(dots, F, head, q0, k0, rows[:, None], columns)
        scores = hide_keys(scores, F, visible, k0, float("-inf"))
        weights, rescale, row_max, row_sum = softmax_step(scores, row_max, row_sum, F.softmax_scale)
        weights = apply_dropout(weights, F, head, q0, k0, rows[:, None], columns)
        v = load_keys(V, F, live, h // group, k0, BK, DV, column)
        out = tl.dot(weights.to(v.dtype), v, out * rescale[:, None], input_precision=F.precision)

    factor, lse = softmax_end(row_max, row_sum, F.softmax_scale, None if F.sinks is None else tl.load(F.sinks + h))
    if F.seed is not None:
        factor *= F.keep_scale
    store_tile(Out, queries, h, q0, out * factor[:, None], column)
    # Always compiled in: without this, ptxas serialises the products under a bias.
    Lse += lse_offset(OffsetsQ, queries, h, heads, lse_stride)
    tl.store(Lse + q0 + rows, lse, mask=(rows < tl.minimum(queries.length, lse_stride) - q0) & (column == 0))


def forward(prepared: Prepared, problem: Problem, tensors: Tensors) -> Forward:
    q, offsets_q, offsets_k, layouts = tensors.q, tensors.cu_seqlens_q, tensors.cu_seqlens_k, prepared.layouts
    config, seq_q, heads = prepared.configs.dense(problem), problem.seq_q, problem.heads
    tile, columns, parts = config.forward.tile, config.columns, config.parts
    out, lse = new_output(problem, q), new_lse(problem, q) if prepared.needs_lse else None
    rows, variant = rows_of((q, layouts.q), (tensors.k, layouts.k), (tensors.v, layouts.v))
    features, feature_traits = prepared.features.bind(problem, tensors)
    out_rows, out_layout = layouts.out.result(out, 0 if prepared.is_packed else seq_q)
    lse_stride, offsets = (problem.tokens_q, traits((offsets_q, offsets_k))) if prepared.is_packed else (seq_q, None)
    lse_pointer, lse_stride = NO_LSE if lse is None else (lse, lse_stride)
    arguments = (
        *rows, out_rows, lse_pointer, offsets_q, offsets_k, features, seq_q, problem.seq_k, heads, prepared.group,
        lse_stride, prepared.width, columns, tile.queries, tile.keys, parts > 1,
    )  # fmt: skip
    grid = ceil_div(seq_q, tile.queries) * problem.batch * heads, parts, 1
    variant = variant, out_layout, feature_traits, offsets, columns
    prepared.launcher.launch(forward_kernel, grid, arguments, q.get_device(), variant, tile)
    return new_tuple(Forward, (out, lse, ()))
