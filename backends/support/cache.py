"""What surrounds a read-only cache kernel: the append, rotary and idle slots. Nothing waits for the GPU.

The lengths, and the pages that are used, have been checked.
"""

import torch
from torch import Tensor

from attnhub.call.sizes import cache_capacity
from attnhub.plugin import CacheTensors, Problem

from .indices import locate_tokens, new_slots


def key_counts(tensors: CacheTensors) -> Tensor:
    """How many keys each sequence may read once the new ones are in."""
    lengths = tensors.cache_lengths
    if tensors.k_new is None:
        return lengths.clamp(min=0)
    new = tensors.k_new.shape[1] if tensors.cu_seqlens_q is None else tensors.cu_seqlens_q.diff()
    return torch.where(lengths < 0, 0, lengths + new)


def readable_pages(tensors: CacheTensors) -> Tensor | None:
    """The page table with its unused entries, which may hold anything, pointed at real pages."""
    return None if tensors.page_table is None else tensors.page_table.clamp(0, len(tensors.k_cache) - 1)


def append(problem: Problem, tensors: CacheTensors) -> Tensor:
    """Write the new tokens into the cache, and return q: turned, if there are rotary tables."""
    q, k_new, v_new = tensors.q, tensors.k_new, tensors.v_new
    if k_new is None or v_new is None or not (problem.batch and cache_capacity(tensors)):
        return q
    if problem.rotary:
        q, k_new = (_rotate(x, _last_positions(x, tensors), problem, tensors) for x in (q, k_new))
    if k_new.shape[-3]:
        _write(tensors, k_new.flatten(0, -3), v_new.flatten(0, -3))
    return q


def _last_positions(x: Tensor, tensors: CacheTensors) -> Tensor:
    """The position of each token of x, taken as the last tokens of their sequences."""
    counts, offsets = key_counts(tensors), tensors.cu_seqlens_q
    if offsets is None:
        return counts[:, None] + torch.arange(-x.shape[1], 0, device=x.device)
    sequence, index, _ = locate_tokens(offsets, len(x))
    return (counts - offsets.diff())[sequence] + index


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


def _write(tensors: CacheTensors, k: Tensor, v: Tensor) -> None:
    _, page, slot, is_written = new_slots(tensors)
    # Dropping tokens would need their count on the host. So each skipped one repeats a real write or, if there is
    # none, writes back what its slot holds.
    source = torch.where(is_written, torch.arange(len(k), device=k.device), is_written.int().argmax())
    target = page[source].clamp(0, len(tensors.k_cache) - 1), slot[source]
    # Both are ready before either is written. Only inference mode may write to a cache that was made in it.
    caches, keeps = (tensors.k_cache, tensors.v_cache), is_written[source, None, None]
    rows = [torch.where(keeps, new[source], cache[target]) for new, cache in zip((k, v), caches, strict=True)]
    with torch.inference_mode():
        for cache, written in zip(caches, rows, strict=True):
            cache[target] = written
