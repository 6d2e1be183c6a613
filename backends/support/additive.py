"""Bias and mask as the one additive tensor that PyTorch's fused kernels take."""

import torch
from torch import Tensor

from attnhub.plugin import Problem, Tensors

from .layout import collapsed


def additive_scores(problem: Problem, tensors: Tensors) -> Tensor | None:
    """A tensor in q's dtype that broadcasts to (B, H, Sq, Sk), with a full key axis and rows on 16 bytes."""
    parts = [collapsed(x) for x in (tensors.bias, tensors.mask) if x is not None]
    if not parts:
        return None
    first = parts[0]
    is_ready = first.shape[-1] == problem.seq_k and problem.seq_k % 8 == 0 and first.data_ptr() % 16 == 0
    if tensors.mask is None and is_ready and first.is_contiguous():
        return first.view(-1).view(first.shape)
    outer = torch.broadcast_shapes(*(part.shape for part in parts))[:3]
    scores = tensors.q.new_zeros((*outer, -(-problem.seq_k // 8) * 8))[..., : problem.seq_k]
    if tensors.bias is not None:
        scores.copy_(first)
    if tensors.mask is not None:
        scores.masked_fill_(~parts[-1], -torch.inf)
    return scores


def expanded(scores: Tensor | None, problem: Problem) -> Tensor | None:
    return None if scores is None else scores.expand(problem.batch, problem.heads, problem.seq_q, problem.seq_k)


def empty_rows(problem: Problem, scores: Tensor) -> Tensor:
    """Which rows see no key, broadcastable to (B, H, Sq). Some kernels give them an LSE of 0, like a real row's."""
    sees_any, first_seen = (scores != -torch.inf).max(-1)
    if problem.right is None:
        return ~sees_any
    last_allowed = torch.arange(problem.seq_q, device=scores.device) + (problem.seq_k - problem.seq_q + problem.right)
    return ~sees_any | (first_seen > last_allowed)


def finite_lse(lse: Tensor | None, problem: Problem) -> Tensor:
    """The LSE for a backward kernel. Not all of them guard against -inf, and any finite value does for an empty row."""
    assert lse is not None
    return lse.nan_to_num(nan=torch.nan, posinf=0.0, neginf=0.0) if problem.may_have_empty_rows else lse
