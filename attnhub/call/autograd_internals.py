"""The private torch names that the ops' Autograd kernels need. tests/call/test_internals.py fails when one moves."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad

from attnhub.call.torch_internals import direct_apply, has_forward_tangent, is_transformed


def may_hide_derivatives(tensors: Iterable[Tensor | None]) -> bool:
    """Whether one of these tensors may need a derivative although it requires no gradient."""
    return (is_transformed() and torch.is_grad_enabled()) or has_forward_tangent(tensors)


def may_carry_derivatives(arguments: Iterable[Any]) -> bool:
    """Whether an op's Autograd kernel may have something to record."""
    is_recording = _C.is_grad_enabled() and _C._any_requires_grad(*arguments)
    return is_recording or forward_ad._current_level >= 0 or is_transformed()


def below_autograd(op: Any, keys: _C.DispatchKeySet, arguments: Iterable[Any]) -> Callable[[], Any]:
    """Returns the rest of a call that has reached an op's Autograd kernel.

    An autograd.Function turns both kinds of gradient off for its forward, but the outer levels of torch.func need them.
    """
    modes = (_C.is_grad_enabled(), _C._is_fwd_grad_enabled()) if is_transformed() else None

    def run() -> Any:
        with _C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & _C._after_autograd_keyset, *arguments)

    def run_in_modes() -> Any:
        assert modes
        with torch.set_grad_enabled(modes[0]), forward_ad._set_fwd_grad_enabled(modes[1]):
            return run()

    return run_in_modes if modes else run


def apply_at_this_level(function: type[torch.autograd.Function], *arguments: Any) -> Any:
    """`function.apply` in an op's Autograd kernel, which torch.func calls once for each of its levels."""
    was_allowed = _C._functorch.get_single_level_autograd_function_allowed()
    _C._functorch.set_single_level_autograd_function_allowed(True)
    try:
        return direct_apply(function)(*arguments)
    finally:
        _C._functorch.set_single_level_autograd_function_allowed(was_allowed)


def outer_tangents_enabled() -> contextlib.AbstractContextManager[Any]:
    """For the `jvp` of an autograd.Function, in which an outer `torch.func.jvp` would lose its tangents in silence."""
    return forward_ad._set_fwd_grad_enabled(True)


def is_gradient_wanted(x: Tensor) -> bool:
    """Whether the running backward pass goes on through `x`, which is no leaf. `needs_input_grad` only says it may."""
    return x.grad_fn is not None and _C._will_engine_execute_node(x.grad_fn)
