"""The tiles that a kernel visits under a block mask. A small kernel lists them before each launch.

So one summary serves any tile shape, the window and the key range are already taken out, and splits get equal shares.
Each list has room for every tile and holds its own count, so the host reads nothing and CUDA graphs replay.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnhub.functions.block_mask import BLOCK, HIDES, KEEPS
from attnhub.plugin import Problem, Tensors

from ..common.features import Features
from ..common.launch import Launcher, ceil_div
from ..common.split_kv import share_of
from ..common.visibility import Visible, visible_keys, visible_queries
from .steps import decode, encode

_BLOCK, _KEEPS, _HIDES = tl.constexpr(BLOCK), tl.constexpr(KEEPS), tl.constexpr(HIDES)
_CHUNK = tl.constexpr(128)  # tiles that are sorted at once


class TileLists(NamedTuple):
    """For each tile of one axis: a count, and then 2 * tile + is_partial for the live tiles of the other, in order."""

    pointer: Any
    batch_stride: Any  # all three are encoded
    head_stride: Any
    row_stride: Any


@triton.jit
def list_of(L: TileLists, batch: tl.tensor, head: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return L.pointer + (batch * decode(L.batch_stride) + head * decode(L.head_stride) + tile * decode(L.row_stride))


@triton.jit
def steps_of(Tiles: tl.tensor, visible: Visible, split: tl.tensor, splits: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """The bounds of a loop in steps of SIZE: over positions or, with a list, over its entries."""
    if Tiles is None:
        start, end = share_of(visible.start, visible.end, split, splits, SIZE)
    else:
        start, end = share_of(tl.cast(0, tl.int32), tl.load(Tiles) * SIZE, split, splits, SIZE)
    return start, end


@triton.jit
def entry_at(Tiles: tl.tensor, step: tl.tensor, end: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Loops carry the next entry: a load of it at their start would take one of the pipeline's stages."""
    return tl.load(Tiles + 1 + step // SIZE, mask=step < end, other=0)


@triton.jit(do_not_specialize=["seq_q", "seq_k", "heads", "batch_stride", "head_stride"])
def list_tiles_kernel(
    Blocks: tl.tensor, L: TileLists, F: Features, seq_q: tl.tensor, seq_k: tl.tensor, heads: tl.tensor,
    batch_stride: tl.tensor, head_stride: tl.tensor, OWN: tl.constexpr, OTHER: tl.constexpr, BY_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """`Blocks` is a BlockMask's, and its strides are encoded."""
    query_blocks, key_blocks = tl.cdiv(seq_q, _BLOCK), tl.cdiv(seq_k, _BLOCK)
    tiles = tl.cdiv(seq_k if BY_KEYS else seq_q, OWN)
    tile, plane = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    batch, head = plane // heads, plane % heads
    if BY_KEYS:
        visible = visible_queries(F, batch, seq_q, seq_k, tile * OWN, OWN)
    else:
        position = tile * OWN + seq_k - seq_q
        visible = visible_keys(F, batch, seq_k, position, position, position + OWN - 1)
    Blocks += batch * decode(batch_stride) + head * decode(head_stride)
    Tiles, count = list_of(L, batch, head, tile), tl.cast(0, tl.int32)
    end = tl.where(visible.start < visible.end, tl.cdiv(visible.end, OTHER), 0)
    for first in range(visible.start // OTHER, end, _CHUNK):
        others, summary = first + tl.arange(0, _CHUNK), tl.zeros([_CHUNK], tl.int32)
        for own_part in tl.static_range((OWN + _BLOCK - 1) // _BLOCK):
            for other_part in tl.static_range((OTHER + _BLOCK - 1) // _BLOCK):
                own, other = tile * OWN // _BLOCK + own_part, others * OTHER // _BLOCK + other_part
                row, column = other if BY_KEYS else own, own if BY_KEYS else other
                exists = (others < end) & (row < query_blocks) & (column < key_blocks)
                summary |= tl.load(Blocks + (row.to(tl.int64) * key_blocks + column), exists, 0).to(tl.int32)
        is_live = ((summary & _KEEPS) != 0).to(tl.int32)
        entries = 2 * others + ((summary & _HIDES) != 0).to(tl.int32)
        tl.store(Tiles + count + tl.cumsum(is_live, 0), entries, mask=is_live != 0)
        count += tl.sum(is_live)
    tl.store(Tiles, count)
    tl.store(Tiles + 1, 1, mask=count == 0)  # a hidden tile, for the kernels that must visit one


def list_tiles(
    launcher: Launcher, problem: Problem, tensors: Tensors, features: Features, variant: Hashable,
    tile: tuple[int, ...], by_keys: bool = False,
) -> TileLists:  # fmt: skip
    """`variant` covers the features, and `tile` starts with its queries and keys."""
    blocks, seq_q, seq_k = tensors.block_mask.blocks, problem.seq_q, problem.seq_k
    own_batches, heads, query_blocks, key_blocks = blocks.shape
    batches, plane = problem.batch if problem.key_range else own_batches, query_blocks * key_blocks
    counts, sizes = (ceil_div(seq_q, tile[0]), ceil_div(seq_k, tile[1])), tile[:2]
    (rows, columns), sizes = (counts[::-1], sizes[::-1]) if by_keys else (counts, sizes)
    entries = blocks.new_empty(size=(batches, heads, rows, 1 + columns), dtype=torch.int32)
    batch_stride, head_stride, row_stride, _ = entries.stride()
    lists = TileLists(entries, *encode(batch_stride * (batches > 1), head_stride * (heads > 1), row_stride))
    strides = encode(heads * plane * (own_batches > 1), plane)
    arguments = blocks, lists, features, seq_q, seq_k, heads, *strides, *sizes, by_keys
    variant = variant, sizes, by_keys, blocks.data_ptr() & 15
    launcher.launch(list_tiles_kernel, (batches * heads * rows, 1, 1), arguments, blocks.get_device(), variant, warps=1)
    return lists
