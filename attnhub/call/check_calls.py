"""The checks of each public call as a whole. They read no tensor's values, and torch.compile traces them."""

from typing import Any

import torch
from torch import Tensor

from attnhub.call import check_scalars as scalars
from attnhub.call import check_tensors as check
from attnhub.call.inputs import CacheTensors, Options, Tensors
from attnhub.call.torch_internals import has_forward_tangent
from attnhub.routing.backend_scope import choice_in_force

_LAYOUTS = {"bshd": ("batch", "seq", "heads", "dim"), "bhsd": ("batch", "heads", "seq", "dim")}
_PACKED = ("tokens", "heads", "dim")


def dense_call(
    q: Any, k: Any, v: Any, causal: Any, scale: Any, window: Any, dropout_p: Any, softcap: Any, alibi_slopes: Any,
    sinks: Any, bias: Any, mask: Any, key_range: Any, deterministic: Any, return_lse: Any, layout: Any, backend: Any,
    finite_padding: Any = False,
) -> tuple[Tensors, Options]:  # fmt: skip
    if not isinstance(layout, str) or layout not in _LAYOUTS:
        raise ValueError(f'layout must be "bshd" or "bhsd", but is {scalars.shown(layout)}')
    q, k, v = _operands(q, k, v, _LAYOUTS[layout])
    check.matching_heads(q, k, v, "k", "v", 1 if layout == "bhsd" else -2)
    if layout == "bhsd":
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    batch, seq_q, heads, _ = q.shape
    kv_batch, seq_k, _, _ = k.shape
    if batch != kv_batch:
        raise ValueError(f"q and k must share a batch size, but have {batch} and {kv_batch}")
    scores = (batch, heads, seq_q, seq_k)
    tensors = Tensors(
        q, k, v,
        None if bias is None else check.bias(bias, scores, q.device),
        None if sinks is None else check.sinks(sinks, q),
        None if alibi_slopes is None else check.alibi_slopes(alibi_slopes, batch, q),
        None if mask is None else check.mask(mask, scores, q.device),
        *_key_range(key_range, q),
    )  # fmt: skip
    return tensors, _options(
        tensors, causal, scale, window, dropout_p, softcap, finite_padding, deterministic, return_lse, backend
    )


def packed_call(
    q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, max_seqlen_q: Any, max_seqlen_k: Any, causal: Any,
    scale: Any, window: Any, dropout_p: Any, softcap: Any, alibi_slopes: Any, sinks: Any, deterministic: Any,
    return_lse: Any, backend: Any, finite_padding: Any,
) -> tuple[Tensors, Options]:  # fmt: skip
    q, k, v = _operands(q, k, v, _PACKED)
    check.matching_heads(q, k, v, "k", "v")
    offsets_q = check.offsets("cu_seqlens_q", cu_seqlens_q, q.device)
    offsets_k = offsets_q if cu_seqlens_k is cu_seqlens_q else check.offsets("cu_seqlens_k", cu_seqlens_k, q.device)
    if offsets_q.shape != offsets_k.shape:
        raise ValueError(
            "cu_seqlens_q and cu_seqlens_k must both have batch + 1 entries, but have "
            f"{offsets_q.shape[0]} and {offsets_k.shape[0]}"
        )
    batch = offsets_q.shape[0] - 1
    tensors = Tensors(
        q, k, v,
        sinks=None if sinks is None else check.sinks(sinks, q),
        alibi_slopes=None if alibi_slopes is None else check.alibi_slopes(alibi_slopes, batch, q),
        cu_seqlens_q=offsets_q,
        cu_seqlens_k=offsets_k,
    )  # fmt: skip
    return tensors, _options(
        tensors, causal, scale, window, dropout_p, softcap, finite_padding, deterministic, return_lse, backend,
        scalars.length_bound("max_seqlen_q", max_seqlen_q), scalars.length_bound("max_seqlen_k", max_seqlen_k),
    )  # fmt: skip


