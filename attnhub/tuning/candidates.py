"""The tiles that are worth building: first a sample of shapes, and then the pipelines of the best few."""

import itertools
from collections.abc import Iterable

from attnhub.backends.common.launch import padded
from attnhub.backends.common.tiles import Family, Tile
from attnhub.backends.common.tuned import Kernel, Kind, TileSet, flaw_of

_SIDES = 16, 32, 64, 128, 256
_MOST_SHAPES = 16
_MOST_VALUES = 192, 256  # float32 values a thread: in a kernel that owns queries, and in one that owns keys


def kernels_of(kind: Kind, has_backward: bool) -> list[Kernel]:
    """In the order of the search. dQ's tile bounds the queries of those after it."""
    if kind.cache or not has_backward:
        return ["decode" if kind.cache else "forward"]
    kernels: list[Kernel] = ["forward", "dq", "dkv", "dv", "bias"]
    return [name for name in kernels if (name != "dv" or _is_wide(kind)) and (name != "bias" or name in kind.features)]


def shapes(kind: Kind, kernel: Kernel, tiles: TileSet, family: Family) -> list[TileSet]:
    """Those that do most work for each byte that they load, of the ones that may fit in registers."""
    starts = [tiles]
    if kernel == "dkv" and _is_wide(kind):  # one launch for both gradients, or one each
        joint: TileSet = {name: tile for name, tile in tiles.items() if name != "dv"}
        starts = [joint, joint | {"dv": tiles[kernel]}]
    found: list[TileSet] = []
    for start in starts:
        names: list[Kernel] = ["dkv", "dv"] if kernel == "dkv" and "dv" in start else [kernel]
        changed = (start | dict.fromkeys(names, tile) for tile in _shapes(kind, kernel, start, family))
        found += _allowed(kind, kernel, changed, family)[: _MOST_SHAPES // len(starts)]
    return found


def _shapes(kind: Kind, kernel: Kernel, tiles: TileSet, family: Family) -> list[Tile]:
    now, owns_keys, lanes = tiles[kernel], kernel in ("dkv", "dv"), family.lanes
    found = []
    for queries, keys, warps in itertools.product([now.queries] if kind.cache else _SIDES, _SIDES, (2, 4, 8)):
        own, walked = (keys, queries) if owns_keys else (queries, keys)
        values = own * _accumulated(kind, kernel, tiles) + queries * keys * _score_tiles(kernel)
        # A warp wants 16 rows of its own. Only a wide head is worth dividing by columns too.
        has_rows = own >= 16 * warps or (_is_wide(kind) and 8 * own >= walked * warps)
        if kind.cache or (has_rows and walked <= 128 and values <= _MOST_VALUES[owns_keys] * lanes * warps):
            found.append(Tile(queries, keys, warps, now.stages if kind.cache else min(now.stages, 2)))
    # The sum is the bytes loaded for each product. The matrix units of recent GPUs need four warps.
    return sorted(found, key=lambda tile: (1 / tile.queries + 1 / tile.keys) * (2 if tile.warps == 2 else 1))


def pipelines(kind: Kind, kernel: Kernel, tiles: TileSet, family: Family, is_amd: bool) -> list[TileSet]:
    """The same shape with other numbers of stages, and with room for more programs."""
    now = tiles[kernel]
    depths = (2, 3, 5, 7) if "paged" in kind.features else (1, 2) if is_amd else (2, 3, 4)
    found = [Tile(*now[:3], stages) for stages in depths]
    if is_amd:
        found += [Tile(*now[:3], stages, waves=waves) for stages in depths[:2] for waves in (2, 3)]
    elif kernel != "decode":
        caps = (128,) if now.warps == 8 else (80, 128, 168)  # an SM has 64K registers
        own = now.keys if kernel in ("dkv", "dv") else now.queries
        held = own * _accumulated(kind, kernel, tiles) // (32 * now.warps) + 24  # with fewer, ptxas fails
        found += [Tile(*now[:3], stages, cap) for stages in (2, 3) for cap in caps if cap > held]
    return _allowed(kind, kernel, (tiles | {kernel: tile} for tile in found), family)


def _allowed(kind: Kind, kernel: Kernel, found: Iterable[TileSet], family: Family) -> list[TileSet]:
    return [each for each in found if not flaw_of(kind, each) and _may_fit(kind, kernel, each[kernel], family)]


def _may_fit(kind: Kind, kernel: Kernel, tile: Tile, family: Family) -> bool:
    """Spares the builds that are sure to need too much shared memory. The compiler has the last word on the rest."""
    walked = tile.queries if kernel in ("dkv", "dv") else tile.keys
    dim, dim_v = padded(kind.dim), padded(kind.dim_v)
    buffers = tile.stages // 2 if "paged" in kind.features else tile.stages - 1
    return walked * max(dim, buffers * (dim + dim_v)) * kind.bits // 8 <= family.shared_kib * 1024


def _accumulated(kind: Kind, kernel: Kernel, tiles: TileSet) -> int:
    """The columns of the kernel's results."""
    dim, dim_v = padded(kind.dim), padded(kind.dim_v)
    return {"dq": dim, "dkv": dim if "dv" in tiles else dim + dim_v, "bias": 0}.get(kernel, dim_v)


def _score_tiles(kernel: Kernel) -> int:
    return {"dq": 2, "dkv": 2, "bias": 4}.get(kernel, 1)


def _is_wide(kind: Kind) -> bool:
    return max(kind.dim, kind.dim_v) > 128
