"""RoPE in plain PyTorch, computed in at least float32."""

import torch
from torch import Tensor

from attnhub.call.check_tensors import statistics_dtype


def rotate_by_position(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """x is (..., H, D), and `positions` broadcasts to its leading axes. One outside the tables gives NaN."""
    rows = positions.clamp(0, cos.shape[0] - 1)
    turned = rotate(x, cos[rows[..., None]], sin[rows[..., None]], interleaved)
    return turned.masked_fill((positions != rows)[..., None, None], torch.nan)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    width, pair_axis = 2 * cos.shape[-1], -1 if interleaved else -2
    pairs = x[..., :width].unflatten(-1, (width // 2, 2) if interleaved else (2, width // 2))
    first, second = pairs.to(statistics_dtype(x.dtype)).unbind(pair_axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], pair_axis)
    return torch.cat([turned.flatten(-2).to(x.dtype), x[..., width:]], -1)
