"""Attention over a cache, split along the keys when there are too few rows to fill the GPU.

The rows of a tile are the tokens of a sequence times the query heads that share a key head, so each key is read once.
Lengths are read on the GPU and the grid depends only on shapes, so a CUDA graph replays while the lengths change.
"""

import torch
import triton
import triton.language as tl

from attnhub._problem import cache_capacity
from attnhub.plugin import CacheTensors, Forward, Problem, Tensors

from .access import Span, head_pointer, lse_offset, rows_of, span_of
from .band import hide_keys, keys_in_reach
from .forward import new_results
from .launch import ceil_div, launch, padded
from .paging import cache_of, count_keys, find_slots, pages_of, slot_pointers
from .scores import features_of, head_of, modify
from .softmax import LOWEST, softmax_end, softmax_step
from .tiles import Family, Tile

_MAX_SPLITS = 128
_FEWEST_KEYS_PER_SPLIT = 256


@triton.jit
def _load_slots(C, page, slot, head, live, column, COLUMNS: tl.constexpr):
    # Unused slots may hold NaN, which a weight of 0 would not cancel: they must not be read at all.
    columns, live = column + tl.arange(0, COLUMNS)[None, :], live[:, None]
    if (C.width & (C.width - 1)) != 0 or C.width < COLUMNS:
        live &= columns < C.width
    return tl.load(slot_pointers(C, page, slot, head, columns), mask=live, other=0.0)


