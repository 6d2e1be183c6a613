"""flash-attn's scalar arguments as attnhub's. Its operators also take tensors and NumPy values for them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnhub.call import check_scalars as scalars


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


def _window(window_size: Any) -> Any:
    """Any negative side is open. What is no pair is left for `attention` to refuse."""
    if isinstance(window_size, Tensor | np.ndarray):
        window_size = window_size.tolist()
    if not isinstance(window_size, tuple | list):
        return window_size
    return tuple(max(integer("each side of window_size", side), -1) for side in window_size)
