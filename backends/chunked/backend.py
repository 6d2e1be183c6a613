"""`sdpa-chunked`: an online softmax over blocks, and a backward pass that recomputes each block."""

import torch
from torch import Tensor

from attnhub.checks.tensors import without_autocast
from attnhub.plugin import Backend, CacheTensors, Forward, Found, Gradients, Problem, Tensors

from ..support import cache
from ..support.additive import COARSE_LSE
from ..support.packing import fill_tail
from .blocks import Blocks, part_of
from .sequences import Cached, sequences_of


class Chunked(Backend):
    def probe(self, device: torch.device) -> Found:
        return Found(torch.__version__)

    def forward(self, problem: Problem, tensors: Tensors) -> Forward:
        with without_autocast(tensors.q.device):
            return _forward(_blocks(problem, tensors))

    def backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        with without_autocast(tensors.q.device):
            return _backward(_blocks(problem, tensors), saved, d_out, d_lse)

    def cache(self, problem: Problem, tensors: CacheTensors) -> Forward:
        with without_autocast(tensors.q.device):
            q, (counts, overflows) = cache.append(problem, tensors), cache.key_counts(tensors)
            operands = Tensors(
                q, tensors.k_cache, tensors.v_cache, sinks=tensors.sinks, alibi_slopes=tensors.alibi_slopes,
                key_start=tensors.cache_starts, cu_seqlens_q=tensors.cu_seqlens_q,
            )  # fmt: skip
            queries = sequences_of(tensors.cu_seqlens_q, problem.batch, problem.seq_q, q.device)
            keys = Cached(counts, problem.seq_k, tensors.cache_starts, cache.readable_pages(tensors))
            result = _forward(Blocks(problem, operands, queries, keys))
            return cache.mark_overflow(result, overflows | (counts > problem.seq_k), tensors.cu_seqlens_q)


def _blocks(problem: Problem, tensors: Tensors) -> Blocks:
    queries = sequences_of(tensors.cu_seqlens_q, problem.batch, problem.seq_q, tensors.q.device)
    keys = sequences_of(tensors.cu_seqlens_k, problem.batch, problem.seq_k, tensors.q.device)
    return Blocks(problem, tensors, queries, keys)


def _as_rows(lse: Tensor) -> Tensor:
    """An LSE laid out as an output with one channel."""
    return lse.mT[..., None]


def _forward(blocks: Blocks) -> Forward:
    problem, tensors, queries, keys = blocks.problem, blocks.tensors, blocks.queries, blocks.keys
    leading = tensors.q.shape[:-2]
    out = tensors.q.new_zeros((*leading, problem.heads, problem.dim_v))
    lse = tensors.q.new_zeros((*leading[:-1], problem.heads, leading[-1]), dtype=blocks.dtype)
    for batch, rows in blocks.query_blocks():
        q = blocks.read(queries, tensors.q, batch, rows)
        shape = blocks.per_head(q).shape[:3]
        # The running maximum starts finite, so that a row without keys never computes inf - inf.
        top, total = q.new_full((*shape, 1), torch.finfo(q.dtype).min), q.new_zeros((*shape, 1))
        if tensors.sinks is not None:
            top = torch.maximum(top, tensors.sinks[:, None, None])
            total = (tensors.sinks[:, None, None] - top).exp()
        weighted = q.new_zeros((*shape, problem.dim_v))
        for block in blocks.key_blocks(batch, rows):
            scores, _ = blocks.scores(block, q, blocks.read(keys, tensors.k, batch, block.keys))
            new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
            weights, decay, top = scores.sub_(new_top).exp_(), (top - new_top).exp_(), new_top
            total = total * decay + weights.sum(-1, keepdim=True)
            if (factors := blocks.dropout_factors(block)) is not None:
                weights *= factors
            v = blocks.read(keys, tensors.v, batch, block.keys)
            weighted = weighted * decay + blocks.per_head(blocks.grouped(weights) @ v)
        queries.add(out, batch, rows, (weighted / total.masked_fill(total == 0, 1)).transpose(1, 2))
        queries.add(_as_rows(lse), batch, rows, (top + total.log()).transpose(1, 2))
    if tensors.cu_seqlens_q is not None:
        fill_tail(_as_rows(lse), tensors.cu_seqlens_q, -torch.inf)
    return Forward(out, lse)


