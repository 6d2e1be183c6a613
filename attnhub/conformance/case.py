"""A description of one call, and seeded inputs for it. Whatever must not be read holds NaN or nonsense."""

import itertools
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from attnhub.api.masks import block_mask
from attnhub.call.inputs import CallKind
from attnhub.conformance import extremes, patterns
from attnhub.conformance.oracle import visibility


@dataclass(frozen=True)
class Case:
    call: CallKind = "dense"
    queries: tuple[int, ...] = (150, 150)  # per sequence; all equal in a dense call
    keys: tuple[int, ...] | None = None  # the same as the queries by default. For a cache, what it holds beforehand
    heads: int = 2
    kv_heads: int | None = None
    dim: int = 64
    dim_v: int | None = None
    dtype: torch.dtype = torch.bfloat16
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    scale: float | None = None
    dropout_p: float = 0.0
    softcap: float | None = None
    alibi: Literal["h", "bh"] | None = None
    sinks: bool = False
    bias: str | None = None  # the axes that it has, of "bhqk"
    bias_dtype: torch.dtype | None = None
    learned: bool = True  # whether bias, sinks and the tensors of the score function get gradients
    mask: str | None = None
    block_mask: patterns.MaskName | None = None
    score_mod: patterns.ScoreName | None = None
    key_range: bool = False
    deterministic: bool = False
    return_lse: bool | Literal["detached"] = "detached"
    grad: bool = True
    strides: Literal["plain", "bhsd", "sliced", "expanded", "odd"] = "plain"
    shift: float = 0.0  # added to every score, through one channel of q and k
    extreme: extremes.Name | None = None
    lead: int = 0  # tokens before the first offset
    tail: int = 0  # tokens past the last offset
    page_size: int | None = None
    append: bool = False
    rotary: Literal["halves", "interleaved"] | None = None
    cache_starts: bool = False
    packed_queries: bool = False
    cache_dtype: torch.dtype | None = None  # FP8, with scales
    latent: bool = False
    tree: bool = False
    batch_invariant: bool = False
    allow_int8: bool = False
    finite_cache: bool = False
    finite_padding: bool = False
    seed: int = 0


