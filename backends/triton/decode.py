"""Attention over a cache, with split-KV when there are too few rows to fill the GPU.

The rows of a tile are the tokens of a sequence times the query heads that share a key head, so each key is read once.
Lengths are read on the GPU and the grid depends only on shapes, so a CUDA graph replays while the lengths change.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnhub.call.faults import REPORTED_LENGTH, fault_flags
from attnhub.plugin import CacheTensors, Forward, Problem

from ..common.access import NO_LSE, Rows, Span, head_pointer, lse_offset, new_lse, new_output, rows_of, span_of
from ..common.direct_launch import traits
from ..common.features import Features
from ..common.float8 import BYTE, Float8, bind_float8, load_scales, widen
from ..common.launch import ceil_div, new_tuple
from ..common.paging import (
    OVERFLOW,
    PAGE_NUMBER,
    Cache,
    Pages,
    bind_cache,
    count_keys,
    find_slots,
    has_bad_page,
    new_tokens,
    report,
    slot_pointers,
)
from ..common.scores import head_of, modify_scores
from ..common.softmax import lowest_score, softmax_step, softmax_totals
from ..common.split_kv import merge, new_output_parts, share_of, store_part
from ..common.visibility import anchored, hide_keys, live_keys, visible_keys
from ..support.cache import with_latent_defaults
from .config import MIN_SPLIT_KEYS
from .prepared import Prepared

_MIN_SPLIT_KEYS = tl.constexpr(MIN_SPLIT_KEYS)
SORT_GROUP = tl.constexpr(64)
_REPORTED_LENGTH = tl.constexpr(REPORTED_LENGTH)


class Tree(NamedTuple):
    mask: Any
    batch_stride: Any
    query_stride: Any
    key_stride: Any


@triton.jit
def _load_slots(
    C: Cache, Q8: Float8, page: tl.tensor, slot: tl.tensor, head: tl.tensor, live: tl.tensor, column: tl.tensor,
    COLUMNS: tl.constexpr, dtype: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    # Unused slots may hold NaN, which a weight of 0 would not cancel: they must not be read at all.
    columns, live = column + tl.arange(0, COLUMNS)[None, :], live[:, None]
    if (C.width & (C.width - 1)) != 0 or C.width < COLUMNS:
        live &= columns < C.width
    x = tl.load(slot_pointers(C, page, slot, head, columns), mask=live, other=0)
    return widen(x, Q8, dtype) if C.pointer.dtype.element_ty == BYTE else x


@triton.jit
def _load_queries(
    Q: Rows, rows: Span, head: tl.tensor, exists: tl.tensor, column: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    columns = column + tl.arange(0, COLUMNS)[None, :]
    inside = exists[:, None] & (columns < Q.width)
    return tl.load(head_pointer(Q, rows, head)[:, None] + columns, mask=inside, other=0.0)


@triton.jit
def _hide_other_branches(
    scores: tl.tensor, T: Tree, batch: tl.tensor, token: tl.tensor, own: tl.tensor, tokens: tl.tensor
) -> tl.tensor:
    """`own` numbers the tile's keys from the first of the call's own tokens."""
    row = T.mask + tl.cast(batch, tl.int64) * T.batch_stride + token.to(tl.int64) * T.query_stride
    inside = (token < tokens)[:, None] & ((own >= 0) & (own < tokens))[None, :]
    is_kept = tl.load(row[:, None] + own[None, :].to(tl.int64) * T.key_stride, mask=inside, other=1)
    return tl.where(is_kept != 0, scores, float("-inf"))


@triton.jit
def _longest_first(Lengths: tl.tensor, rank: tl.tensor, batches: tl.tensor) -> tl.tensor:
    """The sequence of this rank. Sorting them, a group at a time, lets the kernel end on its shortest programs."""
    first = batches - tl.cdiv(batches - rank, SORT_GROUP) * SORT_GROUP
    batch = first + tl.arange(0, SORT_GROUP)
    lengths = tl.load(Lengths + batch, mask=batch >= 0, other=2**31 - 1)
    is_earlier = batch[None, :] < batch[:, None]
    goes_before = (lengths[None, :] > lengths[:, None]) | ((lengths[None, :] == lengths[:, None]) & is_earlier)
    return tl.sum(tl.where(first + tl.sum(goes_before.to(tl.int32), 1) == rank, batch, 0))


@triton.jit(
    do_not_specialize=[
        "max_seqlen_q", "new", "capacity", "pages", "table_stride", "kv_heads", "splits", "batches", "lse_stride",
    ]
)  # fmt: skip
def decode_kernel(
    K: Cache, V: Cache, P: Pages, Lengths: tl.tensor, Offsets: tl.tensor, capacity: tl.tensor, pages: tl.tensor,
    table_stride: tl.tensor, Q: Rows, F: Features, Q8: Float8, T: Tree, Out: Rows, Lse: tl.tensor, Parts: tl.tensor,
    Faults: tl.tensor, max_seqlen_q: tl.tensor, new: tl.tensor, kv_heads: tl.tensor, splits: tl.tensor,
    batches: tl.tensor, lse_stride: tl.tensor, GROUP: tl.constexpr, D: tl.constexpr, DV: tl.constexpr,
    BQ: tl.constexpr, BK: tl.constexpr, SORT: tl.constexpr, REST: tl.constexpr, ANCHORED: tl.constexpr,
) -> None:  # fmt: skip
    """REST is None unless the cache is latent. Then a key's first D columns are its value too, and REST follow."""
    blocks = tl.cdiv(max_seqlen_q * GROUP, BQ)
    kv_head, rest = tl.program_id(0) % kv_heads, tl.program_id(0) // kv_heads
    split, rest = rest % splits, rest // splits
    r0, batch = (blocks - 1 - rest % blocks) * BQ, rest // blocks
    if SORT:
        batch = _longest_first(Lengths, batch, batches)
    queries = span_of(Offsets, batch, max_seqlen_q)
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
    visible = visible_keys(F, batch, keys, head.shift + token, head.shift + r0 // GROUP, head.shift + last_token)
    if ANCHORED:
        start, end = anchored(live_keys(F, batch, keys)[0], visible, BK)
    else:
        start, end = share_of(visible.start, visible.end, split, splits, BK, _MIN_SPLIT_KEYS)

    own_rows = Span(batch, queries.first + token, queries.length)
    q = _load_queries(Q, own_rows, h, exists, 0, D)
    if REST:
        q_rest = _load_queries(Q, own_rows, h, exists, D, REST)
    if K.pointer.dtype.element_ty == BYTE:
        k_scale, v_scale = load_scales(Q8, batch, kv_head)
    if P is not None:  # checked apart from the loop, which then pays nothing for it
        first = tl.maximum(start, visible.start)
        has_no_page = has_bad_page(P, table_stride, pages, batch, first, end, tl.arange(0, 256))
        report(Faults, PAGE_NUMBER, has_no_page)
        is_bad, end = is_bad | has_no_page, tl.where(has_no_page, 0, end)
    out, row_sum = tl.zeros([BQ, DV], tl.float32), tl.zeros([BQ], tl.float32)
    row_max = row_sum + lowest_score(F.softmax_scale)
    for k0 in range(start, end, BK):
        positions = k0 + tl.arange(0, BK)
        live = (positions >= visible.start) & (positions < visible.end)
        page, slot = find_slots(P, table_stride, batch, positions, live)
        k = _load_slots(K, Q8, page, slot, kv_head, live, 0, D, q.dtype)
        v = _load_slots(V, Q8, page, slot, kv_head, live, column, DV, q.dtype) if REST is None else k
        dots = tl.dot(q, k.T, input_precision=F.precision)
        if REST:
            k_rest = _load_slots(K, Q8, page, slot, kv_head, live, D, REST, q.dtype)
            dots = tl.dot(q_rest, k_rest.T, dots, input_precision=F.precision)
        if K.pointer.dtype.element_ty == BYTE:
            dots *= k_scale
        scores, _ = modify_scores(dots, F, head, 0, k0, token[:, None], tl.arange(0, BK)[None, :])
        scores = hide_keys(scores, F, visible, k0, float("-inf"))
        if T is not None and k0 + BK > head.shift:
            scores = _hide_other_branches(scores, T, batch, token, positions - head.shift, queries.length)
        weights, rescale, row_max, row_sum = softmax_step(scores, row_max, row_sum, F.softmax_scale)
        out = tl.dot(weights.to(v.dtype), v, out * rescale[:, None], input_precision=F.precision)

    sink = None
    if F.sinks is not None:  # it joins the first split only
        sink = tl.where(split == 0, tl.load(F.sinks + h), float("-inf"))
    factor, peak, total = softmax_totals(row_max, tl.where(is_bad, float("nan"), row_sum), F.softmax_scale, sink)
    out *= (factor * v_scale if K.pointer.dtype.element_ty == BYTE else factor)[:, None]
    at = lse_offset(Offsets, queries, h, kv_heads * GROUP, lse_stride) + token
    if Parts is None:
        columns = column + tl.arange(0, DV)[None, :]
        inside = exists[:, None] & (columns < Out.width)
        tl.store(head_pointer(Out, own_rows, h)[:, None] + columns, out.to(q.dtype), mask=inside)
        tl.store(Lse + at, peak + tl.log(total), mask=exists & (column == 0) & (lse_stride != 0))
    else:
        all_rows = tl.cast(lse_stride, tl.int64) * kv_heads * GROUP * (batches if Offsets is None else 1)
        store_part(Parts, at * splits + split, all_rows * splits, exists, column, out, peak, total, Out.width)


def decode(prepared: Prepared, problem: Problem, tensors: CacheTensors) -> Forward:
    """Appends the new tokens, if any, and attends to the cache."""
    if problem.latent:
        tensors = with_latent_defaults(problem, tensors)
    cache_arguments, cache_variant = cache = bind_cache(tensors, prepared.layouts)
    q = prepared.appender.append(problem, tensors, cache) if prepared.appender else tensors.q
    (tile, splits, longest_first, _), columns = prepared.configs.decode(problem)
    batch, seq_q, sort = problem.batch, problem.seq_q, longest_first > 0
    out, lse = new_output(problem, q), new_lse(problem, q) if prepared.needs_lse else None
    parts = new_output_parts(problem, q, splits) if splits > 1 else None
    (q_rows,), q_layout = rows_of((q, prepared.layouts.q))
    out_rows, out_layout = result = prepared.layouts.out.result(out, 0 if prepared.is_packed else seq_q)
    features, feature_traits = prepared.features.bind_cache(tensors)
    lse_stride = problem.tokens_q if prepared.is_packed else seq_q
    own_lse, own_stride = NO_LSE if lse is None and parts is None else (lse, lse_stride)
    float8, scale_traits = bind_float8(problem, tensors)
    tree, tree_traits = (None, None) if tensors.tree_mask is None else _bind_tree(tensors.tree_mask)
    arguments = (
        *cache_arguments, q_rows, features, float8, tree, out_rows, own_lse, parts, fault_flags(q.is_cuda), seq_q,
        new_tokens(tensors), problem.kv_heads, splits, batch, own_stride, prepared.group, prepared.width, columns,
        tile.queries, tile.keys, sort, prepared.rest, problem.batch_invariant,
    )  # fmt: skip
    programs = batch * ceil_div(seq_q * prepared.group, tile.queries) * splits * problem.kv_heads
    variant = cache_variant, q_layout, out_layout, feature_traits, scale_traits, tree_traits, splits > 1, columns, sort
    grid = programs, ceil_div(problem.dim_v, columns), 1
    prepared.launcher.launch(decode_kernel, grid, arguments, q.get_device(), variant, tile)
    if parts is not None:
        merge(prepared.launcher, problem, parts, splits, result, lse, lse_stride)
    return new_tuple(Forward, (out, lse, ()))


def _bind_tree(mask: torch.Tensor) -> tuple[Tree, Hashable]:
    batch, query, key = mask.stride()
    tree = Tree(mask.view(torch.uint8), batch * (len(mask) > 1), query, key)
    return tree, traits(tree)
