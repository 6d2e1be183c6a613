"""PyTorch's `scaled_dot_product_attention` on jagged nested tensors, whose values are a packed batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnhub.api.attention import varlen_attention
from attnhub.call import check_scalars as scalars
from attnhub.call.torch_internals import cached_length_bounds, longest_length, ragged_axis


def is_jagged(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.jagged


def attend_jagged(
    dense: Callable[..., Tensor], query: Any, key: Any, value: Any, attn_mask: Any, dropout_p: Any, is_causal: Any,
    scale: Any, enable_gqa: Any,
) -> Tensor:  # fmt: skip
    """`dense` is the function for ordinary tensors, which serves where the ragged axis is one of the batch's."""
    _check(query, key, value, attn_mask)
    if ragged_axis(query) == 1:
        if not query.shape[1] == key.shape[1] == value.shape[1]:
            raise ValueError("query, key and value are ragged along a batch axis, so they must share their offsets")
        values = (x.values() for x in (query, key, value))
        return _like(query, dense(*values, None, dropout_p, is_causal, scale, enable_gqa))

    if key.shape[2] != value.shape[2]:
        raise ValueError("key and value must share their offsets")
    is_self_attention = query.shape[2] == key.shape[2]
    if scalars.flag("is_causal", is_causal) and not is_self_attention:
        raise ValueError(
            "is_causal needs a jagged query and key that share their offsets, since PyTorch's kernels align others in "
            "different ways. varlen_attention aligns them at the bottom right"
        )
    q, k, v = (x.transpose(1, 2).values() for x in (query, key, value))
    if q.shape[1] != k.shape[1] and not scalars.flag("enable_gqa", enable_gqa):
        raise ValueError(f"query and key have {q.shape[1]} and {k.shape[1]} heads: grouped heads need enable_gqa=True")
    rate, offsets = scalars.loose_number("dropout_p", dropout_p), query.offsets()
    out = varlen_attention(
        q, k, v, offsets, offsets if is_self_attention else key.offsets(), longest_length(query), longest_length(key),
        causal=is_causal, scale=None if scale is None else scalars.loose_number("scale", scale),
        dropout_p=0.0 if rate == 1 else rate,
    )  # fmt: skip
    return _like(query, out * 0 if rate == 1 else out).transpose(1, 2)


def _like(query: Any, values: Tensor) -> Tensor:
    """With the very offsets of the query, by which torch knows that the two have one shape."""
    shortest, longest = cached_length_bounds(query)
    return torch.nested.nested_tensor_from_jagged(values, query.offsets(), min_seqlen=shortest, max_seqlen=longest)


def _check(query: Any, key: Any, value: Any, attn_mask: Any) -> None:
    if attn_mask is not None:
        raise ValueError("attn_mask must be None with jagged tensors, as in PyTorch")
    for name, x in ("query", query), ("key", key), ("value", value):
        if not is_jagged(x):
            raise TypeError(f"query is a jagged nested tensor, so {name} must be one too")
        if x.lengths() is not None:
            raise ValueError(f"{name} has gaps between its sequences: pass its contiguous()")
        axis = ragged_axis(x)
        if axis != ragged_axis(query) or not ((axis == 2 and x.ndim == 4) or (axis == 1 and x.ndim >= 4)):
            raise ValueError(f"{name} must be (batch, heads, ragged seq, dim), but has shape {tuple(x.shape)}")
