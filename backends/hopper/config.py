"""Choosing the KernelConfig of each Hopper kernel. schedule.py explains the orders."""

import functools
from typing import Any, NamedTuple

from attnhub.plugin import Problem

from ..common.config import KernelConfig
from ..common.launch import ceil_div, padded

BACKWARD_ROWS = 128  # the keys, or in wide_queries.py the queries, of a backward tile

# A causal mask or a window wastes more of a taller tile, which then pays only where rows and windows are this long.
_LONG_WINDOW = 2304

# A statically assigned tile waits for its own program, which a kernel on another stream may hold up. So only short
# calls take a static schedule.
_MOST_STATIC_BLOCKS = 256  # of keys, for each program
_MOST_STATIC_BYTES = 24 * 2**20  # of keys and values under a causal mask, where all heads share the L2 cache

_L2_SHARE = 16 * 2**20
_MOST_CAUSAL_WIDTH = 384  # of all the heads that a backward tile visits


class ForwardTile(NamedTuple):
    consumers: int
    keys: int
    chunks: int  # of the head dim
    chunk_width: int
    value_width: int
    staging_width: int  # as much of the output as shared memory has room for

    @property
    def rows(self) -> int:
        return 64 * self.consumers


class BackwardTile(NamedTuple):
    queries: int  # in a block
    chunks: int
    chunk_width: int
    value_width: int


class RowCost(NamedTuple):
    """The time of a row, in units of a key with two consumers. Fitted to an H100's timings."""

    per_key: float
    per_tile: float


@functools.cache
def forward_tiles(dim: int, dim_v: int) -> dict[ForwardTile, RowCost]:
    """The tiles that fit, the usual one first. A third consumer hides the softmax, which bounds a narrow head."""
    value_width = max(64, padded(dim_v))
    chunks, width = (3, 32) if 64 < dim <= 96 else (3, 64) if 128 < dim <= 192 else (1, max(64, padded(dim)))
    widest, staging_width = max(chunks * width, value_width), 64 if chunks * width == 192 else min(value_width, 128)
    tiles = {(2, 64 if widest == 256 else 128): RowCost(1.0, 64)}
    if widest == 64:
        tiles |= {(3, 128): RowCost(0.83, 96), (3, 64): RowCost(0.88, 80)}
    elif widest <= 128:
        tiles[3, 64] = RowCost(0.91 if dim <= 96 else 0.96, 80)
    return {ForwardTile(*tile, chunks, width, value_width, staging_width): cost for tile, cost in tiles.items()}


