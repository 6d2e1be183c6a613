"""A mask tensor as a block mask. One launch summarizes its blocks and packs it into bits, which partial tiles read.

The kernels then load a word for 32 scores, whatever the tensor's strides. Nothing is kept between calls, since a
graph's replay may change the tensor without notice.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnhub.functions.block_mask import BLOCK, HIDES, KEEPS
from attnhub.plugin import Problem

from ..common.direct_launch import traits
from ..common.launch import Launcher, ceil_div
from ..common.scores import split_columns
from ..support.layout import collapsed
from .steps import decode, encode

BITS = "bits"  # in place of a program's text, as a problem's `block_mask`
_BLOCK, _KEEPS, _HIDES = tl.constexpr(BLOCK), tl.constexpr(KEEPS), tl.constexpr(HIDES)
_WORDS = tl.constexpr(BLOCK // 32)


class MaskBits(NamedTuple):
    blocks: Tensor  # as in a BlockMask
    # The bits by query, (B or 1, H or 1, Sk / 32, Sq); those by key, if asked for, (B or 1, H or 1, Sq / 32, Sk);
    # the strides of B and H in both; and Sq and Sk, in whole blocks. The integers are encoded.
    values: tuple[Any, ...]


@triton.jit
def _store_words(Bits: tl.tensor, is_kept: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor) -> None:
    """Packs the rows of the block at this row and column of blocks."""
    words = tl.sum(is_kept.to(tl.int32).reshape(_BLOCK, _WORDS, 32) << tl.arange(0, 32)[None, None, :], 2)
    word = (column * _WORDS + tl.arange(0, _WORDS)).to(tl.int64)[None, :]
    tl.store(Bits + ((word * rows + row) * _BLOCK + tl.arange(0, _BLOCK)[:, None]), words)


@triton.jit(do_not_specialize=["heads", "seq_q"])
def pack_kernel(
    Mask: tl.tensor, strides: tl.tuple, Blocks: tl.tensor, ByQuery: tl.tensor, ByKey: tl.tensor, heads: tl.tensor,
    seq_q: tl.tensor, seq_k: tl.tensor,
) -> None:  # fmt: skip
    block, rows, columns = tl.program_id(0), tl.cdiv(seq_q, _BLOCK), tl.cdiv(seq_k, _BLOCK)
    plane, row, column = (block // columns // rows).to(tl.int64), block // columns % rows, block % columns
    i, j = row * _BLOCK + tl.arange(0, _BLOCK)[:, None], column * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    Mask += plane // heads * strides[0] + plane % heads * strides[1]
    pointers = Mask + (i.to(tl.int64) * strides[2] + j.to(tl.int64) * strides[3])
    is_kept = tl.load(pointers, (i < seq_q) & (j < seq_k), 0) != 0
    kept = tl.sum(is_kept.to(tl.int32))
    scores = tl.minimum(seq_q - row * _BLOCK, _BLOCK) * tl.minimum(seq_k - column * _BLOCK, _BLOCK)
    tl.store(Blocks + block, (tl.where(kept > 0, _KEEPS, 0) | tl.where(kept < scores, _HIDES, 0)).to(tl.uint8))
    first = plane * rows * columns * (_BLOCK * _WORDS)
    _store_words(ByQuery + first, is_kept, row, column, rows)
    if ByKey is not None:
        _store_words(ByKey + first, is_kept.T, column, row, columns)


@triton.jit
def _read_tile(
    Bits: tl.tensor, rows: tl.tensor, first: tl.tensor, columns: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Past the end, the last row and word repeat. That also broadcasts an axis."""
    fixed, per_thread = split_columns(columns)
    Bits += tl.minimum(rows, height.to(tl.int32) - 1)
    for part in tl.static_range((columns.shape[1] + 31) // 32):
        word = tl.load(Bits + tl.minimum(first // 32 + part, width // 32 - 1) * height) >> (first % 32 + per_thread)
        words = word if part == 0 else tl.where(fixed >> 5 == part, word, words)  # noqa: F821
    return words & (1 << (fixed & 31)) != 0


@triton.jit
def is_kept_in(
    b: tl.tensor, h: tl.tensor, q0: tl.tensor, k0: tl.tensor, queries: tl.tensor, keys: tl.tensor, C: tl.tuple
) -> tl.tensor:
    """The mask function. C is a MaskBits' `values`."""
    plane, seq_q, seq_k = b * decode(C[2]) + h * decode(C[3]), decode(C[4]), decode(C[5])
    if queries.shape[0] == 1:
        is_kept = _read_tile(C[1] + plane, k0 + keys, q0, queries, seq_k, seq_q)
    else:
        is_kept = _read_tile(C[0] + plane, q0 + queries, k0, keys, seq_q, seq_k)
    return is_kept


def pack(launcher: Launcher, problem: Problem, mask: Tensor, by_keys: bool) -> MaskBits:
    """The kernel for dK and dV, whose rows are keys, needs the bits `by_keys` too."""
    mask = collapsed(mask).view(torch.uint8)
    batches, heads, seq_q, seq_k = mask.shape
    strides = tuple([stride * (size > 1) for size, stride in zip(mask.shape, mask.stride(), strict=True)])
    seq_q, seq_k = BLOCK if seq_q == 1 else seq_q, BLOCK if seq_k == 1 else seq_k  # an axis that broadcasts
    rows, columns = ceil_div(seq_q, BLOCK), ceil_div(seq_k, BLOCK)
    blocks, plane = mask.new_empty(size=(batches, heads, rows, columns)), rows * columns * BLOCK**2 // 32
    by_query = mask.new_empty(size=(batches * heads * plane,), dtype=torch.int32)
    by_key = torch.empty_like(by_query) if by_keys else None
    arguments = mask, strides, blocks, by_query, by_key, heads, seq_q, seq_k
    variant = traits((mask, strides, seq_k)), by_keys
    launcher.launch(pack_kernel, (blocks.numel(), 1, 1), arguments, mask.get_device(), variant)
    blocks = blocks.expand(-1, -1, ceil_div(problem.seq_q, BLOCK), ceil_div(problem.seq_k, BLOCK)).contiguous()
    sizes = heads * plane * (batches > 1), plane * (heads > 1), rows * BLOCK, columns * BLOCK
    return MaskBits(blocks, (by_query, by_query if by_key is None else by_key, *map(encode, sizes)))
