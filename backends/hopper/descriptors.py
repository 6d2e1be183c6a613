"""TMA descriptors that end where a sequence ends: loads past it give zeros, and stores past it are dropped.

So do columns past the head dim, which is how a dim of 72 or 96 runs in a 128-wide kernel without a copy.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .compat import Descriptor

_BLOCK_LAYOUT = gl.NVMMASharedLayout(128, 16, rank=4)


class Place(NamedTuple):
    """Row r of a sequence has the coordinates [outer, head, row + r, column]."""

    outer: Any
    row: Any
    length: Any


class _Address:
    """Stands in for a tensor that starts outside any allocation."""

    def __init__(self, address: int, dtype: torch.dtype) -> None:
        self._address, self.dtype = address, dtype

    def data_ptr(self) -> int:
        return self._address


def describe(x: Tensor, longest: int, rows: int, columns: int) -> Descriptor:
    block = [1, 1, rows, columns]
    if x.ndim == 4:
        (batch, seq, heads, dim), (per_batch, per_row, per_head, _) = x.shape, x.stride()
        return Descriptor(x, [batch, heads, seq, dim], [per_batch, per_head, per_row, 1], block, _BLOCK_LAYOUT)
    # Packed: the outer coordinate e picks the `longest` tokens that end at token e. A sequence is the last rows of the
    # window that ends where it does, so the hardware's bound on rows is the sequence's own.
    (tokens, heads, dim), (per_row, per_head, _) = x.shape, x.stride()
    base = _Address(x.data_ptr() - longest * per_row * x.itemsize, x.dtype)
    return Descriptor(base, [tokens + 1, heads, longest, dim], [per_row, per_head, per_row, 1], block, _BLOCK_LAYOUT)


@gluon.jit
def place_of(Offsets: gl.tensor, batch: gl.tensor, longest: gl.tensor) -> Place:
    if Offsets is None:
        place = Place(batch, gl.to_tensor(0), longest)
    else:
        end = gl.load(Offsets + batch + 1)
        length = gl.minimum(end - gl.load(Offsets + batch), longest)
        place = Place(end, longest - length, length)
    return place
