"""A shortcut for the commonest call: dense, eager, and with no tensors but q, k and v.

To check, describe and route such a call takes longer than a small kernel, and depends only on shapes, dtypes, devices
and a few scalars. A model repeats the same few calls, perhaps with new lengths, so one outcome serves all near lengths.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from attnhub.call.check_calls import dense_call
from attnhub.call.inputs import Options, Tensors
from attnhub.call.problem import Problem, coarse, describe, has_steady_band, resized
from attnhub.call.torch_internals import has_ambient_effects, is_plain_eager
from attnhub.routing import selector
from attnhub.routing.backend_scope import choice_in_force
from attnhub.runtime import dispatch as _dispatch
from attnhub.runtime import ops as _ops

if TYPE_CHECKING:
    from attnhub.routing.precedent import Precedent

_MAX_SHORTCUTS = 2048


class _Shortcut(NamedTuple):
    options: Options
    problem: Problem | None  # of the first call, if the others differ in nothing but their lengths
    precedent: "Precedent | None"  # if they need only its forward pass


def attend_if_plain(q: Any, k: Any, v: Any, backend: Any, scalars: tuple[Any, ...]) -> tuple[Tensor, Any] | None:
    """The output, always (B, Sq, H, Dv), and the LSE. None if the call must go the long way.

    `scalars` is (causal, scale, window, dropout_p, softcap, finite_padding, deterministic, return_lse, layout).
    """
    operands = q, k, v
    if not is_plain_eager(operands) or has_ambient_effects():
        return None
    try:
        if scalars[-1] == "bhsd":
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        batch, seq_q, heads, dim = q.shape
        k_batch, seq_k, k_heads, k_dim = k.shape
        v_batch, seq_v, v_heads, v_dim = v.shape
        key = (
            batch, coarse(seq_q), heads, dim, k_batch, coarse(seq_k), k_heads, k_dim, v_batch, seq_v - seq_k, v_heads,
            v_dim, seq_q == seq_k, q.is_contiguous(), q.dtype, k.dtype, v.dtype, q.device, k.device, v.device, q.layout,
            k.layout, v.layout,
            torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad),
            torch.are_deterministic_algorithms_enabled(), choice_in_force(backend), scalars, *map(type, scalars),
        )  # fmt: skip
        shortcut = selector.shortcuts.get(key)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):  # no 4-D tensor, or a list for a window
        return None
    if shortcut is None:
        return _attend_and_remember(*operands, backend, scalars, key)
    tensors, (options, problem, precedent) = Tensors(q, k, v), shortcut
    if problem is None:
        problem = describe(tensors, options)
    elif problem.seq_q != seq_q or problem.seq_k != seq_k:
        problem = resized(problem, seq_q, seq_k)
    if precedent and precedent.covers(problem):
        results = _dispatch.forward_on(precedent.decision, problem, tensors)
        if results is not None:
            return results
    return _ops.attend_eagerly(problem, tensors, options)


def _attend_and_remember(
    q: Tensor, k: Tensor, v: Tensor, backend: Any, scalars: tuple[Any, ...], key: tuple[Any, ...]
) -> tuple[Tensor, Any] | None:
    causal, scale, window, dropout_p, softcap, finite_padding, deterministic, return_lse, layout = scalars
    tensors, options = dense_call(
        q, k, v, causal, scale, window, dropout_p, softcap, None, None, None, None, None, deterministic, return_lse,
        layout, backend, finite_padding,
    )  # fmt: skip
    if q.is_meta or any(type(side) not in (int, type(None)) for side in window or ()):  # a tensor side could change
        return None
    problem, precedent = describe(tensors, options), None
    results, is_steady = _ops.attend_eagerly(problem, tensors, options), has_steady_band(problem, options)
    if is_steady and not (options.grad or options.dropout_p):
        precedent = selector.precedent_for(problem, q.device, options.choice)
    if len(selector.shortcuts) >= _MAX_SHORTCUTS:
        selector.shortcuts.clear()
    selector.shortcuts[key] = _Shortcut(options, problem if is_steady else None, precedent)
    return results
