"""Tile shapes by GPU family, from configs/tiles.toml."""

import functools
from typing import Literal, NamedTuple

import torch

from attnhub.plugin import Problem
from attnhub.registry import files
from attnhub.registry.schema import Data, matches

Trait = Literal["float32", "dense_scores", "dropout", "modified", "short"]

_SHORT = 512  # with fewer keys than this in a row, a kernel's start and end outweigh its loop


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class Tiles(Data):
    dim: int
    when: frozenset[Trait] = frozenset()
    forward: Tile
    dq: Tile
    dkv: Tile
    bias: Tile
    decode: Tile
    columns: int = 512  # a wider output is shared among programs, each of which computes the scores


class Family(Data):
    architectures: tuple[str, ...]
    float32: Literal["ieee", "tf32x3", "bf16x6"]  # how to multiply float32 at float32 accuracy
    tf32: bool = False
    fast_tanh: bool = False
    tiles: tuple[Tiles, ...]

    def tiles_for(self, problem: Problem) -> Tiles:
        keys = problem.seq_k if problem.left is None or problem.right is None else problem.left + problem.right
        traits = {
            "float32": problem.dtype == torch.float32,
            "dense_scores": problem.bias_shape or problem.mask_shape,
            "dropout": problem.dropout_p,
            "modified": problem.alibi or problem.softcap,
            "short": keys < _SHORT,
        }
        dim = max(problem.dim, problem.dim_v)
        return next(row for row in self.tiles if dim <= row.dim and all(traits[trait] for trait in row.when))


@functools.cache
def families() -> dict[str, Family]:
    return files.load(files.shipped("tiles.toml"), dict[str, Family])


def family_of(architecture: str) -> Family:
    return next(family for family in families().values() if matches(architecture, family.architectures))
