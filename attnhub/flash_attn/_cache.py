"""Where flash-attn's cache calls mean something other than `kvcache_attention` does."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from attnhub.api.attention import kvcache_attention
from attnhub.call import check_tensors as check
from attnhub.call.check_calls import check_keywords
from attnhub.call.inputs import CacheTensors, Options


def locate_sequences(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, cache_batch_idx: Tensor | None, block_table: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The caches and the page table that give each sequence its slots. Nothing is copied."""
    batch = check.operand("q", q, ("batch", "seq", "heads", "dim"), None).shape[0]
    for name, cache in ("k_cache", k_cache), ("v_cache", v_cache):
        check.operand(name, cache, ("rows or pages", "slots", "heads", "dim"), q.device)
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx cannot be combined with block_table: pass block_table[cache_batch_idx]")
        table = check.indices("block_table", block_table, batch, q.device, "pages per sequence")
        return k_cache, v_cache, table
    if cache_batch_idx is not None:  # a row is one large page
        rows = check.indices("cache_batch_idx", cache_batch_idx, batch, q.device)
        return k_cache, v_cache, rows[:, None]
    return (k_cache[:batch], v_cache[:batch], None) if k_cache.shape[0] > batch else (k_cache, v_cache, None)


def slots_per_sequence(k_cache: Tensor, table: Tensor | None) -> int:
    return k_cache.shape[1] * (1 if table is None else table.shape[1])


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
    if keywords.get("rotary_cos") is not None and isinstance(k_new, Tensor):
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
        rows = positions.clamp(0, cos.shape[0] - 1)[..., None]
        turned = _rotate(x, cos[rows], sin[rows], options["rotary_interleaved"])
        return turned.masked_fill((positions >= cos.shape[0])[..., None, None], torch.nan)

    is_banded = any(side is not None and side < slots for side in (options["left"], options["right"]))
    return turn(q, int(is_banded)), turn(k_new, 1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    width, pair_axis = 2 * cos.shape[-1], -1 if interleaved else -2
    pairs = x[..., :width].unflatten(-1, (width // 2, 2) if interleaved else (2, width // 2))
    first, second = pairs.to(check.statistics_dtype(x.dtype)).unbind(pair_axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], pair_axis)
    return torch.cat([turned.flatten(-2).to(x.dtype), x[..., width:]], -1)