class Inputs:
    """`q`, `k`, `v` and `keywords` for a case."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device, self._generator = case, device, torch.Generator().manual_seed(case.seed)
        self.batch, self.key_counts = len(case.queries), case.queries if case.keys is None else case.keys
        self._kv_heads = case.heads if case.kv_heads is None else case.kv_heads
        self._dim_v = case.dim if case.dim_v is None else case.dim_v
        self.keywords: dict[str, Any] = {
            "causal": case.causal, "window": case.window, "scale": case.scale, "softcap": case.softcap,
            "return_lse": case.return_lse, "batch_invariant": case.batch_invariant,
        }  # fmt: skip
        if case.alibi:
            shape = (case.heads,) if case.alibi == "h" else (self.batch, case.heads)
            self.keywords["alibi_slopes"] = self.random(*shape, dtype=torch.float32).abs() / 8
        if case.sinks:
            self.keywords["sinks"] = (2 + 2 * self.random(case.heads)).to(
                torch.promote_types(case.dtype, torch.float32)
            )
        if case.call == "cache":
            self._make_cache()
        else:
            self._make_operands()
        self.captured: dict[str, Tensor] = {}  # the tensors of the score function
        if case.score_mod:
            self.captured = patterns.score_tensors(case.score_mod, self.batch, case.heads, self._floats)
            self.keywords["score_mod"] = patterns.score_function(case.score_mod, **self.captured)
        if case.block_mask:
            scores = self.batch, case.heads, max(case.queries, default=0), max(self.key_counts, default=0)
            self.mask_function = patterns.mask_function(case.block_mask, scores, self._floats)
            self.keywords["mask"] = block_mask(self.mask_function, scores, device=device)

    def dense_mask(self) -> Tensor:
        """The block mask, as its function gives it to plain torch."""
        shape = self.keywords["mask"].shape
        h, i, j = torch.meshgrid([torch.arange(size, device=self.device) for size in shape[1:]], indexing="ij")
        mask = torch.empty(shape, dtype=torch.bool, device=self.device)
        for b in range(self.batch):
            mask[b] = self.mask_function(b, h, i, j)
        return mask

    def _floats(self, *shape: int) -> Tensor:
        return self.random(*shape, dtype=torch.promote_types(self.case.dtype, torch.float32))

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device, dtype or self.case.dtype)

    def strided(self, x: Tensor) -> Tensor:
        """A tensor of x's shape in the case's memory layout."""
        kind = self.case.strides
        if kind == "expanded":
            return x[..., :1, :].expand(x.shape)
        if kind in ("plain", "bhsd"):
            return x
        *outer, width = x.shape
        if kind == "sliced":
            return x.new_full((*outer, 3, width), torch.nan)[..., 1, :].copy_(x)
        return x.new_full((*outer, 2 * width + 1), torch.nan)[..., 1::2].copy_(x)

    def _integers(self, values: Any) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=self.device)

    def _offsets(self, lengths: tuple[int, ...]) -> Tensor:
        return self._integers(itertools.accumulate(lengths, initial=self.case.lead))

    def _tokens(self, lengths: tuple[int, ...], heads: int, dim: int, packed: bool) -> Tensor:
        if not packed:
            return self.random(self.batch, max(lengths, default=0), heads, dim)
        lead, end = self.case.lead, self.case.lead + sum(lengths)
        x = self.random(end + self.case.tail, heads, dim)
        if not (self.case.finite_padding or self.case.finite_cache):
            x[:lead], x[end:] = torch.inf, torch.nan
        return x

    def _first_seen(self, queries: int, keys: int) -> int:
        left = self.case.window[0] if self.case.window else None
        return 0 if left is None or left < 0 else max(keys - queries - left, 0)

    def _make_operands(self) -> None:
        case, keys, packed = self.case, self.key_counts, self.case.call == "packed"
        q = self._tokens(case.queries, case.heads, case.dim, packed)
        k, v = (self._tokens(keys, self._kv_heads, dim, packed) for dim in (case.dim, self._dim_v))
        if case.shift:
            size = abs(case.shift / (case.scale or case.dim**-0.5)) ** 0.5
            q[..., 0], k[..., 0] = size, size if case.shift > 0 else -size
        if case.extreme:
            extremes.apply(case.extreme, q, k, v)
        if case.allow_int8:
            self.keywords["allow_int8"] = True
        self.keywords |= {"dropout_p": case.dropout_p, "deterministic": case.deterministic}
        self.keywords["finite_padding"] = case.finite_padding
        if packed:
            offsets = self._offsets(case.queries)
            self.keywords |= {
                "cu_seqlens_q": offsets, "cu_seqlens_k": offsets if case.keys is None else self._offsets(keys),
                "max_seqlen_q": max(case.queries, default=0), "max_seqlen_k": max(keys, default=0),
            }  # fmt: skip
        else:
            self._add_score_features(q.shape[1], k.shape[1])
        if not case.finite_padding:
            self._poison(k, v)
        self.q, self.k, self.v = map(self.strided, (q, k, v))
        if case.strides == "bhsd" and not packed:
            self.q, self.k, self.v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
            self.keywords["layout"] = "bhsd"

    def _poison(self, k: Tensor, v: Tensor) -> None:
        """Spoil the keys and values that the window, the key range or the mask hides from a whole sequence."""
        case, start = self.case, self.case.lead
        for sequence, (queries, keys) in enumerate(zip(case.queries, self.key_counts, strict=True)):
            rows = slice(start, start := start + keys) if case.call == "packed" else sequence
            k[rows][: self._first_seen(queries, keys)] = v[rows][: self._first_seen(queries, keys)] = torch.nan
            for name in self.keywords.keys() & {"key_range", "mask"}:
                is_seen = visibility(sequence, queries, keys, self.device, {name: self.keywords[name]}).any((0, 1))
                k[rows].masked_fill_(~is_seen[:, None, None], torch.inf)
                v[rows].masked_fill_(~is_seen[:, None, None], torch.nan)
        if (bias := self.keywords.get("bias")) is not None and self.batch:
            sizes = case.queries[0], self.key_counts[0]
            visible = torch.stack([visibility(at, *sizes, self.device, self.keywords) for at in range(self.batch)])
            bias.masked_fill_(visible.expand(-1, case.heads, -1, -1).sum_to_size(bias.shape) == 0, torch.nan)

    def _add_score_features(self, seq_q: int, seq_k: int) -> None:
        case, sizes = self.case, {"b": self.batch, "h": self.case.heads, "q": seq_q, "k": seq_k}

        def shape(axes: str) -> list[int]:
            return [size if axis in axes else 1 for axis, size in sizes.items()]

        if case.bias is not None:
            bias = self.keywords["bias"] = self.random(*shape(case.bias), dtype=case.bias_dtype)
            if "k" in case.bias:
                bias[..., 1::7] = -torch.inf
            if "q" in case.bias:
                bias[..., 3::11, :] = -torch.inf
        if case.mask is not None:
            mask = self.keywords["mask"] = self.random(*shape(case.mask), dtype=torch.float32) > -0.5
            if "q" in case.mask:
                mask[..., 2::9, :] = False
            if "k" in case.mask:
                mask[..., 4::13] = False
        if case.key_range:
            ranges = [(seq_k // 2, seq_k - 3), (0, seq_k // 3), (5, 5), (-4, seq_k + 9)]
            starts, ends = (self._integers(ranges[at % 4][side] for at in range(self.batch)) for side in (0, 1))
            self.keywords["key_range"] = starts, ends

    def _make_cache(self) -> None:
        case, held, packed = self.case, self.key_counts, self.case.packed_queries
        self.q = self._tokens(case.queries, case.heads, case.dim, packed)
        totals = [n + (new if case.append else 0) if n >= 0 else 0 for n, new in zip(held, case.queries, strict=True)]
        page_size = case.page_size or max(totals, default=0) + 11
        per_sequence = -(-(max(totals, default=0) + 1) // page_size)
        pages = self.batch * per_sequence + (2 if case.page_size else 0)
        order = torch.randperm(pages, generator=self._generator) if case.page_size else torch.arange(pages)
        table = order[: self.batch * per_sequence].view(self.batch, per_sequence)
        starts = [max(n, 0) // 3 if case.cache_starts else 0 for n in held]
        firsts = [
            min(max(start, self._first_seen(queries, total)), max(length, 0))
            for start, queries, total, length in zip(starts, case.queries, totals, held, strict=True)
        ]

        is_used = torch.zeros(pages, page_size, dtype=torch.bool)
        for sequence, (first, length) in enumerate(zip(firsts, held, strict=True)):
            positions = torch.arange(first, max(length, 0))
            is_used[table[sequence, positions // page_size], positions % page_size] = True
        unused = 1000.0 if case.finite_cache else torch.nan
        is_unused = ~is_used.to(self.device)[..., None, None]
        self.k, self.v = (
            self.random(pages, page_size, self._kv_heads, dim).masked_fill_(is_unused, unused)
            for dim in (case.dim, self._dim_v)
        )
        self.k, self.v = (self.strided(x.to(case.cache_dtype or case.dtype)) for x in (self.k, self.v))
        if case.latent:
            self.v = self.k[..., : self._dim_v]
        if case.cache_dtype:
            for name, shape in ("k_scale", (self._kv_heads,)), ("v_scale", (self.batch, 1)):
                self.keywords[name] = 0.3 + self.random(*shape, dtype=torch.float32).abs()
        if case.tree:
            self.keywords["tree_mask"] = self.random(self.batch, case.queries[0], case.queries[0]) > 0

        self.keywords |= {"cache_lengths": self._integers(held), "finite_cache": case.finite_cache}
        if case.page_size:
            ends = torch.arange(1, per_sequence + 1) * page_size
            is_unassigned = (ends - page_size >= torch.tensor(totals)[:, None]) | (
                ends <= torch.tensor(firsts)[:, None]
            )
            self.keywords["page_table"] = table.masked_fill(is_unassigned, -(2**30)).to(self.device, torch.int32)
        if case.cache_starts:
            self.keywords["cache_starts"] = self._integers(starts)
        if packed:
            self.keywords |= {"cu_seqlens_q": self._offsets(case.queries), "max_seqlen_q": max(case.queries, default=0)}
        if case.append:
            self.keywords["k_new"] = self._tokens(case.queries, self._kv_heads, case.dim, packed)
            self.keywords["v_new"] = self._tokens(case.queries, self._kv_heads, self._dim_v, packed)
        if case.rotary:
            angles = 3 * self.random(per_sequence * page_size, case.dim // 4, dtype=torch.float32)
            self.keywords |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
            self.keywords["rotary_interleaved"] = case.rotary == "interleaved"