def cache_call(
    q: Any, k_cache: Any, v_cache: Any, cache_lengths: Any, cache_starts: Any, page_table: Any, k_new: Any, v_new: Any,
    cu_seqlens_q: Any, max_seqlen_q: Any, max_seqlen_k: Any, finite_cache: Any, rotary_cos: Any, rotary_sin: Any,
    rotary_interleaved: Any, causal: Any, scale: Any, window: Any, softcap: Any, alibi_slopes: Any, sinks: Any,
    return_lse: Any, backend: Any,
) -> tuple[CacheTensors, Options]:  # fmt: skip
    q_axes = _LAYOUTS["bshd"] if cu_seqlens_q is None else _PACKED
    cache_axes = ("batch", "capacity", "heads", "dim") if page_table is None else ("pages", "page size", "heads", "dim")
    device = check.operand("q", q, q_axes, None).device
    check.operand("k_cache", k_cache, cache_axes, device)
    check.operand("v_cache", v_cache, cache_axes, device)
    if check.is_autocasting(device):
        q = q.to(k_cache.dtype)
    check.matching_heads(q, k_cache, v_cache, "k_cache", "v_cache")

    if cu_seqlens_q is not None:
        cu_seqlens_q = check.offsets("cu_seqlens_q", cu_seqlens_q, device)
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    capacity = k_cache.shape[1]
    if page_table is not None:
        page_table = check.indices("page_table", page_table, (batch, None), "(batch, pages per sequence)", device)
        capacity *= page_table.shape[1]
    elif k_cache.shape[0] != batch:
        raise ValueError(
            f"k_cache must have a row for each of the {batch} sequences, but has {k_cache.shape[0]}. "
            "A paged cache needs page_table"
        )
    if k_new is not None or v_new is not None:
        k_new, v_new = _new_tokens("k_new", k_new, q, k_cache, q_axes), _new_tokens("v_new", v_new, q, v_cache, q_axes)
        if k_new.shape[:-1] != v_new.shape[:-1]:
            raise ValueError(
                f"k_new and v_new must hold the same tokens, but are {tuple(k_new.shape)} and {tuple(v_new.shape)}"
            )
    if rotary_cos is not None or rotary_sin is not None:
        rotary_cos, rotary_sin = _rotary_tables(rotary_cos, rotary_sin, q, k_new)
        capacity = min(capacity, rotary_cos.shape[0])
    if max_seqlen_q is not None:
        max_seqlen_q = scalars.length_bound("max_seqlen_q", max_seqlen_q)
        if cu_seqlens_q is None and max_seqlen_q < q.shape[1]:
            raise ValueError(f"max_seqlen_q is {max_seqlen_q}, but q has sequences of {q.shape[1]}")
    if max_seqlen_k is not None:
        max_seqlen_k = scalars.length_bound("max_seqlen_k", max_seqlen_k)
    if isinstance(cache_lengths, Tensor):
        cache_lengths = check.indices("cache_lengths", cache_lengths, (batch,), "(batch,)", device)
    else:
        length = scalars.integer("cache_lengths", cache_lengths)
        new = 0 if k_new is None or cu_seqlens_q is not None else k_new.shape[1]
        if length >= 0 and length + new > capacity:
            raise ValueError(overflow_message(length, new, capacity))
        if length >= 0 and max_seqlen_k is not None and length + new > max_seqlen_k:
            raise ValueError(f"max_seqlen_k is {max_seqlen_k}, but a sequence has {length + new} keys")
        cache_lengths = torch.full((batch,), max(length, -1), dtype=torch.int32, device=device)

    tensors = CacheTensors(
        q, k_cache, v_cache, cache_lengths,
        None if cache_starts is None else check.indices("cache_starts", cache_starts, (batch,), "(batch,)", device),
        page_table, k_new, v_new, cu_seqlens_q, rotary_cos, rotary_sin,
        None if alibi_slopes is None else check.alibi_slopes(alibi_slopes, batch, q),
        None if sinks is None else check.sinks(sinks, q),
    )  # fmt: skip
    _refuse_gradients(tensors)
    return tensors, Options(
        choice_in_force(backend), None if scale is None else scalars.number("scale", scale),
        *scalars.band(causal, window), scalars.softcap(softcap), scalars.lse_request(return_lse)[0],
        max_seqlen_q, max_seqlen_k,
        dropout_p=0.0,  # left to its default, it would make a dynamic compile trace twice
        finite_cache=scalars.flag("finite_cache", finite_cache),
        rotary_interleaved=scalars.flag("rotary_interleaved", rotary_interleaved),
    )  # fmt: skip


def overflow_message(length: int, new: int, capacity: int) -> str:
    return (
        f"cache_lengths holds {length}, which with {new} new tokens passes the capacity of {capacity} "
        "(the slots of a sequence, or the rows of rotary_cos if it has fewer)"
    )


