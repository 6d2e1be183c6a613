"""Writing mask_bits.py's bits, from a mask tensor or a block mask.

Nothing is kept between calls, since a graph's replay may change the tensor without notice.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnhub.functions.block_mask import BLOCK, HIDES, KEEPS, BlockMask
from attnhub.plugin import Problem

from ..common.direct_launch import traits
from ..common.launch import Launcher, ceil_div
from ..support.layout import collapsed
from .codegen import mask_function, values_of
from .mask_bits import WORDS, MaskBits
from .steps import encode

_BLOCK, _KEEPS, _HIDES = tl.constexpr(BLOCK), tl.constexpr(KEEPS), tl.constexpr(HIDES)
_READ, _PACKED = tl.constexpr(4), tl.constexpr(16)  # blocks of a row that one program summarizes, or packs


@triton.jit
def _locate(rows: tl.tensor, columns: tl.tensor, STEPS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A program's plane, and the row and column of its first block."""
    line = tl.program_id(0) // tl.cdiv(columns, STEPS)
    return line // rows, line % rows, tl.program_id(0) % tl.cdiv(columns, STEPS) * STEPS


@triton.jit
def _load_tensor(
    b: tl.tensor, h: tl.tensor, q0: tl.tensor, k0: tl.tensor, queries: tl.tensor, keys: tl.tensor, C: tl.tuple
) -> tl.tensor:
    """The mask function of a tensor. C is the tensor, its strides, Sq and Sk."""
    i, j = q0 + queries, k0 + keys
    Mask = C[0] + tl.cast(b, tl.int64) * C[1] + tl.cast(h, tl.int64) * C[2]
    pointers = Mask + (tl.cast(i, tl.int64) * C[3] + tl.cast(j, tl.int64) * C[4])
    return tl.load(pointers, (i < C[5]) & (j < C[6]), 0) != 0


_LOAD_TENSOR = tl.constexpr(_load_tensor)


@triton.jit(do_not_specialize=["heads", "rows", "columns"])
def summarize_tensor_kernel(
    Blocks: tl.tensor, values: tl.tuple, heads: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> None:
    plane, row, first = _locate(rows, columns, _READ)
    queries, keys = tl.arange(0, _BLOCK)[:, None], tl.arange(0, _READ * _BLOCK)[None, :]
    is_kept = _load_tensor(plane // heads, plane % heads, row * _BLOCK, first * _BLOCK, queries, keys, values)
    kept = tl.sum(tl.sum(is_kept.to(tl.int32).reshape(_BLOCK, _READ, _BLOCK), 2), 0)
    column = first + tl.arange(0, _READ)
    scores = tl.minimum(values[5] - row * _BLOCK, _BLOCK) * tl.minimum(values[6] - column * _BLOCK, _BLOCK)
    summary = tl.where(kept > 0, _KEEPS, 0) | tl.where(kept < scores, _HIDES, 0)
    Blocks += (tl.cast(plane, tl.int64) * rows + row) * columns
    tl.store(Blocks + column, summary.to(tl.uint8), column < columns)


@triton.jit
def _store_words(Bits: tl.tensor, is_kept: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor) -> None:
    """Packs the rows of the block at this row and column of blocks."""
    words = tl.sum(is_kept.to(tl.int32).reshape(_BLOCK, WORDS, 32) << tl.arange(0, 32)[None, None, :], 2)
    word = (column * WORDS + tl.arange(0, WORDS)).to(tl.int64)[None, :]
    tl.store(Bits + ((word * rows + row) * _BLOCK + tl.arange(0, _BLOCK)[:, None]), words)


@triton.jit(do_not_specialize=["heads", "rows", "columns"])
def pack_kernel(
    Blocks: tl.tensor, ByQuery: tl.tensor, ByKey: tl.tensor, values: tl.tuple, heads: tl.tensor, rows: tl.tensor,
    columns: tl.tensor, MASK: tl.constexpr,
) -> None:  # fmt: skip
    plane, row, first = _locate(rows, columns, _PACKED)
    blocks, within = tl.cast(plane, tl.int64) * rows * columns, tl.arange(0, _BLOCK)
    Row, own = Blocks + blocks + tl.cast(row, tl.int64) * columns, first + tl.arange(0, _PACKED)
    if tl.max(tl.load(Row + own, own < columns, 0)) != _KEEPS | _HIDES:
        return  # before what the function makes of the queries, which the compiler moves out of the loop
    for step in range(tl.minimum(columns - first, _PACKED)):
        column = first + step
        if tl.load(Row + column) == _KEEPS | _HIDES:
            is_kept = MASK(
                plane // heads, plane % heads, row * _BLOCK, column * _BLOCK, within[:, None], within[None, :], values
            )
            is_kept |= tl.zeros([_BLOCK, _BLOCK], tl.int1)
            _store_words(ByQuery + blocks * (_BLOCK * WORDS), is_kept, row, column, rows)
            if ByKey is not None:
                _store_words(ByKey + blocks * (_BLOCK * WORDS), is_kept.T, column, row, columns)


def bytes_as_bits(blocks: Tensor) -> int:
    return blocks.numel() * BLOCK**2 // 8


def pack_function(launcher: Launcher, mask: BlockMask, by_keys: bool) -> MaskBits:
    """The kernel for dK and dV, whose rows are keys, needs the bits `by_keys` too."""
    function, values = mask_function(mask.text), values_of(mask.function)
    return MaskBits(mask.blocks, _pack(launcher, mask.blocks, function, values, by_keys))


def pack_tensor(launcher: Launcher, problem: Problem, mask: Tensor, by_keys: bool) -> MaskBits:
    mask = collapsed(mask).view(torch.uint8)
    batches, heads, seq_q, seq_k = mask.shape
    strides = [stride * (size > 1) for size, stride in zip(mask.shape, mask.stride(), strict=True)]
    seq_q, seq_k = BLOCK if seq_q == 1 else seq_q, BLOCK if seq_k == 1 else seq_k  # an axis that broadcasts
    blocks = mask.new_empty(size=(batches, heads, ceil_div(seq_q, BLOCK), ceil_div(seq_k, BLOCK)))
    values = mask, *strides, seq_q, seq_k
    arguments = blocks, values, *blocks.shape[1:]
    launcher.launch(summarize_tensor_kernel, _grid(blocks, _READ), arguments, mask.get_device(), traits(values))
    whole = blocks.expand(-1, -1, ceil_div(problem.seq_q, BLOCK), ceil_div(problem.seq_k, BLOCK)).contiguous()
    return MaskBits(whole, _pack(launcher, blocks, _LOAD_TENSOR, values, by_keys))


def _pack(launcher: Launcher, blocks: Tensor, function: Any, values: tuple[Any, ...], by_keys: bool) -> tuple[Any, ...]:
    batches, heads, rows, columns = blocks.shape
    by_query = blocks.new_empty(size=(bytes_as_bits(blocks) // 4,), dtype=torch.int32)
    by_key = torch.empty_like(by_query) if by_keys else None
    arguments = blocks, by_query, by_key, values, heads, rows, columns, function
    variant = traits((blocks, values, function)), by_keys
    launcher.launch(pack_kernel, _grid(blocks, _PACKED), arguments, blocks.get_device(), variant)
    sizes = heads * rows * columns * (batches > 1), rows * columns * (heads > 1), rows, columns
    return by_query, by_query if by_key is None else by_key, blocks, *encode(*sizes)


def _grid(blocks: Tensor, steps: tl.constexpr) -> tuple[int, int, int]:
    batches, heads, rows, columns = blocks.shape
    return batches * heads * rows * ceil_div(columns, steps.value), 1, 1
