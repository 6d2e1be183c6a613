"""The way of a call that a tracer, a transform, a dispatch mode or a tensor subclass must see: to the torch ops."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from attnhub.call.autograd_internals import may_hide_derivatives
from attnhub.call.check_calls import check_call
from attnhub.call.compiler_internals import guard_offsets
from attnhub.call.inputs import CallKind, CheckedCall
from attnhub.call.sizes import Bounds
from attnhub.call.torch_internals import is_transformed
from attnhub.runtime import autograd, batching, flops, function_ops, ops  # noqa: F401, since two only register rules


def attend(kind: CallKind, tensors: Any, scalars: tuple[Any, ...], bounds: Bounds, choice: str) -> Sequence[Any]:
    call = check_call(kind, tensors, scalars, bounds, choice)[0]
    if not torch.compiler.is_dynamo_compiling():
        flops.teach_counters()
    elif kind == "cache" and call.tensors.k_new is not None:
        guard_offsets(call.tensors.k_cache, call.tensors.v_cache)
    if function_ops.has_functions(call):
        return function_ops.attend(call)
    if kind == "cache":
        return _cache_op(call)(*ops.arguments_of(call))
    if not may_hide_derivatives(call.tensors[: ops.TENSOR_COUNT]):
        return torch.ops.attnhub.forward(*ops.arguments_of(call))
    out, lse = torch.ops.attnhub.forward(
        *ops.arguments_of(CheckedCall(kind, call.tensors, _ready_for_derivatives(call)))
    )
    return out, lse if scalars[2] is True else lse.detach()  # by `return_lse`


def _ready_for_derivatives(call: CheckedCall) -> dict[str, Any]:
    """The options of a call whose tensors may need derivatives that they do not show."""
    _, tensors, options = call
    if options["dropout_p"] > 0:  # one backend must run both passes, so the backward pass cannot be routed later
        learned = {"bias_grad": tensors.bias is not None, "sinks_grad": tensors.sinks is not None}
        return options | learned | {"grad": True, "lse_grad": True}
    # `lse_grad` without `grad` keeps the LSE for any derivative, and asks for no backward pass yet.
    return options if options["grad"] else options | {"returns_lse": True, "lse_grad": True}


def _cache_op(call: CheckedCall) -> Any:
    if call.tensors.k_new is not None:
        return torch.ops.attnhub.update_cache
    may_hide_gradient = is_transformed() and not torch.compiler.is_compiling()  # Dynamo cannot trace the Function
    return _TransformedRead.apply if may_hide_gradient else torch.ops.attnhub.read_cache


class _TransformedRead(torch.autograd.Function):
    """vmap hides that an input of a cache call requires a gradient, which the op would drop with only a warning."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return torch.ops.attnhub.read_cache(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Nothing is saved, since the backward pass only raises."""

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError("kvcache_attention is for inference, and has no gradient")
