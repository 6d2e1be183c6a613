"""Cutting a call into blocks of bounded size, and the scores of one block."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attnhub.functions.block_mask import BLOCK, EMPTY, FULL
from attnhub.functions.derivatives import with_derivatives
from attnhub.functions.evaluation import evaluate
from attnhub.functions.program import parse
from attnhub.plugin import Problem, Tensors

from ..support import dropout
from ..support.layout import collapsed
from .sequences import Dense
from .summary import summary_on_host

# Elements in a block's scores, or in its keys. A GPU needs large blocks to hide its launches.
_CPU_BLOCK, _GPU_BLOCK = 2**20, 2**24
_BLOCK_COST = 2**16  # scores that a CPU computes in the time that one more block's operators take to start


class Block(NamedTuple):
    batch: slice
    queries: slice
    keys: slice
    is_full: bool = False  # the mask is known to hide nothing in it


class Scores(NamedTuple):
    final: Tensor  # -inf where hidden
    capped: Tensor | None  # the tanh of the softcap
    nodes: dict[int, Tensor]  # the values of the score function's program


class Blocks:
    """Tensors in a block are (sequences, Hk, group * rows, D), and scores are (sequences, H, queries, keys)."""

    def __init__(self, problem: Problem, tensors: Tensors, queries: Dense, keys: Dense) -> None:
        self.problem, self.tensors, self.queries, self.keys = problem, tensors, queries, keys
        self.dtype = torch.promote_types(problem.dtype, torch.float32)
        budget = _CPU_BLOCK if tensors.q.is_cpu else _GPU_BLOCK
        budget //= 4 if problem.score_mod else 1  # each step of a function takes a block of memory
        heads, width = max(problem.heads, 1), max(problem.dim, problem.dim_v, 1)
        self.query_step = max(1, min(problem.seq_q, max(64, int((budget / heads) ** 0.5) // 2)))
        self._summary = summary_on_host(problem, tensors)  # without one, every block is computed
        if self._summary is not None and self.query_step > BLOCK:
            self.query_step = min(self.query_step // BLOCK, 2) * BLOCK
        per_key = max(heads * self.query_step, problem.kv_heads * width)
        self.key_step = max(1, min(problem.seq_k, max(64, budget // per_key)))
        self.batch_step = max(1, budget // max(per_key * self.key_step, heads * self.query_step * width))

    def query_blocks(self) -> Iterator[tuple[slice, slice]]:
        for batch in self._batches():
            for rows in _steps(0, self.queries.length_bounds(batch)[1], self.query_step):
                yield batch, rows

    def _batches(self) -> Iterator[slice]:
        """A block pads its sequences to the longest, so it ends early where the host sees unlike lengths."""
        count = self.problem.batch if self.problem.heads else 0
        if self.problem.call == "dense" or not (count and self.keys.lengths.is_cpu):
            yield from _steps(0, count, self.batch_step)
            return
        start = most_q = most_k = scores = 0
        for at, (q, k) in enumerate(zip(self.queries.lengths.tolist(), self.keys.lengths.tolist(), strict=True)):
            most_q, most_k, scores = max(most_q, q), max(most_k, k), scores + q * k
            padding = (at + 1 - start) * most_q * most_k - scores
            if at - start == self.batch_step or padding * self.problem.heads > _BLOCK_COST:
                yield slice(start, at)
                start, most_q, most_k, scores = at, q, k, q * k
        yield slice(start, count)

    def key_blocks(self, batch: slice, queries: slice) -> Iterator[Block]:
        """The blocks in which these queries may see a key."""
        left, right = self.problem.left, self.problem.right
        (fewest_q, most_q), (fewest_k, most_k) = self.queries.length_bounds(batch), self.keys.length_bounds(batch)
        start = 0 if left is None else max(0, queries.start + fewest_k - most_q - left)
        stop = most_k if right is None else min(most_k, queries.stop + most_k - fewest_q + right)
        if self._summary is None:
            yield from (Block(batch, queries, keys) for keys in _steps(start, stop, self.key_step))
            return
        rows = slice(queries.start // BLOCK, -(-queries.stop // BLOCK))
        summary = self._summary[batch if len(self._summary) > 1 else slice(None), :, rows].flatten(0, 2)
        is_live, is_full, end = (summary != EMPTY).any(0).tolist(), (summary == FULL).all(0).tolist(), 0
        for are_live, run in itertools.groupby(is_live):
            first, end = end, end + BLOCK * len(list(run))
            for keys in _steps(max(first, start), min(end, stop), self.key_step) if are_live else ():
                yield Block(batch, queries, keys, all(is_full[keys.start // BLOCK : -(-keys.stop // BLOCK)]))

    def read(self, side: Dense, x: Tensor, batch: slice, rows: slice) -> Tensor:
        return self.grouped(side.read(x, batch, rows).transpose(1, 2).to(self.dtype))

    def grouped(self, x: Tensor) -> Tensor:
        """(sequences, heads, rows, n) with the heads that share keys stacked, so that keys are never repeated."""
        count, heads, rows, width = x.shape
        return x.reshape(count, self.problem.kv_heads, heads // self.problem.kv_heads * rows, width)

    def per_head(self, x: Tensor) -> Tensor:
        count, kv_heads, rows, width = x.shape
        return x.view(count, self.problem.heads, rows * kv_heads // self.problem.heads, width)

    def scores(self, block: Block, q: Tensor, k: Tensor, needs_derivatives: bool = False) -> Scores:
        problem, tensors = self.problem, self.tensors
        scores, capped = self.per_head(q @ k.mT).mul_(problem.scale), None
        if problem.softcap is not None:
            capped = scores.div_(problem.softcap).tanh_()
            scores = capped * problem.softcap
        query, key = self._indices(block.queries)[:, None], self._indices(block.keys)
        query_count = self.queries.lengths[block.batch, None, None, None]
        key_count = self.keys.lengths[block.batch, None, None, None]
        position = query + (key_count - query_count)
        if tensors.alibi_slopes is not None:
            slopes = tensors.alibi_slopes.expand(problem.batch, -1)[block.batch, :, None, None]
            scores.addcmul_(slopes, (position - key).abs_().to(self.dtype), value=-1)
        if tensors.bias is not None:
            scores += part_of(tensors.bias, block).to(self.dtype)
        nodes, all_heads = {}, slice(0, problem.heads)
        if (function := tensors.score_mod) is not None:
            program = with_derivatives(function.text) if needs_derivatives else parse(function.text)
            batch, head = self._indices(block.batch)[:, None, None, None], self._indices(all_heads)[:, None, None]
            nodes = evaluate(program, function, (scores, batch, head, query, key), self.dtype)
            scores.copy_(nodes[program.results[0]])

        hides = [] if problem.call == "dense" else [(query >= query_count) | (key >= key_count)]
        if problem.left is not None:
            hides.append(key < position - problem.left)
        if problem.right is not None:
            hides.append(key > position + problem.right)
        if tensors.key_start is not None:
            hides.append(key < tensors.key_start[block.batch, None, None, None])
        if tensors.key_end is not None:
            hides.append(key >= tensors.key_end[block.batch, None, None, None])
        if tensors.mask is not None and not block.is_full:
            hides.append(~part_of(tensors.mask, block))
        if tensors.block_mask is not None and not block.is_full:
            hides.append(~collapsed(tensors.block_mask.part(block.batch, all_heads, block.queries, block.keys)))
        for hidden in hides:
            scores.masked_fill_(hidden, -torch.inf)
        return Scores(scores, capped, nodes)

    def dropout_factors(self, block: Block) -> Tensor | None:
        if self.tensors.seed is None:
            return None
        batch, head = self._indices(block.batch)[:, None, None, None], self._indices(slice(0, self.problem.heads))
        query, key, rate = self._indices(block.queries)[:, None], self._indices(block.keys), self.problem.dropout_p
        return dropout.keeps(self.tensors.seed, rate, batch, head[:, None, None], query, key).to(self.dtype) / (
            1 - rate
        )

    def _indices(self, span: slice) -> Tensor:
        return torch.arange(span.start, span.stop, dtype=torch.int32, device=self.tensors.q.device)


def part_of(x: Tensor, block: Block) -> Tensor:
    """The part of a bias or mask that broadcasts to a block's scores."""
    spans = block.batch, slice(None), block.queries, block.keys
    return x[tuple(slice(None) if size == 1 else span for size, span in zip(x.shape, spans, strict=True))]


def _steps(start: int, stop: int, step: int) -> Iterator[slice]:
    return (slice(at, min(at + step, stop)) for at in range(start, stop, step))
