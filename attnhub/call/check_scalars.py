"""Checks of the arguments that are not tensors. torch.compile traces them."""

import numbers
from typing import Any

import numpy as np
import torch


def shown(value: object) -> str:
    """A value as an error message quotes it."""
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)} on {value.device}"
    text = repr(value)
    return text if len(text) <= 60 else f"of type {type(value).__name__}"


def unwrapped(value: Any) -> Any:
    """The number in a tensor or an array of one element, as PyTorch's operators take it. On a GPU this waits."""
    if isinstance(value, np.ndarray):
        return value.item() if value.size == 1 else value
    is_number = isinstance(value, torch.Tensor) and value.numel() == 1 and not value.requires_grad
    return value.item() if is_number else value


def loose_number(name: str, value: Any) -> float:
    """`number` for the drop-ins, whose originals also take a tensor or a bool."""
    value = unwrapped(value)
    return number(name, float(value) if isinstance(value, bool) else value)


def flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, bool | torch.SymBool):  # a comparison of symbolic lengths
        return True if value else False  # noqa: SIM210  # a branch adds a guard, where bool() would stay symbolic
    if isinstance(value, torch.Tensor) or getattr(value, "ndim", 0) != 0 or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, but is {shown(value)}")
    return bool(value)


def number(name: str, value: Any) -> float:
    is_number = isinstance(value, float | int | torch.SymFloat | numbers.Real)
    if not is_number or isinstance(value, bool):
        raise TypeError(f"{name} must be a Python number, but is {shown(value)}")
    if not -3e38 < value < 3e38:  # kernels take it as a float32
        raise ValueError(f"{name} must be finite in float32, but is {shown(value)}")
    return float(value)


def integer(name: str, value: Any) -> int:
    if type(value) is int or isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]  # int() would fix a symbolic length
    on_host = isinstance(value, torch.Tensor) and value.is_cpu and value.ndim == 0 and not value.is_floating_point()
    if isinstance(value, bool) or not (on_host or isinstance(value, numbers.Integral)):
        raise TypeError(f"{name} must be an int on the host, but is {shown(value)}")
    return int(value)


def length_bound(name: str, value: Any) -> int:
    bound = integer(name, value)
    if bound < 0:
        raise ValueError(f"{name} must be 0 or more, but is {bound}")
    return bound


def optional_number(name: str, value: Any) -> float | None:
    return None if value is None else number(name, value)


def deterministic(name: str, value: Any) -> bool:
    return torch.are_deterministic_algorithms_enabled() if value is None else flag(name, value)


def window(name: str, value: Any) -> tuple[int | None, int | None]:
    """How far a query sees to the left and to the right. None is open."""
    if isinstance(value, tuple | list) and len(value) == 2:
        return _window_side(value[0]), _window_side(value[1])
    if value is None:
        return None, None
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0:
        raise TypeError(
            f"{name}={value} is ambiguous. Pass (left, right): ({int(value) - 1}, 0) keeps {value} keys, the "
            f"query's own included, and ({value}, 0) keeps {value} keys before it as well as its own"
        )
    raise TypeError(f"{name} must be a pair (left, right), or None for no window, but is {shown(value)}")


def _window_side(value: Any) -> int | None:
    if value is None:
        return None
    distance = integer("each side of window", value)
    if distance < -1:
        raise ValueError(f"each side of window must be 0 or more, or None or -1 for open, but one is {distance}")
    return None if distance == -1 or distance >= 2**62 else distance  # an op takes only 64-bit integers


def softcap(name: str, value: Any) -> float | None:
    cap = optional_number(name, value)
    if cap is not None and cap < 0:
        raise ValueError(f"{name} must be positive, or None or 0 for no cap, but is {cap}")
    return cap if cap is not None and cap > 0 else None


def dropout_rate(name: str, value: Any) -> float:
    rate = number(name, value)
    if not 0 <= rate < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, but is {rate}")
    return rate


def lse_request(name: str, value: Any) -> bool | str:
    if isinstance(value, str) and value != "detached":
        raise ValueError(f'{name} must be True, False or "detached", but is {value!r}')
    return value if isinstance(value, str) else flag(name, value)
