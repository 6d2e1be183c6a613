"""A mask as bits, which packing.py writes before each pass and the kernels read in their partial tiles.

A kernel then loads a word for 32 scores, whatever the tensor's strides or the function's cost, and one build of it
serves all masks. Only the words of partial blocks are written.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attnhub.functions.block_mask import BLOCK, FULL, PARTIAL

from ..common.scores import split_columns
from .steps import decode

BITS = "bits"  # in place of a program's text, as a problem's `block_mask`
_BLOCK, _FULL, _PARTIAL = tl.constexpr(BLOCK), tl.constexpr(FULL), tl.constexpr(PARTIAL)
WORDS = tl.constexpr(BLOCK // 32)  # in a row of a block


class MaskBits(NamedTuple):
    blocks: Tensor  # as in a BlockMask
    # The bits by query, (B or 1, H or 1, Sk / 32, Sq); those by key, if asked for, (B or 1, H or 1, Sq / 32, Sk); the
    # blocks, where an axis that broadcasts has one; their strides of B and H, rows and columns. Integers are encoded.
    values: tuple[Any, ...]


@triton.jit
def _read_tile(
    Bits: tl.tensor, Blocks: tl.tensor, rows: tl.tensor, first: tl.tensor, columns: tl.tensor, sizes: tl.tuple,
    strides: tl.tuple,
) -> tl.tensor:  # fmt: skip
    """`sizes` and `strides` are those of the blocks. Past the end the last row and word repeat, which broadcasts."""
    fixed, per_thread = split_columns(columns)
    rows = tl.minimum(rows, sizes[0] * _BLOCK - 1)
    for part in tl.static_range((columns.shape[1] + 31) // 32):
        at = tl.cast(tl.minimum(first // 32 + part, sizes[1] * WORDS - 1), tl.int64)
        kind = tl.load(Blocks + at // WORDS * strides[1] + (rows // _BLOCK).to(tl.int64) * strides[0])
        word = tl.load(Bits + at * sizes[0] * _BLOCK + rows)
        word = tl.where(kind == _PARTIAL, word, tl.where(kind == _FULL, -1, 0)) >> (first % 32 + per_thread)
        words = word if part == 0 else tl.where(fixed >> 5 == part, word, words)  # type: ignore[has-type]  # noqa: F821
    return words & (1 << (fixed & 31)) != 0


@triton.jit
def _size(x: tl.tensor) -> tl.tensor:
    return tl.cast(decode(x), tl.int32)


@triton.jit
def is_kept_in(
    b: tl.tensor, h: tl.tensor, q0: tl.tensor, k0: tl.tensor, queries: tl.tensor, keys: tl.tensor, C: tl.tuple
) -> tl.tensor:
    """The mask function. C is a MaskBits' `values`."""
    plane, rows, columns = b * decode(C[3]) + h * decode(C[4]), _size(C[5]), _size(C[6])
    Blocks, first = C[2] + plane, plane * (_BLOCK * WORDS)
    if queries.shape[0] == 1:
        is_kept = _read_tile(C[1] + first, Blocks, k0 + keys, q0, queries, (columns, rows), (1, columns))
    else:
        is_kept = _read_tile(C[0] + first, Blocks, q0 + queries, k0, keys, (rows, columns), (columns, 1))
    return is_kept