class Configs:
    """The configs of a prepared problem. Each call's own sizes choose among them."""

    def __init__(self, problem: Problem, num_sms: int) -> None:
        dim, dim_v, group = problem.dim, problem.dim_v, problem.heads // problem.kv_heads
        self._num_sms, self._group, self._widest = num_sms, group, max(dim, dim_v)
        self._costs = forward_tiles(dim, dim_v)
        self._tiles = list(self._costs)
        if problem.block_mask or problem.score_mod:  # a third consumer would leave a function too few registers
            del self._tiles[1:]
        self._is_plain = problem.left is None and problem.right is None and not (problem.softcap or problem.alibi)
        # Most masks are causal too, so their tiles are taken to differ in length as those of a causal call do.
        self._is_even = problem.right is None and not problem.block_mask

        self.is_wide = self._widest > 128  # then dQ has a kernel of its own
        if self.is_wide:
            tile = BackwardTile(64, 3, 64, 128) if dim <= 192 and dim_v <= 128 else BackwardTile(64, 1, 256, 256)
            self._l2_width = (dim + dim_v) // 4  # at which Q, dO and the dQ sums would take as much as Q and dO do
        else:  # either way each consumer computes a 64 x 64 piece of a block's dQ
            tile = BackwardTile(128, 1, 64, 64) if self._widest <= 64 else BackwardTile(64, 1, 128, 128)
            self._l2_width = tile.chunk_width
        self._backward = {
            members: KernelConfig(tile, group // members, 1 if self._is_even else num_sms)
            for members in range(group, 0, -1)
            if group % members == 0
        }
        self.wide_queries = KernelConfig(tile, 1, 1 if self._is_even else 3 * num_sms)

    def forward(self, problem: Problem) -> KernelConfig[ForwardTile]:
        tile, seq_q, seq_k = self._forward_tile(problem), problem.seq_q, problem.seq_k
        tiles = problem.batch * problem.heads * ceil_div(seq_q, tile.rows)
        is_short = tiles * ceil_div(seq_k, 128) <= _MOST_STATIC_BLOCKS * self._num_sms
        may_be_static = is_short and problem.call == "dense" and not (problem.key_range or problem.block_mask)
        if self._is_even:
            return KernelConfig(tile, 1, 1, may_be_static and problem.left is None)
        kv_bytes = 2 * problem.tokens_k * problem.kv_heads * (problem.dim + problem.dim_v)
        if may_be_static and kv_bytes <= _MOST_STATIC_BYTES:
            return KernelConfig(tile, 1, tiles, True)
        # With few queries, fewer tiles hold as many keys in L2. They also differ less in length.
        return KernelConfig(tile, 1, ceil_div(3 * self._num_sms * min(seq_q, seq_k), seq_k))

    def _forward_tile(self, problem: Problem) -> ForwardTile:
        if len(self._tiles) == 1:
            return self._tiles[0]
        if self._is_plain:
            return min(self._tiles, key=lambda tile: self._forward_cost(problem, tile))
        is_long = self._widest <= 64 and min(problem.seq_q, problem.seq_k) >= _LONG_WINDOW
        return self._tiles[is_long and (problem.left is None or problem.left >= _LONG_WINDOW)]

    def _forward_cost(self, problem: Problem, tile: ForwardTile) -> float:
        """The work of the busiest program, with its padding, which for 257 tokens can be more than half."""
        rows, (per_key, per_tile) = tile.rows, self._costs[tile]
        if problem.call == "dense":
            blocks = problem.batch * ceil_div(problem.seq_q, rows)
            keys = ceil_div(problem.seq_k, tile.keys) * tile.keys
        else:  # the lengths are on the GPU, and a sequence's last block is half empty on average
            blocks = problem.tokens_q // rows + ceil_div(problem.batch, 2)
            keys = problem.tokens_k // problem.batch + tile.keys // 2
        return ceil_div(blocks * problem.heads, self._num_sms) * rows * (per_key * keys + per_tile)

    def backward(self, problem: Problem, mask: Any = None) -> KernelConfig[BackwardTile]:
        """For the kernel whose tiles are keys. Each split of a GQA group gets its own dK and dV, summed afterwards.

        That costs a pass over memory. It pays when Q, dO and dQ of the whole group overflow L2, or tiles are too few.
        """
        has_own_lists = mask is not None and mask.blocks.shape[1] > 1  # a tile follows one list
        return self._backward[1 if self._group == 1 or has_own_lists else self._heads_per_tile(problem)]

    def _heads_per_tile(self, problem: Problem) -> int:
        seq_q, left, width = problem.seq_q, problem.left, self._l2_width
        tiles = ceil_div(problem.tokens_k, BACKWARD_ROWS) * problem.heads
        queries = seq_q if left is None else min(seq_q, left + self._num_sms * BACKWARD_ROWS // 8)
        most = min(_L2_SHARE // (queries * width * 8), tiles // (2 * self._num_sms))
        fitting = [members for members in self._backward if 1 < members <= most]
        # Under a causal mask, tiles go through the heads at different paces, so several groups are in L2 at once.
        if fitting and problem.right is not None and 2 * min(seq_q, left or seq_q) > problem.seq_k:
            narrow = [members for members in fitting if members * width <= _MOST_CAUSAL_WIDTH]
            # Deterministic tiles of a single head are so short that they mostly wait for each other.
            fitting = narrow or (fitting[-1:] if problem.deterministic else [])
        return fitting[0] if fitting else 1
