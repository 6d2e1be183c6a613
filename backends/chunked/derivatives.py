"""Tangents and second derivatives in plain PyTorch, over the blocks of `sdpa-chunked`.

With P the weights, S the scores and a prefix t for a tangent: tP = P * (tS - tLSE), where tLSE = rowsum(P * tS), and
tO = tP V + P tV. Each pass sums the softmax again. That is right for any LSE, however large, and keeps the rounding of
a 16-bit output out of the results.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnhub.call.tangents import Tangents
from attnhub.plugin import Gradients, Problem, Tensors

from .blocks import Block, Blocks, part_of
from .sequences import Dense, sequences_of


class _Tile(NamedTuple):
    """A block, with the tangents along one direction. Those that are None are 0."""

    k: Tensor | None
    v: Tensor | None
    dots: Tensor | None  # of the scores before the softcap
    scores: Tensor


class _Step(NamedTuple):
    block: Block
    k: Tensor
    v: Tensor
    scores: Tensor
    slope: Tensor | None  # the softcap's first derivative
    bend: Tensor | None  # and its second
    dropout: Tensor | None
    tangents: list[_Tile]

    def kept(self, x: Tensor) -> Tensor:
        return x if self.dropout is None else x * self.dropout

    def sloped(self, x: Tensor) -> Tensor:
        return x if self.slope is None else x * self.slope


class _Rows:
    """A block of queries after one walk over its keys, which gives its output and the tangents along each direction."""

    def __init__(self, blocks: Blocks, batch: slice, rows: slice, directions: Sequence[Tangents]) -> None:
        self.blocks, self.batch, self.rows, self.directions = blocks, batch, rows, directions
        self.q = blocks.read(blocks.queries, blocks.tensors.q, batch, rows)
        self.t_q = [self._read(blocks.queries, each.q, rows) for each in directions]

        sinks, shape = blocks.tensors.sinks, blocks.per_head(self.q).shape[:3]
        sinks = self.q.new_full((), -torch.inf) if sinks is None else sinks[:, None, None]
        top = torch.maximum(self.q.new_full((*shape, 1), torch.finfo(blocks.dtype).min), sinks)
        total, out = (sinks - top).exp(), self.q.new_zeros((*shape, blocks.problem.dim_v))
        t_sinks = [0.0 if each.sinks is None else each.sinks[:, None, None] for each in directions]
        t_totals, t_outs = [total * each for each in t_sinks], [torch.zeros_like(out) for _ in directions]
        for step in self.steps():
            new_top = torch.maximum(top, step.scores.amax(-1, keepdim=True))
            weights, decay, top = step.scores.sub_(new_top).exp_(), (top - new_top).exp_(), new_top
            total.mul_(decay).add_(weights.sum(-1, keepdim=True))
            out.mul_(decay).add_(self.weigh(step.kept(weights), step.v))
            for tile, t_total, t_out in zip(step.tangents, t_totals, t_outs, strict=True):
                moved = tile.scores.mul_(weights)
                t_total.mul_(decay).add_(moved.sum(-1, keepdim=True))
                t_out.mul_(decay).add_(self.weigh(step.kept(moved), step.v))
                if tile.v is not None:
                    t_out += self.weigh(step.kept(weights), tile.v)

        self.is_empty = total == 0
        self._top, self._total = top, total.masked_fill_(self.is_empty, 1)
        self.out, self.t_lse = out / total, [each / total for each in t_totals]
        self.t_out = [t_out / total - t_lse * self.out for t_out, t_lse in zip(t_outs, self.t_lse, strict=True)]
        self.sink_weights = (sinks - top).exp() / total
        self.t_log_sink_weights = [t_sink - t_lse for t_sink, t_lse in zip(t_sinks, self.t_lse, strict=True)]

    def steps(self) -> Iterator[_Step]:
        blocks, tensors, softcap = self.blocks, self.blocks.tensors, self.blocks.problem.softcap
        for block in blocks.key_blocks(self.batch, self.rows):
            k, v = (blocks.read(blocks.keys, x, self.batch, block.keys) for x in (tensors.k, tensors.v))
            scores, capped = blocks.scores(block, self.q, k)[:2]
            slope = bend = None
            if capped is not None and softcap is not None:
                slope = 1 - capped.square()
                bend = capped.mul_(slope).mul_(-2 / softcap)
            step = _Step(block, k, v, scores, slope, bend, blocks.dropout_factors(block), [])
            step.tangents.extend(self._tile(step, *pair) for pair in zip(self.directions, self.t_q, strict=True))
            yield step

    def weights(self, step: _Step) -> Tensor:
        return step.scores.sub_(self._top).exp_().div_(self._total)

    def weigh(self, weights: Tensor, x: Tensor) -> Tensor:
        return self.blocks.per_head(self.blocks.grouped(weights) @ x)

    def scaled_dots(self, *pairs: tuple[Tensor | None, Tensor | None]) -> Tensor | None:
        """The sum of the products of these queries and keys, or None if each pair lacks one."""
        found = [q @ k.mT for q, k in pairs if q is not None and k is not None]
        return self.blocks.per_head(sum(found[1:], found[0])).mul_(self.blocks.problem.scale) if found else None

    def store(self, results: tuple[Tensor, Tensor], out: Tensor, lse: Tensor) -> None:
        self.blocks.queries.add(results[0], self.batch, self.rows, out.transpose(1, 2))
        self.blocks.queries.add(results[1].mT[..., None], self.batch, self.rows, lse.transpose(1, 2))

    def _read(self, side: Dense, x: Tensor | None, rows: slice) -> Tensor | None:
        return None if x is None else self.blocks.read(side, x, self.batch, rows)

    def _tile(self, step: _Step, direction: Tangents, t_q: Tensor | None) -> _Tile:
        t_k, t_v = (self._read(self.blocks.keys, x, step.block.keys) for x in (direction.k, direction.v))
        t_dots = self.scaled_dots((t_q, step.k), (self.q, t_k))
        t_scores = torch.zeros_like(step.scores) if t_dots is None else step.sloped(t_dots)
        if direction.bias is not None:  # it may be NaN where the bias is hidden
            t_scores = t_scores + part_of(direction.bias, step.block).to(t_scores.dtype)
            t_scores.masked_fill_(step.scores == -torch.inf, 0)
        return _Tile(t_k, t_v, None if step.bend is None else t_dots, t_scores)


def _walk(problem: Problem, tensors: Tensors, *directions: Tangents) -> Iterator[_Rows]:
    queries = sequences_of(tensors.cu_seqlens_q, problem.batch, problem.seq_q, tensors.q.device)
    keys = sequences_of(tensors.cu_seqlens_k, problem.batch, problem.seq_k, tensors.q.device)
    blocks = Blocks(problem, tensors, queries, keys)
    return (_Rows(blocks, batch, rows, directions) for batch, rows in blocks.query_blocks())


def _new_results(problem: Problem, q: Tensor) -> tuple[Tensor, Tensor]:
    lse_shape, dtype = (*q.shape[:-3], problem.heads, q.shape[-3]), torch.promote_types(q.dtype, torch.float32)
    return q.new_zeros((*q.shape[:-1], problem.dim_v)), q.new_zeros(lse_shape, dtype=dtype)


def tangent(problem: Problem, tensors: Tensors, direction: Tangents) -> tuple[Tensor, Tensor]:
    """The tangents of the output and the LSE."""
    results = _new_results(problem, tensors.q)
    for rows in _walk(problem, tensors, direction):
        rows.store(results, rows.t_out[0], rows.t_lse[0])
    return results


def second_tangent(problem: Problem, tensors: Tensors, first: Tangents, second: Tangents) -> tuple[Tensor, Tensor]:
    """The second derivatives of the output and the LSE along two directions, whose prefixes are t and u."""
    results = _new_results(problem, tensors.q)
    for rows in _walk(problem, tensors, first, second):
        out, lse = (
            torch.zeros_like(rows.out),
            rows.sink_weights * rows.t_log_sink_weights[0] * rows.t_log_sink_weights[1],
        )
        for step in rows.steps():
            weights, (t, u) = rows.weights(step), step.tangents
            t_log_weights, u_log_weights = t.scores.sub_(rows.t_lse[0]), u.scores.sub_(rows.t_lse[1])
            both = t_log_weights * u_log_weights
            if (mixed := rows.scaled_dots((rows.t_q[0], u.k), (rows.t_q[1], t.k))) is not None:
                both += step.sloped(mixed)
            if step.bend is not None and t.dots is not None and u.dots is not None:
                both += step.bend * t.dots * u.dots
            lse += both.mul_(weights).sum(-1, keepdim=True)
            for x, v in (both, step.v), (t_log_weights.mul_(weights), u.v), (u_log_weights.mul_(weights), t.v):
                if v is not None:
                    out += rows.weigh(step.kept(x), v)
        rows.store(results, out - lse * rows.out, lse)
    return results


def backward_tangent(
    problem: Problem, tensors: Tensors, direction: Tangents, d_out: Tensor, d_lse: Tensor | None
) -> Gradients:
    """The tangents of the gradients, with `d_out` and `d_lse` held fixed: a Hessian's product with the direction."""
    dtype = torch.promote_types(problem.dtype, torch.float32)
    dq, dk, dv = (x.new_zeros(x.shape, dtype=dtype) for x in tensors[:3])
    d_bias = dq.new_zeros(tensors.bias.shape) if tensors.bias is not None and problem.bias_grad else None
    d_sinks = dq.new_zeros(problem.heads) if problem.sinks_grad else None
    for rows in _walk(problem, tensors, direction):
        blocks, batch, (t_q,), (t_lse,) = rows.blocks, rows.batch, rows.t_q, rows.t_lse
        d_rows = blocks.read(blocks.queries, d_out, batch, rows.rows)
        delta, t_delta = ((blocks.per_head(d_rows) * x).sum(-1, keepdim=True) for x in (rows.out, rows.t_out[0]))
        if d_lse is not None:
            d_rows_lse = blocks.per_head(blocks.read(blocks.queries, d_lse.mT[..., None], batch, rows.rows))
            delta -= d_rows_lse.masked_fill(rows.is_empty, 0)
        if d_sinks is not None:
            d_sinks -= (rows.sink_weights * (rows.t_log_sink_weights[0] * delta + t_delta)).sum((0, 2, 3))
        dq_rows = torch.zeros_like(rows.q)
        for step in rows.steps():
            weights, (tile,), keys = rows.weights(step), step.tangents, step.block.keys
            t_weights = tile.scores.sub_(t_lse).mul_(weights)
            blocks.keys.add(dv, batch, keys, (blocks.grouped(step.kept(t_weights)).mT @ d_rows).transpose(1, 2))

            centred = step.kept(blocks.per_head(d_rows @ step.v.mT)).sub_(delta)
            t_centred = -t_delta if tile.v is None else step.kept(blocks.per_head(d_rows @ tile.v.mT)).sub_(t_delta)
            t_d_scores = t_weights.mul_(centred).addcmul_(weights, t_centred)
            d_scores = centred.mul_(weights)
            if d_bias is not None:
                part = part_of(d_bias, step.block)
                part += t_d_scores.sum_to_size(part.shape)

            t_d_dots = step.sloped(t_d_scores)
            if step.bend is not None and tile.dots is not None:
                t_d_dots += d_scores * step.bend * tile.dots
            t_d_dots, d_dots = blocks.grouped(t_d_dots), blocks.grouped(step.sloped(d_scores))
            dq_rows += t_d_dots @ step.k
            dk_rows = t_d_dots.mT @ rows.q
            if tile.k is not None:
                dq_rows += d_dots @ tile.k
            if t_q is not None:
                dk_rows += d_dots.mT @ t_q
            blocks.keys.add(dk, batch, keys, dk_rows.mul_(problem.scale).transpose(1, 2))
        blocks.queries.add(dq, batch, rows.rows, blocks.per_head(dq_rows.contiguous() * problem.scale).transpose(1, 2))
    d_bias = None if d_bias is None else d_bias.to(problem.bias_dtype)
    return Gradients(dq.to(problem.dtype), dk.to(problem.dtype), dv.to(problem.dtype), d_bias, d_sinks)
