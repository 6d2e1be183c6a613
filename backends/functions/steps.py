"""The steps of a user's function that Triton lacks, or defines otherwise than torch."""

import math

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from ..common import scores
from ..common.launch import INTERPRETED

_IS_COMPILED = tl.constexpr(not INTERPRETED)
_OFFSET = 2**62
_OFFSET_CONSTANT = tl.constexpr(_OFFSET)
_TURN = tl.constexpr(math.tau)
_TURNS_HIGH, _TURNS_LOW = tl.constexpr(0.15915493667125702), tl.constexpr(6.4206382432985265e-09)


def encode(*integers: int) -> list[int]:
    """Triton builds again when an integer in a tuple changes its width, is 1 or divides by 16. These never do."""
    return [_OFFSET + 2 * x + 1 for x in integers]


def reciprocal(divisor: int) -> int:
    """What `divide_by` takes in place of a division: a 32-bit multiplier, and above it a shift."""
    shift = (abs(divisor) - 1).bit_length()
    return shift << 32 | (1 << 31 + shift) // abs(divisor) + 1 if divisor else 0


@triton.jit
def decode(x: tl.tensor) -> tl.tensor:
    return (x - _OFFSET_CONSTANT) >> 1


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return scores.tanh(x, False)


@triton.jit
def log2(x: tl.tensor) -> tl.tensor:
    """One instruction in place of twenty, with about the error of rounding `x`."""
    if _IS_COMPILED and is_cuda():
        y = tl.inline_asm_elementwise("lg2.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        y = tl.log2(x)
    return y


@triton.jit
def _turns(x: tl.tensor) -> tl.tensor:
    """The angle in turns, from -1/2 to 1/2. The two constants are the first 48 bits of 1 / (2 pi)."""
    turns = tl.fma(x, _TURNS_HIGH, -tl.floor(x * _TURNS_HIGH + 0.5))
    turns = tl.fma(x, _TURNS_LOW, turns)
    return turns - tl.floor(turns + 0.5)


@triton.jit
def _sine_of_turns(turns: tl.tensor) -> tl.tensor:
    """Taylor's series, for up to a quarter turn."""
    angle = turns * _TURN
    square, factor = angle * angle, 1.0
    for n in tl.static_range(12, 0, -2):
        factor = 1 - square * factor * (1 / (n * (n + 1)))
    return tl.clamp(angle * factor, -1.0, 1.0, tl.PropagateNan.ALL)


@triton.jit
def sin(x: tl.tensor) -> tl.tensor:
    """Triton's own has a loop for huge angles. Unrolled over a tile of scores, that takes minutes to compile."""
    turns = _turns(x)
    return _sine_of_turns(tl.where(tl.abs(turns) > 0.25, tl.where(turns > 0, 0.5, -0.5) - turns, turns))


@triton.jit
def cos(x: tl.tensor) -> tl.tensor:
    return _sine_of_turns(0.25 - tl.abs(_turns(x)))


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
    if x.dtype == tl.float32:
        rest = tl.fma(-floor_divide(x, y), y, x)
    else:
        rest = tl.where(y == 0, 0, x - floor_divide(x, y) * y)
    return rest


@triton.jit
def divide_by(x: tl.tensor, y: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    """`floor_divide` of int32 by a number that the host knows, in a few instructions. A GPU has none that divides."""
    x *= (y > 0).to(tl.int32) - (y < 0).to(tl.int32)
    sign = x >> 31  # for a negative x, the quotient is ~(~x // y)
    high = tl.umulhi((x ^ sign).to(tl.uint32) << 1, reciprocal.to(tl.uint32))
    return (high >> (reciprocal >> 32).to(tl.uint32)).to(tl.int32) ^ sign


@triton.jit
def remainder_by(x: tl.tensor, y: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    return tl.where(y == 0, 0, x - divide_by(x, y, reciprocal) * y)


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
    # Unsigned, a negative index is huge. So the minimum wraps it, and if it stays negative it lies past the end.
    unsigned: tl.constexpr = tl.uint32 if index.dtype == tl.int32 else tl.uint64
    index, size = index.to(unsigned, bitcast=True), size.to(unsigned, bitcast=True)
    index = tl.minimum(index, index + size)
    return index.to(tl.int64), index < size


@triton.constexpr_function
def _load_instruction(bits: int, is_float: bool) -> str:
    register, other = max(bits, 32), 2 ** (bits - 1) - 1 if is_float else 0  # NaN
    return f"{{ .reg .pred p; setp.ne.b32 p, $2, 0; mov.b{register} $0, {other}; @p ld.global.nc.u{bits} $0, [$1]; }}"


@triton.jit
def _load_into_registers(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    dtype: tl.constexpr = pointers.dtype.element_ty
    bits: tl.constexpr = dtype.primitive_bitwidth
    LOAD: tl.constexpr = _load_instruction(bits, dtype.is_floating())
    operands = [pointers.to(tl.int64), inside.to(tl.int32)]
    if bits == 64:
        x = tl.inline_asm_elementwise(LOAD, "=l,l,r", operands, tl.int64, is_pure=True, pack=1)
    else:
        x = tl.inline_asm_elementwise(LOAD, "=r,l,r", operands, tl.int32, is_pure=True, pack=1)
        x = x.to(tl.int8 if bits == 8 else tl.int16 if bits == 16 else tl.int32)
    return x.to(dtype, bitcast=True)


@triton.jit
def load(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Entries of a captured tensor, and outside it NaN, or 0 if they are no floats.

    Triton moves a whole tile of them through shared memory, of which the kernels have none to spare, and computes the
    softmax in their layout too. An instruction of our own gives each to the thread that holds its score.
    """
    if _IS_COMPILED and is_cuda() and len(pointers.shape) == 2 and pointers.shape[0] > 1 and pointers.shape[1] > 1:
        x = _load_into_registers(pointers, inside)
    else:
        x = tl.load(pointers, inside, 0.0)
        if x.dtype.is_floating():
            x = tl.where(inside, x.to(tl.float32), float("nan"))
    return x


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
