"""Bias, mask and key range as the one additive tensor that PyTorch's fused kernels take."""

import torch
from torch import Tensor

from attnhub.plugin import Problem, Tensors

from .layout import collapsed


def additive_scores(problem: Problem, tensors: Tensors) -> Tensor | None:
    """A tensor in q's dtype that broadcasts to (B, H, Sq, Sk), with a full key axis and rows on 16 bytes."""
    bias = None if tensors.bias is None else collapsed(tensors.bias)
    masks = [] if tensors.mask is None else [collapsed(tensors.mask)]
    if problem.key_range:
        masks.append(key_range_mask(problem, tensors))
    has_band = problem.left is not None or problem.right is not None
    if has_band and bias is not None and any(x.shape[2] > 1 for x in (bias, *masks)) and not problem.finite_padding:
        masks.append(_band_mask(problem, bias.device))  # a kernel may add the bias, NaN and all, after it masks
    if not masks and (bias is None or _is_ready(bias, problem)):
        return None if bias is None else bias.view(-1).view(bias.shape)
    outer = torch.broadcast_shapes(*(x.shape for x in (bias, *masks) if x is not None))[:3]
    scores = tensors.q.new_zeros((*outer, -(-problem.seq_k // 8) * 8))[..., : problem.seq_k]
    if bias is not None:
        scores.copy_(bias)
    for mask in masks:
        scores.masked_fill_(~mask, -torch.inf)
    return scores


def _is_ready(bias: Tensor, problem: Problem) -> bool:
    return bias.shape[-1] == problem.seq_k and not (problem.seq_k % 8 or bias.data_ptr() % 16) and bias.is_contiguous()


def _band_mask(problem: Problem, device: torch.device) -> Tensor:
    mask = torch.ones(problem.seq_q, problem.seq_k, dtype=torch.bool, device=device)
    shift = problem.seq_k - problem.seq_q
    mask = mask if problem.right is None else mask.tril_(shift + problem.right)
    return mask if problem.left is None else mask.triu_(shift - problem.left)


def key_range_mask(problem: Problem, tensors: Tensors) -> Tensor:
    keys = torch.arange(problem.seq_k, device=tensors.q.device)
    start = 0 if tensors.key_start is None else tensors.key_start[:, None, None, None]
    end = problem.seq_k if tensors.key_end is None else tensors.key_end[:, None, None, None]
    return (keys >= start) & (keys < end)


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
