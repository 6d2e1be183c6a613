"""Reverse-mode and forward-mode derivatives of the ops of dense and packed calls.

The derivative of one op in derivative_ops.py is another. Along the call's tensors it is the op with one more direction.
Along `d_out` or a direction, in which every op is linear, it is an op of the same order.

The formulas are the ops' own Autograd kernels, as with torch's operators. So they hold at each level of torch.func, and
in compiled and exported programs.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnhub.call import autograd_internals as internals
from attnhub.call.arguments import FIRST_SCHEMA
from attnhub.call.inputs import Tensors
from attnhub.runtime import flops, higher_derivatives, ops
from attnhub.runtime.derivative_ops import NAMES, Kind, OpCall, op_of, parse

Values = Sequence[Any]  # tensors, with None for zeros

_SLOPES = Tensors._fields.index("alibi_slopes")
_LSE_GRAD = ops.TENSOR_COUNT + FIRST_SCHEMA.index("bool lse_grad")


def gradients(call: OpCall, d_out: Tensor | None, d_lse: Tensor | None) -> list[Tensor | None]:
    """Those of q, k, v, bias and sinks, through the call's directions. None for those that the options leave out."""
    out, lse = call.saved
    found = call._replace(saved=(out.detach(), lse.detach()), incoming=_filled(out, d_out, d_lse)).run()
    return [x if wanted else None for x, wanted in zip(found, ops.needed_gradients(call.options), strict=True)]


def _filled(out: Tensor, d_out: Tensor | None, d_lse: Tensor | None) -> Values:
    return torch.zeros_like(out) if d_out is None else d_out, d_lse


def _is_any(values: Values) -> bool:
    return any(x is not None for x in values)


def _differentiated(call: OpCall, directions: Sequence[Values], incoming: Values = ()) -> Values:
    """The derivative of the call's attention along these directions, or with `incoming` its gradients."""
    if len(directions) + bool(incoming) > 2:
        incoming = incoming and _filled(call.saved[0], *incoming)
        return higher_derivatives.differentiate(Tensors(*call.tensors), call.options, directions, incoming)
    call = call._replace(saved=[x.detach() for x in call.saved], directions=directions, incoming=())
    if not incoming:
        return call.run()
    if incoming[1] is not None:
        call = call._replace(options=call.options | {"lse_grad": True})
    return gradients(call, *incoming)


def _planned_for(call: OpCall, needs: OpCall) -> OpCall:
    """The call with the gradients that turn out to be needed, which export and torch.func can hide when it is made."""
    options = call.options
    missing = ops.unplanned_gradient(options, needs.tensors)
    # Without `grad` or `lse_grad` no LSE was kept. With dropout, other options may mean a backend with another mask.
    if missing and (options["dropout_p"] or not (options["grad"] or options["lse_grad"])):
        ops.refuse_unplanned(missing)
    bias, sinks = (any(each[at] for each in (needs.tensors, *needs.directions)) for at in (3, 4))
    return call._replace(options=options | {
        "grad": True, "lse_grad": options["grad"] and options["lse_grad"], "bias_grad": options["bias_grad"] or bias,
        "sinks_grad": options["sinks_grad"] or sinks,
    })  # fmt: skip


def _saved_call(ctx: Any, values: Values) -> OpCall:
    if ctx.kind.order == 0:  # the forward op saves its own results
        return ctx.call.with_tensors(values[:-2])._replace(saved=values[-2:])
    return ctx.call.with_tensors(values)


def _wants_third_derivative(call: OpCall) -> bool:
    """`torch.autograd.functional.hvp`, for one, takes the gradient of a second derivative along a direction alone."""
    return any(x is not None and internals.is_gradient_wanted(x) for x in call.tensors[: ops.DIFFERENTIABLE])


