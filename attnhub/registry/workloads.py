"""The benchmark suite: its file format, and random inputs for each workload."""

import itertools
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar

import torch
from pydantic import BeforeValidator, Field, model_validator
from torch import Tensor

from attnhub.call.errors import suggest, summarize
from attnhub.registry import files
from attnhub.registry.schema import Data
from attnhub.registry.vocabulary import DType

_DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "fp64": "float64"}


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):  # pydantic would read `cache = true` as a capacity of 1
        raise ValueError(f"must be a number, but is {str(value).lower()}")
    return value


def _dtype_name(value: object) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    return _DTYPE_NAMES.get(name, name)


_Size = Annotated[int, Field(gt=0, lt=2**31), BeforeValidator(_not_a_switch)]
_Side = Annotated[int, Field(ge=-1, lt=2**31), BeforeValidator(_not_a_switch)]
_Cap = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_a_switch)]


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    keywords: dict[str, Any]


class Workload(Data):
    """One attention call. configs/workloads.toml explains the fields. A cache call is always causal."""

    GPU_FILES: ClassVar[tuple[str, ...]] = ("workloads.toml",)  # the shipped suite

    batch: _Size = 1
    seq: _Size | None = None
    seq_k: _Size | None = None
    lengths: Annotated[tuple[_Size, ...], Field(min_length=1)] | None = None
    cache: _Size | None = None
    heads: tuple[_Size, _Size]
    dim: _Size
    dim_v: _Size | None = None
    dtype: Annotated[DType, BeforeValidator(_dtype_name)] = "bfloat16"
    causal: bool = False
    window: tuple[_Side, _Side] | None = None
    dropout: float = Field(default=0.0, ge=0, lt=1)
    softcap: _Cap | None = None
    alibi: bool = False
    sinks: bool = False
    bias: bool = False
    mask: bool = False
    key_range: bool = False
    deterministic: bool = False
    page: _Size | None = None
    ragged: bool = False
    latent: bool = False
    fp8: bool = False
    batch_invariant: bool = False

    @model_validator(mode="after")
    def _is_one_call(self) -> Self:
        if (self.lengths is None) == (self.seq is None and self.cache is None):
            raise ValueError("give seq for a dense call, lengths for a packed one, or cache for a decoding step")
        if self.heads[0] % self.heads[1]:
            raise ValueError(f"the {self.heads[1]} key/value heads must divide the {self.heads[0]} query heads")
        if self.lengths and self.batch not in (1, len(self.lengths)):
            raise ValueError(f"batch is {self.batch}, but lengths has {len(self.lengths)} sequences")
        if self.latent and (self.dim_v or self.dim) >= self.dim:
            raise ValueError("latent needs a dim_v below dim: the values are the first channels of the keys")
        if self.cache:
            foreign = ["lengths", "seq_k", "dropout", "bias", "mask", "key_range", "deterministic"]
        else:
            foreign = ["page", "ragged", "latent", "fp8"]
            foreign += ["seq_k", "bias", "mask", "key_range"] if self.lengths else []
        if given := [name for name in foreign if getattr(self, name)]:
            raise ValueError(
                f"{given[0]} does not go with {'cache' if self.cache else 'lengths' if self.lengths else 'seq'}"
            )
        return self

    def make(self, device: torch.device) -> Call:
        """The same random inputs every time."""
        try:
            return self._make(device)
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, torch.AcceleratorError):
                raise
            given = ", ".join(f"{name} = {value}" for name, value in self.model_dump(exclude_defaults=True).items())
            raise ValueError(f"cannot make inputs for {given[:200]} ({summarize(error)})") from error

    def _make(self, device: torch.device) -> Call:
        generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=device, dtype=getattr(torch, self.dtype))

        (heads, kv_heads), seq_q = self.heads, self.seq or 1
        keywords: dict[str, Any] = {
            "causal": self.causal or bool(self.cache),
            "window": self.window,
            "softcap": self.softcap,
        }
        query_rows: tuple[int, ...] = (self.batch, seq_q)
        key_rows: tuple[int, ...] = (self.batch, self.cache or self.seq_k or seq_q)
        if self.cache:
            keywords |= self._cache_keywords(self.cache, device)
            key_rows = (keywords["page_table"].numel(), self.page) if self.page else key_rows
        else:
            keywords |= {"dropout_p": self.dropout, "deterministic": self.deterministic}
        if self.lengths:
            query_rows = key_rows = (sum(self.lengths),)
            offsets = torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32, device=device)
            keywords |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
            keywords |= {"max_seqlen_q": max(self.lengths), "max_seqlen_k": max(self.lengths)}
        if self.alibi:
            keywords["alibi_slopes"] = torch.exp2(-8 / heads * torch.arange(1, heads + 1, device=device))
        if self.sinks:
            keywords["sinks"] = random(heads).float()
        if self.bias:
            keywords["bias"] = random(1, heads, seq_q, key_rows[1])
        if self.mask:
            keywords["mask"] = random(self.batch, 1, seq_q, key_rows[1]) > -1
        if self.key_range:
            keywords["key_range"] = (
                None,
                torch.linspace(key_rows[1], key_rows[1] / 2, self.batch, device=device).int(),
            )
        q, k = random(*query_rows, heads, self.dim), random(*key_rows, kv_heads, self.dim)
        v = k if self.latent else random(*key_rows, kv_heads, self.dim_v or self.dim)
        if self.fp8:
            k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
            keywords["k_scale"] = keywords["v_scale"] = torch.full((), 0.75, dtype=torch.float32, device=device)
        if self.batch_invariant:
            keywords["batch_invariant"] = True
        return Call(q, k, k[..., : self.dim_v] if self.latent else v, keywords)

    def _cache_keywords(self, capacity: int, device: torch.device) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(0)
        lengths = torch.linspace(capacity, max(capacity // 16, 1) if self.ragged else capacity, self.batch).int()
        keywords = {"cache_lengths": lengths[torch.randperm(self.batch, generator=generator)].to(device)}
        if self.page:
            pages = torch.randperm(self.batch * -(-capacity // self.page), generator=generator)
            keywords["page_table"] = pages.view(self.batch, -1).to(device, torch.int32)
        return keywords | {"finite_cache": True}


_Kind = TypeVar("_Kind", bound=Workload)


def load_suite(
    file: Path | None,
    device: torch.device,
    names: list[str],
    kind: type[_Kind] = Workload,  # type: ignore[assignment]
) -> dict[str, _Kind]:
    """The named workloads of a file, or all of them. The default files depend on the device."""
    shipped = ("workloads-cpu.toml",) if device.type == "cpu" else kind.GPU_FILES
    sources, suite = [file] if file else [files.shipped(name) for name in shipped], dict[str, _Kind]()
    for source in sources:
        for name, workload in files.load(source, dict[str, kind]).items():  # type: ignore[valid-type]
            if suite.setdefault(name.strip(), workload) is not workload:
                raise ValueError(f"{source}: two workloads are named {name.strip()!r}")
    if not suite:
        raise ValueError(f"{sources[0]}: holds no workload")
    for name in names:
        if name not in suite:
            known = files.printable(", ".join(suite))
            raise ValueError(f"{file or 'the suite'} has no workload {name!r}.{suggest(name, suite)} It has: {known}")
    return {name: suite[name] for name in names} or suite
