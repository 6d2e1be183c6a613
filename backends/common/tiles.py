"""Tile shapes by GPU family, from configs/tiles.toml."""

import functools
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple, Self

import torch
from pydantic import AfterValidator, model_validator

from attnhub.plugin import Problem
from attnhub.registry import files
from attnhub.registry.schema import Data, matches

Trait = Literal["float32", "dense_scores", "dropout", "short"]

_SHORT = 512  # with fewer keys or queries than this to walk, a kernel's start and end outweigh its loop
_WIDEST = 512  # latent keys may be wider, but then a tile holds no values beside them
FEW_KEYS, FEW_QUERIES = 1, 2


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int = 0  # on NVIDIA, a cap that lets more programs share an SM
    waves: int = 0  # on AMD, `waves_per_eu`, which does the same. With 0, either is left to the compiler

    def for_pages(self) -> "Tile":
        """Looking up a page takes a stage of its own, so the same loads in flight need twice the stages."""
        return self._replace(stages=2 * self.stages - 1)

    def __str__(self) -> str:
        return str(list(self[: 6 if self.waves else 5 if self.registers else 4]))


def _check(tile: Tile) -> Tile:
    if not {tile.queries, tile.keys} <= {16, 32, 64, 128, 256}:
        raise ValueError(f"{tile}: queries and keys must be powers of two from 16 to 256")
    if tile.warps not in (1, 2, 4, 8, 16) or not 1 <= tile.stages <= 16:
        raise ValueError(f"{tile}: warps must be a power of two up to 16, and stages from 1 to 16")
    if not (tile.registers == 0 or 32 <= tile.registers <= 255) or not 0 <= tile.waves <= 16:
        raise ValueError(f"{tile}: registers must be 0 or from 32 to 255, and waves from 0 to 16")
    return tile


CheckedTile = Annotated[Tile, AfterValidator(_check)]


def backward_flaw(dq: Tile, others: Iterable[Tile | None]) -> str | None:
    if any(tile and tile.queries > dq.queries for tile in others):
        return "no backward tile may have more queries than dq's, which pads the statistics that it reads"
    return None


class Tiles(Data):
    dim: int
    when: frozenset[Trait] = frozenset()
    forward: Tile
    dq: Tile
    dkv: Tile
    dv: Tile | None = None  # where registers cannot hold both gradients, dV has a launch of its own
    bias: Tile
    decode: Tile
    paged: Tile | None = None  # for decoding from pages, with as many queries as `decode`
    paged_few: Tile | None = None  # the same for a few sequences, with room for only one program an SM
    fp8: Tile | None = None  # in place of `decode` for an FP8 cache
    drafts: Tile | None = None  # for a few queries a sequence, too many for `decode`
    latent: tuple[Tile, ...] = ()  # for a latent cache and more heads than `decode` holds, from the fewest queries up
    paged_prefill: Tile | None = None
    columns: int = 512  # a wider output is shared among programs, each of which computes the scores

    def __hash__(self) -> int:
        return id(self)  # hashing every tile would take longer than a launch

    def for_decoding(self, is_paged: bool, is_fp8: bool) -> Tile:
        if is_fp8 and self.fp8:
            return self.fp8.for_pages() if is_paged else self.fp8
        return (self.paged or self.decode.for_pages()) if is_paged else self.decode

    @model_validator(mode="after")
    def _dq_has_the_most_queries(self) -> Self:
        if flaw := backward_flaw(self.dq, (self.dkv, self.dv, self.bias)):
            raise ValueError(flaw)
        return self


class Family(Data):
    architectures: tuple[str, ...]
    shared_kib: int  # what one program may have on each of them
    float32: Literal["ieee", "tf32x3"]  # how to multiply float32 at float32 accuracy
    fast_tanh: bool = False
    lanes: int = 32  # the threads of a warp
    tiles: tuple[Tiles, ...]

    def __hash__(self) -> int:
        return id(self)  # hashing every row would take longer than a launch

    def fits_in(self, other: "Family") -> bool:
        """Whether these tiles can run on the GPUs of the other family."""
        return self.shared_kib <= other.shared_kib and self.float32 == other.float32

    def row_for(self, problem: Problem, short: bool) -> Tiles:
        """The first row that admits the problem. Whether it is `short` is all that depends on its sizes."""
        dim, traits = min(max(problem.dim, problem.dim_v), _WIDEST), {
            "float32": problem.dtype == torch.float32, "dense_scores": bool(problem.bias_shape or problem.mask_shape),
            "dropout": problem.dropout_p > 0, "short": short,
        }  # fmt: skip
        return next(row for row in self.tiles if dim <= row.dim and all(traits[trait] for trait in row.when))

    def tiles_for(self, problem: Problem) -> Tiles:
        return self.row_for(problem, short=bool(shortness(problem) & FEW_KEYS))


def shortness(problem: Problem) -> int:
    """Which walks are short: FEW_KEYS, FEW_QUERIES, their sum or 0."""
    if problem.left is None or problem.right is None:
        return (1 if problem.seq_k < _SHORT else 0) + (2 if problem.seq_q < _SHORT else 0)
    return 3 if problem.left + problem.right < _SHORT else 0


@functools.cache
def families() -> dict[str, Family]:
    written = files.load(files.shipped("tiles.toml"), dict[str, dict[str, Any]])
    return files.validate({name: _in_full(name, written) for name in written}, dict[str, Family], "tiles.toml")


def _in_full(name: str, written: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """A family's fields, with those of the one that it is `like`."""
    own = dict(written[name])
    if "like" not in own:
        return own
    base = _in_full(own.pop("like"), written)
    rows = {(frozenset(row.get("when", ())), row["dim"]): row for row in base["tiles"]}
    for row in own["tiles"]:
        key = frozenset(row.get("when", ())), row["dim"]
        rows[key] = rows[key] | row
    return base | own | {"tiles": list(rows.values())}


@functools.cache
def family_of(architecture: str) -> Family:
    return next(family for family in families().values() if matches(architecture, family.architectures))
