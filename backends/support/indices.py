"""Where the tokens of packed batches and caches lie, found without waiting for the GPU."""

import torch
from torch import Tensor

from attnhub.call.sizes import cache_capacity
from attnhub.plugin import CacheTensors


def locate_tokens(offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each packed token: its sequence, its index there, and whether it lies within the offsets.

    A token outside them is given the nearest sequence.
    """
    at = torch.arange(tokens, device=offsets.device, dtype=offsets.dtype)
    sequence = torch.searchsorted(offsets[1:-1], at, right=True)
    return sequence, at - offsets[sequence], (at >= offsets[0]) & (at < offsets[-1])


def new_counts(tensors: CacheTensors) -> Tensor:
    """How many tokens each sequence appends, unless it is idle. In int64, so that adding a length cannot wrap."""
    if tensors.k_new is not None and tensors.cu_seqlens_q is not None:
        return tensors.cu_seqlens_q.diff().long()
    return torch.full_like(
        tensors.cache_lengths, 0 if tensors.k_new is None else tensors.k_new.shape[1], dtype=torch.int64
    )


def first_seen_keys(tensors: CacheTensors, keys: Tensor, left: int | None) -> Tensor:
    """The first of each sequence's `keys` that one of its queries sees."""
    first = torch.zeros_like(keys) if tensors.cache_starts is None else tensors.cache_starts.clamp(min=0)
    if left is not None:
        queries = tensors.q.shape[1] if tensors.cu_seqlens_q is None else tensors.cu_seqlens_q.diff()
        first = torch.maximum(first, keys - queries - left)
    return torch.minimum(first, keys)


def bad_pages(tensors: CacheTensors, left: int | None) -> Tensor:
    """The entries of the page table that the call reads or writes through, and that are no page of the cache."""
    table, held, (pages, page_size) = tensors.page_table, tensors.cache_lengths, tensors.k_cache.shape[:2]
    assert table is not None
    keys = torch.where(held < 0, 0, held + new_counts(tensors))
    first = torch.minimum(first_seen_keys(tensors, keys, left), held.clamp(min=0))[:, None]
    page_starts = torch.arange(table.shape[1], device=table.device) * page_size
    is_used = torch.maximum(page_starts, first) < torch.minimum(page_starts + page_size, keys[:, None])
    return is_used & ((table < 0) | (table >= pages))


def new_slots(tensors: CacheTensors) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each token of `k_new`: its sequence, its page, its slot there, and whether it is written.

    The lengths must fit a cache that is not empty. The page of a token that is not written may be any number.
    """
    assert tensors.k_new is not None
    held, page_size = tensors.cache_lengths, tensors.k_cache.shape[1]
    if tensors.cu_seqlens_q is None:
        batch, count = tensors.k_new.shape[:2]
        at = torch.arange(batch * count, device=held.device)
        sequence, index, is_real = at // max(count, 1), at % max(count, 1), at >= 0
    else:
        sequence, index, is_real = locate_tokens(tensors.cu_seqlens_q, len(tensors.k_new))
    is_written = is_real & (held[sequence] >= 0)
    position = torch.where(is_written, held[sequence] + index, 0).long()
    if tensors.page_table is None:
        return sequence, sequence, position, is_written
    return sequence, tensors.page_table[sequence, position // page_size].long(), position % page_size, is_written


def shared_slots(tensors: CacheTensors) -> Tensor:
    """The sequences that would append a token to the same slot as another token."""
    sharing = torch.zeros_like(tensors.cache_lengths)
    if tensors.k_new is not None and len(sharing) and cache_capacity(tensors):
        sequence, page, slot, is_written = new_slots(tensors)
        slots = torch.where(is_written, page * tensors.k_cache.shape[1] + slot, -1)
        ordered = slots.sort().values
        writers = torch.searchsorted(ordered, slots, right=True) - torch.searchsorted(ordered, slots)
        sharing.index_add_(0, sequence, (is_written & (writers > 1)).int())
    return sharing > 0
