"""Attention over a cache, split along the keys when there are too few rows to fill the GPU.

The rows of a tile are the tokens of a sequence times the query heads that share a key head, so each key is read once.
Lengths are read on the GPU and the grid depends only on shapes, so a CUDA graph replays while the lengths change.
"""

import torch
import triton
import triton.language as tl

from attnhub.call.faults import REPORTED_LENGTH, fault_flags
from attnhub.call.sizes import cache_capacity
from attnhub.plugin import CacheTensors, Forward, Problem, Tensors

from ..common.access import Rows, Span, head_pointer, lse_offset, rows_of, span_of
from ..common.launch import allocate, ceil_div, launch, padded
from ..common.paging import (
    OVERFLOW,
    PAGE_NUMBER,
    Cache,
    Pages,
    cache_of,
    count_keys,
    find_slots,
    has_bad_page,
    new_tokens,
    pages_of,
    report,
    slot_pointers,
)
from ..common.scores import Features, features_of, head_of, modify
from ..common.softmax import LOWEST, lowest_score, softmax_end, softmax_step
from ..common.tiles import Family, Tile
from ..common.visibility import hide_keys, keys_in_reach
from .forward import new_results

_MAX_SPLITS = 128
_SHORT_CACHE, _LONG_CACHE = 1024, 4096  # keys
FEWEST_KEYS = tl.constexpr(256)  # in a split
WINDOW = tl.constexpr(64)
_REPORTED_LENGTH = tl.constexpr(REPORTED_LENGTH)


