"""The one gate for tensor layouts: pass what kernels are tested on, and copy the rest."""

import math

import torch
from torch import Tensor

from attnhub.plugin import Tensors


def has_aligned_rows(x: Tensor) -> bool:
    """Whether the last axis is contiguous and every row starts on 16 bytes, as most kernels need."""
    strides = x.stride()
    return strides[-1] == 1 and 0 not in strides and not (math.gcd(*strides[:-1]) * x.itemsize | x.data_ptr()) % 16


def aligned(x: Tensor) -> Tensor:
    """`x` with contiguous rows on 16 bytes, no expanded axis, and no stride that takes it past 32-bit offsets."""
    if has_aligned_rows(x) and (x.is_contiguous() or _extent(x) < max(2**31, x.numel() + 1)):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def with_aligned_operands(tensors: Tensors) -> Tensors:
    q, k, v = aligned(tensors.q), aligned(tensors.k), aligned(tensors.v)
    return tensors if q is tensors.q and k is tensors.k and v is tensors.v else Tensors(q, k, v, *tensors[3:])


def packed_tight(x: Tensor) -> Tensor:
    """`x`, contiguous and aligned."""
    return aligned(x.contiguous())


def collapsed(x: Tensor) -> Tensor:
    """`x` with each expanded axis cut back to size 1."""
    return x[tuple(slice(1) if stride == 0 else slice(None) for stride in x.stride())]


def _extent(x: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
