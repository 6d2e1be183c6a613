"""What a cache call's host code works out once for a problem, and the tiles that each call's sizes then choose."""

from typing import NamedTuple

from attnhub.plugin import Problem

from ..common.access import Layouts
from ..common.append import Appender
from ..common.features import FeatureBinder
from ..common.launch import ceil_div, launcher_for, padded
from ..common.tiles import family_of

_SHARED_BYTES = 224 * 1024  # for operands
_IN_FLIGHT_BYTES = 128 * 1024  # more is no faster
_MOST_SLOTS = 3
# A team of decoding programs reads whole rows of the cache at once. Other teams share the keys of one head in L2,
# which saves power where L2 cannot hold them all, at the price of coarser shares.
_DECODING_TEAMS, _SMALL_TEAMS, _LARGE_TEAMS = (8, 4, 2, 1), (4, 2, 1), (12, 4, 2, 1)
_L2_SHARE = 24 * 2**20


class CacheTile(NamedTuple):
    rows: int
    keys: int
    slots: int  # of the rings that receive the cache
    chunks: int  # of the head dim
    chunk_width: int
    value_width: int
    is_shared: bool  # whether two consumers share the rows, as in latent.py
    cost: int  # of starting and ending a tile, in blocks of keys. Decoding hides it behind its loads
    least_cost: int = 1  # of a whole tile. With two consumers, a shorter one has too little work to hide its loads


class MergeTile(NamedTuple):
    pieces: int
    rows: int
    columns: int


_FEW_PIECES, _MANY_PIECES = MergeTile(2, 16, 128), MergeTile(16, 4, 128)


def cache_tile(problem: Problem, consumers: int) -> CacheTile:
    dim, dim_v, rows = problem.dim, problem.dim_v, 64 * consumers
    if dim > 256:
        value_width = 128 * ceil_div(dim_v, 128)
        chunks = ceil_div(max(dim, value_width), 64)
        slots = (_SHARED_BYTES - 2 * 64 * 64) // (2 * 64 * 64 * chunks) - 1
        return CacheTile(64, 64, slots, chunks, 64, value_width, True, 5)
    chunks, width = (3, 64) if 128 < dim <= 192 and not problem.cache_dtype else (1, max(64, padded(dim)))
    value_width = max(64, padded(dim_v))
    keys, key_width = 128 if max(dim, dim_v) <= 128 else 64, chunks * width
    if problem.cache_dtype:  # its widener takes the second consumer's registers
        return CacheTile(64, keys, _MOST_SLOTS, 1, width, value_width, False, 0)
    slots = max(_IN_FLIGHT_BYTES // (2 * keys * (key_width + value_width)), 2)
    costs = (0, 1) if consumers == 1 else (1, 6)
    return CacheTile(rows, keys, min(slots, _MOST_SLOTS), chunks, width, value_width, False, *costs)


class CachePrepared:
    def __init__(self, problem: Problem, num_sms: int) -> None:
        self.features = FeatureBinder(problem, family_of("sm_90"))
        self.layouts = Layouts(problem)
        self.launcher = launcher_for(problem, self.features.fixed_traits)
        self.appender = Appender(problem, self.layouts) if problem.appends else None
        self.num_sms, self.group, self.needs_lse = num_sms, problem.heads // problem.kv_heads, problem.needs_lse
        self._tiles = cache_tile(problem, 1), cache_tile(problem, 2)

    def config(self, problem: Problem) -> tuple[CacheTile, int, MergeTile]:
        """Between the two tiles: the programs of a team, which stream_k.py explains."""
        rows, sms = problem.seq_q * self.group, self.num_sms
        tile = self._tiles[rows > 64]
        # Of a sequence. In a packed batch most have one token.
        tiles = problem.kv_heads * ceil_div(self.group if problem.packed_queries else rows, tile.rows)
        is_large = 2 * problem.tokens_k * problem.kv_heads * (problem.dim + problem.dim_v) > _L2_SHARE
        teams = _DECODING_TEAMS if rows <= 64 else _LARGE_TEAMS if is_large else _SMALL_TEAMS
        # Neither a sequence's last bundle nor the SMs that are left over may idle more than a thirty-second.
        team = next(size for size in teams if 32 * (-tiles % size) <= tiles and 32 * (sms % size) <= sms)
        has_many_pieces = 3 * problem.batch * tiles < self.num_sms and problem.tokens_q * problem.heads < 8192
        return tile, team, _MANY_PIECES if has_many_pieces else _FEW_PIECES
