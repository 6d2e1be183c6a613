"""A shortcut for the commonest call: dense, eager, and with no tensors but q, k and v.

Checking such a call and describing it depend only on shapes, dtypes, devices and a few scalars, and take longer than a
small kernel. A model repeats the same few calls, so the outcome is kept.
"""

from typing import Any

import torch
from torch import Tensor

from attnhub import _ops
from attnhub._inputs import Options, Tensors
from attnhub._internals import has_ambient_effects, is_plain_eager
from attnhub._problem import Problem, describe
from attnhub.checks.calls import dense_call
from attnhub.routing.override import choice_in_force

_MAX_CALLS = 1024
_checked: dict[tuple[Any, ...], tuple[Problem, Options]] = {}


def attend_if_plain(q: Any, k: Any, v: Any, backend: Any, scalars: tuple[Any, ...]) -> tuple[Tensor, Any] | None:
    """The output, always (B, Sq, H, Dv), and the LSE. None if the call must go the long way.

    `scalars` is (causal, scale, window, dropout_p, softcap, deterministic, return_lse, layout).
    """
    if not is_plain_eager((q, k, v)) or has_ambient_effects():
        return None
    try:
        key = (
            q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype, q.device, k.device, v.device, q.layout, k.layout,
            v.layout, q.stride(),
            torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad),
            torch.are_deterministic_algorithms_enabled(), choice_in_force(backend), scalars, *map(type, scalars),
        )  # fmt: skip
        known = _checked.get(key)
    except (AttributeError, RuntimeError, TypeError):  # no tensor, a nested one, or a list for a window
        return None
    causal, scale, window, dropout_p, softcap, deterministic, return_lse, layout = scalars
    if known is None:
        tensors, options = dense_call(
            q, k, v, causal, scale, window, dropout_p, softcap, None, None, None, None, None, deterministic, return_lse,
            layout, backend,
        )  # fmt: skip
        if q.is_meta or any(type(side) not in (int, type(None)) for side in window or ()):  # a tensor side could change
            return None
        if len(_checked) >= _MAX_CALLS:
            _checked.clear()
        known = _checked[key] = describe(tensors, options), options
    elif layout == "bhsd":
        tensors = Tensors(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    else:
        tensors = Tensors(q, k, v)
    return _ops.attend_eagerly(known[0], tensors, known[1])
