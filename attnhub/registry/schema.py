"""The shape of the data files in configs/."""

from fnmatch import fnmatchcase
from typing import Literal, Self

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from attnhub.call.inputs import CallKind
from attnhub.registry.vocabulary import DType, Feature, Pass, Size, Tolerance, Trait


class Data(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


def matches(architecture: str, patterns: tuple[str, ...]) -> bool:
    """Patterns are shell globs, such as "sm_8?" or "gfx*"."""
    return any(fnmatchcase(architecture, pattern) for pattern in patterns)


class Gpu(Data):
    name: str
    vendor: Literal["nvidia", "amd", "other"]
    architecture: str  # "sm_90", "gfx942", or a torch device type such as "cpu"

    def __str__(self) -> str:
        return self.name if self.name.lower() == self.architecture else f"{self.name} ({self.architecture})"


class Range(Data):
    min: int | None = None
    max: int | None = None
    multiple_of: int = Field(1, ge=1)
    remainder: int = 0
    not_multiple_of: int | None = Field(None, ge=2)

    def __contains__(self, value: int) -> bool:
        return (
            (self.min is None or value >= self.min)
            and (self.max is None or value <= self.max)
            and value % self.multiple_of == self.remainder
            and (self.not_multiple_of is None or value % self.not_multiple_of != 0)
        )

    def may_divide(self, low: int, high: int) -> bool:
        """False only if the values from `low` to `high` are all inside, or all outside."""
        has_gaps = self.multiple_of > 1 or self.not_multiple_of is not None
        return low < high and (has_gaps or any(end is not None and low <= end <= high for end in (self.min, self.max)))

    def __str__(self) -> str:
        span = "any" if self.max is None else f"{self.min or 0} to {self.max}"
        return span if self.multiple_of == 1 else f"{span}, a multiple of {self.multiple_of}"


class Limit(Data):
    """Calls that a backend refuses although it declares their features: those that meet every condition given."""

    because: str
    passes: tuple[Pass, ...] = ("forward", "backward")
    architectures: tuple[str, ...] = ("*",)
    calls: tuple[CallKind, ...] = ()
    dtypes: tuple[DType, ...] = ()
    has: tuple[Trait, ...] = ()
    lacks: tuple[Trait, ...] = ()
    sizes: dict[Size, Range] = {}
    unless_forced: bool = False  # the result would be costly, or wrong only on extreme values

    @property
    def refuses_everything(self) -> bool:
        conditions = self.calls, self.dtypes, self.has, self.lacks, self.sizes, self.unless_forced
        return "forward" in self.passes and "backward" in self.passes and not any(conditions)


class SharedLimit(Limit):
    backends: tuple[str, ...]

    def affects(self, version: str | None) -> bool:
        return True


class Defect(SharedLimit):
    """A limit that a third party's bug imposes."""

    versions: str = ""  # a PEP 440 range; empty when no fix is known
    source: str

    @field_validator("versions")
    @classmethod
    def _is_a_range(cls, versions: str) -> str:
        SpecifierSet(versions)
        return versions

    def affects(self, version: str | None) -> bool:
        """An unknown version is taken for the current release, and an unreadable one for an affected one."""
        if not self.versions or version is None:
            return not self.versions
        try:
            return SpecifierSet(self.versions).contains(Version(version).public, prereleases=True)
        except InvalidVersion:
            return True


class Evidence(Data):
    run: tuple[str, ...] = ()
    compiled: tuple[str, ...] = ()
    except_versions: tuple[str, ...] = ()  # patterns for the builds that neither holds for

    def on(self, architecture: str, version: str | None = None) -> Literal["run", "compiled", "declared"]:
        if version and matches(version, self.except_versions):
            return "declared"
        if matches(architecture, self.run):
            return "run"
        return "compiled" if matches(architecture, self.compiled) else "declared"


class BackendSpec(Data):
    """One backend's capability file. docs/plugins.md describes each field."""

    name: str = Field(pattern=r"^[a-z][a-z0-9]*(-[a-z0-9]+)*$")
    summary: str
    adapter: str = Field(pattern=r"^[\w.]+:\w+$")
    install: str = ""
    distribution: str | None = None
    aliases: tuple[str, ...] = ()
    architectures: tuple[str, ...]
    evidence: Evidence = Evidence()
    calls: tuple[CallKind, ...]
    dtypes: tuple[DType, ...]
    head_dim: Range
    latent_dims: tuple[int, int] | None = None  # the widest keys and values of a latent cache, in place of its maximum
    features: tuple[Feature, ...] = ()
    tolerates: tuple[Tolerance, ...] = ()
    reads_neighbours: bool = False
    backward: bool = True
    int8: bool = False
    dropout: Literal["seeded", "exact", "8-bit", "sixteenths"] | None = None
    limits: tuple[Limit, ...] = ()
    outranks: tuple[str, ...] = ()
    plan_ms: float = Field(0.0, ge=0)
    copies_strided: bool = False
    skips_tiles: bool = False
    new_shape_us: float = Field(0.0, ge=0)
    interpretable: bool = False
    fallback: bool = False

    @model_validator(mode="after")
    def _says_how_it_drops(self) -> Self:
        if ("dropout" in self.features) != (self.dropout is not None):
            raise ValueError("the field dropout and the feature dropout go together")
        return self


class Order(Data):
    """The default ranking, best first, for calls that meet the conditions."""

    architectures: tuple[str, ...]
    calls: tuple[CallKind, ...] = ()
    backends: tuple[str, ...]
