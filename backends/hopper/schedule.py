"""The tile scheduler. One program runs per SM; its producer takes the next tile number and tells the other warps.

A dynamic schedule takes the numbers from an atomic counter. Each launch has its own, so launches may overlap on any
streams. Zeroing it takes a launch too, which a short forward pass saves by assigning its tiles statically.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnhub.plugin import Problem, Tensors

from ..common.config import KernelConfig
from ..common.features import Features
from ..common.launch import Pointer, ceil_div
from ..functions.tile_lists import list_of, list_tiles
from .prepared import Prepared
from .rings import Ring, publish, release, ring_of, wait_until_free, wait_until_full

_MAP_BLOCK = 1024
_NO_COUNTER = Pointer(torch.int32)


class Schedule(NamedTuple):
    """The tiles of a launch, and the sequences that they lie in.

    `tile_map` holds the counter. For a packed batch it goes on with the number of blocks in all sequences, and for each
    of those its sequence, that sequence's first block and its number of blocks.
    """

    tile_map: Any
    batches: Any
    heads: Any
    blocks: Any  # of a dense sequence
    longest_first: Any  # about how many of the last tiles go longest first, so that the kernel ends on short ones
    group: Any  # query heads for each key head, or for each split of one
    offsets_q: Any
    offsets_k: Any
    seq_q: Any  # upper bounds, in a packed batch
    seq_k: Any
    lists: Any  # the TileLists of a block mask, or None


# Kernels take these one by one. Inside a tuple Triton would specialise on them, and build again for new lengths.
UNSPECIALISED = Schedule._fields[1:-1]


@triton.jit
def _count_blocks(
    Offsets: tl.tensor, batch: tl.tensor, exists: tl.tensor, max_seqlen: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """As in `place_of`, a sequence ends at its bound, which keeps one that is too long within its own workspace."""
    length = tl.load(Offsets + batch + 1, mask=exists, other=0) - tl.load(Offsets + batch, mask=exists, other=0)
    return tl.cdiv(tl.minimum(length, max_seqlen), ROWS)


@triton.jit(do_not_specialize=["Offsets", "batches", "max_seqlen"])
def tile_map_kernel(
    TileMap: tl.tensor, Offsets: tl.tensor, batches: tl.tensor, max_seqlen: tl.tensor, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    batch = tl.program_id(0)
    first = tl.cast(0, tl.int32)
    for start in range(0, batch, BLOCK):
        earlier = start + tl.arange(0, BLOCK)
        first += tl.sum(_count_blocks(Offsets, earlier, earlier < batch, max_seqlen, ROWS))
    blocks = _count_blocks(Offsets, batch, batch < batches, max_seqlen, ROWS)
    for start in range(0, blocks, BLOCK):
        block = start + tl.arange(0, BLOCK)
        entry = TileMap + 2 + 3 * (first + block)
        tl.store(entry, batch, mask=block < blocks)
        tl.store(entry + 1, first, mask=block < blocks)
        tl.store(entry + 2, blocks, mask=block < blocks)
    if batch == batches - 1:
        tl.store(TileMap, 0)
        tl.store(TileMap + 1, first + blocks)


def make_schedule(
    prepared: Prepared, problem: Problem, tensors: Tensors, bound: tuple[Features, Hashable], config: KernelConfig[Any],
    tile: tuple[int, int], of_keys: bool = False, counter: Pointer | None = None,
) -> tuple[tuple[int, int, int], tuple[Any, ...]]:  # fmt: skip
    """The grid and the fields of the Schedule, for tiles of queries that visit keys, or the reverse.

    `bound` is what `FeatureBinder.bind` gave, and `tile` the queries and keys of a visit.
    `counter` is a zeroed int32 that the launch may use up. It saves zeroing one.
    """
    q, batch, group, rows = tensors.q, problem.batch, prepared.group, tile[of_keys]
    if of_keys:
        offsets, seq, tokens = tensors.cu_seqlens_k, problem.seq_k, problem.tokens_k
        heads, group = problem.kv_heads * config.splits, group // config.splits
    else:
        offsets, seq, tokens, heads = tensors.cu_seqlens_q, problem.seq_q, problem.tokens_q, problem.heads
    blocks = ceil_div(seq, rows)
    tile_map: Any
    if offsets is None:
        most_blocks = batch * blocks
        tile_map = _NO_COUNTER if config.static_schedule else counter or q.new_zeros(size=(1,), dtype=torch.int32)
    else:
        most_blocks = tokens // rows + batch
        tile_map = offsets.new_empty(size=(2 + 3 * most_blocks,))
        arguments = tile_map, offsets, batch, seq, rows, _MAP_BLOCK
        prepared.launcher.launch(tile_map_kernel, (batch, 1, 1), arguments, q.get_device(), rows)
    lists = problem.block_mask and list_tiles(prepared.launcher, problem, tensors, *bound, tile, of_keys)
    fields = (
        tile_map, batch, heads, blocks, config.longest_first, group, tensors.cu_seqlens_q, tensors.cu_seqlens_k,
        problem.seq_q, problem.seq_k, lists,
    )  # fmt: skip
    return (min(prepared.num_sms, most_blocks * heads), 1, 1), fields


@gluon.jit
def count_tiles(S: Schedule, Offsets: gl.tensor) -> gl.tensor:
    return S.heads * (S.batches * S.blocks if Offsets is None else gl.load(S.tile_map + 1))


@gluon.jit
def _split(
    tile: gl.tensor, heads: gl.tensor, blocks: gl.tensor, longest_first: gl.tensor, INTERLEAVE: gl.constexpr
) -> tuple[gl.tensor, ...]:
    """Heads run INTERLEAVE at a time, which keeps their data in L2. The last few are all interleaved."""
    plain_heads = gl.maximum(heads - gl.cdiv(longest_first, blocks), 0) // INTERLEAVE * INTERLEAVE
    is_plain = tile < plain_heads * blocks
    first = gl.where(is_plain, tile // (INTERLEAVE * blocks) * INTERLEAVE, plain_heads)
    width, rest = gl.where(is_plain, INTERLEAVE, heads - plain_heads), tile - first * blocks
    return first + rest % width, rest // width


@gluon.jit
def locate_tile(
    S: Schedule, Offsets: gl.tensor, tile: gl.tensor, INTERLEAVE: gl.constexpr = 1
) -> tuple[gl.tensor, ...]:
    """Tile number -> batch, head, rank among the head's tiles, and their count. Ranks come in rising order."""
    heads = S.heads
    if Offsets is None:
        blocks = S.blocks
        head, rank = _split(tile, S.batches * heads, blocks, S.longest_first, INTERLEAVE)
        batch, head = head // heads, head % heads
    else:
        entry = S.tile_map + 2 + 3 * (tile // heads)
        batch, blocks = gl.load(entry), gl.load(entry + 2)
        head, rank = _split(tile - gl.load(entry + 1) * heads, heads, blocks, S.longest_first, INTERLEAVE)
    return batch, head, rank, blocks


@gluon.jit
def locate_firsts_first(S: Schedule, tile: gl.tensor) -> tuple[gl.tensor, ...]:
    """`locate_tile` for a dense batch, where the first tile of every head comes before all the others.

    Under a mask the first keys are those that most queries see, often by far, and a long tile must not start late.
    """
    heads = S.batches * S.heads
    head, rank = _split(gl.maximum(tile - heads, 0), heads, gl.maximum(S.blocks - 1, 1), S.longest_first, 1)
    head = gl.where(tile < heads, tile, head)
    return head // S.heads, head % S.heads, gl.where(tile < heads, 0, rank + 1), S.blocks


@gluon.jit
def listed_visits(S: Schedule, batch: gl.tensor, head: gl.tensor, tile: gl.tensor) -> tuple[gl.tensor, ...]:
    """A tile's list under a block mask, and how many blocks it visits."""
    Listed = list_of(S.lists, batch, head, tile)
    return Listed + 1, gl.maximum(gl.load(Listed), 1)


@gluon.jit
def shift_if_unseen(F: Features, Listed: gl.tensor, length: gl.tensor) -> gl.tensor:
    """A tile with an empty list still makes one visit. It loads zeros from past the keys, since those may be NaN."""
    return 0 if F.mask_mod is None else gl.where(gl.load(Listed - 1) == 0, length, 0)


@gluon.jit
def block_at(F: Features, Listed: gl.tensor, visit: gl.tensor) -> gl.tensor:
    """Without a block mask, visits are numbered by their blocks."""
    return visit if F.mask_mod is None else gl.load(Listed + visit) >> 1


@gluon.jit
def is_partial(F: Features, Listed: gl.tensor, visit: gl.tensor) -> gl.tensor:
    return gl.to_tensor(False) if F.mask_mod is None else gl.load(Listed + visit) & 1 != 0


@gluon.jit
def new_mailbox(READERS: gl.constexpr) -> Ring:
    return ring_of(gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0])), 1, READERS)