def _operands(q: Any, k: Any, v: Any, axes: tuple[str, ...]) -> tuple[Tensor, Tensor, Tensor]:
    device = check.operand("q", q, axes, None).device
    check.operand("k", k, axes, device)
    check.operand("v", v, axes, device)
    if check.is_autocasting(device):
        dtype = torch.get_autocast_dtype(device.type)
        return check.autocast(q, dtype), check.autocast(k, dtype), check.autocast(v, dtype)
    return q, k, v


def _key_range(value: Any, q: Tensor) -> tuple[Tensor | None, Tensor | None]:
    if value is None:
        return None, None
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"key_range must be a pair (start, end) of tensors or None, but is {scalars.shown(value)}")
    start, end = value
    return (
        None if start is None else check.indices("the start of key_range", start, (q.shape[0],), "(batch,)", q.device),
        None if end is None else check.indices("the end of key_range", end, (q.shape[0],), "(batch,)", q.device),
    )


def _options(
    tensors: Tensors, causal: Any, scale: Any, window: Any, dropout_p: Any, softcap: Any, finite_padding: Any,
    deterministic: Any, return_lse: Any, backend: Any, max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
) -> Options:  # fmt: skip
    refuse_tangents(tensors)
    returns_lse, differentiable_lse = scalars.lse_request(return_lse)
    grad = bias_grad = sinks_grad = False
    if torch.is_grad_enabled():
        bias_grad = tensors.bias is not None and tensors.bias.requires_grad
        sinks_grad = tensors.sinks is not None and tensors.sinks.requires_grad
        grad = tensors.q.requires_grad or tensors.k.requires_grad or tensors.v.requires_grad or bias_grad or sinks_grad
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    return Options(
        choice_in_force(backend), None if scale is None else scalars.number("scale", scale),
        *scalars.band(causal, window), scalars.softcap(softcap), returns_lse, max_seqlen_q, max_seqlen_k,
        scalars.dropout_rate(dropout_p), scalars.flag("deterministic", deterministic),
        grad, bias_grad, sinks_grad, grad and differentiable_lse, scalars.flag("finite_padding", finite_padding),
    )  # fmt: skip


def _new_tokens(name: str, value: Any, q: Tensor, cache: Tensor, axes: tuple[str, ...]) -> Tensor:
    if value is None:
        raise ValueError(f"k_new and v_new go together, but {name} is None")
    check.operand(name, value, axes, q.device)
    if check.is_autocasting(q.device):
        value = value.to(cache.dtype)
    if value.dtype != cache.dtype:
        raise TypeError(f"{name} must have the cache's dtype, {cache.dtype}, but is {value.dtype}")
    if value.shape[0] != q.shape[0] or value.shape[-2:] != cache.shape[-2:]:
        raise ValueError(
            f"{name} must have q's {axes[0]} ({q.shape[0]}) and the cache's heads and dim {tuple(cache.shape[-2:])}, "
            f"but has shape {tuple(value.shape)}"
        )
    if not torch.compiler.is_compiling() and cache.is_neg():
        raise ValueError(f"{name} cannot be written into a lazily negated cache: call resolve_neg() on it first")
    if any(stride == 0 and size > 1 for stride, size in zip(cache.stride(), cache.shape, strict=True)):
        raise ValueError(f"{name} cannot be written into an expanded cache (strides {cache.stride()})")
    return value


def _rotary_tables(cos: Any, sin: Any, q: Tensor, k_new: Tensor | None) -> tuple[Tensor, Tensor]:
    axes = ("positions", "rotary dim / 2")
    check.operand("rotary_cos", cos, axes, q.device)
    check.operand("rotary_sin", sin, axes, q.device)
    if k_new is None:
        raise ValueError("rotary_cos and rotary_sin need k_new and v_new: keys are turned as they enter the cache")
    if cos.shape != sin.shape or 2 * cos.shape[1] > q.shape[-1]:
        raise ValueError(
            f"rotary_cos and rotary_sin must share a shape (positions, at most {q.shape[-1] // 2}), but are "
            f"{tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    return cos, sin


def _refuse_gradients(tensors: CacheTensors) -> None:
    refuse_tangents(tensors)
    if torch.is_grad_enabled():
        for name, x in zip(CacheTensors._fields, tensors, strict=True):
            if x is not None and x.requires_grad:
                raise ValueError(
                    f"{name} requires a gradient, but kvcache_attention is for inference: call it under "
                    "torch.no_grad() or torch.inference_mode()"
                )


def refuse_tangents(tensors: tuple[Tensor | None, ...]) -> None:
    if has_forward_tangent(tensors):
        raise NotImplementedError("attnhub has no forward-mode derivative")
