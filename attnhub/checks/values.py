"""Checks that read offsets, lengths and page ids: always on CPU, and on a GPU with ATTNHUB_CHECK=1."""

from itertools import pairwise

import torch
from torch import Tensor

from attnhub._inputs import CacheTensors, Options, Tensors
from attnhub._internals import switch_reader
from attnhub._problem import cache_capacity
from attnhub.checks.calls import overflow_message

_is_checking = switch_reader("ATTNHUB_CHECK")


def checking_requested(device: torch.device) -> bool:
    """Whether ATTNHUB_CHECK is on. A CUDA graph cannot wait for the GPU, so its capture is never checked."""
    return _is_checking() and (device.type != "cuda" or not torch.cuda.is_current_stream_capturing())


def check_packed(tensors: Tensors, options: Options) -> None:
    if tensors.cu_seqlens_q is not None and tensors.cu_seqlens_k is not None:
        _sequence_lengths("q", tensors.cu_seqlens_q, len(tensors.q), options.max_seqlen_q)
        _sequence_lengths("k", tensors.cu_seqlens_k, len(tensors.k), options.max_seqlen_k)


def check_cache(tensors: CacheTensors, options: Options) -> None:
    lengths = tensors.cache_lengths.tolist()
    new = [0] * len(lengths)
    if tensors.cu_seqlens_q is not None:
        queries = _sequence_lengths("q", tensors.cu_seqlens_q, len(tensors.q), options.max_seqlen_q)
        new = new if tensors.k_new is None else queries
    elif tensors.k_new is not None:
        new = [tensors.k_new.shape[1]] * len(lengths)

    capacity = cache_capacity(tensors)
    totals = [length + count if length >= 0 else 0 for length, count in zip(lengths, new, strict=True)]
    for length, count, total in zip(lengths, new, totals, strict=True):
        if total > capacity:
            raise ValueError(overflow_message(length, count, capacity))
        if options.max_seqlen_k is not None and total > options.max_seqlen_k:
            raise ValueError(f"max_seqlen_k is {options.max_seqlen_k}, but a sequence has {total} keys")
    if tensors.page_table is not None:
        _check_pages(tensors, tensors.page_table.cpu(), totals)


def _check_pages(tensors: CacheTensors, table: Tensor, totals: list[int]) -> None:
    pages, page_size = tensors.k_cache.shape[:2]
    first_slot = torch.arange(table.shape[1], device=table.device) * page_size
    used = first_slot < torch.tensor(totals, dtype=torch.int64, device=table.device)[:, None]
    if tensors.cache_starts is not None:
        unread = torch.minimum(tensors.cache_starts, tensors.cache_lengths).cpu()
        used &= first_slot + page_size > unread[:, None]
    for sequence, entry in (used & ((table < 0) | (table >= pages))).nonzero()[:1].tolist():
        raise ValueError(
            f"page_table[{sequence}, {entry}] is {int(table[sequence, entry])}, but must be from 0 to {pages - 1}"
        )


def _sequence_lengths(side: str, cu_seqlens: Tensor, tokens: int, bound: int | None) -> list[int]:
    name, offsets = f"cu_seqlens_{side}", cu_seqlens.tolist()
    if offsets[0] != 0:
        raise ValueError(f"{name} must start at 0, but starts at {offsets[0]}")
    lengths = [end - start for start, end in pairwise(offsets)]
    for at, length in enumerate(lengths):
        if length < 0:
            raise ValueError(f"{name} must never fall, but goes from {offsets[at]} to {offsets[at + 1]}")
    if offsets[-1] > tokens:
        raise ValueError(f"{name} ends at {offsets[-1]}, but {side} has only {tokens} tokens")
    if bound is not None and max(lengths, default=0) > bound:
        raise ValueError(f"max_seqlen_{side} is {bound}, but {name} has a sequence of {max(lengths)}")
    return lengths
