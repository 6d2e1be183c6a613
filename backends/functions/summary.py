"""Summarizing a mask's blocks in one launch, with the mask function compiled in."""

import triton
import triton.language as tl

from attnhub.functions.block_mask import BLOCK, HIDES, KEEPS, BlockMask

from ..common.direct_launch import traits
from ..common.launch import Launcher, ceil_div
from .codegen import mask_function, values_of

_BLOCK, _KEEPS, _HIDES = tl.constexpr(BLOCK), tl.constexpr(KEEPS), tl.constexpr(HIDES)
_STEPS = 16  # blocks of a row in one program
_launcher = Launcher()


@triton.jit(do_not_specialize=["heads", "seq_q", "seq_k"])
def summarize_kernel(
    Blocks: tl.tensor, values: tl.tuple, heads: tl.tensor, seq_q: tl.tensor, seq_k: tl.tensor, MASK: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = tl.cdiv(seq_q, _BLOCK), tl.cdiv(seq_k, _BLOCK)
    row, first = tl.program_id(0) // tl.cdiv(columns, STEPS), tl.program_id(0) % tl.cdiv(columns, STEPS) * STEPS
    # Past the end, the last query and key repeat, which changes no summary.
    i = tl.minimum(row % rows * _BLOCK + tl.arange(0, _BLOCK), seq_q - 1)[:, None]
    for column in range(first, tl.minimum(first + STEPS, columns)):
        j = tl.minimum(column * _BLOCK + tl.arange(0, _BLOCK), seq_k - 1)[None, :]
        is_kept = MASK(row // rows // heads, row // rows % heads, 0, 0, i, j, values)
        kept = tl.sum(is_kept.to(tl.int32) + tl.zeros([_BLOCK, _BLOCK], tl.int32))
        summary = tl.where(kept > 0, _KEEPS, 0) | tl.where(kept < _BLOCK * _BLOCK, _HIDES, 0)
        tl.store(Blocks + (row.to(tl.int64) * columns + column), summary.to(tl.uint8))


def summarize(mask: BlockMask) -> None:
    """Fills `mask.blocks`, which must not be empty, on the current device."""
    batches, heads, rows, columns = mask.blocks.shape
    values, grid = values_of(mask.function), (batches * heads * rows * ceil_div(columns, _STEPS), 1, 1)
    arguments = mask.blocks, values, heads, *mask.shape[2:], mask_function(mask.text), _STEPS
    _launcher.launch(summarize_kernel, grid, arguments, mask.blocks.get_device(), (mask.text, traits(values)))
