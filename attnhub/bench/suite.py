"""The workloads of `attnhub bench`, which may name a mask or score function, or mix a chunk into a decoding step."""

import itertools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import PositiveInt, model_validator

from attnhub.registry.workloads import Call, Workload

MaskName = Literal[
    "documents", "prefix", "images", "streaming", "neighbourhood", "video_tiles", "block_diffusion", "chosen_blocks"
]
ScoreName = Literal["relative_table", "temperature"]


class BenchWorkload(Workload):
    """Its call holds the mask function unprepared, since each contender prepares it in its own way."""

    GPU_FILES: ClassVar[tuple[str, ...]] = (*Workload.GPU_FILES, "workloads-masks.toml", "workloads-serving.toml")

    mask_mod: MaskName | None = None
    score_mod: ScoreName | None = None
    chunk: tuple[PositiveInt, PositiveInt] | None = None  # the queries and the keys of one more sequence

    @model_validator(mode="after")
    def _has_a_square_for_its_mask(self) -> Self:
        if self.mask_mod and (self.lengths or self.cache or self.seq_k or self.mask):
            raise ValueError("mask_mod does not go with lengths, cache, seq_k or mask")
        return self

    @model_validator(mode="after")
    def _has_a_cache_for_its_chunk(self) -> Self:
        if self.chunk and (not self.cache or self.chunk[0] > self.chunk[1]):
            raise ValueError("chunk goes with cache, and is [queries, keys] with no more queries than keys")
        return self

    def _make(self, device: torch.device) -> Call:
        call, heads = self._mixed(*self.chunk, device) if self.chunk else super()._make(device), self.heads[0]
        if self.mask_mod:
            call.keywords["mask"] = mask_function(self.mask_mod, call.q.shape[1], heads, device)
        if self.score_mod:
            call.keywords["score_mod"] = _score_function(self.score_mod, heads, device)
        return call

    def _mixed(self, queries: int, keys: int, device: torch.device) -> Call:
        assert self.cache
        roomy = self.model_copy(update={"batch": self.batch + 1, "cache": max(self.cache, keys)})
        call, counts = Workload._make(roomy, device), [self.seq or 1] * self.batch + [queries]
        lengths = self._cache_keywords(self.cache, device)["cache_lengths"]
        call.keywords["cache_lengths"] = torch.cat([lengths, lengths.new_tensor([keys])])
        call.keywords["cu_seqlens_q"] = lengths.new_tensor([0, *itertools.accumulate(counts)])
        call.keywords["max_seqlen_q"] = max(counts)
        q = torch.randn(sum(counts), *call.q.shape[2:], generator=torch.Generator().manual_seed(1))
        return call._replace(q=q.to(call.q))


def mask_function(name: MaskName, seq: int, heads: int, device: torch.device) -> Callable[..., Any]:
    tokens = torch.arange(seq, device=device)
    if name == "documents":  # ten causal ones, with these percentages of the row
        ends = torch.tensor([19, 3, 11, 1, 7, 23, 2, 13, 5, 16], device=device).cumsum(0) * seq // 100
        ids = (tokens[:, None] >= ends).sum(1)
        return lambda b, h, i, j: (ids[i] == ids[j]) & (j <= i)
    if name == "prefix":
        return lambda b, h, i, j: (j < seq // 4) | (j <= i)
    if name == "images":  # of 256 tokens, each of which sees itself whole, in causal text
        image = torch.where((tokens + 700) % 1000 < 256, (tokens + 700) // 1000, -1)
        return lambda b, h, i, j: (j <= i) | ((image[i] >= 0) & (image[i] == image[j]))
    if name == "streaming":
        return lambda b, h, i, j: (j <= i) & ((j < 4) | (i - j < 1024))
    if name == "neighbourhood":  # 13 x 13, on a square image in row order
        side = math.isqrt(seq)
        return lambda b, h, i, j: ((i // side - j // side).abs() <= 6) & ((i % side - j % side).abs() <= 6)
    if name == "video_tiles":
        return _sees_neighbouring_tile
    if name == "block_diffusion":
        return _block_diffusion(max(seq // 2, 1))
    count = -(-seq // 128)  # each head picks a tenth of these squares, and the diagonal
    chosen = torch.rand(heads, count, count, generator=torch.Generator().manual_seed(0)) < 0.1
    chosen = (chosen | torch.eye(count, dtype=torch.bool)).to(device)
    return lambda b, h, i, j: chosen[h, i // 128, j // 128]


def _sees_neighbouring_tile(b: Any, h: Any, i: Any, j: Any) -> Any:
    """Tiles of 128 tokens lie on a (time, 8, 6) grid, and each sees the 3 x 3 x 3 round it."""
    s, t = i // 128, j // 128
    return ((s // 48 - t // 48).abs() <= 1) & ((s // 6 % 8 - t // 6 % 8).abs() <= 1) & ((s % 6 - t % 6).abs() <= 1)


def _block_diffusion(half: int) -> Callable[..., Any]:
    """A noisy copy and then a clean one, in blocks of 32. Noise sees its own block, and the clean ones before it."""

    def keeps(b: Any, h: Any, i: Any, j: Any) -> Any:
        own, other = i % half // 32, j % half // 32
        from_noise = ((j < half) & (own == other)) | ((j >= half) & (other < own))
        return torch.where(i < half, from_noise, (j >= half) & (other <= own))

    return keeps


def _score_function(name: ScoreName, heads: int, device: torch.device) -> Callable[..., Any]:
    if name == "temperature":
        return lambda score, b, h, i, j: score * (1 + 0.1 * torch.log(1 + i / 512))
    table = torch.randn(heads, 257, generator=torch.Generator().manual_seed(0)).to(device)
    return lambda score, b, h, i, j: score + table[h, (j - i).clamp(-128, 128) + 128]
