"""Checks that read offsets, lengths and page numbers on the host, and raise.

They run on every device but a CUDA or ROCm GPU, and there with ATTNHUB_CHECK=1. Otherwise backends/guards checks the
same on the GPU. They work on lists, which for a short call is many times quicker than torch's operators.
"""

from operator import sub

import torch
from torch import Tensor

from attnhub.call.inputs import CacheTensors, Tensors
from attnhub.call.problem import Problem
from attnhub.call.sizes import cache_capacity, check_length
from attnhub.call.torch_internals import switch_reader

is_checking_on = switch_reader("ATTNHUB_CHECK")


def checking_requested(device: torch.device) -> bool:
    """Whether ATTNHUB_CHECK is on. A CUDA graph cannot wait for the GPU, so its capture is never checked."""
    return is_checking_on() and not is_capturing(device)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def check_packed(problem: Problem, tensors: Tensors) -> None:
    offsets_q, offsets_k = tensors.cu_seqlens_q, tensors.cu_seqlens_k
    assert offsets_q is not None and offsets_k is not None
    _sequence_lengths("q", offsets_q, problem.tokens_q, problem.seq_q)
    if not (problem.equal_lengths and problem.tokens_k >= problem.tokens_q and problem.seq_k >= problem.seq_q):
        _sequence_lengths("k", offsets_k, problem.tokens_k, problem.seq_k)


def check_cache(problem: Problem, tensors: CacheTensors) -> None:
    held, queries, new = _counts(problem, tensors)
    for length, count in zip(held, new):  # noqa: B905, since a keyword is slower
        if length + count > problem.seq_k:
            check_length(length, count, cache_capacity(tensors), problem.seq_k)
    if tensors.page_table is None or not problem.page_size:
        return
    size, left, pages, table = problem.page_size, problem.left, tensors.k_cache.shape[0], tensors.page_table.tolist()
    starts = [0] * len(held) if tensors.cache_starts is None else tensors.cache_starts.tolist()
    writers: dict[tuple[int, int], int] = {}
    for sequence, row in enumerate(table):
        length, keys, first = held[sequence], held[sequence] + new[sequence], starts[sequence]
        if left is not None:
            first = max(first, keys - queries[sequence] - left)
        first = 0 if first < 0 else first if first < length else length
        if length < 0 or first == keys:
            continue
        for entry in range(first // size, (keys - 1) // size + 1):
            if not 0 <= row[entry] < pages:
                raise ValueError(f"page_table[{sequence}, {entry}] is {row[entry]}, but must be from 0 to {pages - 1}")
        while length < keys:
            slot = row[length // size], length % size
            if slot in writers:
                raise ValueError(
                    f"page_table gives two new tokens the same slot, in its rows {writers[slot]} and {sequence}. Give "
                    "each sequence a page of its own to append to, and mark an idle one with a negative length"
                )
            writers[slot], length = sequence, length + 1


def appended_slots(problem: Problem, tensors: CacheTensors) -> tuple[list[int], list[int]]:
    """The page and the slot of each token that a valid call appends."""
    size, table = tensors.k_cache.shape[1], None if tensors.page_table is None else tensors.page_table.tolist()
    held, _, new = _counts(problem, tensors)
    tokens = [(row, length + at) for row, length in enumerate(held) if length >= 0 for at in range(new[row])]
    return [table[row][at // size] if table else row for row, at in tokens], [at % size for _, at in tokens]


def _counts(problem: Problem, tensors: CacheTensors) -> tuple[list[int], list[int], list[int]]:
    """For each sequence: the tokens that it holds, its queries and its new tokens."""
    held, k_new = tensors.cache_lengths.tolist(), tensors.k_new
    if tensors.cu_seqlens_q is None:
        return held, [problem.seq_q] * len(held), [0 if k_new is None else k_new.shape[1]] * len(held)
    queries = _sequence_lengths("q", tensors.cu_seqlens_q, problem.tokens_q, problem.seq_q)
    return held, queries, [0] * len(held) if k_new is None else queries


def _sequence_lengths(side: str, cu_seqlens: Tensor, tokens: int, bound: int) -> list[int]:
    offsets = cu_seqlens.tolist()
    lengths = list(map(sub, offsets[1:], offsets))
    if offsets[0] < 0:
        raise ValueError(f"cu_seqlens_{side} must start at 0 or above, but starts at {offsets[0]}")
    if lengths and min(lengths) < 0:
        at = lengths.index(min(lengths))
        raise ValueError(f"cu_seqlens_{side} must never fall, but goes from {offsets[at]} to {offsets[at + 1]}")
    if offsets[-1] > tokens:
        raise ValueError(f"cu_seqlens_{side} ends at {offsets[-1]}, but {side} has only {tokens} tokens")
    if lengths and max(lengths) > bound:
        raise ValueError(f"max_seqlen_{side} is {bound}, but cu_seqlens_{side} has a sequence of {max(lengths)}")
    return lengths
