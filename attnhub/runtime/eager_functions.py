"""Autograd for an eager call with a score function or a block mask. Through the ops it would take a millisecond."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attnhub.call.inputs import CheckedCall, Tensors
from attnhub.call.problem import Problem
from attnhub.call.torch_internals import are_ordinary, direct_apply, is_batched_gradient, is_intercepted
from attnhub.plugin import Forward
from attnhub.runtime import function_ops, ops

if TYPE_CHECKING:
    from attnhub.runtime.plan import Plan


def attend(plan: "Plan", problem: Problem, tensors: Tensors) -> tuple[Tensor, Tensor | None]:
    learned = tensors.score_mod.tensors if problem.score_mod_grad else ()
    count = ops.DIFFERENTIABLE if learned or problem.bias_grad or problem.sinks_grad else 3
    results = _apply((plan, problem, tensors), *tensors[:count], *learned)
    return results if problem.returns_lse else (results, None)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple["Plan", Problem, Tensors], *_differentiable: Tensor | None) -> Any:
        plan, problem, tensors = call
        out, lse, rng_state, plan = plan.forward(problem, tensors)
        functions = tensors.block_mask, tensors.score_mod
        ctx.call = plan, problem, rng_state, functions
        captured = [x for each in functions if each is not None for x in each.tensors]  # so that a change raises
        ctx.save_for_backward(out, lse, *tensors[: ops.TENSOR_COUNT], *captured)
        if not problem.returns_lse:
            return out
        ops.declare_lse(ctx, lse, problem.lse_grad)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        plan, problem, rng_state, functions = ctx.call
        out, lse, *inputs = ctx.saved_tensors
        tensors, incoming = Tensors(*inputs[: ops.TENSOR_COUNT], *functions), (d_out, d_lse)
        is_wrapped = is_intercepted() or not are_ordinary(incoming) or any(map(is_batched_gradient, incoming))
        found: Any
        if is_wrapped or torch.is_grad_enabled():  # the op serves these, or says why not
            options = plan.options | {"max_seqlen_q": problem.seq_q, "max_seqlen_k": problem.seq_k}
            found = function_ops.gradients(CheckedCall(problem.call, tensors, options), out, lse, d_out, d_lse)
        else:
            d_out = torch.zeros_like(out) if d_out is None else d_out
            found = plan.backward(problem, tensors, Forward(out, lse, rng_state), d_out, d_lse)
            found = *found[: ops.DIFFERENTIABLE], *(found.score_mod or ())
        return None, *(x if is_needed else None for x, is_needed in zip(found, ctx.needs_input_grad[1:], strict=False))


_apply = direct_apply(_Attention)
