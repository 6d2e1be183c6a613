"""The checks of offsets, lengths and page numbers in Triton: one launch before a backend's kernel and one after."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnhub.call.faults import Fault, fault_flags
from attnhub.call.sizes import cache_capacity
from attnhub.plugin import CacheTensors, Problem

from ..common.access import span_of
from ..common.launch import Launcher, new_tuple
from ..common.paging import OVERFLOW, PAGE_NUMBER, Pages, find_slots, has_bad_page, new_tokens, pages_of, report
from .batch import Batch, Side

_LAUNCHER = Launcher()
_BLOCK = 512
_MARKING_PROGRAMS = 128
_NO_SIDE = (None,) * len(Side._fields)
_HIGHEST = tl.constexpr(2**31 - 1)
_MAX_SEQLEN_K, _SHARED_SLOT = tl.constexpr(Fault.MAX_SEQLEN_K.value), tl.constexpr(Fault.SHARED_SLOT.value)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _running_max(x: tl.tensor, earlier: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.associative_scan(x, 0, _larger), earlier)


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32), 0) != 0


@triton.jit
def _check_side(
    Offsets: tl.tensor, Safe: tl.tensor, IsBad: tl.tensor, Faults: tl.tensor, batches: tl.tensor, tokens: tl.tensor,
    longest: tl.tensor, bad_offsets: tl.tensor, too_long: tl.tensor, IS_FIRST: tl.constexpr, SHORTEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """See `check_offsets` in plain.py, which is the same in fewer words."""
    highest, deficit, is_moved = tl.cast(0, tl.int32), tl.cast(-_HIGHEST, tl.int64), tl.zeros([BLOCK], tl.int1)
    for start in range(0, batches + 1, BLOCK):
        at = start + tl.arange(0, BLOCK)
        given = tl.load(Offsets + at, mask=at <= batches, other=0)
        safe = _running_max(tl.minimum(given, tokens), highest)
        highest = tl.max(safe, 0)
        is_moved |= (safe != given) & (at <= batches)
        if SHORTEN:
            deficits = _running_max(at.to(tl.int64) * longest - safe, deficit)
            safe, deficit = (at.to(tl.int64) * longest - deficits).to(tl.int32), tl.max(deficits, 0)
        tl.store(Safe + at, safe, mask=at <= batches)
    tl.debug_barrier()

    negated_lowest, is_long = tl.cast(-_HIGHEST, tl.int64), tl.zeros([BLOCK], tl.int1)
    for start in range(0, batches + 2, BLOCK):
        region = batches + 1 - start - tl.arange(0, BLOCK)  # from the last to the first
        has_start, has_end = region > 0, (region >= 0) & (region <= batches)
        first = tl.load(Offsets + region - 1, mask=has_start, other=0)
        end = tl.load(Offsets + region, mask=has_end, other=_HIGHEST)
        negated_later = _running_max(-end.to(tl.int64), negated_lowest)
        negated_lowest = tl.max(negated_later, 0)
        is_bad = has_start & has_end & (end - first > longest)
        is_long |= is_bad
        is_bad |= first != tl.load(Safe + region - 1, mask=has_start, other=0)
        is_bad |= (end != tl.load(Safe + region, mask=has_end, other=_HIGHEST)) | (has_end & (end > -negated_later))
        if IS_FIRST:
            tl.store(IsBad + region, is_bad, mask=region >= 0)
        else:
            tl.store(IsBad + region, is_bad, mask=(region >= 0) & is_bad)
    report(Faults, tl.where(_any(is_moved), bad_offsets, too_long), _any(is_moved | is_long))


@triton.jit(
    do_not_specialize=[
        "batches", "OffsetsQ", "tokens_q", "longest_q", "bad_q", "long_q", "OffsetsK", "tokens_k", "longest_k", "bad_k",
        "long_k",
    ]
)  # fmt: skip
def offsets_kernel(
    IsBad: tl.tensor, Faults: tl.tensor, batches: tl.tensor, SafeQ: tl.tensor, SafeK: tl.tensor, OffsetsQ: tl.tensor,
    tokens_q: tl.tensor, longest_q: tl.tensor, bad_q: tl.tensor, long_q: tl.tensor, OffsetsK: tl.tensor,
    tokens_k: tl.tensor, longest_k: tl.tensor, bad_k: tl.tensor, long_k: tl.tensor, SHORTEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    _check_side(OffsetsQ, SafeQ, IsBad, Faults, batches, tokens_q, longest_q, bad_q, long_q, True, SHORTEN, BLOCK)
    if OffsetsK is not None:
        _check_side(OffsetsK, SafeK, IsBad, Faults, batches, tokens_k, longest_k, bad_k, long_k, False, SHORTEN, BLOCK)


def check_offsets(queries: Side, keys: Side | None, shorten: bool) -> Batch:
    given, device = queries.offsets, queries.offsets.get_device()
    count, safe_q = given.shape[0], torch.empty_like(given)
    is_bad, safe_k = given.new_empty(size=(count + 1,), dtype=torch.bool), torch.empty_like(given) if keys else safe_q
    sides = _arguments(queries) + (_arguments(keys) if keys else _NO_SIDE)
    arguments = is_bad, fault_flags(device >= 0), count - 1, safe_q, safe_k, *sides, shorten, _BLOCK
    _LAUNCHER.launch(offsets_kernel, (1, 1, 1), arguments, device, (keys is None, shorten))
    return new_tuple(Batch, (safe_q, safe_k, is_bad))


def _arguments(side: Side) -> tuple[Any, ...]:
    offsets, tokens, longest, bad_offsets, too_long = side
    return offsets, tokens, longest, int(bad_offsets), int(too_long)


@triton.jit
def _fill(X: tl.tensor, start: tl.tensor, end: tl.tensor, value: tl.tensor, BLOCK: tl.constexpr) -> None:
    for first in range(start + tl.program_id(0) * BLOCK, end, tl.num_programs(0) * BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(X + at, (tl.zeros([BLOCK], tl.float32) + value).to(X.dtype.element_ty), mask=at < end)


@triton.jit
def _tokens_of(Offsets: tl.tensor, region: tl.tensor, batches: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, ...]:
    start = tl.load(Offsets + region - 1, mask=region > 0, other=0)
    return start.to(tl.int64), tl.load(Offsets + region, mask=region <= batches, other=tokens).to(tl.int64)


@triton.jit(
    do_not_specialize=[
        "OffsetsQ", "OffsetsK", "batches", "tokens_q", "tokens_k", "heads", "Q", "Lse", "K", "V", "q_width", "k_width",
        "v_width",
    ]
)  # fmt: skip
def mark_kernel(
    OffsetsQ: tl.tensor, OffsetsK: tl.tensor, IsBad: tl.tensor, batches: tl.tensor, tokens_q: tl.tensor,
    tokens_k: tl.tensor, heads: tl.tensor, Lse: tl.tensor, Q: tl.tensor, K: tl.tensor, V: tl.tensor, q_width: tl.tensor,
    k_width: tl.tensor, v_width: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    flags = tl.zeros([BLOCK], tl.int1)
    for first in range(0, batches + 2, BLOCK):
        at = first + tl.arange(0, BLOCK)
        flags |= tl.load(IsBad + at, mask=at < batches + 2, other=0) != 0
    for region in range(0, batches + 2, tl.where(_any(flags), 1, batches + 1)):
        is_bad = tl.load(IsBad + region) != 0
        if is_bad | (region == 0) | (region > batches):
            value = tl.where(is_bad, float("nan"), 0.0)
            start, end = _tokens_of(OffsetsQ, region, batches, tokens_q)
            _fill(Q, start * q_width, end * q_width, value, BLOCK)
            if Lse is not None:
                for head in range(tl.where(start < end, heads, 0)):
                    _fill(Lse + tl.cast(head, tl.int64) * tokens_q, start, end, value - float("inf"), BLOCK)
            if K is not None:
                start, end = _tokens_of(OffsetsK, region, batches, tokens_k)
                _fill(K, start * k_width, end * k_width, value, BLOCK)
                _fill(V, start * v_width, end * v_width, value, BLOCK)


def mark(batch: Batch, results: Sequence[Tensor], lse: Tensor | None) -> None:
    q, k, v = results if len(results) > 1 else (results[0], None, None)
    (tokens_q, heads, dim), device = q.shape, q.get_device()
    (tokens_k, kv_heads, _), dim_v = ((0, 0, 0), 0) if k is None or v is None else (k.shape, v.shape[2])
    arguments = (
        *batch, batch.is_bad.shape[0] - 2, tokens_q, tokens_k, heads, lse, q, k, v, heads * dim, kv_heads * dim,
        kv_heads * dim_v, _BLOCK,
    )  # fmt: skip
    grid = _MARKING_PROGRAMS if device >= 0 else 1, 1, 1
    _LAUNCHER.launch(mark_kernel, grid, arguments, device, (q.dtype, lse is None, k is None))


@triton.jit
def _refuse(Checked: tl.tensor, IsBad: tl.tensor, batch: tl.tensor, mask: tl.tensor, REFUSED: tl.constexpr) -> None:
    tl.store(Checked + batch, REFUSED, mask=mask)
    if IsBad is not None:
        tl.store(IsBad + 1 + batch, mask, mask=mask)


@triton.jit
def _slot_numbers(
    P: Pages, table_stride: tl.tensor, batch: tl.tensor, positions: tl.tensor, live: tl.tensor
) -> tl.tensor:
    page, slot = find_slots(P, table_stride, batch, positions, live)
    return page * P.size + slot


@triton.jit(
    do_not_specialize=["batches", "seq_q", "seq_k", "new", "left", "capacity", "pages", "table_stride"],
    do_not_specialize_on_alignment=["Lengths", "Starts", "Offsets"],
)
def cache_kernel(
    Lengths: tl.tensor, Starts: tl.tensor, Offsets: tl.tensor, P: Pages, Checked: tl.tensor, IsBad: tl.tensor,
    Writers: tl.tensor, Faults: tl.tensor, batches: tl.tensor, seq_q: tl.tensor, seq_k: tl.tensor, new: tl.tensor,
    left: tl.tensor, capacity: tl.tensor, pages: tl.tensor, table_stride: tl.tensor, REFUSED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program checks one sequence.

    Each new token swaps its (sequence, index) into the entry of `Writers` for its slot. That array is never cleared:
    whatever the token gets back counts only if it names another token that has the same slot.
    """
    batch = tl.program_id(0)
    held, queries = tl.load(Lengths + batch), span_of(Offsets, batch, seq_q).length
    count = new if Offsets is None else new * queries
    is_live = held >= 0
    if IsBad is not None:
        is_live &= tl.load(IsBad + 1 + batch) == 0
    is_bad = is_live & (held > seq_k - count)
    report(Faults, tl.where(held > capacity - count, OVERFLOW, _MAX_SEQLEN_K), is_bad)
    if P is not None:
        keys, first = tl.where(is_live & ~is_bad, held + count, 0), tl.cast(0, tl.int32)
        if Starts is not None:
            first = tl.maximum(tl.load(Starts + batch), first)
        if left is not None:
            first = tl.maximum(keys - queries - left, first)
        first = tl.maximum(tl.minimum(first, held), 0)
        has_no_page = has_bad_page(P, table_stride, pages, batch, first, keys, tl.arange(0, BLOCK))
        report(Faults, PAGE_NUMBER, has_no_page)
        is_bad |= has_no_page
    tl.store(Checked + batch, tl.where(is_live, held, -1))
    _refuse(Checked, IsBad, batch, is_bad, REFUSED)

    if Writers is not None:
        tl.debug_barrier()  # another program may refuse this sequence once it sees one of its tokens
        for start in range(0, tl.where(is_live & ~is_bad, count, 0), BLOCK):
            index = start + tl.arange(0, BLOCK)
            own, writes = (batch.to(tl.int64) << 32) + index, index < count
            slots = _slot_numbers(P, table_stride, batch, held + index, writes)
            # By way of an integer, since Triton 3.6 would otherwise pick an AMD instruction that it cannot build.
            rival = tl.atomic_xchg((Writers.to(tl.int64) + 8 * slots).to(Writers.dtype), own, mask=writes)
            other, other_index = rival >> 32, rival & 0xFFFFFFFF
            collides = writes & (rival != own) & (other >= 0) & (other < batches)
            other_held, other_count = tl.load(Lengths + other, mask=collides, other=-1), new
            if Offsets is not None:
                other_count = tl.load(Offsets + other + 1, mask=collides) - tl.load(Offsets + other, mask=collides)
            collides &= (other_held >= 0) & (other_index < other_count) & (other_held + other_index < capacity)
            collides &= slots == _slot_numbers(P, table_stride, other, other_held + other_index, collides)
            _refuse(Checked, IsBad, other, collides, REFUSED)
            _refuse(Checked, IsBad, batch, _any(collides), REFUSED)
            report(Faults, _SHARED_SLOT, _any(collides))


def check_cache(problem: Problem, tensors: CacheTensors, is_bad: Tensor | None, refused: int) -> Tensor:
    lengths, starts, offsets = tensors.cache_lengths, tensors.cache_starts, tensors.cu_seqlens_q
    (pages, page_size, _, _), (table, table_stride) = tensors.k_cache.shape, pages_of(tensors)
    checked = torch.empty_like(lengths)
    writers = lengths.new_empty(size=(pages * page_size,), dtype=torch.int64) if table and problem.appends else None
    absent = starts is None, offsets is None, is_bad is None, writers is None, problem.left is None
    variant, device = (absent, table and (page_size, table.table.data_ptr() & 15), refused), lengths.get_device()
    arguments = (
        lengths, starts, offsets, table, checked, is_bad, writers, fault_flags(device >= 0), problem.batch,
        problem.seq_q, problem.seq_k, new_tokens(tensors), problem.left, cache_capacity(tensors), pages, table_stride,
        refused, _BLOCK,
    )  # fmt: skip
    _LAUNCHER.launch(cache_kernel, (problem.batch, 1, 1), arguments, device, variant)
    return checked
