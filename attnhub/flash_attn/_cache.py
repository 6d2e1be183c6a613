"""Where flash-attn's cache calls mean something other than `kvcache_attention` does."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from attnhub.api.attention import kvcache_attention
from attnhub.call import check_tensors as check
from attnhub.call.check_calls import check_keywords
from attnhub.call.inputs import CacheTensors, Options
from attnhub.flash_attn import _arguments
from attnhub.flash_attn._rotation import rotate_by_position


def locate_sequences(
    batch: int, device: torch.device, k_cache: Tensor, v_cache: Tensor, cache_batch_idx: Tensor | None,
    pages: Tensor | None, pages_name: str,
) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
    """The caches and the page table that give each sequence its slots. Nothing is copied."""
    for name, cache in ("k_cache", k_cache), ("v_cache", v_cache):
        check.operand(name, cache, ("rows or pages", "slots", "heads", "dim"), device)
    if pages is not None:
        if cache_batch_idx is not None:
            raise ValueError(
                f"cache_batch_idx cannot be combined with {pages_name}: pass {pages_name}[cache_batch_idx]"
            )
        table = check.indices(pages_name, pages, batch, device, "pages per sequence")
        return k_cache, v_cache, table
    if cache_batch_idx is not None:  # a row is one large page
        rows = check.indices("cache_batch_idx", cache_batch_idx, batch, device)
        return k_cache, v_cache, rows[:, None]
    return (k_cache[:batch], v_cache[:batch], None) if k_cache.shape[0] > batch else (k_cache, v_cache, None)


def slots_per_sequence(k_cache: Tensor, table: Tensor | None) -> int:
    return k_cache.shape[1] * (1 if table is None else table.shape[1])


def lengths(cache_seqlens: Any, k_new: Tensor | None, batch: int, k_cache: Tensor, table: Tensor | None) -> Any:
    """Without `cache_seqlens` every slot counts."""
    if cache_seqlens is None:
        if k_new is not None:
            raise ValueError("k and v need cache_seqlens, which says where in the cache they go")
        return slots_per_sequence(k_cache, table)
    is_scalar = isinstance(cache_seqlens, Tensor) and cache_seqlens.ndim == 0
    return cache_seqlens.to(k_cache.device).expand(batch) if is_scalar else cache_seqlens


def is_invariant(num_splits: Any, q: Tensor) -> bool:
    """Engines pass 1 for results that do not depend on the batch. Only the devices and dtypes of our kernels can."""
    return _arguments.integer("num_splits", num_splits) == 1 and q.is_cuda and q.dtype != torch.float64


def attend(q: Tensor, k_cache: Tensor, v_cache: Tensor, **keywords: Any) -> Any:
    """`kvcache_attention`, but as in flash-attn the inputs may require gradients."""
    if not torch.is_grad_enabled():
        return _attend(q, k_cache, v_cache, keywords)
    tracked = [x for x in (q, k_cache, v_cache, *keywords.values()) if isinstance(x, Tensor) and x.requires_grad]
    if tracked:
        return _NoBackward.apply((q, k_cache, v_cache, keywords), *tracked)
    return _attend(q, k_cache, v_cache, keywords)


class _NoBackward(torch.autograd.Function):
    """A result that looked constant would silently cut the gradient off."""

    @staticmethod
    def forward(ctx: Any, arguments: tuple[Any, ...], *_tracked: Tensor) -> Any:
        return _attend(*arguments)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError("attention over a key/value cache has no backward pass")


def _attend(q: Tensor, k_cache: Tensor, v_cache: Tensor, keywords: dict[str, Any]) -> Any:
    k_new = keywords.get("k_new")
    # attnhub turns each query by its own position. flash-attn counts from the old length, and counts up only under
    # a causal or window mask. The two agree in an ordinary step.
    if keywords.get("rotary_cos") is not None and isinstance(k_new, Tensor) and "cu_seqlens_q" not in keywords:
        one_query_a_key = k_new.shape[1:2] == q.shape[1:2]
        if not (one_query_a_key and (q.shape[1] == 1 or keywords["causal"])):
            call = check_keywords("cache", "", q=q, k_cache=k_cache, v_cache=v_cache, **keywords)
            q, k_new = _turn_as_flash_attn(call.tensors, call.options)
            keywords = keywords | {"k_new": k_new, "rotary_cos": None, "rotary_sin": None}
    return kvcache_attention(q, k_cache, v_cache, **keywords)


def _turn_as_flash_attn(tensors: CacheTensors, options: Options) -> tuple[Tensor, Tensor]:
    q, k_new, cos, sin = tensors.q, tensors.k_new, tensors.rotary_cos, tensors.rotary_sin
    assert k_new is not None and cos is not None and sin is not None
    slots = slots_per_sequence(tensors.k_cache, tensors.page_table)
    if cos.shape[0] < slots:
        raise ValueError(f"rotary_cos must have a row for each of a sequence's {slots} slots, but has {cos.shape[0]}")

    def turn(x: Tensor, step: int) -> Tensor:
        positions = tensors.cache_lengths[:, None].long() + step * torch.arange(x.shape[1], device=x.device)
        return rotate_by_position(x, cos, sin, positions.clamp(min=0), options["rotary_interleaved"])

    is_windowed = any(side is not None and side < slots for side in (options["left"], options["right"]))
    return turn(q, int(is_windowed)), turn(k_new, 1)
