"""Checks of single tensors, by type, dtype, rank and device, and their conversions. torch.compile traces them."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnhub.call.check_scalars import shown
from attnhub.call.inputs import CallKind

_FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
FLOAT8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
_INDEX_DTYPES = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)

LEARNED_SLOPES = "alibi_slopes requires a gradient, but has none: detach it, or pass learned slopes as bias"
LAYOUTS = {"bshd": ("batch", "seq", "heads", "dim"), "bhsd": ("batch", "heads", "seq", "dim")}
PACKED = ("tokens", "heads", "dim")


class Context(NamedTuple):
    """What the checks and conversions of an argument need to know of the rest of its call."""

    kind: CallKind
    device: torch.device
    axes: tuple[str, ...]  # of q
    dtype: torch.dtype  # of q, after autocast
    autocast: torch.dtype | None
    batch: int = 0  # known once the shapes have been checked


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


def operand(
    name: str, value: Any, axes: tuple[str, ...], device: torch.device | None, may_be_sharded: bool = False
) -> Tensor:
    return _with_axes(name, floats(name, value, device, may_be_sharded), axes)


def _with_axes(name: str, value: Tensor, axes: tuple[str, ...]) -> Tensor:
    if value.ndim != len(axes):
        raise ValueError(f"{name} must be {len(axes)}-D, ({', '.join(axes)}), but has shape {tuple(value.shape)}")
    return value


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()


def like_q(name: str, value: Any, context: Context) -> None:
    operand(name, value, context.axes, context.device)


def cache(name: str, value: Any, context: Context) -> None:
    if tensor(name, value, context.device).dtype not in _FLOAT_DTYPES + FLOAT8_DTYPES:
        raise TypeError(
            f"{name} must be float16, bfloat16, float32 or float64, or else float8_e4m3fn, float8_e4m3fnuz or "
            f"float8_e5m2, but is {value.dtype}"
        )
    _with_axes(name, value, ("batch or pages", "slots", "heads", "dim"))


def rotary_table(name: str, value: Any, context: Context) -> None:
    operand(name, value, ("positions", "rotary dim / 2"), context.device)


def any_floats(name: str, value: Any, context: Context) -> None:
    floats(name, value, context.device)


def integers(name: str, value: Any, context: Context) -> None:
    _integers(name, value, context.device)


def _integers(name: str, value: Any, device: torch.device) -> None:
    if tensor(name, value, device).dtype not in _INDEX_DTYPES:
        raise TypeError(f"{name} must hold integers, but is {value.dtype}")


def booleans(name: str, value: Any, context: Context) -> None:
    if tensor(name, value, context.device).dtype != torch.bool:
        raise TypeError(f"{name} must be boolean (True keeps), but is {value.dtype}")


def lengths(name: str, value: Any, context: Context) -> None:
    if isinstance(value, Tensor):  # an int is checked with the shapes
        integers(name, value, context)


def bias(name: str, value: Any, context: Context) -> None:
    _refuse_causal_bias(name, value)
    if tensor(name, value, context.device).dtype == torch.bool:
        raise TypeError(f"{name} must be a float tensor, but is torch.bool: pass it as mask")
    floats(name, value, context.device)


def block_mask(name: str, value: Any, context: Context) -> None:
    if value.device != context.device:
        raise ValueError(f"mask is on {value.device}, but q is on {context.device}: move it with mask.to()")


def function(name: str, value: Any, context: Context) -> None:
    for x in value.tensors:
        tensor(f"a tensor that {name} reads", x, context.device)


def mask(name: str, value: Any, context: Context) -> None:
    _refuse_causal_bias(name, value)
    if not isinstance(value, Tensor) and (callable(value) or hasattr(value, "kv_indices")):
        raise TypeError(f"{name} must be a tensor or what attnhub.block_mask returns: pass it through that first")
    if tensor(name, value, context.device).dtype != torch.bool:
        fix = "pass an additive mask as bias" if value.is_floating_point() else "pass mask.bool()"
        raise TypeError(f"{name} must be boolean (True keeps), but is {value.dtype}: {fix}")


def _refuse_causal_bias(name: str, value: Any) -> None:
    # Known by a field, since importing its class imports the compiler.
    if type(value) is not Tensor and hasattr(value, "seq_len_kv"):
        maker = f"causal_{value.variant.name.lower()}"
        if maker == "causal_lower_right" or value.seq_len_q == value.seq_len_kv:
            fix = "pass causal=True instead"
        else:
            fix = "pass it as attn_mask to attnhub.scaled_dot_product_attention, since causal=True aligns bottom right"
        raise TypeError(f"{name} is {maker}({value.seq_len_q}, {value.seq_len_kv}), which holds no values: {fix}")


def index_shape(name: str, x: Tensor, batch: int, more: str | None = None) -> None:
    """`more` names a second axis, of any size."""
    shape = x.shape
    if len(shape) != (2 if more else 1) or shape[0] != batch:
        axes = f"(batch, {more})" if more else "(batch,)"
        raise ValueError(f"{name} must have shape {axes} with batch {batch}, but has {tuple(x.shape)}")


def indices(name: str, value: Any, batch: int | None, device: torch.device, more: str | None = None) -> Tensor:
    _integers(name, value, device)
    if batch is not None:
        index_shape(name, value, batch, more)
    return as_indices(value)


def divides(part: int, whole: int) -> bool:
    return whole % part == 0 if part else whole == 0


# Each conversion returns its very argument if there is nothing to do, which is how a plan learns to skip it.


def as_operand(x: Tensor, context: Context) -> Tensor:
    if context.autocast is None or (x.dtype == torch.float64 and context.kind != "cache"):
        return x
    return x.to(dtype=context.autocast)


def as_statistics(x: Tensor, context: Context) -> Tensor:
    return x.to(dtype=statistics_dtype(context.dtype)).contiguous()


def as_float32(x: Tensor, context: Context) -> Tensor:
    return x.float()


def as_indices(x: Tensor, context: Context | None = None) -> Tensor:
    if x.dtype == torch.int64:
        x = x.clamp(-1, 2**31 - 1)  # a plain cast would wrap
    return x.int().contiguous()


def as_lengths(x: Any, context: Context) -> Tensor:
    if isinstance(x, Tensor):
        return as_indices(x)
    return torch.full((context.batch,), max(x, -1), dtype=torch.int32, device=context.device)
