"""The description of a call that routing sees: frozen, hashable and free of tensors."""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from attnhub.call.inputs import CacheTensors, Options, Tensors

CallKind = Literal["dense", "packed", "cache"]

# Kernels multiply and divide by the scale and the softcap in float32, which has room for factors of this size.
_TINY, _HUGE = 1e-18, 1e18


class Problem(NamedTuple):
    """Sizes, features and needed gradients of one call.

    In packed and cache calls `seq_q` and `seq_k` are upper bounds. Query i stands at key position p = i + Sk - Sq
    and sees keys from p - left to p + right. A side that hides nothing is None, so causal is `right == 0`.
    """

    call: CallKind
    dtype: torch.dtype
    batch: int
    seq_q: int
    seq_k: int
    heads: int
    kv_heads: int
    dim: int
    dim_v: int
    tokens_q: int
    tokens_k: int
    scale: float
    left: int | None
    right: int | None
    softcap: float | None
    alibi: bool
    sinks: bool
    returns_lse: bool
    dropout_p: float = 0.0
    deterministic: bool = False
    grad: bool = False
    bias_grad: bool = False
    sinks_grad: bool = False
    lse_grad: bool = False
    key_range: bool = False
    bias_shape: tuple[int, ...] | None = None
    bias_dtype: torch.dtype | None = None
    mask_shape: tuple[int, ...] | None = None
    equal_lengths: bool = False  # every sequence is known to have as many queries as keys
    traced: bool = False  # the call came through the torch op, as under torch.compile
    strided: bool = False  # q is not contiguous
    page_size: int | None = None
    packed_queries: bool = False
    cache_starts: bool = False
    appends: bool = False
    rotary: Literal["halves", "interleaved"] | None = None
    finite_cache: bool = False
    cache_layout: Literal["rows", "aligned", "any"] = "rows"
    finite_padding: bool = False
    partial_keys: bool = False  # the LSE that the backward pass gets covers more keys than the call holds

    @property
    def is_empty(self) -> bool:
        return not (self.batch and self.heads and self.seq_q and self.seq_k and self.tokens_q and self.tokens_k)

    @property
    def needs_lse(self) -> bool:
        return self.returns_lse or self.grad

    @property
    def may_have_empty_rows(self) -> bool:
        if self.key_range or self.bias_shape or self.mask_shape:
            return True
        if self.call == "dense":
            return self.right is not None and self.seq_q - self.seq_k > self.right
        return not self.equal_lengths

    def __str__(self) -> str:
        dims = f"D{self.dim}" if self.dim == self.dim_v else f"D{self.dim}/{self.dim_v}"
        sizes = f"B{self.batch} Sq{self.seq_q} Sk{self.seq_k} H{self.heads}/{self.kv_heads} {dims}"
        return f"{self.call} {dtype_name(self.dtype)} {sizes}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def has_usual_scale(problem: Problem) -> bool:
    """Whether a kernel may fold the scale into its exponential, and so multiply a hidden score of -inf by it."""
    return _TINY < problem.scale < _HUGE


def kind_of(problem: Problem) -> Problem:
    """The problem without what changes from one step of a model to the next."""
    return problem._replace(
        batch=0, seq_q=0, seq_k=0, tokens_q=0, tokens_k=0, equal_lengths=False, scale=float(has_usual_scale(problem)),
        bias_shape=problem.bias_shape and (), mask_shape=problem.mask_shape and (),
    )  # fmt: skip


def coarsened(problem: Problem) -> Problem:
    """With lengths rounded up to four significant bits. Lengths that close rank alike."""
    seq_q, seq_k = coarse(problem.seq_q), coarse(problem.seq_k)
    if problem.call == "dense":
        return resized(problem, seq_q, seq_k)
    return Problem._make((
        *problem[:3], seq_q, seq_k, *problem[5:9], coarse(problem.tokens_q), coarse(problem.tokens_k), *problem[11:],
    ))  # fmt: skip


def coarse(size: int) -> int:
    return size if size < 16 else ((size - 1) | ((1 << size.bit_length() - 4) - 1)) + 1


def shortest_like(coarse_problem: Problem) -> Problem:
    """With lengths no longer than those of any problem that coarsens to this one."""
    names = "seq_q", "seq_k", "tokens_q", "tokens_k"
    lengths: dict[str, Any] = {name: _floor_of(getattr(coarse_problem, name)) for name in names}
    return coarse_problem._replace(**lengths)


def _floor_of(coarse_size: int) -> int:
    return coarse_size - coarse_size // 8


def resized(problem: Problem, seq_q: int, seq_k: int) -> Problem:
    """A dense problem with other lengths, and all else as it was, its band too."""
    # By position, because every new length comes through here and `_replace` is slower.
    call, dtype, batch, _, _, heads, kv_heads, dim, dim_v = problem[:9]
    sizes = call, dtype, batch, seq_q, seq_k, heads, kv_heads, dim, dim_v, batch * seq_q, batch * seq_k
    return tuple.__new__(Problem, sizes + problem[11:])


