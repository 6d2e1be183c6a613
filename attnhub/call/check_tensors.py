"""Checks of single tensors, by shape, dtype and device alone. torch.compile traces them."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from attnhub.call.check_scalars import shown

_FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_INDEX_DTYPES = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)

LEARNED_SLOPES = "alibi_slopes requires a gradient, but has none: detach it, or pass learned slopes as bias"


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the LSE, the sinks and the slopes."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def tensor(name: str, value: Any, device: torch.device | None, may_be_sharded: bool = False) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, but is {shown(value)}")
    if type(value) is not Tensor and not may_be_sharded and hasattr(value, "device_mesh"):
        raise TypeError(
            f"{name} is a DTensor, but must be a plain tensor: pass its to_local(). That is enough for shards of the "
            "batch or the heads, while shards of a sequence need attnhub.distributed"
        )
    if value.is_nested or value.layout != torch.strided:
        raise TypeError(f"{name} must be an ordinary strided tensor, but is nested or sparse")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but q is on {device}: move it there")
    return value


def floats(name: str, value: Any, device: torch.device | None, may_be_sharded: bool = False) -> Tensor:
    if tensor(name, value, device, may_be_sharded).dtype not in _FLOAT_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, but is {value.dtype}")
    return value


def operand(name: str, value: Any, axes: tuple[str, ...], device: torch.device | None) -> Tensor:
    if floats(name, value, device).ndim != len(axes):
        raise ValueError(f"{name} must be {len(axes)}-D, ({', '.join(axes)}), but has shape {tuple(value.shape)}")
    return value


def autocast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == torch.float64 else x.to(dtype)


def is_autocasting(device: torch.device) -> bool:
    kind = device.type
    return (kind in ("cuda", "cpu") or torch.amp.is_autocast_available(kind)) and torch.is_autocast_enabled(kind)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else contextlib.nullcontext()


def indices(name: str, value: Any, shape: tuple[int | None, ...], axes: str, device: torch.device) -> Tensor:
    """An integer tensor as contiguous int32. None in `shape` admits any size."""
    if tensor(name, value, device).dtype not in _INDEX_DTYPES:
        raise TypeError(f"{name} must hold integers, but is {value.dtype}")
    if value.ndim != len(shape) or any(n is not None and n != m for n, m in zip(shape, value.shape, strict=True)):
        known = "" if shape[0] is None else f" with batch {shape[0]}"
        raise ValueError(f"{name} must have shape {axes}{known}, but has {tuple(value.shape)}")
    if value.dtype == torch.int64:
        value = value.clamp(-1, 2**31 - 1)  # a plain cast would wrap
    return (value if value.dtype == torch.int32 else value.int()).contiguous()


def offsets(name: str, value: Any, device: torch.device) -> Tensor:
    checked = indices(name, value, (None,), "(batch + 1,)", device)
    if checked.shape[0] == 0:
        raise ValueError(f"{name} must have batch + 1 entries, the first of them 0, but is empty")
    return checked


def alibi_slopes(value: Any, batch: int, q: Tensor) -> Tensor:
    heads = q.shape[-2]
    if floats("alibi_slopes", value, q.device).shape != ((heads,) if value.ndim == 1 else (batch, heads)):
        raise ValueError(f"alibi_slopes must have shape ({heads},) or ({batch}, {heads}), but has {tuple(value.shape)}")
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(LEARNED_SLOPES)
    return value.to(statistics_dtype(q.dtype)).contiguous()


def sinks(value: Any, q: Tensor) -> Tensor:
    if floats("sinks", value, q.device).shape != (q.shape[-2],):
        raise ValueError(f"sinks must have shape ({q.shape[-2]},), a logit per head, but has {tuple(value.shape)}")
    return value.to(statistics_dtype(q.dtype)).contiguous()


def bias(value: Any, scores: tuple[int, ...], device: torch.device) -> Tensor:
    _refuse_causal_bias("bias", value)
    if tensor("bias", value, device).dtype == torch.bool:
        raise TypeError("bias must be a float tensor, but is torch.bool: pass it as mask")
    return _per_score("bias", floats("bias", value, device), scores)


def mask(value: Any, scores: tuple[int, ...], device: torch.device) -> Tensor:
    _refuse_causal_bias("mask", value)
    if tensor("mask", value, device).dtype != torch.bool:
        fix = "pass an additive mask as bias" if value.is_floating_point() else "pass mask.bool()"
        raise TypeError(f"mask must be boolean (True keeps), but is {value.dtype}: {fix}")
    return _per_score("mask", value, scores)


def _refuse_causal_bias(name: str, value: Any) -> None:
    # Known by a field, since importing its class imports the compiler.
    if type(value) is not Tensor and hasattr(value, "seq_len_kv"):
        maker = f"causal_{value.variant.name.lower()}"
        if maker == "causal_lower_right" or value.seq_len_q == value.seq_len_kv:
            fix = "pass causal=True instead"
        else:
            fix = "pass it as attn_mask to attnhub.scaled_dot_product_attention, since causal=True aligns bottom right"
        raise TypeError(f"{name} is {maker}({value.seq_len_q}, {value.seq_len_kv}), which holds no values: {fix}")


def _per_score(name: str, value: Tensor, scores: tuple[int, ...]) -> Tensor:
    if value.ndim != 4:
        if value.ndim == 3:
            fix = f"{name}[:, None] for (B, Sq, Sk), or {name}[None] for (H, Sq, Sk)"
        else:
            fix = f"{name}[:, None, None, :] for padding (B, Sk), or {name}[None, None] for (Sq, Sk)"
        raise ValueError(f"{name} must be 4-D, (B, H, Sq, Sk), but has shape {tuple(value.shape)}. Use {fix}")
    for size, full in zip(value.shape, scores, strict=True):
        if size != 1 and size != full:
            raise ValueError(
                f"each axis of {name} must be that of (B, H, Sq, Sk) = {scores} or 1, but its shape is "
                f"{tuple(value.shape)}"
            )
    return value


def matching_heads(q: Tensor, k: Tensor, v: Tensor, k_name: str, v_name: str, head_axis: int = -2) -> None:
    """q, k and v agree in dtype, head dim and head counts."""
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, {k_name} and {v_name} must share a dtype, but are {q.dtype}, {k.dtype} and {v.dtype}")
    if k_shape[:-1] != v_shape[:-1]:
        raise ValueError(
            f"{k_name} and {v_name} must agree in all but the head dim, but are {tuple(k_shape)} and {tuple(v_shape)}"
        )
    if q_shape[-1] != k_shape[-1]:
        raise ValueError(f"q and {k_name} must share a head dim, but have {q_shape[-1]} and {k_shape[-1]}")
    if not divides(k_shape[head_axis], q_shape[head_axis]):
        seq_axis = 2 if head_axis == 1 else 1
        swapped = q.ndim == 4 and divides(k_shape[seq_axis], q_shape[seq_axis])
        raise ValueError(
            f"the {k_shape[head_axis]} heads of {k_name} must divide the {q_shape[head_axis]} heads of q."
            + (" Are the heads and seq axes swapped? See the layout argument of attention()." if swapped else "")
        )


def divides(part: int, whole: int) -> bool:
    return whole % part == 0 if part else whole == 0
