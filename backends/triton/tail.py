"""Filling the tokens of a packed tensor that lie past the last offset, without a pass over the others."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import launch

_PROGRAMS, _BLOCK = 128, 1024


@triton.jit(do_not_specialize=["last", "tokens", "heads", "width", "token_stride", "head_stride", "column_stride"])
def tail_kernel(
    X: tl.tensor, Offsets: tl.tensor, value: tl.tensor, last: tl.tensor, tokens: tl.tensor, heads: tl.tensor,
    width: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor, column_stride: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.load(Offsets + last)
    for token in range(first + tl.program_id(0), tokens, tl.num_programs(0)):
        for start in range(0, heads * width, BLOCK):
            at = (start + tl.arange(0, BLOCK)).to(tl.int64)
            pointers = (
                X + tl.cast(token, tl.int64) * token_stride + at // width * head_stride + at % width * column_stride
            )
            tl.store(pointers, tl.full([BLOCK], value, tl.float32).to(X.dtype.element_ty), mask=at < heads * width)


def clear_tail(x: Tensor, offsets: Tensor, value: float) -> None:
    """x is (tokens, heads, width), with any strides."""
    programs = _PROGRAMS if x.is_cuda else 1
    launch(tail_kernel, (programs,), x, offsets, value, len(offsets) - 1, *x.shape, *x.stride(), _BLOCK)
