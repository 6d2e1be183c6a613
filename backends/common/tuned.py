"""The file of tiles that `attnhub tune` writes, and finding the one that applies to this machine."""

import os
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

import triton
from pydantic import AfterValidator, Field, field_validator, model_validator

import attnhub
from attnhub.call.errors import RoutesWarning, suggest, warn
from attnhub.plugin import Problem
from attnhub.registry import files, versioned
from attnhub.registry.schema import Data, Gpu
from attnhub.registry.vocabulary import CACHE_FEATURES, GRADIENT_FEATURES, Feature, features_of
from attnhub.registry.workloads import Workload

from .tiles import CheckedTile, Family, Tile, backward_flaw, families, family_of, shortness

Kernel = Literal["forward", "dq", "dkv", "dv", "bias", "decode"]
Short = Literal["neither", "keys", "queries", "both"]  # in the order of `shortness`
TileSet = dict[Kernel, Tile]

_OWN_LOOP = {"paged", "fp8_cache", "latent_cache", "tree_mask"}
# These leave a kernel's loop as it is, or are covered by the checks of every winner. Any other makes a kind of its own.
_SHARED = {"gqa", "value_dim", "deterministic"} | GRADIENT_FEATURES | CACHE_FEATURES - _OWN_LOOP
_WGMMA_ROWS = 64


class Stale(ValueError):
    """The file is this GPU's, but from other versions."""


class Kind(Data):
    """The calls that take a tuned tile. It was checked on such calls only, so no other gets it."""

    cache: bool = False
    bits: Literal[16, 32]
    dim: int = Field(gt=0)
    dim_v: int = Field(gt=0)
    features: Annotated[tuple[Feature, ...], AfterValidator(lambda names: tuple(sorted(names)))] = ()
    short: Short = "neither"

    def at_every_length(self) -> list["Kind"]:
        """This kind for each `shortness`."""
        return [self.model_copy(update={"short": short}) for short in get_args(Short)]

    def __str__(self) -> str:
        dims = f"D{self.dim}" if self.dim == self.dim_v else f"D{self.dim}/{self.dim_v}"
        usual = "queries" if self.cache else "neither"
        short = {usual: [], "both": ["short"]}.get(self.short, [f"few {self.short}"])
        return ", ".join([f"{self.bits}-bit {dims}", *["cache"] * self.cache, *self.features, *short])


def kind_of(problem: Problem) -> Kind:
    is_cache = problem.call == "cache"
    features = features_of(problem).keys() - _SHARED - ({"causal"} if is_cache else set())
    return Kind.model_construct(
        cache=is_cache, bits=32 if problem.dtype.itemsize == 4 else 16, dim=problem.dim, dim_v=problem.dim_v,
        features=tuple(sorted(features)), short=get_args(Short)[shortness(problem)],
    )  # fmt: skip


def flaw_of(kind: Kind, tiles: TileSet) -> str | None:
    """Why these tiles would give wrong results, if they would."""
    needed = {"decode"} if kind.cache else {"forward", "dq", "dkv", "bias"}
    if tiles.keys() - ({"dv"} if not kind.cache else set()) != needed:
        return f"give tiles for {', '.join(sorted(needed))}"
    if not kind.cache and (flaw := backward_flaw(tiles["dq"], (tiles["dkv"], tiles.get("dv"), tiles["bias"]))):
        return flaw
    is_wide_float32 = kind.bits == 32 and max(kind.dim, kind.dim_v) > 128
    if is_wide_float32 and any(max(tile.queries, tile.keys) >= _WGMMA_ROWS for tile in tiles.values()):
        return f"above head dim 128, Triton miscompiles float32 tiles of {_WGMMA_ROWS} queries or keys"
    return None


class Entry(Data):
    kind: Kind
    tiles: dict[Kernel, CheckedTile]
    # The rest is the record of the search, which no call reads.
    calls: tuple[Workload, ...] = ()  # those that were timed
    searched: tuple[Kernel, ...] = ()  # to the end
    speedups: dict[Kernel, float] = Field(default={})  # of the whole pass, from each kernel's new tile
    faults: tuple[str, ...] = ()  # the candidates that were wrong, crashed or hung

    @model_validator(mode="after")
    def _is_safe(self) -> Self:
        if flaw := flaw_of(self.kind, self.tiles):
            raise ValueError(flaw)
        return self


class TileTable(Data):
    format: int = 1
    gpu: Gpu
    versions: dict[str, str]
    family: str | None = None  # whose tiles all other calls take, if not this GPU's own
    entries: list[Entry]

    @field_validator("entries")
    @classmethod
    def _has_each_kind_once(cls, entries: list[Entry]) -> list[Entry]:
        seen: dict[Kind, int] = {}
        for at, entry in enumerate(entries):
            if seen.setdefault(entry.kind, at) != at:
                raise ValueError(f"entries {seen[entry.kind]} and {at} are both for {entry.kind}")
        return entries


def versions() -> dict[str, str]:
    """Another compiler, or other kernels, make binaries that nobody has checked."""
    return {"attnhub": attnhub.__version__, "triton": triton.__version__}


def own_path(gpu: Gpu) -> Path:
    return versioned.own_path(os.environ.get("ATTNHUB_TILES", ""), "tiles", gpu)


def starting_family(name: str | None, architecture: str) -> Family:
    """Raises ValueError if that family's tiles cannot run on the architecture."""
    own = family_of(architecture)
    usable = {key: each for key, each in families().items() if each.fits_in(own)}
    if name is not None and name not in usable:
        raise ValueError(f"{name!r} is no family of tiles for {architecture}.{suggest(name, usable)} Use one of: "
                         f"{', '.join(usable)}")  # fmt: skip
    return own if name is None else usable[name]


def load(file: Traversable, gpu: Gpu, architecture: str, is_shipped: bool = False) -> TileTable:
    """Raises ValueError unless the file applies to this machine."""
    table = versioned.load(file, TileTable)
    if table.gpu != gpu:
        raise ValueError(files.printable(f"{file}: tuned on {table.gpu}, but this is {gpu}"))
    for name, version in versions().items():
        if table.versions.get(name) != version and not (is_shipped and name == "attnhub"):
            found = table.versions.get(name, "absent")
            raise Stale(files.printable(f"{file}: stale, tuned with {name} {found}, not {version}"))
    try:
        starting_family(table.family, architecture)
    except ValueError as error:
        raise ValueError(f"{file}: family: {error}") from None
    return table


def shipped_table(gpu: Gpu, architecture: str) -> TileTable | None:
    file = files.shipped("tuned") / versioned.file_name("tiles", gpu)
    try:
        return load(file, gpu, architecture, is_shipped=True)
    except ValueError:  # there is none, or it is for another Triton
        return None


def tiles_for(gpu: Gpu, architecture: str, own: TileTable | None) -> tuple[Family, dict[Kind, TileSet]]:
    """The family, and the tuned tiles that override it: the user's own, and then those shipped for this GPU."""
    name = own.family if own else None
    tables = [None if name else shipped_table(gpu, architecture), own]
    tuned = {entry.kind: entry.tiles for table in tables if table for entry in table.entries}
    return starting_family(name, architecture), tuned


def own_table(gpu: Gpu, architecture: str) -> TileTable | None:
    path = own_path(gpu)
    if os.environ.get("ATTNHUB_TILES", "").strip() or os.path.exists(path):
        try:
            return load(path, gpu, architecture)
        except ValueError as error:
            warn(f"{error}. The shipped tiles apply instead; `attnhub tune --fresh` makes a new file", RoutesWarning)
    return None
