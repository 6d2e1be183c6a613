"""Packed and cached sequences as dense calls, for a kernel that knows neither. It reads the lengths on the host."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from attnhub.plugin import CacheTensors, Problem, Tensors

# Of a block that needs a mask. Fewer would waste the kernel's tiles, and more would compute more hidden scores.
_MASKED_ROWS = 256


class Block(NamedTuple):
    """Queries that each see a key, and the keys that they see."""

    rows: slice
    keys: slice
    is_causal: bool  # and square, so that either alignment is right
    mask: Tensor | None  # additive


def packed_blocks(problem: Problem, tensors: Tensors, dtype: torch.dtype) -> Iterator[Block]:
    assert tensors.cu_seqlens_q is not None and tensors.cu_seqlens_k is not None
    spans = pairwise(tensors.cu_seqlens_q.tolist()), pairwise(tensors.cu_seqlens_k.tolist())
    for queries, keys in zip(*spans, strict=True):
        yield from _blocks(problem, range(*queries), range(*keys), dtype)


def cached_blocks(problem: Problem, tensors: CacheTensors, counts: Tensor) -> Iterator[tuple[Block, Tensor, Tensor]]:
    """Each block with its keys and values, (1, Hk, keys, D). Its rows count the queries of all sequences."""
    read_k, read_v = (_reader(problem, cache, tensors.page_table) for cache in tensors[1:3])
    for sequence, (queries, keys) in enumerate(_cached_spans(problem, tensors, counts)):
        for block in _blocks(problem, queries, keys, problem.dtype):
            yield block, read_k(sequence, block.keys), read_v(sequence, block.keys)


def cached_sequences(problem: Problem, tensors: CacheTensors, counts: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """The rows of each sequence that has keys, with the keys and values that they see, (1, keys, Hk, D)."""
    read_k, read_v = (_reader(problem, cache, tensors.page_table) for cache in tensors[1:3])
    for sequence, (queries, keys) in enumerate(_cached_spans(problem, tensors, counts)):
        first = keys.start if problem.left is None else max(keys.start, keys.stop - len(queries) - problem.left)
        if queries and first < keys.stop:
            k, v = (read(sequence, slice(first, keys.stop)).transpose(1, 2) for read in (read_k, read_v))
            yield slice(queries.start, queries.stop), k, v


def _cached_spans(problem: Problem, tensors: CacheTensors, counts: Tensor) -> Iterator[tuple[range, range]]:
    """The queries and the keys of each sequence."""
    offsets, starts = tensors.cu_seqlens_q, tensors.cache_starts
    spans = pairwise(range(0, problem.tokens_q + 1, problem.seq_q) if offsets is None else offsets.tolist())
    first_keys = [0] * problem.batch if starts is None else starts.tolist()
    for queries, first, count in zip(spans, first_keys, counts.tolist(), strict=True):
        yield range(*queries), range(max(first, 0), count)


def _reader(problem: Problem, cache: Tensor, page_table: Tensor | None) -> Callable[[int, slice], Tensor]:
    """Returns a function of a sequence and its keys. Their rows are contiguous, which may take a copy of them."""
    (_, size, heads, dim), (row, slot, head, column), start = cache.shape, cache.stride(), cache.storage_offset()

    def view(sequence: int, keys: slice) -> Tensor:
        """One operator, where indexing would take three."""
        shape, first = (1, heads, keys.stop - keys.start, dim), start + sequence * row + keys.start * slot
        return cache.as_strided(shape, (row, head, slot, column), first)

    if page_table is None:
        if problem.cache_layout != "any" and slot >= dim:
            return view
        return lambda sequence, keys: view(sequence, keys).clone(memory_format=torch.contiguous_format)

    def gather(sequence: int, keys: slice) -> Tensor:
        first_page, first_slot = divmod(keys.start, size)
        pages = cache.index_select(0, page_table[sequence, first_page : (keys.stop - 1) // size + 1]).contiguous()
        return pages.flatten(0, 1)[None, first_slot : first_slot + keys.stop - keys.start].transpose(1, 2)

    return gather


def _blocks(problem: Problem, queries: range, keys: range, dtype: torch.dtype) -> Iterator[Block]:
    left, right, shift = problem.left, problem.right, keys.stop - queries.stop  # row i stands at key i + shift
    first = queries.start if right is None else max(queries.start, keys.start - shift - right)
    if not keys or first >= queries.stop:
        return
    is_causal = right == 0 and first + shift == keys.start
    if (right is None or is_causal) and (left is None or left >= len(keys) - 1):
        yield Block(slice(first, queries.stop), slice(keys.start, keys.stop), is_causal, None)
        return
    for start in range(first, queries.stop, _MASKED_ROWS):
        stop = min(start + _MASKED_ROWS, queries.stop)
        low = keys.start if left is None else max(keys.start, start + shift - left)
        high = keys.stop if right is None else min(keys.stop, stop + shift + right)
        mask = None if stop - start == 1 else _mask(problem, (stop - start, high - low), start + shift - low, dtype)
        yield Block(slice(start, stop), slice(low, high), False, mask)


def _mask(problem: Problem, shape: tuple[int, int], diagonal: int, dtype: torch.dtype) -> Tensor:
    hidden = torch.full(shape, -torch.inf, dtype=dtype, device="cpu")
    before = None if problem.left is None else hidden.tril(diagonal - problem.left - 1)
    after = hidden.zero_() if problem.right is None else hidden.triu_(diagonal + problem.right + 1)
    return after if before is None else after.add_(before)
