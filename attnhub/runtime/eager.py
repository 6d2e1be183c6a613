"""The way of every call: to its plan in eager mode, or to the torch ops when something must see them.

The ops run the same plans. An eager call skips them, since the dispatcher would add some 40 microseconds.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from attnhub.call import check_scalars
from attnhub.call.arguments import TUPLE_OF
from attnhub.call.inputs import CallKind, Options, Tensors
from attnhub.call.problem import Problem
from attnhub.call.sizes import Bounds
from attnhub.call.tangents import refuse_foreign_dropout
from attnhub.call.torch_internals import (
    are_ordinary,
    direct_apply,
    has_forward_tangent,
    is_batched_gradient,
    is_intercepted,
)
from attnhub.plugin import Forward
from attnhub.routing.backend_scope import choice_in_force
from attnhub.runtime import autograd, eager_functions, intercepted, ops, sharding
from attnhub.runtime.derivative_ops import OpCall
from attnhub.runtime.plan_cache import plan_for

if TYPE_CHECKING:
    from attnhub.runtime.plan import Plan

_new_tuple = tuple.__new__  # a NamedTuple's own constructor is a Python function


def attend(kind: CallKind, tensors: Any, scalars: tuple[Any, ...], bounds: Bounds, backend: Any) -> Sequence[Any]:
    """The output and the LSE, first in a sequence. The tuples are in the orders that call/arguments.py gives."""
    if scalars[1] is not None:  # the window: a list cannot be part of a key, and (5.0, 0) would equal (5, 0) there
        scalars = scalars[0], check_scalars.window("window", scalars[1]), *scalars[2:]
    choice = choice_in_force(backend)
    found = None if is_intercepted() else plan_for(kind, tensors, scalars, bounds, choice)
    if found is None:
        if kind != "cache" and sharding.is_sharded(tensors[0]):
            return sharding.attend(attend, kind, tensors, scalars, bounds, choice)
        return intercepted.attend(kind, tensors, scalars, bounds, choice)
    plan, problem = found
    tensors = _new_tuple(TUPLE_OF[kind], tensors if plan.conversions is None else plan.conversions.apply(tensors))
    if not problem.grad:
        return plan.forward(problem, ops.seeded(tensors) if problem.dropout_p else tensors)
    if problem.dropout_p:
        tensors = ops.seeded(tensors)
    if problem.score_mod or problem.block_mask:
        return eager_functions.attend(plan, problem, tensors)
    differentiable = tensors[: ops.DIFFERENTIABLE if problem.bias_grad or problem.sinks_grad else 3]
    results = _apply((plan, problem, tensors), *differentiable)
    return results if problem.returns_lse else (results, None)


class _EagerAttention(torch.autograd.Function):
    """Every input and output costs autograd time, so it sees only those that the call needs."""

    @staticmethod
    def forward(ctx: Any, call: tuple["Plan", Problem, Tensors], *_differentiable: Tensor | None) -> Any:
        plan, problem, tensors = call
        out, lse, rng_state, plan = plan.forward(problem, tensors)
        ctx.call = plan, problem, rng_state
        ctx.save_for_backward(*tensors[: ops.TENSOR_COUNT], out, lse)
        if not problem.returns_lse:
            return out
        ops.declare_lse(ctx, lse, problem.lse_grad)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        plan, problem, rng_state = ctx.call
        incoming = d_out, d_lse
        *inputs, out, lse = ctx.saved_tensors
        # A raw kernel cannot read a wrapped gradient, and has no derivative. The op can and has.
        is_wrapped = is_intercepted() or not are_ordinary(incoming) or any(map(is_batched_gradient, incoming))
        if is_wrapped or torch.is_grad_enabled():
            if options := _op_options(plan, problem):
                return None, *autograd.gradients(OpCall(inputs, options, (out, lse)), d_out, d_lse)
            if has_forward_tangent(incoming):
                refuse_foreign_dropout(plan.route.forward)
            d_out, d_lse = (_unwrapped(x) if x is not None and is_wrapped else x for x in incoming)
        d_out = torch.zeros_like(out) if d_out is None else d_out
        arguments = problem, Tensors(*inputs), Forward(out, lse, rng_state), d_out, d_lse
        if not torch.is_grad_enabled():
            return None, *plan.backward(*arguments)
        return None, *_DifferentiableOnce.apply((plan, arguments), d_out, d_lse, *inputs[: ops.DIFFERENTIABLE])


_apply = direct_apply(_EagerAttention)


def _op_options(plan: "Plan", problem: Problem) -> Options | None:
    """Those with which the ops repeat this call. None if its dropout mask does not follow from its seed alone."""
    from attnhub.registry.specs import registry  # here, since both need pydantic, which would slow `import attnhub`
    from attnhub.routing.choice import exactly

    options = plan.options | {"max_seqlen_q": problem.seq_q, "max_seqlen_k": problem.seq_k}
    if not problem.dropout_p:
        return options
    backend = plan.route.forward
    return options | {"choice": exactly(backend)} if registry().specs[backend].dropout == "seeded" else None


class _DifferentiableOnce(torch.autograd.Function):
    """The backward pass of such dropout under `create_graph=True`. Gradients that looked constant would give 0."""

    @staticmethod
    def forward(ctx: Any, call: tuple["Plan", Any], *_differentiable: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.plan, arguments = call
        return tuple(ctx.plan.backward(*arguments))

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        refuse_foreign_dropout(ctx.plan.route.forward)


def _unwrapped(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)