@gluon.jit
def next_dynamic_tile(mailbox: Ring, turn: gl.tensor, S: Schedule) -> gl.tensor:
    return _announce(mailbox, turn, gl.atomic_add(S.tile_map, 1, sem="relaxed"))


@gluon.jit
def next_tile(mailbox: Ring, turn: gl.tensor, S: Schedule, static_schedule: gl.tensor) -> gl.tensor:
    """A static schedule goes back and forth along the programs, which evens out tiles that come longest first."""
    if static_schedule:
        programs, rounds = gl.num_programs(0), turn.to(gl.int32)
        tile = rounds * programs + gl.where(rounds % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))
    else:
        tile = gl.atomic_add(S.tile_map, 1, sem="relaxed")
    return _announce(mailbox, turn, tile)


@gluon.jit
def _announce(mailbox: Ring, turn: gl.tensor, tile: gl.tensor) -> gl.tensor:
    wait_until_free(mailbox, turn)
    mailbox.buffers.store(gl.full([1], tile, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
    publish(mailbox, turn)
    return tile


@gluon.jit
def receive_tile(mailbox: Ring, turn: gl.tensor, WARPS: gl.constexpr = 4) -> gl.tensor:
    wait_until_full(mailbox, turn)
    tile = gl.max(mailbox.buffers.load(gl.BlockedLayout([1], [32], [WARPS], [0])), axis=0)
    release(mailbox, turn)
    return tile
