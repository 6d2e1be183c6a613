"""`memory_efficient_attention` as a call of one of attnhub's three."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from attnhub.api.attention import attention, varlen_attention
from attnhub.call import check_scalars as scalars
from attnhub.call import check_tensors as check
from attnhub.call.errors import UnsupportedError
from attnhub.call.torch_internals import autocast_dtype
from attnhub.flash_attn import _cache
from attnhub.xformers.ops.fmha import attn_bias as biases

_BIASES = tuple(getattr(biases, name) for name in biases.__all__ if name != "AttentionBias")


class AnyKernel:
    """Takes the place of the kernels that `op` names."""

    SUPPORTED_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32})


def memory_efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_bias: Tensor | biases.AttentionBias | None = None, p: float = 0.0,
    scale: float | None = None, *, op: Any = None, output_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """Attention with xformers' layouts and biases, on attnhub's backends. Autocast does not affect it.

    Args:
        query: (B, Sq, D), (B, Sq, H, D), or (B, Sq, groups, heads per group, D). With a block-diagonal bias B is 1.
        key: As `query`, with Sk. For GQA it is 5-D, and expanded along the heads of a group.
        value: As `key`, with Dv.
        attn_bias: One of the classes in `attn_bias`, or a tensor (B, the axes of the heads, Sq, Sk) that is added.
        p: The share of attention weights to drop.
        scale: Multiplies query.key. The default is D ** -0.5.
        op: A hint on speed, which has no effect.
        output_dtype: None, or the dtype of `query`.

    Returns:
        The output, laid out as `query`, with Dv.
    """
    q, k, v = _with_one_head_axis(query, key, value)
    if output_dtype not in (None, q.dtype):
        raise UnsupportedError(f"output_dtype is {output_dtype}, but attnhub returns the dtype of query, {q.dtype}")
    keywords = {
        "scale": None if scale is None else scalars.loose_number("scale", scale),
        "dropout_p": scalars.loose_number("p", p),
    }
    tensor, mask = _parts_of(attn_bias)
    bias = None if tensor is None else _bias_with_one_head_axis(tensor, query, key)
    with torch.autocast(q.device.type, enabled=False) if autocast_dtype(q) else contextlib.nullcontext():
        if isinstance(mask, biases.BlockDiagonalMask | biases.BlockDiagonalPaddedKeysMask):
            out = _attend_in_blocks(q, k, v, mask, keywords)
        else:
            out = _attend(q, k, v, bias, biases.Window() if mask is None else mask._window, keywords)
    return out if query.ndim == 4 else out.view(*query.shape[:-1], v.shape[-1])


def memory_efficient_attention_forward(
    query: Tensor, key: Tensor, value: Tensor, attn_bias: Tensor | biases.AttentionBias | None = None, p: float = 0.0,
    scale: float | None = None, *, op: Any = None, output_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """`memory_efficient_attention`, which spares the work for gradients by itself where none is needed."""
    return memory_efficient_attention(query, key, value, attn_bias, p, scale, op=op, output_dtype=output_dtype)


def _with_one_head_axis(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    ranks = [check.floats(name, x, None).ndim for name, x in (("query", q), ("key", k), ("value", v))]
    if ranks == [4, 4, 4]:
        return q, k, v
    if ranks == [3, 3, 3]:
        return q[:, :, None], k[:, :, None], v[:, :, None]
    if ranks != [5, 5, 5] or not q.shape[2:4] == k.shape[2:4] == v.shape[2:4]:
        raise ValueError(
            "query, key and value must all be 3-D, 4-D, or 5-D with the same groups and heads, but have shapes "
            f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
    if k.stride(3) == v.stride(3) == 0 and not any(x.requires_grad and x.is_leaf for x in (k, v)):
        k, v = k[:, :, :, :1], v[:, :, :, :1]  # GQA, which then needs no copy
    return q.flatten(2, 3), k.flatten(2, 3), v.flatten(2, 3)


def _parts_of(bias: Any) -> tuple[Tensor | None, biases.AttentionBias | None]:
    if bias is None or isinstance(bias, Tensor):
        return bias, None
    if type(bias) not in _BIASES:  # a subclass may mean anything
        raise UnsupportedError(
            f"attn_bias is a {type(bias).__name__}, which attnhub does not know: pass a tensor, such as its "
            "materialize(shape)"
        )
    return bias._bias if isinstance(bias, biases.LowerTriangularMaskWithTensorBias) else None, bias


def _bias_with_one_head_axis(bias: Tensor, q: Tensor, k: Tensor) -> Tensor:
    scores = q.shape[0], *q.shape[2:-1], q.shape[1], k.shape[1]
    if check.floats("attn_bias", bias, q.device).shape != scores:
        raise ValueError(f"attn_bias must have shape {scores}, but has {tuple(bias.shape)}: expand() it")
    return bias[:, None] if q.ndim == 3 else bias.flatten(1, -3)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, window: biases.Window, keywords: dict[str, Any]
) -> Tensor:
    (left, right, is_top_left), seq_q, seq_k, mask = window, q.shape[1], k.shape[1], None
    if is_top_left and seq_q < seq_k:  # no query sees the later keys, and without them the two alignments agree
        k, v, bias = k[:, :seq_q], v[:, :seq_q], None if bias is None else bias[..., :seq_q]
    elif is_top_left and seq_q > seq_k and left is None:
        right = seq_q - seq_k
    elif is_top_left and seq_q > seq_k:  # counted from the last key, the window would have a negative side
        left, right, mask = None, None, window.visible(seq_q, seq_k, q.device)[None, None]
    return attention(q, k, v, window=(left, right), bias=bias, mask=mask, **keywords)


def _attend_in_blocks(
    q: Tensor, k: Tensor, v: Tensor, mask: biases.BlockDiagonalMask | biases.BlockDiagonalPaddedKeysMask,
    keywords: dict[str, Any],
) -> Tensor:  # fmt: skip
    if not q.shape[0] == k.shape[0] == v.shape[0] == 1:
        raise ValueError(f"with a block-diagonal bias the batch must be 1, but query has shape {tuple(q.shape)}")
    queries, keys, window = mask.q_seqinfo, mask.k_seqinfo, mask._window
    offsets = queries.seqstart.to(q.device)
    if isinstance(mask, biases.BlockDiagonalPaddedKeysMask):
        if keywords["dropout_p"]:
            raise UnsupportedError(f"{type(mask).__name__} is for inference, and takes no dropout")
        lengths, slots = mask.k_seqinfo.seqlen.to(q.device), mask.k_seqinfo.padding
        if k.shape[1] != len(lengths) * slots:
            raise ValueError(f"key must hold {len(lengths)} sequences of {slots} slots, but has {k.shape[1]} rows")
        return _cache.attend(
            q[0], k[0].unflatten(0, (-1, slots)), v[0].unflatten(0, (-1, slots)), cache_lengths=lengths,
            cu_seqlens_q=offsets, max_seqlen_q=queries.max_seqlen, causal=window.right == 0, scale=keywords["scale"],
        )[None]  # fmt: skip
    if window.is_top_left and queries is not keys:  # no kernel aligns the blocks of a packed batch so
        blocks = zip(queries.split_blocks(q), keys.split_blocks(k), keys.split_blocks(v), strict=True)
        return torch.cat([_attend(*block, None, window, keywords) for block in blocks], 1)
    key_offsets = offsets if queries is keys else keys.seqstart.to(q.device)
    return varlen_attention(
        q[0], k[0], v[0], offsets, key_offsets, queries.max_seqlen, keys.max_seqlen, window=window[:2], **keywords
    )[None]
