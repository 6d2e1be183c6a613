"""Tile shapes by GPU family, from configs/tiles.toml."""

import functools
from typing import Literal, NamedTuple, Self

import torch
from pydantic import model_validator

from attnhub.plugin import Problem
from attnhub.registry import files
from attnhub.registry.schema import Data, matches

Trait = Literal["float32", "dense_scores", "dropout", "short"]

_SHORT = 512  # with fewer keys or queries than this to walk, a kernel's start and end outweigh its loop


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # a cap that lets more programs share an SM; NVIDIA only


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
    columns: int = 512  # a wider output is shared among programs, each of which computes the scores

    def for_pages(self) -> Tile:
        """Looking up a page takes a stage of its own, so the same loads in flight need twice the stages."""
        return self.paged or self.decode._replace(stages=2 * self.decode.stages - 1)

    @model_validator(mode="after")
    def _dq_has_the_most_queries(self) -> Self:
        if any(tile and tile.queries > self.dq.queries for tile in (self.dkv, self.dv, self.bias)):
            raise ValueError(
                "no backward tile may have more queries than dq's, which pads the statistics that it reads"
            )
        return self


class Family(Data):
    architectures: tuple[str, ...]
    float32: Literal["ieee", "tf32x3"]  # how to multiply float32 at float32 accuracy
    fast_tanh: bool = False
    tiles: tuple[Tiles, ...]

    def __hash__(self) -> int:
        return id(self)  # hashing every row would take longer than a launch

    def row_for(self, problem: Problem, short: bool) -> Tiles:
        """The first row that admits the problem. Whether it is `short` is all that depends on its sizes."""
        dim, traits = max(problem.dim, problem.dim_v), {
            "float32": problem.dtype == torch.float32, "dense_scores": bool(problem.bias_shape or problem.mask_shape),
            "dropout": problem.dropout_p > 0, "short": short,
        }  # fmt: skip
        return next(row for row in self.tiles if dim <= row.dim and all(traits[trait] for trait in row.when))

    def tiles_for(self, problem: Problem) -> Tiles:
        return self.row_for(problem, is_short(problem))


def is_short(problem: Problem, walks_queries: bool = False) -> bool:
    if problem.left is None or problem.right is None:
        return (problem.seq_q if walks_queries else problem.seq_k) < _SHORT
    return problem.left + problem.right < _SHORT


@functools.cache
def families() -> dict[str, Family]:
    return files.load(files.shipped("tiles.toml"), dict[str, Family])


@functools.cache
def family_of(architecture: str) -> Family:
    return next(family for family in families().values() if matches(architecture, family.architectures))
