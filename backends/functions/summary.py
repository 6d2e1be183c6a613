"""Summarizing a mask's blocks in one launch, with the mask function compiled in.

The function's bounds settle most blocks. Only in the rest is every score tested.
"""

import triton
import triton.language as tl

from attnhub.functions.block_mask import BLOCK, HIDES, KEEPS, BlockMask

from ..common.direct_launch import traits
from ..common.launch import Launcher, ceil_div
from .codegen import bounds_function, mask_function, values_of

_BLOCK, _KEEPS, _HIDES = tl.constexpr(BLOCK), tl.constexpr(KEEPS), tl.constexpr(HIDES)
_SIDE = tl.constexpr(8)  # of a program's square of blocks, whose rows and columns share the work for each token
_launcher = Launcher()


@triton.jit
def _tokens(block: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Past the end the last token repeats, which changes no summary."""
    return tl.minimum(block * _BLOCK + tl.arange(0, _BLOCK), length - 1)


@triton.jit
def _summary(keeps_some: tl.tensor, keeps_all: tl.tensor) -> tl.tensor:
    return (tl.where(keeps_some, _KEEPS, 0) | tl.where(keeps_all, 0, _HIDES)).to(tl.uint8)


@triton.jit(do_not_specialize=["heads", "seq_q", "seq_k"])
def summarize_kernel(
    Blocks: tl.tensor, values: tl.tuple, heads: tl.tensor, seq_q: tl.tensor, seq_k: tl.tensor, MASK: tl.constexpr,
    BOUNDS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = tl.cdiv(seq_q, _BLOCK), tl.cdiv(seq_k, _BLOCK)
    down, across, square = tl.cdiv(rows, _SIDE), tl.cdiv(columns, _SIDE), tl.program_id(0)
    plane, top, left = square // across // down, square // across % down * _SIDE, square % across * _SIDE
    b, h = plane // heads, plane % heads
    Blocks += (plane.to(tl.int64) * rows + top) * columns + left

    y, x = tl.arange(0, _SIDE)[:, None, None], tl.arange(0, _SIDE)[None, :, None]
    keeps_all, may_keep = BOUNDS(b, h, _tokens(top + y, seq_q), _tokens(left + x, seq_k), values)
    exists, is_open = (top + y < rows) & (left + x < columns), may_keep & ~keeps_all
    tl.store(Blocks + y * columns + x, _summary(may_keep, keeps_all), exists & ~is_open)

    open_blocks = tl.sum((exists & is_open).to(tl.int64) << (y * _SIDE + x))  # a bit for each
    if open_blocks != 0:
        for row in range(_SIDE):
            for column in range(_SIDE):
                if open_blocks >> (_SIDE * row + column) & 1:
                    i, j = _tokens(top + row, seq_q)[:, None], _tokens(left + column, seq_k)[None, :]
                    kept = tl.sum(MASK(b, h, 0, 0, i, j, values).to(tl.int32) + tl.zeros([_BLOCK, _BLOCK], tl.int32))
                    tl.store(Blocks + row * columns + column, _summary(kept > 0, kept == _BLOCK * _BLOCK))


def summarize(mask: BlockMask) -> None:
    """Fills `mask.blocks`, which must not be empty, on the current device."""
    batches, heads, rows, columns = mask.blocks.shape
    values = values_of(mask.function)
    grid = batches * heads * ceil_div(rows, _SIDE.value) * ceil_div(columns, _SIDE.value), 1, 1
    arguments = mask.blocks, values, heads, *mask.shape[2:], mask_function(mask.text), bounds_function(mask.text)
    _launcher.launch(summarize_kernel, grid, arguments, mask.blocks.get_device(), (mask.text, traits(values)))
