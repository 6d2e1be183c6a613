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
_STEPS = 16  # blocks of a row in one program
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
    BOUNDS: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = tl.cdiv(seq_q, _BLOCK), tl.cdiv(seq_k, _BLOCK)
    row, first = tl.program_id(0) // tl.cdiv(columns, STEPS), tl.program_id(0) % tl.cdiv(columns, STEPS) * STEPS
    b, h, i = row // rows // heads, row // rows % heads, _tokens(row % rows, seq_q)
    Blocks += row.to(tl.int64) * columns + first

    steps = tl.arange(0, STEPS)[:, None]
    keeps_all, may_keep = BOUNDS(b, h, i[None, :], _tokens(first + steps, seq_k), values)
    exists, is_open = first + steps < columns, may_keep & ~keeps_all
    tl.store(Blocks + steps, _summary(may_keep, keeps_all), exists & ~is_open)

    open_steps = tl.sum((exists & is_open).to(tl.int32) << steps)  # a bit for each
    if open_steps != 0:
        for step in range(STEPS):
            if open_steps >> step & 1:
                is_kept = MASK(b, h, 0, 0, i[:, None], _tokens(first + step, seq_k)[None, :], values)
                kept = tl.sum(is_kept.to(tl.int32) + tl.zeros([_BLOCK, _BLOCK], tl.int32))
                tl.store(Blocks + step, _summary(kept > 0, kept == _BLOCK * _BLOCK))


def summarize(mask: BlockMask) -> None:
    """Fills `mask.blocks`, which must not be empty, on the current device."""
    batches, heads, rows, columns = mask.blocks.shape
    values, grid = values_of(mask.function), (batches * heads * rows * ceil_div(columns, _STEPS), 1, 1)
    arguments = (
        mask.blocks,
        values,
        heads,
        *mask.shape[2:],
        mask_function(mask.text),
        bounds_function(mask.text),
        _STEPS,
    )
    _launcher.launch(summarize_kernel, grid, arguments, mask.blocks.get_device(), (mask.text, traits(values)))
