"""PyTorch's `scaled_dot_product_attention` as a call of `attention`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from attnhub.api.attention import attention
from attnhub.call import check_scalars as scalars
from attnhub.call import check_tensors as check
from attnhub.call.torch_internals import TORCH_SDPA, autocast_dtype, has_only_math_sdpa
from attnhub.integrations.errors import raise_as_runtime_error
from attnhub.integrations.sdpa_jagged import attend_jagged, is_jagged


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with its meanings, on attnhub's backends.

    Args:
        query: (..., H, Sq, D). The axes before the last two are optional, and broadcast with the others'. The
            three may also be DTensors, or jagged nested tensors of (B, H, ragged Sq, D).
        key: (..., Hk, Sk, D).
        value: (..., Hv, Sk, Dv).
        attn_mask: Broadcasts to (..., H, Sq, Sk). Boolean, where True keeps, or added to the scores. The objects
            that `causal_lower_right` and `causal_upper_left` return become a causal flag, not a tensor.
        dropout_p: The share of attention weights to drop.
        is_causal: Query i keeps keys j <= i. This is aligned at the top left, unlike `attention`'s `causal`.
        scale: Multiplies query.key. The default is D ** -0.5.
        enable_gqa: Lets Hk and Hv be any divisors of H.

    Returns:
        (..., H, Sq, Dv), laid out in memory as PyTorch's result.
    """
    return with_permission(False, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def with_permission(
    allow_int8: bool, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
    dropout_p: float = 0.0, is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    """The same, with an argument that PyTorch's signature has no place for."""
    if has_only_math_sdpa():
        return TORCH_SDPA(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    try:
        return attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, None, allow_int8)
    except (ValueError, TypeError) as error:
        raise_as_runtime_error(error)


def attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: float, is_causal: bool,
    scale: float | None, enable_gqa: bool, backend: str | None = None, allow_int8: bool = False,
) -> Tensor:  # fmt: skip
    """The same, for a caller that has already ruled PyTorch's own kernels out."""
    q, k, v, batch = query, key, value, None
    if not _are_alike(q, k, v, enable_gqa):
        if is_jagged(q):
            return attend_jagged(attend, q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        q, k, v, batch = _broadcast(q, k, v, enable_gqa)
    top_left, bottom_right = scalars.flag("is_causal", is_causal), False
    window = mask = bias = None
    if top_left or attn_mask is not None:
        seq_q, seq_k = q.shape[2], k.shape[2]
        if attn_mask is not None and isinstance(attn_mask, CausalBias):
            _check_causal_bias(attn_mask, top_left, seq_q, seq_k)
            bottom_right = attn_mask.variant == CausalVariant.LOWER_RIGHT
            top_left, attn_mask = not bottom_right, None
        elif attn_mask is not None:
            mask = _folded_mask(attn_mask, (*(batch or q.shape[:1]), q.shape[1], seq_q, seq_k), q)
        if top_left and seq_q > seq_k:
            top_left, window = False, (None, seq_q - seq_k)
        if top_left and seq_q < seq_k:  # no query sees the later keys, and without them the two alignments agree
            k, v, mask = k[:, :, :seq_q], v[:, :, :seq_q], None if mask is None else mask[..., :seq_q]
        if mask is not None and mask.dtype != torch.bool:
            mask, bias = None, mask

    # `attention` checks plain numbers itself.
    rate = dropout_p if type(dropout_p) is float else scalars.loose_number("dropout_p", dropout_p)
    scale = scale if scale is None or type(scale) is float else scalars.loose_number("scale", scale)
    out = attention(
        q, k, v, causal=top_left or bottom_right, scale=scale, window=window, dropout_p=0.0 if rate == 1 else rate,
        bias=bias, mask=mask, finite_padding=True, allow_int8=allow_int8, layout="bhsd", backend=backend,
    )  # fmt: skip
    if batch is not None:
        out = out.view((*batch, *out.shape[1:])[-max(query.ndim, key.ndim, value.ndim) :])
    if rate == 1:
        out = out * 0
    # PyTorch's fused kernels lay the output out as q is. Its math kernel makes it contiguous.
    if batch is not None or query.is_contiguous() or not _torch_would_fuse(query, key, value, attn_mask, rate):
        return out.contiguous()
    batch_stride, head_stride, row_stride, _ = query.stride()
    if batch_stride >= row_stride >= head_stride > 0 or out.shape != query.shape:  # as `out` already is
        return out
    return torch.empty_like(query, dtype=out.dtype).copy_(out)


def _are_alike(q: Any, k: Any, v: Any, enable_gqa: Any) -> bool:
    """Whether these are 4-D tensors that need no broadcasting, as nearly all are."""
    are_tensors = isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)
    if not (are_tensors and q.ndim == k.ndim == v.ndim == 4) or q.is_nested or k.is_nested or v.is_nested:
        return False
    if not (q.is_floating_point() and k.is_floating_point() and v.is_floating_point()):
        return False
    (batch, heads, _, _), (k_batch, k_heads, keys, _), (v_batch, v_heads, values, _) = q.shape, k.shape, v.shape
    has_its_heads = check.divides(k_heads, heads) if scalars.flag("enable_gqa", enable_gqa) else heads == k_heads
    return has_its_heads and batch == k_batch == v_batch and k_heads == v_heads and keys == values


def _broadcast(query: Any, key: Any, value: Any, enable_gqa: Any) -> tuple[Tensor, Tensor, Tensor, tuple[int, ...]]:
    """The operands with one batch axis and matching heads, and the axes that were folded into that one."""
    rank = max(4, *(_operand(name, x).ndim for name, x in (("query", query), ("key", key), ("value", value))))
    q, k, v = _with_rank(query, rank), _with_rank(key, rank), _with_rank(value, rank)
    if k.shape[-2] != v.shape[-2]:
        raise ValueError(f"key and value must be equally long, but have {k.shape[-2]} and {v.shape[-2]} rows")
    batch = _shared_batch(q, k, v)
    q, k, v = _match_heads(q, k, v, scalars.flag("enable_gqa", enable_gqa))
    return _fold(q, batch), _fold(k, batch), _fold(v, batch), batch


def _torch_would_fuse(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float) -> bool:
    """For operands that need no broadcasting."""
    if not q.stride()[3] == k.stride()[3] == v.stride()[3] == 1:
        return False
    if not q.is_cpu:
        return q.dtype != torch.float64
    takes_mask = mask is None or (mask.ndim in (2, 4) and not mask.requires_grad)
    return takes_mask and dropout_p == 0 and q.shape[3] == v.shape[3]


def _operand(name: str, x: Any) -> Tensor:
    if check.floats(name, x, None, may_be_sharded=True).ndim < 2:
        raise ValueError(f"{name} must be (..., seq, dim), but has shape {tuple(x.shape)}")
    return x


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.ndim == rank else x[(None,) * (rank - x.ndim)]


def _shared_batch(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, ...]:
    shapes = tuple(q.shape[:-3]), tuple(k.shape[:-3]), tuple(v.shape[:-3])
    if shapes[0] == shapes[1] == shapes[2]:
        return shapes[0]
    batch = tuple(_broadcast_size(sizes) for sizes in zip(*shapes, strict=True))
    if not all(_broadcasts(shape, batch) for shape in shapes):
        raise ValueError(f"the batch axes of query, key and value must broadcast, but are {shapes}")
    return batch


def _broadcast_size(sizes: Sequence[int]) -> int:
    for size in sizes:
        if size != 1:
            return size
    return 1


def _broadcasts(shape: Sequence[int], full: Sequence[int]) -> bool:
    return all(size == 1 or size == whole for size, whole in zip(shape, full, strict=True))


def _match_heads(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Give k and v one number of heads that divides q's."""
    counts = heads, key_heads, value_heads = q.shape[-3], k.shape[-3], v.shape[-3]
    if enable_gqa:
        if not (check.divides(key_heads, heads) and check.divides(value_heads, heads)):
            raise ValueError(f"the heads of key and value must divide those of query, but the three have {counts}")
    elif not _broadcasts(counts, [_broadcast_size(counts)] * 3):
        raise ValueError(f"query, key and value have {counts} heads: grouped heads need enable_gqa=True")
    elif heads == 1:
        q = _repeat_heads(q, _broadcast_size(counts))
    if key_heads != value_heads:
        shared = math.lcm(int(key_heads), int(value_heads))
        k, v = _repeat_heads(k, shared), _repeat_heads(v, shared)
    return q, k, v


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[-3] == 1 or x.shape[-3] == heads:
        return x.expand(*x.shape[:-3], heads, -1, -1)
    return x.repeat_interleave(heads // x.shape[-3], -3)


def _check_causal_bias(bias: CausalBias, is_causal: bool, seq_q: int, seq_k: int) -> None:
    if is_causal:
        raise ValueError("attn_mask is a causal bias, so is_causal must be False")
    if bias.variant == CausalVariant.LOWER_RIGHT and bias.seq_len_kv - bias.seq_len_q != seq_k - seq_q:
        raise ValueError(
            f"attn_mask is causal_lower_right({bias.seq_len_q}, {bias.seq_len_kv}), but there are {seq_q} queries "
            f"and {seq_k} keys"
        )


def _folded_mask(mask: Any, scores: tuple[int, ...], q: Tensor) -> Tensor:
    check.tensor("attn_mask", mask, q.device, may_be_sharded=True)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"attn_mask must be boolean or floating, but is {mask.dtype}")
    if mask.ndim > len(scores) or not _broadcasts(mask.shape, scores[len(scores) - mask.ndim :]):
        raise ValueError(f"attn_mask must broadcast to {scores}, but has shape {tuple(mask.shape)}")
    if mask.dtype not in (torch.bool, torch.float64) and (dtype := autocast_dtype(q)):
        mask = mask.to(dtype)
    mask = _with_rank(mask, len(scores))
    if len(scores) == 4 or all(size == 1 for size in mask.shape[:-3]):
        return mask.flatten(0, -4)
    return _fold(mask, scores[:-3])


def _fold(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    """x with one batch axis."""
    return (x if x.shape[:-3] == batch else x.expand(*batch, -1, -1, -1)).flatten(0, -4)
