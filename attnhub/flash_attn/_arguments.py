"""flash-attn's arguments as attnhub's. Its operators also take tensors and NumPy values for scalars."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnhub.call import check_scalars as scalars
from attnhub.call import check_tensors as check
from attnhub.call.torch_internals import autocast_dtype


def scoring(softmax_scale: Any, causal: Any, window_size: Any, softcap: Any, alibi_slopes: Any) -> dict[str, Any]:
    """flash-attn reads any cap up to 0 as none."""
    return {
        "scale": None if softmax_scale is None else scalars.loose_number("softmax_scale", softmax_scale),
        "causal": flag("causal", causal),
        "window": _window(window_size),
        "softcap": None if softcap is None else max(scalars.loose_number("softcap", softcap), 0.0),
        "alibi_slopes": alibi_slopes,
    }


def training(dropout_p: Any, deterministic: Any, return_attn_probs: Any) -> dict[str, Any]:
    return {
        "dropout_p": scalars.loose_number("dropout_p", dropout_p),
        # False is flash-attn's default rather than a wish, so torch's global setting still counts.
        "deterministic": flag("deterministic", deterministic) or None,
        "return_lse": flag("return_attn_probs", return_attn_probs),
    }


def flag(name: str, value: Any) -> bool:
    return value is not None and scalars.flag(name, scalars.unwrapped(value))


def integer(name: str, value: Any) -> int:
    return scalars.integer(name, scalars.unwrapped(value))


def length_bound(name: str, value: Any, loosest: Any) -> Any:
    """Callers pass `lengths.max()`. Compiled code cannot read that, and any larger bound is as right."""
    return loosest if isinstance(value, Tensor) and torch.compiler.is_compiling() else integer(name, value)


def tokens(name: str, packed: Tensor) -> int:
    return check.operand(name, packed, ("tokens", "heads", "dim"), None).shape[0]


def unstack(name: str, stacked: Tensor, *leading: str) -> tuple[Tensor, ...]:
    axes = (*leading, str(len(name)), "heads", "dim")
    if check.operand(name, stacked, axes, None).shape[-3] != len(name):
        raise ValueError(f"{name} must be ({', '.join(axes)}), but has shape {tuple(stacked.shape)}")
    return stacked.unbind(-3)


def keeping_half_precision(q: Tensor, k: Tensor, v: Tensor) -> contextlib.AbstractContextManager[Any]:
    """flash-attn ignores autocast, so the calls that it accepts must keep their dtype."""
    if autocast_dtype(check.tensor("q", q, None)):
        dtypes = {q.dtype, check.tensor("k", k, None).dtype, check.tensor("v", v, None).dtype}
        if len(dtypes) == 1 and q.dtype.itemsize == 2:
            return torch.autocast(q.device.type, enabled=False)
    return contextlib.nullcontext()


def split_qkv(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    """From (B, S, 3, H, D), or from (B, S, H + 2 * Hk, D)."""
    if check.floats("qkv", qkv, None).ndim != 4:
        return unstack("qkv", qkv, "batch", "seq")
    heads = 0 if num_heads_q is None else integer("num_heads_q", num_heads_q)
    kv_heads, odd = divmod(qkv.shape[2] - heads, 2)
    if odd or min(heads, kv_heads) < 1:
        raise ValueError(f"a 4-D qkv must have num_heads_q + 2 * Hk heads, but has {qkv.shape[2]} for {num_heads_q=}")
    return qkv.split([heads, kv_heads, kv_heads], 2)


def _window(window_size: Any) -> Any:
    """Any negative side is open. What is no pair is left for `attention` to refuse."""
    if isinstance(window_size, Tensor | np.ndarray):
        window_size = window_size.tolist()
    if not isinstance(window_size, tuple | list):
        return window_size
    return tuple(max(integer("each side of window_size", side), -1) for side in window_size)