def is_coarse(lse: Tensor) -> Tensor:
    """The rows whose weights, rebuilt from this LSE, may not sum to 1."""
    return (lse.abs() > COARSE_LSE) & lse.isfinite()


def _sum_of_weights(blocks: Blocks, batch: slice, rows: slice, q: Tensor, lse: Tensor) -> Tensor:
    total = torch.zeros_like(lse)
    for block in blocks.key_blocks(batch, rows):
        scores, _ = blocks.scores(block, q, blocks.read(blocks.keys, blocks.tensors.k, batch, block.keys))
        total += scores.sub_(lse).exp_().sum(-1, keepdim=True)
    return total


def _backward(blocks: Blocks, saved: Forward, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
    problem, tensors, queries, keys = blocks.problem, blocks.tensors, blocks.queries, blocks.keys
    assert saved.lse is not None
    dq = tensors.q.new_zeros(tensors.q.shape)
    dk, dv = (x.new_zeros(x.shape, dtype=blocks.dtype) for x in (tensors.k, tensors.v))
    d_bias = dk.new_zeros(tensors.bias.shape) if tensors.bias is not None and problem.bias_grad else None
    d_sinks = dk.new_zeros(problem.heads) if problem.sinks_grad else None
    for batch, rows in blocks.query_blocks():
        q, d_rows, out = (blocks.read(queries, x, batch, rows) for x in (tensors.q, d_out, saved.out))
        lse = blocks.per_head(blocks.read(queries, _as_rows(saved.lse), batch, rows))
        lse = lse.masked_fill(lse == -torch.inf, torch.inf)  # makes every weight of an empty row 0
        delta = blocks.per_head((out * d_rows).sum(-1, keepdim=True))
        if d_lse is not None:
            d_rows_lse = blocks.per_head(blocks.read(queries, _as_rows(d_lse), batch, rows))
            delta = delta - d_rows_lse.masked_fill(lse == torch.inf, 0)
        sink_weights = None if tensors.sinks is None else (tensors.sinks[:, None, None] - lse).clamp(max=0).exp()
        if tensors.bias is not None and (not q.is_cpu or is_coarse(lse).any()):
            # Every gradient is linear in a row's weights and in its incoming gradient, so the latter takes the scaling.
            total = _sum_of_weights(blocks, batch, rows, q, lse) + (0 if sink_weights is None else sink_weights)
            total = torch.where(is_coarse(lse) & (total > 0), total, 1)
            d_rows, delta = blocks.grouped(blocks.per_head(d_rows) / total), delta / total
        if d_sinks is not None and sink_weights is not None:
            d_sinks -= (sink_weights * delta).sum((0, 2, 3))
        dq_rows = torch.zeros_like(q)
        for block in blocks.key_blocks(batch, rows):
            k, v = (blocks.read(keys, x, batch, block.keys) for x in (tensors.k, tensors.v))
            scores, capped = blocks.scores(block, q, k)
            weights = kept = scores.sub_(lse).exp_()
            d_scores = blocks.per_head(d_rows @ v.mT)
            if (factors := blocks.dropout_factors(block)) is not None:
                kept, d_scores = weights * factors, d_scores * factors
            keys.add(dv, batch, block.keys, (blocks.grouped(kept).mT @ d_rows).transpose(1, 2))
            d_scores = d_scores.sub_(delta).mul_(weights)
            if d_bias is not None:
                part = part_of(d_bias, block)
                part += d_scores.sum_to_size(part.shape)
            if capped is not None:
                d_scores *= 1 - capped.square()
            d_dots = blocks.grouped(d_scores.mul_(problem.scale))
            dq_rows += d_dots @ k
            keys.add(dk, batch, block.keys, (d_dots.mT @ q).transpose(1, 2))
        queries.add(dq, batch, rows, blocks.per_head(dq_rows.contiguous()).transpose(1, 2))
    d_bias = None if d_bias is None else d_bias.to(problem.bias_dtype)
    return Gradients(dq, dk.to(problem.dtype), dv.to(problem.dtype), d_bias, d_sinks)
