"""FP8 caches. Kernels take them as bytes, so that GPUs without FP8 arithmetic can read and write them too."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnhub.plugin import CacheTensors, Problem

from .direct_launch import traits
from .launch import INTERPRETED

# Kernels know an FP8 cache by this type. Triton 3.6 cannot compare a tuple that holds None, as Float8 may, with None.
BYTE = tl.constexpr(tl.uint8)
_COMPILED = tl.constexpr(not INTERPRETED)


def _format(mantissa: int, bias: int, largest: float, nan: int) -> tuple[Any, ...]:
    return tuple(map(tl.constexpr, (mantissa, bias, largest, nan, 2.0 ** (bias - 1 + mantissa), 2.0 ** (15 - bias))))


_FORMATS = {
    torch.float8_e4m3fn: _format(3, 7, 448.0, 0x7F),
    torch.float8_e4m3fnuz: _format(3, 8, 240.0, 0x80),
    torch.float8_e5m2: _format(2, 15, 57344.0, 0x7F),
}


class Float8(NamedTuple):
    """The format of both caches and their scales, as one kernel argument. A scale that is None is 1."""

    mantissa: Any  # its bits
    bias: Any  # of the exponent
    largest: Any
    nan: Any  # its code
    steps: Any  # 1 / the smallest number
    from_half: Any  # makes up for float16's bias
    k: Any
    k_batch: Any  # strides, 0 on the axes that broadcast
    k_head: Any
    v: Any
    v_batch: Any
    v_head: Any


def bind_float8(problem: Problem, tensors: CacheTensors) -> tuple[Float8 | None, Hashable]:
    """The argument, and its part of a launch's variant."""
    if problem.cache_dtype is None:
        return None, None
    scales: list[Any] = []
    for x in tensors.k_scale, tensors.v_scale:
        scales += (None,) * 3 if x is None else (x, *x.expand(problem.batch, problem.kv_heads).stride())
    return Float8(*_FORMATS[problem.cache_dtype], *scales), traits(scales)


@triton.jit
def load_scales(Q8: Float8, batch: tl.tensor, head: tl.tensor) -> tuple[tl.tensor, ...]:
    k, v, batch = 1.0, 1.0, tl.cast(batch, tl.int64)
    if Q8.k is not None:
        k = tl.load(Q8.k + batch * Q8.k_batch + head * Q8.k_head)
    if Q8.v is not None:
        v = tl.load(Q8.v + batch * Q8.v_batch + head * Q8.v_head)
    return k, v


@triton.jit
def widen(codes: tl.tensor, Q8: Float8, dtype: tl.constexpr) -> tl.tensor:
    """The stored numbers, exactly: float16 and bfloat16 both hold them all."""
    bits = codes.to(tl.uint16)
    if Q8.mantissa == 2:  # the high byte of a float16
        x = (bits << 8).to(tl.float16, bitcast=True).to(dtype)
    elif _COMPILED and Q8.bias == 7 and tl.target_info.cuda_capability_geq(8, 9):
        x = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(dtype)
    else:
        shifted = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True)
        is_nan = (bits if Q8.nan == 0x80 else bits & 0x7F) == Q8.nan
        x = tl.where(is_nan, float("nan"), shifted.to(tl.float32) * Q8.from_half).to(dtype)
    return x


@triton.jit
def quantise(x: tl.tensor, scale: tl.tensor, Q8: Float8) -> tl.tensor:
    """The codes of x / scale, clamped and then rounded to the nearest even one, as torch does."""
    x = tl.div_rn(x.to(tl.float32), tl.zeros(x.shape, tl.float32) + scale)
    size = tl.minimum(tl.abs(x), Q8.largest)
    bits = size.to(tl.int32, bitcast=True)
    aligned = (bits - (127 - Q8.bias) * 2**23) << Q8.mantissa  # the code, with 23 bits after the point
    normal = (aligned + 2**22 - 1 + (aligned >> 23 & 1)) >> 23
    # Below the normal numbers the codes count steps of one size, which adding 2^23 rounds to a whole number.
    steps = (size * Q8.steps + 2.0**23).to(tl.int32, bitcast=True) & 0x7F
    code = tl.where(bits >> 23 > 127 - Q8.bias, normal, steps)
    is_negative = x.to(tl.int32, bitcast=True) < 0
    if Q8.nan == 0x80:  # which other formats spend on -0
        is_negative &= code != 0
    return tl.where(x != x, Q8.nan, tl.where(is_negative, code | 0x80, code)).to(tl.uint8)