@triton.jit(do_not_specialize=["longest_q", "new", "capacity", "table_stride", "kv_heads", "splits", "lse_stride"])
def decode_kernel(
    Q, K, V, P, Lengths, Offsets, F, Out, Lse, PartOut, PartLse,
    longest_q, new, capacity, table_stride, kv_heads, splits, lse_stride,
    GROUP: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(longest_q * GROUP, BQ)
    kv_head, rest = tl.program_id(0) % kv_heads, tl.program_id(0) // kv_heads
    split, rest = rest % splits, rest // splits
    r0, batch = (blocks - 1 - rest % blocks) * BQ, rest // blocks
    queries = span_of(Offsets, batch, longest_q)
    if r0 >= queries.length * GROUP:
        return
    if Offsets is not None:
        new *= queries.length
    keys, overflows = count_keys(Lengths, batch, new, capacity)
    rows, column = r0 + tl.arange(0, BQ), tl.program_id(1) * DV
    token, h, exists = rows // GROUP, kv_head * GROUP + rows % GROUP, rows < queries.length * GROUP
    head = head_of(F, batch, h[:, None], queries.length, keys)
    last_token = tl.minimum((r0 + BQ - 1) // GROUP, queries.length - 1)
    reach = keys_in_reach(F, batch, keys, head.shift + token, head.shift + r0 // GROUP, head.shift + last_token)
    start = reach.start // BK * BK
    share = tl.cdiv(tl.cdiv(tl.maximum(reach.end - start, 0), BK), splits) * BK
    start += split * share

    own_rows = Span(batch, queries.first + token, queries.length)
    columns = tl.arange(0, D)[None, :]
    q = tl.load(head_pointer(Q, own_rows, h)[:, None] + columns, mask=exists[:, None] & (columns < Q.width), other=0.0)
    out, total, top = tl.zeros([BQ, DV], tl.float32), tl.zeros([BQ], tl.float32), tl.full([BQ], LOWEST, tl.float32)
    for k0 in range(start, tl.minimum(start + share, reach.end), BK):
        positions = k0 + tl.arange(0, BK)
        live = (positions >= reach.start) & (positions < reach.end)
        page, slot = find_slots(P, table_stride, batch, positions, live)
        k, v = _load_slots(K, page, slot, kv_head, live, 0, D), _load_slots(V, page, slot, kv_head, live, column, DV)
        dots = tl.dot(q, k.T, input_precision=F.precision)
        scores, _ = modify(dots, F, head, 0, k0, token[:, None], tl.arange(0, BK)[None, :])
        weights, decay, top, total = softmax_step(hide_keys(scores, F, reach, k0, float("-inf")), top, total, F.unit)
        out = tl.dot(weights.to(v.dtype), v, out * decay[:, None], input_precision=F.precision)

    sink = None
    if F.sinks is not None:  # it joins the first split only
        sink = tl.where(split == 0, tl.load(F.sinks + h), float("-inf"))
    factor, lse = softmax_end(top, tl.where(overflows, float("nan"), total), F.unit, sink)
    out *= factor[:, None]
    columns = column + tl.arange(0, DV)[None, :]
    inside, at = exists[:, None] & (columns < Out.width), lse_offset(Offsets, queries, h, kv_heads * GROUP, lse_stride)
    if PartOut is None:
        tl.store(head_pointer(Out, own_rows, h)[:, None] + columns, out.to(q.dtype), mask=inside)
        tl.store(Lse + at + token, lse, mask=exists & (column == 0))
    else:
        part = (at + token) * splits + split
        tl.store(PartOut + part[:, None] * Out.width + columns, out, mask=inside)
        tl.store(PartLse + part, lse, mask=exists & (column == 0))


@triton.jit(do_not_specialize=["heads", "splits", "lse_stride"])
def merge_kernel(PartOut, PartLse, Out, Lse, heads, splits, lse_stride, SPLITS: tl.constexpr, COLUMNS: tl.constexpr):
    """One program merges some columns of one row. Rows are numbered as in the LSE."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    parts, exists = row * splits + tl.arange(0, SPLITS), tl.arange(0, SPLITS) < splits
    lses = tl.load(PartLse + parts, mask=exists, other=float("-inf"))
    inside = exists[:, None] & (columns < Out.width)[None, :]
    outs = tl.load(PartOut + parts[:, None] * Out.width + columns[None, :], mask=inside, other=0.0)
    top = tl.maximum(tl.max(lses, 0), LOWEST)
    weights = tl.exp(lses - top)
    total = tl.sum(weights, 0)
    out = tl.sum(outs * weights[:, None], 0) / tl.where(total == 0, 1.0, total)
    token = Span(row // lse_stride // heads, row % lse_stride, 1)
    pointers = head_pointer(Out, token, row // lse_stride % heads) + columns
    tl.store(pointers, out.to(Out.pointer.dtype.element_ty), mask=columns < Out.width)
    tl.store(Lse + row, top + tl.log(total), mask=tl.program_id(1) == 0)


def plan(problem: Problem, family: Family, processors: int) -> tuple[Tile, int]:
    """The tile, and the number of splits."""
    tiles, rows = family.tiles_for(problem), problem.seq_q * problem.heads // problem.kv_heads
    tile = tiles.decode if rows <= 2 * tiles.decode.queries else tiles.forward
    programs = ceil_div(problem.tokens_q * problem.heads, tile.queries) if tile is tiles.forward else 0
    programs = max(programs, problem.batch * problem.kv_heads)
    keys = problem.seq_k if problem.left is None else min(problem.seq_k, problem.left + problem.seq_q)
    splits = max(1, min(2 * processors // programs, keys // _FEWEST_KEYS_PER_SPLIT, _MAX_SPLITS))
    if tile is tiles.decode and tile.stages > 1:
        # Few programs need two tiles in flight each, and a page lookup doubles the stages that a tile takes.
        tile = tile._replace(stages=1 + (tile.stages - 1 if splits > 1 else 1) * (2 if problem.page_size else 1))
    return tile, splits


def decode(problem: Problem, tensors: CacheTensors, q: torch.Tensor, family: Family, processors: int) -> Forward:
    (tile, splits), group = plan(problem, family, processors), problem.heads // problem.kv_heads
    columns = min(family.tiles_for(problem).columns, padded(problem.dim_v))
    out, lse = new_results(problem, q)
    part_out = part_lse = None
    if splits > 1:
        part_out, part_lse = lse.new_empty((lse.numel(), splits, problem.dim_v)), lse.new_empty((lse.numel(), splits))
    modifiers = Tensors(q, q, q, sinks=tensors.sinks, alibi_slopes=tensors.alibi_slopes, key_start=tensors.cache_starts)
    # With packed queries the kernel multiplies this by each sequence's own count.
    new = 0 if tensors.k_new is None else 1 if problem.packed_queries else tensors.k_new.shape[1]
    (pages, table_stride), out_rows = pages_of(tensors), rows_of(out)
    programs = problem.batch * ceil_div(problem.seq_q * group, tile.queries) * splits * problem.kv_heads
    launch(
        decode_kernel, (programs, ceil_div(problem.dim_v, columns)),
        rows_of(q), cache_of(tensors.k_cache), cache_of(tensors.v_cache), pages, tensors.cache_lengths,
        tensors.cu_seqlens_q, features_of(problem, modifiers, family), out_rows, lse, part_out, part_lse,
        problem.seq_q, new, cache_capacity(tensors), table_stride, problem.kv_heads, splits, lse.shape[-1],
        group, padded(problem.dim), columns, tile.queries, tile.keys, warps=tile.warps, stages=tile.stages,
    )  # fmt: skip
    if splits > 1:
        most, width = (16, 128) if splits <= 16 else (_MAX_SPLITS, 32)
        launch(
            merge_kernel, (lse.numel(), ceil_div(problem.dim_v, width)),
            part_out, part_lse, out_rows, lse, problem.heads, splits, lse.shape[-1], most, width,
        )  # fmt: skip
    return Forward(out, lse)
