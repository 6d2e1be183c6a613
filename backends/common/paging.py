"""Addressing a dense or paged cache, and counting its keys."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnhub.call.faults import Fault
from attnhub.call.sizes import cache_capacity
from attnhub.plugin import CacheTensors

from .access import Layouts
from .launch import constant, new_tuple

OVERFLOW, PAGE_NUMBER = tl.constexpr(Fault.OVERFLOW.value), tl.constexpr(Fault.PAGE_NUMBER.value)
_ALIGNMENTS = [constant(math.gcd(bits, 16)) for bits in range(16)]  # up to a whole load of FP8


class Cache(NamedTuple):
    """A cache as one kernel argument. It is never copied, so every stride is honoured."""

    pointer: Any
    page_stride: Any  # a dense cache has one page a sequence
    slot_stride: Any
    head_stride: Any
    column_stride: Any
    width: Any
    alignment: Any


class Pages(NamedTuple):
    table: Any
    size: Any


def bind_cache(tensors: CacheTensors, layouts: Layouts) -> tuple[tuple[Any, ...], Hashable]:
    """The arguments that every kernel over a cache starts with, and their part of a launch's variant.

    They are K, V, P, Lengths, Offsets, capacity, pages and table_stride.
    """
    k, v, lengths, offsets = tensors.k_cache, tensors.v_cache, tensors.cache_lengths, tensors.cu_seqlens_q
    if k.itemsize == 1:  # see float8.py
        k, v = k.view(torch.uint8), v.view(torch.uint8)
    (pages, table_stride), caches = pages_of(tensors), []
    variant: tuple[Any, ...] = (lengths.data_ptr() & 15, offsets is None or offsets.data_ptr() & 15)
    if pages:
        variant += (pages.table.data_ptr() & 15,)
    for x, layout in (k, layouts.k), (v, layouts.v):
        page, slot, head, column = x.stride()
        alignment = _ALIGNMENTS[(page | slot | head) & 15]
        caches.append(new_tuple(Cache, (x, page, slot, head, column, layout.width, alignment)))
        variant += (
            x.data_ptr() & 15, page & 15, slot & 15, head & 15, column & 15,
            page.bit_length(), slot.bit_length(), head.bit_length(), column.bit_length(),
        )  # fmt: skip
    return (*caches, pages, lengths, offsets, cache_capacity(tensors), k.shape[0], table_stride), variant


def pages_of(tensors: CacheTensors) -> tuple[Pages | None, int]:
    """The page table, and its row stride. That grows with the lengths, so kernels do not specialise on it."""
    table = tensors.page_table
    if table is None:
        return None, 0
    return new_tuple(Pages, (table, constant(tensors.k_cache.shape[1]))), table.stride()[0]


def new_tokens(tensors: CacheTensors) -> int:
    """The tokens that a sequence appends. With packed queries, a kernel multiplies this by the sequence's own count."""
    return 0 if tensors.k_new is None else tensors.k_new.shape[1] if tensors.cu_seqlens_q is None else 1


@triton.jit
def has_bad_page(
    P: Pages, table_stride: tl.tensor, pages: tl.tensor, batch: tl.tensor, start: tl.tensor, end: tl.tensor,
    lanes: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Whether any position from `start` to `end` lies on a page that the cache does not have. `lanes` is an arange."""
    highest, last = (lanes * 0).to(tl.uint32), tl.where(start < end, tl.cdiv(end, P.size), 0)
    for first in tl.range(start // P.size, last, lanes.shape[0], num_stages=1):
        entries = first + lanes
        page = tl.load(P.table + tl.cast(batch, tl.int64) * table_stride + entries, mask=entries < last, other=0)
        highest = tl.maximum(highest, page.to(tl.uint32))  # a negative number becomes a huge one
    return (start < end) & (tl.max(highest, 0) >= tl.cast(pages, tl.uint32))


@triton.jit
def report(Faults: tl.tensor, fault: tl.tensor, is_found: tl.tensor) -> None:
    """See attnhub/call/faults.py."""
    tl.store(Faults + fault, 1, mask=is_found)


@triton.jit
def find_slots(
    P: Pages, table_stride: tl.tensor, batch: tl.tensor, positions: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, ...]:
    """(page, slot) of each position. One lookup a key keeps the tile size free of the page size."""
    if P is None:
        page, slot = positions * 0 + batch, positions
    else:
        page = tl.load(P.table + tl.cast(batch, tl.int64) * table_stride + positions // P.size, mask=live, other=0)
        slot = positions % P.size
    return page.to(tl.int64), slot.to(tl.int64)


@triton.jit
def slot_offsets(C: Cache, page: tl.tensor, slot: tl.tensor, head: tl.tensor) -> tl.tensor:
    return page * C.page_stride + slot * C.slot_stride + tl.cast(head, tl.int64) * C.head_stride


@triton.jit
def slot_pointers(C: Cache, page: tl.tensor, slot: tl.tensor, head: tl.tensor, columns: tl.tensor) -> tl.tensor:
    offset = tl.multiple_of(slot_offsets(C, page, slot, head), C.alignment)
    return C.pointer + offset[:, None] + columns.to(tl.int64) * C.column_stride


@triton.jit
def count_keys(Lengths: tl.tensor, batch: tl.tensor, new: tl.tensor, capacity: tl.tensor) -> tuple[tl.tensor, ...]:
    """A sequence's keys once the new ones are in (none if it is idle or overflows), and whether it overflows."""
    held = tl.load(Lengths + batch)
    overflows = (held >= 0) & (held > capacity - new)
    return tl.where((held < 0) | overflows, 0, held + new), overflows
