"""The gradients of the tensors that a score function reads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnhub.functions.program import Function, parse


def new_gradients(function: Function, dtype: torch.dtype) -> list[Tensor | None]:
    """Contiguous zeros for each tensor that needs a gradient, and None for the others."""
    slots = parse(function.text).learned_slots()
    return [x.new_zeros(x.shape, dtype=dtype) if slot in slots else None for slot, x in enumerate(function.tensors)]


def finish_gradients(function: Function, totals: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    pairs = zip(totals, function.tensors, strict=True)
    return tuple(None if total is None else total.to(x.dtype) for total, x in pairs)