def has_steady_band(problem: Problem, options: Options) -> bool:
    """Whether all lengths that coarsen as these do have this band. A side opens once it hides nothing."""
    sides = (options.left, coarse(problem.seq_k)), (options.right, coarse(problem.seq_q))
    return all(_band_side(side, top) == _band_side(side, _floor_of(top)) for side, top in sides)


def describe(tensors: Tensors, options: Options, traced: bool = False) -> Problem:
    q, k, v, bias, sinks, slopes, mask, key_start, key_end, offsets_q, offsets_k, _ = tensors
    call: CallKind
    if offsets_q is None or offsets_k is None:
        call, (batch, seq_q, heads, dim), (_, seq_k, kv_heads, dim_v) = "dense", q.shape, v.shape
        tokens_q, tokens_k, equal_lengths = batch * seq_q, batch * seq_k, seq_q == seq_k
    else:
        call, (tokens_q, heads, dim), (tokens_k, kv_heads, dim_v) = "packed", q.shape, v.shape
        batch, equal_lengths = len(offsets_q) - 1, _same_memory(offsets_q, offsets_k)
        seq_q, seq_k = _bounded(options.max_seqlen_q, tokens_q), _bounded(options.max_seqlen_k, tokens_k)
    return Problem(
        call, k.dtype, batch, seq_q, seq_k, heads, kv_heads, dim, dim_v, tokens_q, tokens_k,
        _scale(options.scale, dim), _band_side(options.left, seq_k), _band_side(options.right, seq_q),
        _softcap(options.softcap), slopes is not None, sinks is not None, options.returns_lse, options.dropout_p,
        options.deterministic, options.grad, options.bias_grad, options.sinks_grad, options.lse_grad,
        key_start is not None or key_end is not None,
        None if bias is None else tuple(bias.shape), None if bias is None else bias.dtype,
        None if mask is None else tuple(mask.shape), equal_lengths, traced, not q.is_contiguous(),
        finite_padding=options.finite_cache,
    )  # fmt: skip


def describe_cache(tensors: CacheTensors, options: Options) -> Problem:
    q, table = tensors.q, tensors.page_table
    _, slots, kv_heads, dim_v = tensors.v_cache.shape
    batch, (heads, dim) = len(tensors.cache_lengths), q.shape[-2:]
    if tensors.cu_seqlens_q is None:
        seq_q, tokens_q = q.shape[1], batch * q.shape[1]
    else:
        seq_q, tokens_q = _bounded(options.max_seqlen_q, len(q)), len(q)
    capacity = cache_capacity(tensors)
    seq_k = _bounded(options.max_seqlen_k, capacity)
    return Problem(
        "cache", q.dtype, batch, seq_q, seq_k, heads, kv_heads, dim, dim_v, tokens_q, batch * seq_k,
        _scale(options.scale, dim), _band_side(options.left, capacity), _band_side(options.right, seq_q),
        _softcap(options.softcap), tensors.alibi_slopes is not None, tensors.sinks is not None, options.returns_lse,
        page_size=None if table is None else slots,
        packed_queries=tensors.cu_seqlens_q is not None,
        cache_starts=tensors.cache_starts is not None,
        appends=tensors.k_new is not None,
        rotary=None if tensors.rotary_cos is None else "interleaved" if options.rotary_interleaved else "halves",
        finite_cache=options.finite_cache,
        cache_layout=_cache_layout(tensors.k_cache, tensors.v_cache),
    )  # fmt: skip


def cache_capacity(tensors: CacheTensors) -> int:
    """The most tokens that a sequence can hold: it needs a slot for each, and a rotary angle if any is used."""
    slots = tensors.k_cache.shape[1]
    if tensors.page_table is not None:
        slots *= tensors.page_table.shape[1] if len(tensors.k_cache) else 0
    return slots if tensors.rotary_cos is None else min(slots, len(tensors.rotary_cos))


def has_aligned_rows(x: Tensor) -> bool:
    """Whether the last axis is contiguous and every row starts on 16 bytes, as most kernels need."""
    strides = x.stride()
    return strides[-1] == 1 and 0 not in strides and not (math.gcd(*strides[:-1]) * x.itemsize | x.data_ptr()) % 16


def _cache_layout(k: Tensor, v: Tensor) -> Literal["rows", "aligned", "any"]:
    if not (has_aligned_rows(k) and has_aligned_rows(v)):
        return "any"
    evenly_spaced = k.stride(0) == k.shape[1] * k.stride(1) and v.stride(0) == v.shape[1] * v.stride(1)
    return "rows" if evenly_spaced else "aligned"


def _same_memory(a: Tensor, b: Tensor) -> bool:
    return a is b or (not a.is_meta and a.data_ptr() == b.data_ptr())


def _bounded(bound: int | None, size: int) -> int:
    return size if bound is None or bound > size else bound


def _scale(scale: float | None, dim: int) -> float:
    return (dim or 1) ** -0.5 if scale is None else scale


def _softcap(cap: float | None) -> float | None:
    """A smaller cap than _TINY also leaves every weight equal, and a larger one than _HUGE also changes none."""
    return cap and min(max(cap, _TINY), _HUGE)


def _band_side(distance: int | None, length: int) -> int | None:
    return None if distance is None or distance >= length - 1 else distance
