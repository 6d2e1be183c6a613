"""The forward pass of dense and packed calls."""

import torch
import triton
import triton.language as tl

from attnhub.plugin import Forward, Problem, Tensors

from ..common.access import Rows, load_tile, locate, lse_offset, rows_of, span_of, store_tile
from ..common.launch import allocate, ceil_div, launch, padded
from ..common.scores import Features, drop, features_of, head_of, modify
from ..common.softmax import lowest_score, softmax_end, softmax_step
from ..common.tiles import Family
from ..common.visibility import hide_keys, keys_in_reach, live_span, load_keys


@triton.jit(do_not_specialize=["longest_q", "longest_k", "heads", "group", "lse_stride"])
def forward_kernel(
    Q: Rows, K: Rows, V: Rows, Out: Rows, Lse: tl.tensor, OffsetsQ: tl.tensor, OffsetsK: tl.tensor, F: Features,
    longest_q: tl.tensor, longest_k: tl.tensor, heads: tl.tensor, group: tl.tensor, lse_stride: tl.tensor,
    D: tl.constexpr, DV: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr, SPLIT: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(longest_q, BQ)
    batch, h, block = locate(blocks, heads, F.heads_outermost)
    q0 = (blocks - 1 - block) * BQ  # the longest causal rows first
    queries, keys = span_of(OffsetsQ, batch, longest_q), span_of(OffsetsK, batch, longest_k)
    if q0 >= queries.length:
        return
    column = tl.program_id(1) * DV if SPLIT else 0
    head = head_of(F, batch, h, queries.length, keys.length)
    rows, columns = tl.arange(0, BQ), tl.arange(0, BK)[None, :]
    reach = keys_in_reach(F, batch, keys.length, head.shift + q0 + rows, head.shift + q0, head.shift + q0 + BQ - 1)

    q, live = load_tile(Q, queries, h, q0, BQ, D), live_span(F, keys)
    out, total = tl.zeros([BQ, DV], tl.float32), tl.zeros([BQ], tl.float32)
    top = total + lowest_score(F.unit)
    for k0 in range(reach.start // BK * BK, reach.end, BK):
        k = load_keys(K, F, live, h // group, k0, BK, D)
        scores, _ = modify(tl.dot(q, k.T, input_precision=F.precision), F, head, q0, k0, rows[:, None], columns)
        scores = hide_keys(scores, F, reach, k0, float("-inf"))
        weights, decay, top, total = softmax_step(scores, top, total, F.unit)
        weights = drop(weights, F, head, q0, k0, rows[:, None], columns)
        v = load_keys(V, F, live, h // group, k0, BK, DV, column)
        out = tl.dot(weights.to(v.dtype), v, out * decay[:, None], input_precision=F.precision)

    factor, lse = softmax_end(top, total, F.unit, None if F.sinks is None else tl.load(F.sinks + h))
    if F.seed is not None:
        factor *= F.keep_scale
    store_tile(Out, queries, h, q0, out * factor[:, None], column)
    Lse += lse_offset(OffsetsQ, queries, h, heads, lse_stride)
    tl.store(Lse + q0 + rows, lse, mask=(rows < queries.length - q0) & (column == 0))


def new_results(problem: Problem, q: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    *batch, rows, heads, _ = q.shape
    return allocate(q, (*batch, rows, heads, problem.dim_v)), allocate(q, (*batch, heads, rows), torch.float32)


def forward(problem: Problem, tensors: Tensors, family: Family) -> Forward:
    tiles = family.tiles_for(problem)
    tile, columns = tiles.forward, min(tiles.columns, padded(problem.dim_v))
    out, lse = new_results(problem, tensors.q)
    parts, features = ceil_div(problem.dim_v, columns), features_of(problem, tensors, family)
    launch(
        forward_kernel, (ceil_div(problem.seq_q, tile.queries) * problem.batch * problem.heads, parts),
        rows_of(tensors.q), rows_of(tensors.k), rows_of(tensors.v), rows_of(out), lse,
        tensors.cu_seqlens_q, tensors.cu_seqlens_k, features,
        problem.seq_q, problem.seq_k, problem.heads, problem.heads // problem.kv_heads, lse.shape[-1],
        padded(problem.dim), columns, tile.queries, tile.keys, parts > 1, tile=tile,
    )  # fmt: skip
    return Forward(out, lse)
