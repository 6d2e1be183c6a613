"""The tensors and options of a checked call."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from torch import Tensor

from attnhub.functions.block_mask import BlockMask
from attnhub.functions.program import Function

CallKind = Literal["dense", "packed", "cache"]
Options = dict[str, Any]  # the checked scalars, under the names that the torch ops give them


class Tensors(NamedTuple):
    """The tensors of a dense or packed call. The first five may have gradients.

    Any strides for q, k, v, bias and mask. The others are contiguous: int32 for indices, and float32 (float64 if q
    is) for sinks and slopes.
    """

    q: Tensor  # (B, Sq, H, D), or packed (tokens, H, D)
    k: Tensor
    v: Tensor
    bias: Tensor | None = None  # each axis that of (B, H, Sq, Sk), or 1
    sinks: Tensor | None = None  # (H,)
    alibi_slopes: Tensor | None = None  # (H,) or (B, H)
    mask: Tensor | None = None  # shaped as bias; True keeps
    key_start: Tensor | None = None  # (B,)
    key_end: Tensor | None = None
    cu_seqlens_q: Tensor | None = None  # (B + 1,)
    cu_seqlens_k: Tensor | None = None
    seed: Tensor | None = None  # (2,) int32, drawn for dropout
    block_mask: Any = None  # a BlockMask
    score_mod: Any = None  # a Function


class CacheTensors(NamedTuple):
    """The tensors of a cache call. The caches may have any strides and must never be copied."""

    q: Tensor  # (B, Sq, H, D), or packed (tokens, H, D)
    k_cache: Tensor  # (B, capacity, Hk, D), or (pages, page size, Hk, D)
    v_cache: Tensor
    cache_lengths: Tensor  # (B,), without the new tokens; negative for an idle slot
    cache_starts: Tensor | None = None  # (B,)
    page_table: Tensor | None = None  # (B, pages per sequence)
    k_new: Tensor | None = None  # laid out as q
    v_new: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    rotary_cos: Tensor | None = None  # (positions, rotary dim / 2)
    rotary_sin: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    score_mod: Any = None  # a Function
    k_scale: Tensor | None = None  # float32, with any strides and a shape that broadcasts to (B, Hk)
    v_scale: Tensor | None = None
    tree_mask: Tensor | None = None  # (B or 1, Sq, Sq), with any strides


class CheckedCall(NamedTuple):
    kind: CallKind
    tensors: Any  # Tensors or CacheTensors
    options: Options


def all_tensors(arguments: Iterable[Any]) -> list[Any]:
    """The arguments, with the tensors that a function or a block mask holds in its place."""
    return [x for each in arguments for x in (each.tensors if isinstance(each, Function | BlockMask) else (each,))]
