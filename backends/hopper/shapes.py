"""Choosing the forward kernel's tile, and the order in which tiles are handed out."""

import functools
from typing import NamedTuple

from attnhub.plugin import Problem

from ..common.launch import ceil_div, padded

# A band wastes more of a taller tile, which then pays only where rows and bands are this long.
_LONG_BAND = 2304

# Dealt tiles wait for their own program, which a kernel on another stream may hold up. So only short calls deal.
_MOST_DEALT_BLOCKS = 256  # of keys, for each program
_MOST_DEALT_BYTES = 24 * 2**20  # of keys and values under a band, where all heads share the L2 cache


class Shape(NamedTuple):
    consumers: int
    keys: int
    chunks: int  # of the head dim
    chunk_width: int
    value_width: int
    staging_width: int  # as much of the output as shared memory has room for

    @property
    def rows(self) -> int:
        return 64 * self.consumers


class Pace(NamedTuple):
    """The time of a row, in units of a key with two consumers. Fitted to an H100's timings."""

    per_key: float
    per_tile: float


@functools.cache
def shapes_for(dim: int, dim_v: int) -> dict[Shape, Pace]:
    """The shapes that fit, the usual one first. A third consumer hides the softmax, which bounds a narrow head."""
    value_width = max(64, padded(dim_v))
    chunks, width = (3, 32) if 64 < dim <= 96 else (3, 64) if 128 < dim <= 192 else (1, max(64, padded(dim)))
    widest, staging_width = max(chunks * width, value_width), 64 if chunks * width == 192 else min(value_width, 128)
    tiles = {(2, 64 if widest == 256 else 128): Pace(1.0, 64)}
    if widest == 64:
        tiles |= {(3, 128): Pace(0.83, 96), (3, 64): Pace(0.88, 80)}
    elif widest <= 128:
        tiles[3, 64] = Pace(0.91 if dim <= 96 else 0.96, 80)
    return {Shape(*tile, chunks, width, value_width, staging_width): pace for tile, pace in tiles.items()}


def shape_for(problem: Problem, processors: int) -> Shape:
    paces = shapes_for(problem.dim, problem.dim_v)
    usual, *taller = paces
    if problem.left is None and problem.right is None and problem.softcap is None and not problem.alibi:
        return min(paces, key=lambda shape: _cost(problem, shape, paces[shape], processors))
    reach = problem.seq_k if problem.left is None else min(problem.left, problem.seq_k)
    is_narrow = max(problem.dim, problem.dim_v) <= 64
    return taller[0] if is_narrow and min(problem.seq_q, reach) >= _LONG_BAND else usual


def _cost(problem: Problem, shape: Shape, pace: Pace, processors: int) -> float:
    """The work of the busiest program, with its padding, which for 257 tokens can be more than half."""
    if problem.call == "dense":
        blocks = problem.batch * ceil_div(problem.seq_q, shape.rows)
        keys = ceil_div(problem.seq_k, shape.keys) * shape.keys
    else:  # the lengths are on the GPU, and a sequence's last block is half empty on average
        blocks = problem.tokens_q // shape.rows + ceil_div(problem.batch, 2)
        keys = problem.tokens_k // problem.batch + shape.keys // 2
    return ceil_div(blocks * problem.heads, processors) * shape.rows * (pace.per_key * keys + pace.per_tile)


def order_for(problem: Problem, shape: Shape, processors: int) -> tuple[bool, int]:
    """Whether tiles are dealt rather than drawn, and how many of the last go longest first. See schedule.py."""
    tiles = problem.batch * problem.heads * ceil_div(problem.seq_q, shape.rows)
    is_short = tiles * ceil_div(problem.seq_k, 128) <= _MOST_DEALT_BLOCKS * processors
    may_deal = is_short and problem.call == "dense" and not problem.key_range
    if problem.right is None:
        return may_deal and problem.left is None, 1
    if may_deal and 2 * problem.tokens_k * problem.kv_heads * (problem.dim + problem.dim_v) <= _MOST_DEALT_BYTES:
        return True, tiles
    # With few queries, fewer tiles hold as many keys in L2. They also differ less in length.
    return False, ceil_div(3 * processors * min(problem.seq_q, problem.seq_k), problem.seq_k)
