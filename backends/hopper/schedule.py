"""Handing out tiles. One program runs per SM; its producer draws tile numbers from a counter and tells the others.

Each launch has its own counter, so launches may overlap on any streams. Zeroing it takes a launch too, which a short
forward pass saves by dealing its tiles in a fixed order.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.launch import NullPointer, allocate, ceil_div, launch
from .rings import Ring, publish, release, ring_of, wait_until_free, wait_until_full

_PLAN_BLOCK = 1024
_NO_PLAN = NullPointer(torch.int32)  # dealing reads no counter


class Schedule(NamedTuple):
    """`plan` holds the counter. For a packed batch it goes on with the number of blocks in all sequences, and for each
    of those its sequence, that sequence's first block and its number of blocks."""

    plan: Any
    batches: Any
    heads: Any
    blocks: Any  # of a dense sequence
    mixed_tiles: Any  # about how many of the last tiles go longest first, so that the kernel ends on short ones


@triton.jit
def _count_blocks(
    Offsets: tl.tensor, batch: tl.tensor, exists: tl.tensor, longest: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """As in `place_of`, a sequence ends at its bound, which keeps one that is too long within its own workspace."""
    length = tl.load(Offsets + batch + 1, mask=exists, other=0) - tl.load(Offsets + batch, mask=exists, other=0)
    return tl.cdiv(tl.minimum(length, longest), ROWS)


@triton.jit(do_not_specialize=["Offsets", "batches", "longest"])
def plan_kernel(
    Plan: tl.tensor, Offsets: tl.tensor, batches: tl.tensor, longest: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    batch = tl.program_id(0)
    first = tl.cast(0, tl.int32)
    for start in range(0, batch, BLOCK):
        earlier = start + tl.arange(0, BLOCK)
        first += tl.sum(_count_blocks(Offsets, earlier, earlier < batch, longest, ROWS))
    blocks = _count_blocks(Offsets, batch, batch < batches, longest, ROWS)
    for start in range(0, blocks, BLOCK):
        block = start + tl.arange(0, BLOCK)
        entry = Plan + 2 + 3 * (first + block)
        tl.store(entry, batch, mask=block < blocks)
        tl.store(entry + 1, first, mask=block < blocks)
        tl.store(entry + 2, blocks, mask=block < blocks)
    if batch == batches - 1:
        tl.store(Plan, 0)
        tl.store(Plan + 1, first + blocks)


def plan_tiles(x: Tensor, offsets: Tensor | None, longest: int, rows: int, is_dealt: bool = False) -> tuple[Any, int]:
    """The plan for tiles of `rows` rows of x, and at most how many blocks each head has over all sequences."""
    if offsets is None:
        blocks = x.shape[0] * ceil_div(longest, rows)
        return _NO_PLAN if is_dealt else allocate(x, (1,), torch.int32, zeroed=True), blocks
    batches = len(offsets) - 1
    blocks = len(x) // rows + batches
    plan = allocate(x, (2 + 3 * blocks,), torch.int32)
    launch(plan_kernel, (batches,), plan, offsets, batches, longest, rows, _PLAN_BLOCK)
    return plan, blocks


@gluon.jit
def count_tiles(schedule: Schedule, Offsets: gl.tensor) -> gl.tensor:
    return schedule.heads * (schedule.batches * schedule.blocks if Offsets is None else gl.load(schedule.plan + 1))


@gluon.jit
def _split(
    tile: gl.tensor, heads: gl.tensor, blocks: gl.tensor, mixed_tiles: gl.tensor, BAND: gl.constexpr
) -> tuple[gl.tensor, ...]:
    """Heads run BAND at a time, which keeps their data in L2. The last few are all interleaved."""
    plain_heads = gl.maximum(heads - gl.cdiv(mixed_tiles, blocks), 0) // BAND * BAND
    is_plain = tile < plain_heads * blocks
    first = gl.where(is_plain, tile // (BAND * blocks) * BAND, plain_heads)
    width, rest = gl.where(is_plain, BAND, heads - plain_heads), tile - first * blocks
    return first + rest % width, rest // width


@gluon.jit
def locate_tile(
    schedule: Schedule, Offsets: gl.tensor, tile: gl.tensor, BAND: gl.constexpr = 1
) -> tuple[gl.tensor, ...]:
    """Tile number -> batch, head, rank among the head's tiles, and their count. Ranks are drawn in rising order."""
    heads = schedule.heads
    if Offsets is None:
        blocks = schedule.blocks
        head, rank = _split(tile, schedule.batches * heads, blocks, schedule.mixed_tiles, BAND)
        batch, head = head // heads, head % heads
    else:
        entry = schedule.plan + 2 + 3 * (tile // heads)
        batch, blocks = gl.load(entry), gl.load(entry + 2)
        head, rank = _split(tile - gl.load(entry + 1) * heads, heads, blocks, schedule.mixed_tiles, BAND)
    return batch, head, rank, blocks


@gluon.jit
def new_mailbox(READERS: gl.constexpr) -> Ring:
    return ring_of(gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0])), 1, READERS)


@gluon.jit
def draw_tile(mailbox: Ring, turn: gl.tensor, schedule: Schedule) -> gl.tensor:
    return _announce(mailbox, turn, gl.atomic_add(schedule.plan, 1, sem="relaxed"))


@gluon.jit
def deal_or_draw_tile(mailbox: Ring, turn: gl.tensor, schedule: Schedule, is_dealt: gl.tensor) -> gl.tensor:
    """Dealing goes back and forth along the programs, which evens out tiles that come longest first."""
    if is_dealt:
        programs, rounds = gl.num_programs(0), turn.to(gl.int32)
        tile = rounds * programs + gl.where(rounds % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))
    else:
        tile = gl.atomic_add(schedule.plan, 1, sem="relaxed")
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