@triton.jit
def _load_slots(
    C: Cache, page: tl.tensor, slot: tl.tensor, head: tl.tensor, live: tl.tensor, column: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    # Unused slots may hold NaN, which a weight of 0 would not cancel: they must not be read at all.
    columns, live = column + tl.arange(0, COLUMNS)[None, :], live[:, None]
    if (C.width & (C.width - 1)) != 0 or C.width < COLUMNS:
        live &= columns < C.width
    return tl.load(slot_pointers(C, page, slot, head, columns), mask=live, other=0.0)


@triton.jit
def _longest_first(Lengths: tl.tensor, rank: tl.tensor, batches: tl.tensor) -> tl.tensor:
    """The sequence of this rank. Sorting them, a window at a time, lets the kernel end on its shortest programs."""
    first = batches - tl.cdiv(batches - rank, WINDOW) * WINDOW
    batch = first + tl.arange(0, WINDOW)
    lengths = tl.load(Lengths + batch, mask=batch >= 0, other=2**31 - 1)
    is_earlier = batch[None, :] < batch[:, None]
    goes_before = (lengths[None, :] > lengths[:, None]) | ((lengths[None, :] == lengths[:, None]) & is_earlier)
    return tl.sum(tl.where(first + tl.sum(goes_before.to(tl.int32), 1) == rank, batch, 0))


@triton.jit(
    do_not_specialize=[
        "longest_q", "new", "capacity", "pages", "table_stride", "kv_heads", "splits", "batches", "lse_stride",
    ]
)  # fmt: skip
def decode_kernel(
    Q: Rows, K: Cache, V: Cache, P: Pages, Lengths: tl.tensor, Offsets: tl.tensor, F: Features, Out: Rows,
    Lse: tl.tensor, PartOut: tl.tensor, PartLse: tl.tensor, Faults: tl.tensor, longest_q: tl.tensor, new: tl.tensor,
    capacity: tl.tensor, pages: tl.tensor, table_stride: tl.tensor, kv_heads: tl.tensor, splits: tl.tensor,
    batches: tl.tensor, lse_stride: tl.tensor, GROUP: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, BQ: tl.constexpr,
    BK: tl.constexpr, SORT: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(longest_q * GROUP, BQ)
    kv_head, rest = tl.program_id(0) % kv_heads, tl.program_id(0) // kv_heads
    split, rest = rest % splits, rest // splits
    r0, batch = (blocks - 1 - rest % blocks) * BQ, rest // blocks
    if SORT:
        batch = _longest_first(Lengths, batch, batches)
    queries = span_of(Offsets, batch, longest_q)
    if r0 >= queries.length * GROUP:
        return
    if Offsets is not None:
        new *= queries.length
    keys, is_bad = count_keys(Lengths, batch, new, capacity)
    report(Faults, OVERFLOW, is_bad & (tl.load(Lengths + batch) != _REPORTED_LENGTH))
    rows, column = r0 + tl.arange(0, BQ), tl.program_id(1) * DV
    token, h, exists = rows // GROUP, kv_head * GROUP + rows % GROUP, rows < queries.length * GROUP
    head = head_of(F, batch, h[:, None], queries.length, keys)
    last_token = tl.minimum((r0 + BQ - 1) // GROUP, queries.length - 1)
    reach = keys_in_reach(F, batch, keys, head.shift + token, head.shift + r0 // GROUP, head.shift + last_token)
    start = reach.start // BK * BK
    share = tl.cdiv(tl.maximum(tl.cdiv(reach.end - start, splits), FEWEST_KEYS), BK) * BK
    start += split * share
    end = tl.minimum(start + share, reach.end)

    own_rows = Span(batch, queries.first + token, queries.length)
    columns = tl.arange(0, D)[None, :]
    q = tl.load(head_pointer(Q, own_rows, h)[:, None] + columns, mask=exists[:, None] & (columns < Q.width), other=0.0)
    if P is not None:  # checked apart from the loop, which then pays nothing for it
        has_no_page = has_bad_page(P, table_stride, pages, batch, tl.maximum(start, reach.start), end, 256)
        report(Faults, PAGE_NUMBER, has_no_page)
        is_bad, end = is_bad | has_no_page, tl.where(has_no_page, 0, end)
    out, total = tl.zeros([BQ, DV], tl.float32), tl.zeros([BQ], tl.float32)
    top = total + lowest_score(F.unit)
    for k0 in range(start, end, BK):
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
    factor, lse = softmax_end(top, tl.where(is_bad, float("nan"), total), F.unit, sink)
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
def merge_kernel(
    PartOut: tl.tensor, PartLse: tl.tensor, Out: Rows, Lse: tl.tensor, heads: tl.tensor, splits: tl.tensor,
    lse_stride: tl.tensor, SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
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


def plan(problem: Problem, family: Family, processors: int) -> tuple[Tile, int, bool]:
    """The tile, the number of splits, and whether to take the longest sequences first."""
    tiles, group = family.tiles_for(problem), problem.heads // problem.kv_heads
    tile, programs = tiles.decode, problem.batch * problem.kv_heads
    keys = problem.seq_k if problem.left is None else min(problem.seq_k, problem.left + problem.seq_q)
    most_splits = max(1, min(keys // FEWEST_KEYS.value, _MAX_SPLITS))
    streaming = tiles.for_pages() if problem.page_size else tile  # for programs that each walk many keys
    if problem.seq_q * group > 2 * tile.queries:
        tile = tiles.forward._replace(registers=None)
        programs = max(programs, problem.tokens_q * problem.heads // tile.queries)
        return tile, max(1, min(processors // programs, most_splits)), False
    if not problem.page_size and tile.stages > 1 and tile.keys >= 64 and 3 < programs / processors <= 6:
        # The sequences of a dense cache are mostly about as long. With half tiles all run at once, and end together.
        return tile._replace(keys=tile.keys // 2, warps=tile.warps // 2), 1, False
    if problem.page_size and tiles.paged_few and problem.batch > 1 and programs <= 3.5 * processors:
        if keys < _SHORT_CACHE and programs > processors:
            return streaming, 1, True
        # A program with an SM to itself is fast enough that the longest sequence needs few splits, or none.
        splits = int((1.5 if keys < _LONG_CACHE else 2) * processors / programs + 0.7)
        return tiles.paged_few, max(1, min(splits, max(16, processors // programs), most_splits)), True
    if programs > processors:
        # A split costs a pipeline start and a merge. Taking the longest sequences first evens out the load without.
        splits = ceil_div(3 * processors, programs)
        if not problem.page_size and problem.dim >= 128:  # where a split's start costs least beside its loads
            splits = max(splits, 8 * processors // programs)
        return streaming, min(splits, most_splits), True
    if problem.batch > 1:  # few sequences of unequal lengths
        splits = (9 * processors // 2 if problem.page_size else 3 * processors) // programs
        return streaming, min(splits, max(16, 2 * processors // programs), most_splits), False
    return streaming, min(processors // programs, most_splits), False


def decode(problem: Problem, tensors: CacheTensors, q: torch.Tensor, family: Family, processors: int) -> Forward:
    (tile, splits, sort), group = plan(problem, family, processors), problem.heads // problem.kv_heads
    columns = min(family.tiles_for(problem).columns, padded(problem.dim_v))
    out, lse = new_results(problem, q)
    part_out = part_lse = None
    if splits > 1:
        part_out, part_lse = allocate(lse, (lse.numel(), splits, problem.dim_v)), allocate(lse, (lse.numel(), splits))
    modifiers = Tensors(q, q, q, sinks=tensors.sinks, alibi_slopes=tensors.alibi_slopes, key_start=tensors.cache_starts)
    (pages, table_stride), out_rows = pages_of(tensors), rows_of(out)
    programs = problem.batch * ceil_div(problem.seq_q * group, tile.queries) * splits * problem.kv_heads
    launch(
        decode_kernel, (programs, ceil_div(problem.dim_v, columns)),
        rows_of(q), cache_of(tensors.k_cache), cache_of(tensors.v_cache), pages, tensors.cache_lengths,
        tensors.cu_seqlens_q, features_of(problem, modifiers, family), out_rows, lse, part_out, part_lse,
        fault_flags(q.is_cuda), problem.seq_q, new_tokens(tensors), cache_capacity(tensors), len(tensors.k_cache),
        table_stride, problem.kv_heads, splits, problem.batch, lse.shape[-1], group, padded(problem.dim), columns,
        tile.queries, tile.keys, sort, tile=tile,
    )  # fmt: skip
    if splits > 1:
        most, width = (8, 128) if splits <= 8 else (32, 64) if splits <= 32 else (_MAX_SPLITS, 32)
        launch(
            merge_kernel, (lse.numel(), ceil_div(problem.dim_v, width)),
            part_out, part_lse, out_rows, lse, problem.heads, splits, lse.shape[-1], most, width, warps=1,
        )  # fmt: skip
    return Forward(out, lse)
