"""The conversions around the CUTLASS memory-efficient kernel, which PyTorch and xformers both offer."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnhub.plugin import Backend, Forward, Gradients, Problem, Tensors

from ..support.additive import additive_scores, empty_rows, expanded, finite_lse
from ..support.indices import locate_tokens
from ..support.layout import aligned, packed_tight

_LSE_MULTIPLE = 32


class Operands(NamedTuple):
    """As the kernel takes them: 4-D even when packed, and with as many key heads as query heads."""

    q: Tensor
    k: Tensor
    v: Tensor
    scores: Tensor | None


class CutlassAdapter(Backend):
    """A subclass makes the two calls. Their LSE is (sequences, H, longest sequence rounded up to 32)."""

    def run_forward(self, problem: Problem, tensors: Tensors, operands: Operands) -> Forward:
        raise NotImplementedError

    def run_backward(
        self, problem: Problem, tensors: Tensors, operands: Operands, saved: Forward, d_out: Tensor
    ) -> Gradients:
        raise NotImplementedError

    def forward(self, problem: Problem, tensors: Tensors) -> Forward:
        scores = additive_scores(problem, tensors)
        out, lse, rng_state = self.run_forward(problem, tensors, _operands(problem, tensors, scores))
        lse = _unpadded_lse(lse, problem, tensors, scores) if lse is not None and problem.needs_lse else None
        return Forward(out if problem.call == "dense" else out[0], lse, rng_state)

    def backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        operands = _operands(problem, tensors, additive_scores(problem, tensors))
        lse = _padded_lse(finite_lse(saved.lse, problem), problem, tensors.cu_seqlens_q)
        saved = Forward(_four_axes(saved.out), lse, saved.rng_state)
        dq, dk, dv, d_scores, _ = self.run_backward(problem, tensors, operands, saved, _four_axes(packed_tight(d_out)))
        if problem.heads != problem.kv_heads:
            dk, dv = (x.unflatten(2, (problem.kv_heads, -1)).sum(3) for x in (dk, dv))
        # The kernel leaves unwritten what it never visits: queries without keys, and scores above the diagonal.
        if problem.call == "packed":
            dq, dk, dv = dq[0], dk[0], dv[0]
            if problem.may_have_empty_rows:
                dq.masked_fill_(_has_no_keys(problem, tensors)[:, None, None], 0)
        d_bias = None
        if d_scores is not None and problem.bias_grad and problem.bias_shape:
            d_scores = d_scores.tril_(problem.seq_k - problem.seq_q) if problem.right == 0 else d_scores
            d_bias = d_scores.sum_to_size(problem.bias_shape)
        return Gradients(dq, dk, dv, d_bias)


def _four_axes(x: Tensor) -> Tensor:
    return x if x.ndim == 4 else x[None]


def _operands(problem: Problem, tensors: Tensors, scores: Tensor | None) -> Operands:
    q, k, v = (_four_axes(x) for x in tensors[:3])
    if problem.heads != problem.kv_heads:
        k, v = (x.repeat_interleave(problem.heads // problem.kv_heads, dim=2) for x in (k, v))
    return Operands(aligned(q), aligned(k), aligned(v), expanded(scores, problem))


def _unpadded_lse(lse: Tensor, problem: Problem, tensors: Tensors, scores: Tensor | None) -> Tensor:
    if tensors.cu_seqlens_q is None:
        lse = lse[..., : problem.seq_q]
        return lse if scores is None else lse.masked_fill(empty_rows(problem, scores), -torch.inf)
    sequence, index, _ = locate_tokens(tensors.cu_seqlens_q, problem.tokens_q)
    rows = lse.transpose(0, 1)[:, sequence, index.clamp(0, problem.seq_q - 1)]
    return rows.masked_fill_(_has_no_keys(problem, tensors), -torch.inf) if problem.may_have_empty_rows else rows


def _has_no_keys(problem: Problem, tensors: Tensors) -> Tensor:
    """For each packed query, whether its sequence has no keys."""
    assert tensors.cu_seqlens_q is not None and tensors.cu_seqlens_k is not None
    return (tensors.cu_seqlens_k.diff() == 0)[locate_tokens(tensors.cu_seqlens_q, problem.tokens_q)[0]]


def _padded_lse(lse: Tensor, problem: Problem, offsets: Tensor | None) -> Tensor:
    padding = -problem.seq_q % _LSE_MULTIPLE
    if offsets is None:
        return torch.nn.functional.pad(lse, (0, padding), value=torch.inf) if padding else lse
    tokens = offsets[:-1, None] + torch.arange(problem.seq_q + padding, device=lse.device)
    rows = lse[:, tokens.clamp(max=problem.tokens_q - 1)].masked_fill_(tokens >= offsets[1:, None], torch.inf)
    return rows.transpose(0, 1).clone(memory_format=torch.contiguous_format)
