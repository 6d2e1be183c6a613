"""The steps of a user's function that Triton lacks, or defines otherwise than torch."""

import triton
import triton.language as tl

from ..common import scores

_OFFSET = 2**62
_OFFSET_CONSTANT = tl.constexpr(_OFFSET)


def encode(x: int) -> int:
    """Triton builds again when an integer in a tuple changes its width, is 1 or divides by 16. This one never does."""
    return _OFFSET + 2 * x + 1


@triton.jit
def decode(x: tl.tensor) -> tl.tensor:
    return (x - _OFFSET_CONSTANT) >> 1


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return scores.tanh(x, False)


@triton.jit
def floor_divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:
        quotient = tl.floor(tl.div_rn(x, y))
        rest = tl.fma(-quotient, y, x)
        quotient = tl.where((rest != 0) & ((rest < 0) != (y < 0)), quotient - 1, quotient)
    else:
        quotient = x // tl.where(y == 0, 1, y)  # which rounds towards 0
        quotient = tl.where((quotient * y != x) & ((x ^ y) < 0), quotient - 1, quotient)
        quotient = tl.where(y == 0, 0, quotient)
    return quotient


@triton.jit
def remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:  # noqa: SIM108
        rest = tl.fma(-floor_divide(x, y), y, x)
    else:
        rest = tl.where(y == 0, 0, x - floor_divide(x, y) * y)
    return rest


@triton.jit
def shift_left(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where((y >= 0) & (y < 64), x << (y & 63), 0)


@triton.jit
def shift_right(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x >> tl.where((y >= 0) & (y < x.dtype.primitive_bitwidth), y, x.dtype.primitive_bitwidth - 1)


@triton.jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    size = tl.where((y == 0) | (tl.abs(x) == 1), 1.0, tl.exp2(y * tl.log2(tl.abs(x))))
    sign = tl.where(tl.floor(y) != y, float("nan"), tl.where(tl.floor(y * 0.5) * 2 == y, 1.0, -1.0))
    return tl.where(x < 0, sign * size, size)


@triton.jit
def locate(index: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, ...]:
    """The index counted from the start, and whether it lies inside."""
    if index.dtype == tl.int32:
        size = tl.minimum(size, 2**31 - 1).to(tl.int32)
    index = tl.where(index < 0, index + size, index)
    return index.to(tl.int64), (index >= 0) & (index < size)


@triton.jit
def add_at(Total: tl.tensor, offsets: tl.tensor, terms: tl.tensor) -> None:
    """Adds a tile of terms, which are 0 wherever an offset lies outside. Those for one address are summed first."""
    offsets += tl.zeros([1, 1], tl.int64)
    if offsets.shape[0] == 1:
        terms = tl.sum(terms, 0, keep_dims=True)
    if offsets.shape[1] == 1:
        terms = tl.sum(terms, 1, keep_dims=True)
    lowest = tl.min(offsets)
    if lowest == tl.max(offsets):  # as for a clamped distance, far from the diagonal
        total = tl.sum(terms)
        tl.atomic_add(Total + lowest, total, mask=total != 0, sem="relaxed")
    else:
        tl.atomic_add(Total + offsets, terms, mask=terms != 0, sem="relaxed")
