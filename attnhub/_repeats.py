"""A shortcut for the commonest call: dense, eager, and with no tensors but q, k and v.

Checking such a call and describing it depend only on shapes, dtypes, devices and a few scalars, and take longer than a
small kernel. A model repeats the same few calls, perhaps with new lengths, so the outcome is kept.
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
_kinds: dict[tuple[Any, ...], Options] = {}  # whatever the batch and lengths


def attend_if_plain(q: Any, k: Any, v: Any, backend: Any, scalars: tuple[Any, ...]) -> tuple[Tensor, Any] | None:
    """The output, always (B, Sq, H, Dv), and the LSE. None if the call must go the long way.

    `scalars` is (causal, scale, window, dropout_p, softcap, deterministic, return_lse, layout).
    """
    if not is_plain_eager((q, k, v)) or has_ambient_effects():
        return None
    try:
        key = (
            q.shape, k.shape, v.shape, q.stride(), q.dtype, k.dtype, v.dtype, q.device, k.device, v.device, q.layout,
            k.layout, v.layout,
            torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad),
            torch.are_deterministic_algorithms_enabled(), choice_in_force(backend), scalars, *map(type, scalars),
        )  # fmt: skip
        known = _checked.get(key)
    except (AttributeError, RuntimeError, TypeError):  # no tensor, a nested one, or a list for a window
        return None
    if known is None:
        return _attend_to_new_shape(q, k, v, backend, scalars, key)
    return _ops.attend_eagerly(known[0], _as_bshd(q, k, v, scalars[-1]), known[1])


def _attend_to_new_shape(
    q: Tensor, k: Tensor, v: Tensor, backend: Any, scalars: tuple[Any, ...], key: tuple[Any, ...]
) -> tuple[Tensor, Any] | None:
    causal, scale, window, dropout_p, softcap, deterministic, return_lse, layout = scalars
    try:
        (batch, _, heads, dim), (k_batch, keys, k_heads, k_dim), (v_batch, values, v_heads, v_dim) = (
            [(b, s, h, d) for b, h, s, d in key[:3]] if layout == "bhsd" else key[:3]
        )
    except ValueError:  # not 4-D
        return None
    kind = key[4:], heads, dim, k_heads, k_dim, v_heads, v_dim, batch == k_batch == v_batch and keys == values
    if options := _kinds.get(kind):
        tensors = _as_bshd(q, k, v, layout)
    else:
        tensors, options = dense_call(
            q, k, v, causal, scale, window, dropout_p, softcap, None, None, None, None, None, deterministic, return_lse,
            layout, backend,
        )  # fmt: skip
        if q.is_meta or any(type(side) not in (int, type(None)) for side in window or ()):  # a tensor side could change
            return None
        _kinds[kind] = options
    if len(_checked) >= _MAX_CALLS:
        _checked.clear()
        _kinds.clear()
    problem = describe(tensors, options)
    _checked[key] = problem, options
    return _ops.attend_eagerly(problem, tensors, options)


def _as_bshd(q: Tensor, k: Tensor, v: Tensor, layout: str) -> Tensors:
    return Tensors(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)) if layout == "bhsd" else Tensors(q, k, v)
