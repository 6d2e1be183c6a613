"""What surrounds a read-only cache kernel: the append, rotary, idle slots and overflow. Nothing waits for the GPU."""

import torch
from torch import Tensor

from attnhub._problem import cache_capacity
from attnhub.plugin import CacheTensors, Forward, Problem

from .packing import locate_tokens


def key_counts(tensors: CacheTensors) -> tuple[Tensor, Tensor]:
    """How many keys each sequence may read once the new ones are in, and which sequences overflow."""
    lengths, capacity = tensors.cache_lengths, cache_capacity(tensors)
    if tensors.k_new is not None:
        new = tensors.k_new.shape[1] if tensors.cu_seqlens_q is None else tensors.cu_seqlens_q.diff()
        lengths = torch.where(lengths < 0, 0, lengths.clamp(max=capacity + 1) + new)
    return lengths.clamp(0, capacity), lengths > capacity


def readable_pages(tensors: CacheTensors) -> Tensor | None:
    """The page table with its unused entries, which may hold anything, pointed at real pages."""
    return None if tensors.page_table is None else tensors.page_table.clamp(0, len(tensors.k_cache) - 1)


def mark_overflow(result: Forward, overflows: Tensor, offsets: Tensor | None) -> Forward:
    """Turn the results of the sequences that overflow into NaN."""
    if offsets is None:
        out_rows, lse_rows = overflows[:, None, None, None], overflows[:, None, None]
    elif len(overflows):
        sequence, _, is_real = locate_tokens(offsets, len(result.out))
        lse_rows = overflows[sequence] & is_real
        out_rows = lse_rows[:, None, None]
    else:
        return result
    result.out.masked_fill_(out_rows, torch.nan)
    if result.lse is not None:
        result.lse.masked_fill_(lse_rows, torch.nan)
    return result


def append(problem: Problem, tensors: CacheTensors) -> Tensor:
    """Write the new tokens into the cache, and return q: turned, if there are rotary tables."""
    q, k_new, v_new = tensors.q, tensors.k_new, tensors.v_new
    if k_new is None or v_new is None or not (problem.batch and cache_capacity(tensors)):
        return q
    counts, overflows = key_counts(tensors)
    sequence, position, is_real = _last_positions(k_new, counts, tensors.cu_seqlens_q)
    if problem.rotary:
        q = _rotate(q, _last_positions(q, counts, tensors.cu_seqlens_q)[1], problem, tensors)
        k_new = _rotate(k_new, position, problem, tensors)
    if len(position):
        writes = is_real & ((tensors.cache_lengths >= 0) & ~overflows)[sequence]
        _write(tensors, k_new.flatten(0, -3), v_new.flatten(0, -3), sequence, position, writes)
    return q


def _last_positions(x: Tensor, counts: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Sequence, position and realness of each token of x, taken as the last tokens of their sequences."""
    if offsets is None:
        at = torch.arange(x.shape[0] * x.shape[1], device=x.device)
        sequence = at // max(x.shape[1], 1)
        return sequence, counts[sequence] - x.shape[1] + at % max(x.shape[1], 1), at >= 0
    sequence, index, is_real = locate_tokens(offsets, len(x))
    return sequence, (counts - offsets.diff())[sequence] + index, is_real


def _rotate(x: Tensor, position: Tensor, problem: Problem, tensors: CacheTensors) -> Tensor:
    assert tensors.rotary_cos is not None and tensors.rotary_sin is not None
    positions, half = tensors.rotary_cos.shape
    precise = x.to(torch.promote_types(x.dtype, torch.float32), copy=True)
    cos, sin = (
        table[position.clamp(0, positions - 1)].to(precise.dtype).view(*x.shape[:-2], 1, half)
        for table in (tensors.rotary_cos, tensors.rotary_sin)
    )
    if problem.rotary == "interleaved":
        first, second = precise[..., 0 : 2 * half : 2], precise[..., 1 : 2 * half : 2]
    else:
        first, second = precise[..., :half], precise[..., half : 2 * half]
    turned = first * cos - second * sin, second * cos + first * sin
    first.copy_(turned[0])
    second.copy_(turned[1])
    return precise.to(x.dtype)


def _write(tensors: CacheTensors, k: Tensor, v: Tensor, sequence: Tensor, position: Tensor, writes: Tensor) -> None:
    pages, page_size = tensors.k_cache.shape[:2]
    page, slot = sequence, position.long().clamp(0, cache_capacity(tensors) - 1)
    if tensors.page_table is not None:
        page, slot = tensors.page_table[sequence, slot // page_size].long(), slot % page_size
        writes = writes & (page >= 0) & (page < pages)
    # Dropping tokens would need their count on the host. So each skipped one repeats a real write or, if there is
    # none, writes back what its slot holds.
    source = torch.where(writes, torch.arange(len(writes), device=k.device), writes.int().argmax())
    target = page[source].clamp(0, pages - 1), slot[source]
    for cache, new in (tensors.k_cache, k), (tensors.v_cache, v):
        cache[target] = torch.where(writes[source, None, None], new[source], cache[target])
