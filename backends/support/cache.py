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


def with_latent_defaults(problem: Problem, tensors: CacheTensors) -> CacheTensors:
    """The values of a latent cache are its keys, so whatever the call gave for only one of them holds for both."""
    k_new, v_new, k_scale, v_scale = tensors.k_new, tensors.v_new, tensors.k_scale, tensors.v_scale
    return tensors._replace(
        v_new=k_new[..., : problem.dim_v] if v_new is None and k_new is not None else v_new,
        k_scale=v_scale if k_scale is None else k_scale, v_scale=k_scale if v_scale is None else v_scale,
    )  # fmt: skip


def append(problem: Problem, tensors: CacheTensors) -> Tensor:
    """Write the new tokens into the cache, and return q: turned, if there are rotary tables."""
    q, k_new, v_new = tensors.q, tensors.k_new, tensors.v_new
    if k_new is None or v_new is None or not (problem.batch and cache_capacity(tensors)):
        return q
    if problem.rotary:
        q, k_new = (_rotate(x, _last_positions(x, tensors), problem, tensors) for x in (q, k_new))
    if k_new.shape[-3]:
        _write(problem, tensors, k_new.flatten(0, -3), v_new.flatten(0, -3))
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


def _quantise(problem: Problem, x: Tensor, scale: Tensor | None, sequence: Tensor) -> Tensor:
    """The bytes that an FP8 cache stores for tokens of these sequences."""
    assert problem.cache_dtype
    largest = torch.finfo(problem.cache_dtype).max
    divisor = 1 if scale is None else scale.expand(problem.batch, problem.kv_heads)[sequence, :, None]
    return (x.float() / divisor).clamp(-largest, largest).to(problem.cache_dtype).view(torch.uint8)


def _write(problem: Problem, tensors: CacheTensors, k: Tensor, v: Tensor) -> None:
    sequence, page, slot, is_written = new_slots(tensors)
    caches = tensors.k_cache, tensors.v_cache
    if problem.cache_dtype:
        k, v = _quantise(problem, k, tensors.k_scale, sequence), _quantise(problem, v, tensors.v_scale, sequence)
        caches = caches[0].view(torch.uint8), caches[1].view(torch.uint8)
    # Dropping tokens would need their count on the host. So each skipped one repeats a real write or, if there is
    # none, writes back what its slot holds.
    source = torch.where(is_written, torch.arange(len(k), device=k.device), is_written.int().argmax())
    target = page[source].clamp(0, len(tensors.k_cache) - 1), slot[source]
    # Both are ready before either is written. Only inference mode may write to a cache that was made in it.
    keeps = is_written[source, None, None]
    rows = [torch.where(keeps, new[source], cache[target]) for new, cache in zip((k, v), caches, strict=True)]
    with torch.inference_mode():
        for cache, written in zip(caches, rows, strict=True):
            cache[target] = written
