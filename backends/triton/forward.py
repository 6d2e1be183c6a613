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
from ..common.scores import apply_dropout, head_of, load_bias, load_mask, modify_scores
from ..common.softmax import lowest_score, softmax_step, softmax_totals
from ..common.split_kv import merge, new_output_parts, store_part
from ..common.visibility import anchored, hide_keys, hide_masked, live_span, load_keys, visible_keys
from ..functions.tile_lists import TileLists, entry_at, list_of, list_tiles, steps_of
from .prepared import Prepared


@triton.jit(do_not_specialize=["max_seqlen_q", "max_seqlen_k", "heads", "group", "lse_stride", "splits"])
def forward_kernel(
    Q: Rows, K: Rows, V: Rows, Out: Rows, Lse: tl.tensor, OffsetsQ: tl.tensor, OffsetsK: tl.tensor, F: Features,
    max_seqlen_q: tl.tensor, max_seqlen_k: tl.tensor, heads: tl.tensor, group: tl.tensor, lse_stride: tl.tensor,
    Parts: tl.tensor, splits: tl.tensor, L: TileLists, D: tl.constexpr, DV: tl.constexpr, BQ: tl.constexpr,
    BK: tl.constexpr, SHARES_COLUMNS: tl.constexpr, ANCHORED: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(max_seqlen_q, BQ)
    batch, h, block = locate(blocks, heads, F.heads_outermost)
    q0 = (blocks - 1 - block) * BQ  # the longest causal rows first
    queries, keys = span_of(OffsetsQ, batch, max_seqlen_q), span_of(OffsetsK, batch, max_seqlen_k)
    if q0 >= queries.length:
        return
    column, split = tl.program_id(1) * DV if SHARES_COLUMNS else 0, tl.program_id(2)
    head = head_of(F, batch, h, queries.length, keys.length)
    rows, columns = tl.arange(0, BQ), tl.arange(0, BK)[None, :]
    position = head.shift + q0
    visible = visible_keys(F, batch, keys.length, position + rows, position, position + BQ - 1)

    q, live = load_tile(Q, queries, h, q0, BQ, D), live_span(F, keys)
    out, row_sum = tl.zeros([BQ, DV], tl.float32), tl.zeros([BQ], tl.float32)
    row_max = row_sum + lowest_score(F.softmax_scale)
    Tiles = None if L is None else list_of(L, batch, h, q0 // BQ)
    if ANCHORED and L is None:
        start, end = anchored(live.start, visible, BK)
    else:
        start, end = steps_of(Tiles, visible, split, splits, BK)
    entry = None if L is None else entry_at(Tiles, start, end, BK)
    for step in range(start, end, BK):
        k0 = step if L is None else (entry >> 1) * BK
        k = load_keys(K, F, live, h // group, k0, BK, D)
        # After the product, loads that are not in vectors make Triton compute the softmax twice: in their layout too.
        bias = None if F.bias is None else load_bias(F, head, q0, k0, rows[:, None], columns)
        mask = None if F.mask is None else load_mask(F, head, q0, k0, rows[:, None], columns)
        dots = tl.dot(q, k.T, input_precision=F.precision)
        scores, _ = modify_scores(dots, F, head, q0, k0, rows[:, None], columns, bias, mask)
        scores = hide_keys(scores, F, visible, k0, float("-inf"))
        if L is not None:
            if entry & 1:
                scores = hide_masked(scores, F, head, q0, k0, rows[:, None], columns, float("-inf"))
            entry = entry_at(Tiles, step + BK, end, BK)
        weights, rescale, row_max, row_sum = softmax_step(scores, row_max, row_sum, F.softmax_scale)
        weights = apply_dropout(weights, F, head, q0, k0, rows[:, None], columns)
        v = load_keys(V, F, live, h // group, k0, BK, DV, column)
        out = tl.dot(weights.to(v.dtype), v, out * rescale[:, None], input_precision=F.precision)

    sink = None if F.sinks is None else tl.load(F.sinks + h)
    if F.sinks is not None and splits is not None:  # it joins the first split only
        sink = tl.where(split == 0, sink, float("-inf"))
    factor, peak, total = softmax_totals(row_max, row_sum, F.softmax_scale, sink)
    lse = peak + tl.log(total)  # here and always: otherwise ptxas serialises the products under a bias
    if F.seed is not None:
        factor *= F.keep_scale
    out *= factor[:, None]
    at = lse_offset(OffsetsQ, queries, h, heads, lse_stride) + q0 + rows
    exists = rows < tl.minimum(queries.length, lse_stride) - q0
    if splits is None:
        store_tile(Out, queries, h, q0, out, column)
        tl.store(Lse + at, lse, mask=exists & (column == 0))
    else:
        all_rows = tl.cast(lse_stride, tl.int64) * (tl.num_programs(0) // blocks if OffsetsQ is None else heads)
        store_part(Parts, at * splits + split, all_rows * splits, exists, column, out, peak, total, Out.width)


def forward(prepared: Prepared, problem: Problem, tensors: Tensors) -> Forward:
    q, offsets_q, offsets_k, layouts = tensors.q, tensors.cu_seqlens_q, tensors.cu_seqlens_k, prepared.layouts
    ((tile, splits, _, _), columns), seq_q, heads = prepared.configs.forward(problem), problem.seq_q, problem.heads
    out, lse = new_output(problem, q), new_lse(problem, q) if prepared.needs_lse else None
    parts = new_output_parts(problem, q, splits) if splits > 1 else None
    rows, variant = rows_of((q, layouts.q), (tensors.k, layouts.k), (tensors.v, layouts.v))
    features, feature_traits = prepared.features.bind(problem, tensors)
    out_rows, out_layout = result = layouts.out.result(out, 0 if prepared.is_packed else seq_q)
    lse_stride, offsets = (problem.tokens_q, traits((offsets_q, offsets_k))) if prepared.is_packed else (seq_q, None)
    own_lse, own_stride = NO_LSE if lse is None and parts is None else (lse, lse_stride)
    lists = problem.block_mask and list_tiles(prepared.launcher, problem, tensors, features, feature_traits, tile)
    arguments = (
        *rows, out_rows, own_lse, offsets_q, offsets_k, features, seq_q, problem.seq_k, heads, prepared.group,
        own_stride, parts, None if parts is None else splits, lists, prepared.width, columns, tile.queries, tile.keys,
        columns < problem.dim_v, problem.batch_invariant,
    )  # fmt: skip
    grid = ceil_div(seq_q, tile.queries) * problem.batch * heads, ceil_div(problem.dim_v, columns), splits
    variant = variant, out_layout, feature_traits, offsets, columns, splits > 1
    prepared.launcher.launch(forward_kernel, grid, arguments, q.get_device(), variant, tile)
    if parts is not None:
        merge(prepared.launcher, problem, parts, splits, result, lse, lse_stride)
    return new_tuple(Forward, (out, lse, ()))
