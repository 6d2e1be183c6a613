"""`sdpa-chunked`: an online softmax over blocks, and a backward pass that recomputes each block."""

import torch
from torch import Tensor

from attnhub.call.check_tensors import without_autocast
from attnhub.plugin import Backend, CacheTensors, Forward, Found, Gradients, Problem, Tensors

from ..support import cache
from ..support.indices import first_seen_keys
from ..support.large_lse import large_lse_bound, large_rows
from .blocks import Blocks, part_of
from .cache_blocks import CacheBlocks
from .chain_rule import ChainRule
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
        if problem.latent:
            tensors = cache.with_latent_defaults(problem, tensors)
        with without_autocast(tensors.q.device):
            q, counts = cache.append(problem, tensors), cache.key_counts(tensors)
            operands = Tensors(
                q, tensors.k_cache, tensors.v_cache, sinks=tensors.sinks, alibi_slopes=tensors.alibi_slopes,
                key_start=tensors.cache_starts, cu_seqlens_q=tensors.cu_seqlens_q, score_mod=tensors.score_mod,
            )  # fmt: skip
            queries = sequences_of(tensors.cu_seqlens_q, problem.batch, problem.seq_q, q.device)
            starts = first_seen_keys(tensors, counts, problem.left)
            keys = Cached(counts, problem.seq_k, starts, cache.readable_pages(tensors))
            return _forward(CacheBlocks(problem, operands, queries, keys, tensors))


def _blocks(problem: Problem, tensors: Tensors) -> Blocks:
    queries = sequences_of(tensors.cu_seqlens_q, problem.batch, problem.seq_q, tensors.q.device)
    keys = sequences_of(tensors.cu_seqlens_k, problem.batch, problem.seq_k, tensors.q.device)
    return Blocks(problem, tensors, queries, keys)


def _as_rows(lse: Tensor) -> Tensor:
    """An LSE laid out as an output with one channel."""
    return lse.mT[..., None]


def _softmax_start(blocks: Blocks, q: Tensor) -> tuple[Tensor, Tensor]:
    """The running maximum and sum. The former starts finite, so that a row without keys never computes inf - inf."""
    shape, sinks = (*blocks.per_head(q).shape[:3], 1), blocks.tensors.sinks
    top = q.new_full(shape, torch.finfo(q.dtype).min)
    if sinks is None:
        return top, q.new_zeros(shape)
    top = torch.maximum(top, sinks[:, None, None])
    return top, (sinks[:, None, None] - top).exp()


def _softmax_step(scores: Tensor, top: Tensor, total: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Fold a block into the running maximum and sum. Also returns its weights, and the decay of the earlier ones."""
    new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
    weights, decay = scores.sub_(new_top).exp_(), (top - new_top).exp_()
    return weights, decay, new_top, total * decay + weights.sum(-1, keepdim=True)


def _forward(blocks: Blocks) -> Forward:
    problem, tensors, queries = blocks.problem, blocks.tensors, blocks.queries
    leading = tensors.q.shape[:-2]
    out = tensors.q.new_zeros((*leading, problem.heads, problem.dim_v))
    lse = tensors.q.new_zeros((*leading[:-1], problem.heads, leading[-1]), dtype=blocks.dtype)
    for batch, rows in blocks.query_blocks():
        q = blocks.read(queries, tensors.q, batch, rows)
        shape = blocks.per_head(q).shape[:3]
        (top, total), weighted = _softmax_start(blocks, q), q.new_zeros((*shape, problem.dim_v))
        for block in blocks.key_blocks(batch, rows):
            k, v = blocks.keys_and_values(block)
            scores = blocks.scores(block, q, k).final
            weights, decay, top, total = _softmax_step(scores, top, total)
            if (factors := blocks.dropout_factors(block)) is not None:
                weights *= factors
            weighted = weighted * decay + blocks.per_head(blocks.grouped(weights) @ v)
        queries.add(out, batch, rows, (weighted / total.masked_fill(total == 0, 1)).transpose(1, 2))
        queries.add(_as_rows(lse), batch, rows, (top + total.log()).transpose(1, 2))
    return Forward(out, lse)


def _split_lse(blocks: Blocks, batch: slice, rows: slice, q: Tensor, lse: Tensor) -> tuple[Tensor, Tensor] | None:
    """The largest score and the rest of the LSE for large rows, and (0, LSE) for the others. None if none is large."""
    bound = large_lse_bound(blocks.problem)
    if bound is None or (q.is_cpu and not large_rows(lse, bound).any()):
        return None
    top, total = _softmax_start(blocks, q)
    for block in blocks.key_blocks(batch, rows):
        scores = blocks.scores(block, q, blocks.read(blocks.keys, blocks.tensors.k, batch, block.keys)).final
        _, _, top, total = _softmax_step(scores, top, total)
    is_large = large_rows(lse, bound)
    return torch.where(is_large, top, 0), torch.where(is_large, total.log(), lse)


def _backward(blocks: Blocks, saved: Forward, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
    problem, tensors, queries, keys = blocks.problem, blocks.tensors, blocks.queries, blocks.keys
    assert saved.lse is not None
    dq = tensors.q.new_zeros(tensors.q.shape)
    dk, dv = (x.new_zeros(x.shape, dtype=blocks.dtype) for x in (tensors.k, tensors.v))
    d_bias = dk.new_zeros(tensors.bias.shape) if tensors.bias is not None and problem.bias_grad else None
    d_sinks = dk.new_zeros(problem.heads) if problem.sinks_grad else None
    chain_rule = tensors.score_mod and ChainRule(tensors.score_mod, blocks.dtype)
    for batch, rows in blocks.query_blocks():
        q, d_rows, out = (blocks.read(queries, x, batch, rows) for x in (tensors.q, d_out, saved.out))
        lse = blocks.per_head(blocks.read(queries, _as_rows(saved.lse), batch, rows))
        lse = lse.masked_fill(lse == -torch.inf, torch.inf)  # makes every weight of an empty row 0
        delta = blocks.per_head((out * d_rows).sum(-1, keepdim=True))
        if d_lse is not None:
            d_rows_lse = blocks.per_head(blocks.read(queries, _as_rows(d_lse), batch, rows))
            delta = delta - d_rows_lse.masked_fill(lse == torch.inf, 0)
        top, lse = _split_lse(blocks, batch, rows, q, lse) or (None, lse)
        if d_sinks is not None and tensors.sinks is not None:
            sinks = tensors.sinks[:, None, None] - (0 if top is None else top)
            d_sinks -= ((sinks - lse).clamp(max=0).exp() * delta).sum((0, 2, 3))
        dq_rows = torch.zeros_like(q)
        for block in blocks.key_blocks(batch, rows):
            k, v = blocks.keys_and_values(block)
            scores, capped, nodes = blocks.scores(block, q, k, needs_derivatives=True)
            weights = kept = (scores if top is None else scores.sub_(top)).sub_(lse).exp_()
            d_scores = blocks.per_head(d_rows @ v.mT)
            if (factors := blocks.dropout_factors(block)) is not None:
                kept, d_scores = weights * factors, d_scores * factors
            keys.add(dv, batch, block.keys, (blocks.grouped(kept).mT @ d_rows).transpose(1, 2))
            d_scores = d_scores.sub_(delta).mul_(weights)
            if chain_rule:
                d_scores = chain_rule.apply(d_scores, nodes)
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
    gradients = Gradients(dq, dk.to(problem.dtype), dv.to(problem.dtype), d_bias, d_sinks)
    return gradients.with_score_mod(chain_rule.gradients()) if chain_rule and problem.score_mod_grad else gradients
