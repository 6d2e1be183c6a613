"""The conversions around PyTorch's attention kernels for AMD, Apple and Intel GPUs.

Those kernels have no window, align causal top-left, and differ in which masks go with it. So all but a plain causal
square becomes an additive mask, for a block of queries at a time and only over the keys that the block may see.
"""

import functools
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from attnhub.plugin import Backend, CacheTensors, Forward, Gradients, Problem, Tensors

from ..chunked.blocks import Block, part_of
from ..support import cache
from ..support.additive import additive_scores, finite_lse, key_range_mask
from ..support.layout import aligned, collapsed
from .blocks import cached_sequences

_BLOCK_SCORES = 2**28  # bounds the memory of a mask, and of a kernel that stores its scores
_WINDOW_ROWS = 1024  # more would compute more hidden scores, and fewer would take more launches


class Operands(NamedTuple):
    """One call of a kernel, as (B, H, S, D)."""

    q: Tensor
    k: Tensor
    v: Tensor
    scores: Tensor | None  # additive, and never together with `is_causal`
    is_causal: bool  # and square, so that either alignment is right


class DeviceAdapter(Backend):
    """A subclass makes the two calls. A row that sees no key may get anything."""

    has_causal_flag = True
    may_store_scores = False

    def run_forward(self, problem: Problem, operands: Operands) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError

    def run_backward(
        self, problem: Problem, operands: Operands, out: Tensor, lse: Tensor, d_out: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        raise NotImplementedError

    def laid_out(self, problem: Problem, x: Tensor) -> Tensor:
        """`x`, which is (B, S, H, D), as the kernels take it."""
        return aligned(x).transpose(1, 2)

    def forward(self, problem: Problem, tensors: Tensors) -> Forward:
        if problem.call == "packed":
            return self._by_sequence(problem, tensors.q, _packed_sequences(tensors))
        shape, out, lse = (problem.batch, problem.seq_q, problem.heads, problem.dim_v), None, None
        for block in self._blocks(problem):
            operands = self._operands(problem, tensors, block)
            out_rows, lse_rows = self.run_forward(problem, operands)
            if operands.scores is not None and problem.may_have_empty_rows:
                is_empty = (operands.scores == -torch.inf).all(-1)
                out_rows = out_rows.masked_fill(is_empty[..., None], 0)
                lse_rows = None if lse_rows is None else lse_rows.masked_fill(is_empty, -torch.inf)
            if block.queries == slice(0, problem.seq_q):
                return Forward(out_rows.transpose(1, 2), lse_rows)
            out = out_rows.new_zeros(shape) if out is None else out
            out[:, block.queries] = out_rows.transpose(1, 2)
            if lse_rows is not None:
                lse = lse_rows.new_full((*lse_rows.shape[:2], problem.seq_q), -torch.inf) if lse is None else lse
                lse[..., block.queries] = lse_rows
        assert out is not None  # the last query always stands at a key
        return Forward(out, lse)

    def backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        lse = finite_lse(saved.lse, problem)

        def run(block: Block) -> list[Tensor]:
            out, d_rows = (self.laid_out(problem, x[:, block.queries]) for x in (saved.out, d_out))
            operands, lse_rows = self._operands(problem, tensors, block), lse[..., block.queries].contiguous()
            return [x.transpose(1, 2) for x in self.run_backward(problem, operands, out, lse_rows, d_rows)]

        blocks = list(self._blocks(problem))
        if blocks == [Block(slice(None), slice(0, problem.seq_q), slice(0, problem.seq_k))]:
            return Gradients(*run(blocks[0]))
        dq = tensors.q.new_zeros(tensors.q.shape)
        dk, dv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (tensors.k, tensors.v))
        for block in blocks:
            dq[:, block.queries], dk_part, dv_part = run(block)
            dk[:, block.keys] += dk_part
            dv[:, block.keys] += dv_part
        return Gradients(dq, dk.to(problem.dtype), dv.to(problem.dtype))

    def cache(self, problem: Problem, tensors: CacheTensors) -> Forward:
        q, counts = cache.append(problem, tensors), cache.key_counts(tensors)
        out = self._by_sequence(problem, q.flatten(0, -3), cached_sequences(problem, tensors, counts)).out
        return Forward(out.view(*q.shape[:-1], problem.dim_v), None)

    def _by_sequence(self, problem: Problem, q: Tensor, sequences: Iterator[tuple[slice, Tensor, Tensor]]) -> Forward:
        """For inference without the LSE, on a device where the host reads the lengths anyway."""
        out = q.new_zeros((len(q), problem.heads, problem.dim_v))
        for rows, k, v in sequences:
            seq_q, seq_k = rows.stop - rows.start, k.shape[1]
            if seq_q and seq_k:
                dense = problem._replace(call="dense", batch=1, seq_q=seq_q, seq_k=seq_k)
                out[rows] = self.forward(dense, Tensors(q[None, rows], k, v)).out[0]
        return Forward(out, None)

    def _blocks(self, problem: Problem) -> Iterator[Block]:
        """The queries that the window lets see a key, each block with the keys that it lets them see."""
        left, right, shift = problem.left, problem.right, problem.seq_k - problem.seq_q
        has_window = (left is not None or right is not None) and not self._is_causal(problem)
        step = _WINDOW_ROWS if has_window else problem.seq_q
        if has_window or self.may_store_scores or _has_scores(problem):
            step = min(step, max(_BLOCK_SCORES // (problem.batch * problem.heads * problem.seq_k), 1))
        for start in range(0 if right is None else max(0, -shift - right), problem.seq_q, step):
            stop = min(start + step, problem.seq_q)
            low = 0 if left is None else max(0, start + shift - left)
            high = problem.seq_k if right is None else min(problem.seq_k, stop + shift + right)
            yield Block(slice(None), slice(start, stop), slice(low, high))

    def _is_causal(self, problem: Problem) -> bool:
        is_square = (problem.left, problem.right, problem.seq_q) == (None, 0, problem.seq_k)
        return self.has_causal_flag and is_square and not _has_scores(problem)

    def _operands(self, problem: Problem, tensors: Tensors, block: Block) -> Operands:
        q = self.laid_out(problem, tensors.q[:, block.queries])
        k, v = (self.laid_out(problem, x[:, block.keys]) for x in (tensors.k, tensors.v))
        is_causal = self._is_causal(problem)
        return Operands(q, k, v, None if is_causal else _scores(problem, tensors, block), is_causal)


def _packed_sequences(tensors: Tensors) -> Iterator[tuple[slice, Tensor, Tensor]]:
    assert tensors.cu_seqlens_q is not None and tensors.cu_seqlens_k is not None
    spans = pairwise(tensors.cu_seqlens_q.tolist()), pairwise(tensors.cu_seqlens_k.tolist())
    for queries, keys in zip(*spans, strict=True):
        yield slice(*queries), tensors.k[None, slice(*keys)], tensors.v[None, slice(*keys)]


def _has_scores(problem: Problem) -> bool:
    return bool(problem.key_range or problem.bias_shape or problem.mask_shape)


def _scores(problem: Problem, tensors: Tensors, block: Block) -> Tensor | None:
    """A block's bias, mask, key range and window as one additive tensor."""
    bias, mask = (None if x is None else part_of(collapsed(x), block) for x in (tensors.bias, tensors.mask))
    in_range = key_range_mask(problem, tensors)[..., block.keys] if problem.key_range else None
    masks = [x for x in (mask, in_range, _window_mask(problem, block, tensors.q.device)) if x is not None]
    if bias is None and not masks:
        return None
    bare = problem._replace(seq_k=block.keys.stop - block.keys.start, left=None, right=None, key_range=False)
    mask = functools.reduce(torch.logical_and, masks) if masks else None
    return additive_scores(bare, Tensors(*tensors[:3], bias=bias, mask=mask))


def _window_mask(problem: Problem, block: Block, device: torch.device) -> Tensor | None:
    """None if every query of the block sees all of its keys, as a single query does."""
    rows, keys = block.queries.stop - block.queries.start, block.keys.stop - block.keys.start
    diagonal = block.queries.start + problem.seq_k - problem.seq_q - block.keys.start
    lowest = 1 - rows if problem.left is None else diagonal - problem.left
    highest = keys - 1 if problem.right is None else diagonal + problem.right
    if lowest <= 1 - rows and highest >= keys - 1:
        return None
    ahead = torch.arange(keys, device=device) - torch.arange(rows, device=device)[:, None]
    return ((ahead >= lowest) & (ahead <= highest))[None, None]
