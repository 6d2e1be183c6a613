"""Packed batches, without reading their offsets on the host."""

import torch
from torch import Tensor

from attnhub.plugin import Forward, Gradients, Tensors

from .acceleration import triton_works


def locate_tokens(offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each token: its sequence, its index there, and whether it lies before the last offset."""
    at = torch.arange(tokens, device=offsets.device, dtype=offsets.dtype)
    sequence = torch.searchsorted(offsets[1:-1], at, right=True)
    return sequence, at - offsets[sequence], at < offsets[-1]


def fill_tail(x: Tensor, offsets: Tensor, value: float) -> None:
    """Set the tokens of x (tokens, heads, dim) that lie past the last offset."""
    x.masked_fill_((torch.arange(len(x), device=x.device) >= offsets[-1])[:, None, None], value)


def clear_tail(x: Tensor, offsets: Tensor, value: float = 0.0) -> None:
    """`fill_tail`, without its pass over the whole tensor where Triton works."""
    if triton_works(x.device):
        from ..triton import tail

        tail.clear_tail(x, offsets, value)
    else:
        fill_tail(x, offsets, value)


def clear_result_tails(result: Forward, offsets: Tensor | None) -> Forward:
    if offsets is not None:
        clear_tail(result.out, offsets)
        if result.lse is not None:
            clear_tail(result.lse.T[..., None], offsets, -torch.inf)
    return result


def clear_gradient_tails(gradients: Gradients, tensors: Tensors) -> Gradients:
    if tensors.cu_seqlens_q is not None and tensors.cu_seqlens_k is not None:
        clear_tail(gradients.q, tensors.cu_seqlens_q)
        clear_tail(gradients.k, tensors.cu_seqlens_k)
        clear_tail(gradients.v, tensors.cu_seqlens_k)
    return gradients