class _Op(torch.autograd.Function):
    """Its inputs are a function that runs the op, the call, and then all the call's tensors."""

    @staticmethod
    def forward(ctx: Any, run: Any, call: OpCall, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        results, options = run(), call.options
        ctx.kind, ctx.call = call.kind, call.with_tensors([None] * len(tensors))
        ctx.set_materialize_grads(False)
        if call.incoming:
            ctx.is_differentiable = ops.needed_gradients(options)
        else:
            # An exported LSE whose gradient was not planned stays in the graph, so that asking for it raises.
            ctx.is_differentiable = True, bool(call.directions) or options["lse_grad"] or not options["grad"]
        ctx.mark_non_differentiable(*(x for x, has in zip(results, ctx.is_differentiable, strict=True) if not has))
        kept = tensors if call.saved else (*tensors, *results)
        ctx.save_for_backward(*kept)
        ctx.save_for_forward(*kept)
        return results

    @staticmethod
    def backward(ctx: Any, *arriving: Tensor | None) -> tuple[Tensor | None, ...]:
        if not _is_any(arriving):
            return (None,) * len(ctx.needs_input_grad)
        flops.teach_counters()
        needs = ctx.call.with_tensors(ctx.needs_input_grad[2:])
        call = _planned_for(_saved_call(ctx, ctx.saved_tensors), needs)
        # What arrives for gradients is one more direction, and what arrives for an output is a d_out.
        more, incoming = ([arriving], call.incoming) if call.incoming else ([], arriving)
        found = ctx.call._replace(directions=list(ctx.call.directions))
        if any(needs.tensors) and (ctx.kind.order < 2 or _wants_third_derivative(call)):
            of_tensors = _differentiated(call, [*call.directions, *more], incoming)
            found = found._replace(tensors=[*of_tensors, *found.tensors[len(of_tensors) :]])
        if any(needs.incoming):
            found = found._replace(incoming=_differentiated(call, [*call.directions, *more]))
        for at, needed in enumerate(needs.directions):
            if any(needed):
                others = [*call.directions[:at], *call.directions[at + 1 :], *more]
                found.directions[at] = _differentiated(call, others, incoming)
        pairs = zip(found.all_tensors(), ctx.needs_input_grad[2:], strict=True)
        return None, None, *(x if is_needed else None for x, is_needed in pairs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        moved = ctx.call.with_tensors(tangents[2:])
        if moved.tensors[_SLOPES] is not None:
            raise NotImplementedError("alibi_slopes cannot have a tangent: pass learned slopes as bias")
        if not (ctx.call.options["grad"] or ctx.call.options["lse_grad"]):
            raise NotImplementedError("this attnhub call was traced without derivatives, so it cannot take a tangent")
        with internals.outer_tangents_enabled():
            primals = [x if x is None else forward_ad.unpack_dual(x, level=0).primal for x in ctx.saved_tensors]
            call, terms = _saved_call(ctx, primals), []
            if _is_any(direction := moved.tensors[: ops.DIFFERENTIABLE]):
                terms.append(_differentiated(call, [*call.directions, direction], call.incoming))
            if _is_any(moved.incoming):
                terms.append(_differentiated(call, call.directions, moved.incoming))
            for at, direction in enumerate(moved.directions):
                if _is_any(direction):
                    directions = [*call.directions[:at], direction, *call.directions[at + 1 :]]
                    terms.append(_differentiated(call, directions, call.incoming))
            return tuple(
                sum(parts, first) if has else None
                for has, first, *parts in zip(ctx.is_differentiable, *terms, strict=True)
            )


def _kernel(kind: Kind, op: Any, keys: Any, *arguments: Any) -> tuple[Tensor, ...]:
    flops.teach_counters()
    run = internals.below_autograd(op, keys, arguments)
    # A compiled graph enters a dual level unnoticed. There, intercepted.py has marked the calls that may have tangents.
    if not (arguments[_LSE_GRAD] or internals.may_carry_derivatives(arguments)):
        return run()
    call = parse(kind, arguments)
    if kind.order == 2:  # nodes of their own, for `_wants_third_derivative`
        aliases = [x if x is None else x.view_as(x) for x in call.tensors[: ops.DIFFERENTIABLE]]
        call = call._replace(tensors=[*aliases, *call.tensors[ops.DIFFERENTIABLE :]])
    return internals.apply_at_this_level(_Op, run, call, *call.all_tensors())


for _kind, _name in NAMES.items():
    ops.library.impl(_name, functools.partial(_kernel, _kind, op_of(_kind)), "Autograd", with_keyset=True)
