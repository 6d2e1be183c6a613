"""Choosing the KernelConfig of each portable kernel. The tiles come from configs/tiles.toml, or from the tuner."""

import functools
from collections.abc import Mapping

from attnhub.plugin import Problem

from ..common.config import KernelConfig
from ..common.launch import ceil_div, new_tuple, padded
from ..common.split_kv import MAX_SPLITS
from ..common.tiles import FEW_KEYS, FEW_QUERIES, Family, Tile, Tiles, shortness
from ..common.tuned import Kind, TileSet, kind_of

MIN_SPLIT_KEYS = 256
_SHORT_CACHE, _LONG_CACHE = 1024, 4096  # keys

# Dense and packed calls. A smaller tile costs a build, and splits cost a launch too, so neither is for short kernels.
_SMALL = 64  # the longest sequence that gets a smaller tile
_MANY_BLOCKS = 16  # of _SMALL x _SMALL scores, for each SM
_MIN_SPLIT_LENGTH = 1024  # the keys, or queries, that a program walks
_BUSY_WARPS = 16  # on an SM. Half as many saturate the memory, which is what bounds a few queries over many keys
_INVARIANT_QUERIES = 64  # the fewest that Hopper's fast instruction takes. Decoding fills only a few of them


class Configs:
    """The configs of a prepared problem. Each call's own sizes choose among them.

    A tuned tile runs only as it was checked. Tiles that are cut down or halved derive from the family's.
    """

    def __init__(
        self, problem: Problem, family: Family, num_sms: int, tuned: Mapping[Kind, TileSet] | None = None
    ) -> None:
        self._num_sms, self._group = num_sms, problem.heads // problem.kv_heads
        long, short = family.row_for(problem, short=False), family.row_for(problem, short=True)
        # Each of these is indexed by `shortness`.
        self._rows = long, short, long, short
        self._columns = [
            latent_columns(problem) if problem.latent else min(row.columns, padded(problem.dim_v)) for row in self._rows
        ]
        self._tiles = self._untuned = _tile_sets(
            long, short, problem.call == "cache", problem.page_size is not None, problem.cache_dtype is not None
        )
        if tuned:
            self._tiles = tuple(map(tuned.get, kind_of(problem).at_every_length(), self._untuned))

    def tiles(self, problem: Problem) -> TileSet:
        """Those that the tuner may replace."""
        return self._tiles[shortness(problem)]

    def forward(self, problem: Problem) -> tuple[KernelConfig[Tile], int]:
        """The config, and the columns of the output in one program."""
        at = shortness(problem)
        if self._keeps_whole_tiles(problem):
            tile = self._tiles[at]["forward"]
        else:
            tile = _cut_down(problem, self._untuned[at]["forward"], owns_keys=False)
        return self._by_queries(problem, tile), self._columns[at]

    def backward(self, problem: Problem) -> tuple[KernelConfig[Tile], KernelConfig[Tile], Tile | None]:
        """The configs for dQ and for dK and dV, and the tile for dV if that has a launch of its own."""
        if self._keeps_whole_tiles(problem):
            tiles = self._tiles[shortness(problem)]
            dq, dkv, dv = tiles["dq"], tiles["dkv"], tiles.get("dv")
        else:
            tiles = self._untuned[shortness(problem)]
            dq, dkv = _cut_down(problem, tiles["dq"], owns_keys=False), _cut_down(problem, tiles["dkv"], owns_keys=True)
            dv = _cut_down(problem, tiles["dv"], owns_keys=True) if "dv" in tiles else None
        return self._by_queries(problem, dq), self._by_keys(problem, dkv), dv

    def bias_tile(self, problem: Problem) -> Tile:
        if self._keeps_whole_tiles(problem):
            return self._tiles[shortness(problem)]["bias"]
        tile = self._untuned[shortness(problem)]["bias"]
        return _cut_down(problem, tile, owns_keys=False)._replace(stages=tile.stages)

    def decode(self, problem: Problem) -> tuple[KernelConfig[Tile], int]:
        """The config of a cache call, and the columns of the output in one program."""
        at = shortness(problem)
        return _decode_config(problem, self._rows[at], self._tiles[at]["decode"], self._num_sms), self._columns[at]

    def splits(self, tile: Tile, programs: int, length: int) -> int:
        """Into how many parts to cut the `length` that each program walks, so that together they fill the GPU."""
        return min(_BUSY_WARPS * self._num_sms // (tile.warps * programs), length // _MIN_SPLIT_LENGTH, MAX_SPLITS) or 1

    def _by_queries(self, problem: Problem, tile: Tile) -> KernelConfig[Tile]:
        splits = 1
        if problem.seq_k >= 2 * _MIN_SPLIT_LENGTH:
            programs = problem.heads * _blocks(problem, problem.seq_q, problem.tokens_q, tile.queries)
            splits = self.splits(tile, 2 * programs, _reach(problem, problem.seq_k, tile.queries))
        return new_tuple(KernelConfig, (tile, splits, 0, False))

    def _by_keys(self, problem: Problem, tile: Tile) -> KernelConfig[Tile]:
        splits = 1
        if problem.seq_q * self._group >= 2 * _MIN_SPLIT_LENGTH:
            programs = problem.kv_heads * _blocks(problem, problem.seq_k, problem.tokens_k, tile.keys)
            queries = _reach(problem, problem.seq_q, tile.keys)
            splits = min(self.splits(tile, programs, queries * self._group), ceil_div(queries, tile.queries))
        return new_tuple(KernelConfig, (tile, splits, 0, False))

    def _keeps_whole_tiles(self, problem: Problem) -> bool:
        """Only large batches of short sequences take tiles that are cut down."""
        if problem.seq_q > _SMALL < problem.seq_k:
            return True
        blocks = problem.batch * problem.heads * ceil_div(problem.seq_q, _SMALL) * ceil_div(problem.seq_k, _SMALL)
        return blocks < _MANY_BLOCKS * self._num_sms


class InvariantConfigs(Configs):
    """With `batch_invariant`, the forward pass and cache calls have one tile, whatever the sizes, and no splits.

    The tile's shape and warps fix the matrix instruction and the order of every sum. Its stages change no bit.
    """

    def __init__(
        self, problem: Problem, family: Family, num_sms: int, tuned: Mapping[Kind, TileSet] | None = None
    ) -> None:
        super().__init__(problem, family, num_sms)
        row = self._rows[0]
        queries, keys = min(row.forward.queries, _INVARIANT_QUERIES), min(row.forward.keys, row.decode.keys)
        warps = row.forward.warps if queries == row.forward.queries else min(row.forward.warps, 4)
        stages = (self._untuned[0]["decode"] if problem.call == "cache" else row.forward).stages
        self._tile = Tile(queries, keys, warps, stages)

    def forward(self, problem: Problem) -> tuple[KernelConfig[Tile], int]:
        return KernelConfig(self._tile), self._columns[0]

    def decode(self, problem: Problem) -> tuple[KernelConfig[Tile], int]:
        return KernelConfig(self._tile, longest_first=problem.batch), self._columns[0]


def latent_columns(problem: Problem) -> int:
    """The first columns of a latent key, which hold its value and are loaded once for both products."""
    return max(padded(problem.dim_v), padded(problem.dim) // 2)


@functools.lru_cache(maxsize=256)
def _tile_sets(long: Tiles, short: Tiles, is_cache: bool, is_paged: bool, is_fp8: bool) -> tuple[TileSet, ...]:
    """A family's tiles for each `shortness`."""
    sets: list[TileSet] = []
    for at in range(4):
        by_queries, by_keys = short if at & FEW_KEYS else long, short if at & FEW_QUERIES else long
        if is_cache:
            sets.append({"decode": by_queries.for_decoding(is_paged, is_fp8)})
        else:
            tiles: TileSet = {
                "forward": by_queries.forward,
                "dq": by_queries.dq,
                "dkv": by_keys.dkv,
                "bias": by_queries.bias,
            }
            if by_keys.dv:
                tiles["dv"] = by_keys.dv
            sets.append(tiles)
    return tuple(sets)


def _cut_down(problem: Problem, tile: Tile, owns_keys: bool) -> Tile:
    """The tile, cut down to short sequences. One of 16 tokens takes a single warp, so an SM runs dozens at once."""
    seq_q, seq_k = problem.seq_q, problem.seq_k
    queries, keys = min(tile.queries, padded(seq_q)), min(tile.keys, padded(seq_k))
    if (queries, keys) == tile[:2]:
        return tile
    warps = tile.warps * keys // tile.keys if owns_keys else tile.warps * queries // tile.queries
    if seq_q <= queries if owns_keys else seq_k <= keys:  # its loop has one step
        return Tile(queries, keys, warps or 1, min(tile.stages, 2))
    return Tile(queries, keys, max(warps, min(tile.warps, 4)), tile.stages)


def _blocks(problem: Problem, seq: int, tokens: int, block: int) -> int:
    """Those that hold any token. A packed call's lengths are on the GPU, so for it this is an upper bound."""
    return min(problem.batch * ceil_div(seq, block), tokens // block + problem.batch)


def _reach(problem: Problem, length: int, block: int) -> int:
    """How much of the other axis, of this length, a block can see."""
    if problem.left is None:
        return length
    return min(length, problem.left + block + (problem.seq_q if problem.right is None else problem.right))


def _decode_config(problem: Problem, row: Tiles, streaming: Tile, num_sms: int) -> KernelConfig[Tile]:
    """`streaming` is the tile for programs that each walk many keys."""
    batch, is_paged = problem.batch, problem.page_size is not None
    tile, programs = row.decode, batch * problem.kv_heads
    keys = problem.seq_k if problem.left is None else min(problem.seq_k, problem.left + problem.seq_q)
    most_splits = min(keys // MIN_SPLIT_KEYS, MAX_SPLITS) or 1
    rows = problem.seq_q * problem.heads // problem.kv_heads
    if rows > tile.queries and (taller := _taller_tile(problem, row, rows)):
        splits = 2 * num_sms // (programs * ceil_div(rows, taller.queries))
        return KernelConfig(taller.for_pages() if is_paged else taller, min(splits, most_splits) or 1, batch)
    if rows > 2 * tile.queries:  # prefill
        tile = (is_paged and row.paged_prefill) or Tile(*row.forward[:4])  # without the forward cap on registers
        programs = max(programs, problem.tokens_q * problem.heads // tile.queries)
        return KernelConfig(tile, min(num_sms // programs, most_splits) or 1)
    if not is_paged and 3 * num_sms < programs <= 6 * num_sms and tile.stages > 1 and tile.keys >= 64:
        # The sequences of a dense cache are mostly about as long. With half tiles all run at once, and end together.
        return KernelConfig(Tile(tile.queries, tile.keys // 2, tile.warps // 2, *tile[3:]))
    if is_paged and row.paged_few and batch > 1 and programs <= 3.5 * num_sms:
        if keys < _SHORT_CACHE and programs > num_sms:
            return KernelConfig(streaming, 1, batch)
        # A program with an SM to itself is fast enough that the longest sequence needs few splits, or none.
        splits = int((1.5 if keys < _LONG_CACHE else 2) * num_sms / programs + 0.7)
        return KernelConfig(row.paged_few, min(splits, max(16, num_sms // programs), most_splits) or 1, batch)
    if programs > num_sms:
        # A split costs a pipeline start and a merge. Starting the longest sequences first balances the SMs without.
        splits = ceil_div(3 * num_sms, programs)
        if not is_paged and problem.dim >= 128:  # where a split's start costs least beside its loads
            splits = max(splits, 8 * num_sms // programs)
        return KernelConfig(streaming, min(splits, most_splits), batch)
    if batch > 1:  # few sequences of unequal lengths
        splits = (9 * num_sms // 2 if is_paged else 3 * num_sms) // programs
        return KernelConfig(streaming, min(splits, max(16, 2 * num_sms // programs), most_splits))
    return KernelConfig(streaming, min(num_sms // programs, most_splits))


def _taller_tile(problem: Problem, row: Tiles, rows: int) -> Tile | None:
    """One in which all the rows of a sequence and key head share each load, or for a latent cache as many as can."""
    if problem.latent and row.latent:
        return next((tile for tile in row.latent if rows <= tile.queries), row.latent[-1])
    return row.drafts if row.drafts and rows <= row.drafts.queries else None
