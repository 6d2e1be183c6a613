"""The torch ops, and autograd for them.

The ops are opaque: they find their plan at run time, when shapes are concrete, so one compiled graph serves every
length. Their arguments are the tensors, for the backward op the results too, and the options.
"""

from typing import Any, NoReturn, get_type_hints

import torch
from torch import Tensor

from attnhub.call.arguments import DEFAULT_OPTIONS, FIRST_SCHEMA, LATER_SCHEMA, TENSORS
from attnhub.call.check_tensors import LEARNED_SLOPES, statistics_dtype
from attnhub.call.errors import UnsupportedError
from attnhub.call.inputs import CacheTensors, CallKind, CheckedCall, Options, Tensors
from attnhub.call.torch_internals import activation_memory_budget, is_transformed
from attnhub.plugin import Forward, Gradients
from attnhub.runtime.plan_cache import plan_for_checked

DIFFERENTIABLE = len(Gradients._fields)
_GRADIENT_OPTIONS = {row.name: row.gradient for row in TENSORS if row.gradient}
_RESULTS_AT = len(Tensors._fields) + len(FIRST_SCHEMA)  # in the backward op, the later options come after the results
_RESULTS = ["Tensor out", "Tensor lse", "Tensor d_out", "Tensor? d_lse"]


def attend(call: CheckedCall) -> tuple[Tensor, Tensor]:
    kind, tensors, options = call
    if kind != "cache":
        op = _TransformedAttention.apply if is_transformed() else torch.ops.attnhub.forward
    elif tensors.k_new is not None:
        op = torch.ops.attnhub.update_cache
    else:
        may_hide_gradient = is_transformed() and not torch.compiler.is_compiling()  # Dynamo cannot trace the Function
        op = _TransformedRead.apply if may_hide_gradient else torch.ops.attnhub.read_cache
    return op(*(seeded(tensors) if options["dropout_p"] > 0 else tensors), *options.values())


def seeded(tensors: Tensors) -> Tensors:
    # Drawn outside the op: inside, the compiler would merge two equal calls into one mask.
    return Tensors(*tensors[:-1], torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=tensors.q.device))


def gradients(
    saved: tuple[Any, ...], options: Options, d_out: Tensor | None, d_lse: Tensor | None
) -> list[Tensor | None]:
    *inputs, out, lse = saved
    arguments = [*inputs, *options.values()]
    results = out, lse, torch.zeros_like(out) if d_out is None else d_out, d_lse if options["lse_grad"] else None
    op = _TransformedBackward.apply if is_transformed() else torch.ops.attnhub.backward
    found = op(*arguments[:_RESULTS_AT], *results, *arguments[_RESULTS_AT:])
    return [x if wanted else None for x, wanted in zip(found, _needed_gradients(options), strict=True)]


def declare_lse(ctx: Any, lse: Tensor | None, has_gradient: bool) -> None:
    ctx.set_materialize_grads(False)
    if not has_gradient:
        ctx.mark_non_differentiable(lse)


def refuse_second_derivative(ctx: Any, *_: Tensor) -> NoReturn:
    raise NotImplementedError("attnhub has no second derivative")


def _call_of(arguments: tuple[Any, ...], tuple_type: Any = Tensors) -> CheckedCall:
    """The dispatcher leaves out the last options where they have their defaults."""
    count = len(tuple_type._fields)
    tensors = tuple_type(*arguments[:count])
    kind: CallKind = "cache" if tuple_type is CacheTensors else "dense" if tensors.cu_seqlens_q is None else "packed"
    return CheckedCall(kind, tensors, DEFAULT_OPTIONS | dict(zip(DEFAULT_OPTIONS, arguments[count:], strict=False)))


def _backward_call_of(arguments: tuple[Any, ...]) -> tuple[CheckedCall, tuple[Any, ...]]:
    end = _RESULTS_AT + len(_RESULTS)
    return _call_of(arguments[:_RESULTS_AT] + arguments[end:]), arguments[_RESULTS_AT:end]


def _traced(call: CheckedCall) -> CheckedCall:
    return call._replace(options=call.options | {"traced": call.kind != "cache"})


def _run(call: CheckedCall) -> tuple[Tensor, Tensor]:
    """An op must return a tensor, so an LSE that nobody needs is an empty one."""
    plan, problem = plan_for_checked(_traced(call))
    out, lse, _, _ = plan.forward(problem, call.tensors)
    return out, out.new_empty(0, dtype=statistics_dtype(out.dtype)) if lse is None else lse


def _shapes(call: CheckedCall) -> tuple[Tensor, Tensor]:
    (q, _, v), options = call.tensors[:3], call.options
    if options["dropout_p"] > 0 and options["grad"] and activation_memory_budget() < 1:
        raise UnsupportedError(
            "dropout_p > 0 cannot be compiled with activation_memory_budget < 1: the compiler may draw a new seed "
            "for the backward pass. Use torch.utils.checkpoint instead"
        )
    lse_shape = (*q.shape[:-3], q.shape[-2], q.shape[-3]) if options["returns_lse"] or options["grad"] else (0,)
    return q.new_empty((*q.shape[:-1], v.shape[-1])), q.new_empty(lse_shape, dtype=statistics_dtype(q.dtype))


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    call, (out, lse, d_out, d_lse) = _backward_call_of(arguments)
    plan, problem = plan_for_checked(_traced(call))  # the forward op's, since it has the same arguments
    saved = Forward(out.contiguous(), lse.contiguous())
    found = plan.current(problem).backward(problem, call.tensors, saved, d_out, d_lse)
    needed = zip(found, _needed_gradients(call.options), strict=True)
    return tuple(x.contiguous() if wanted and x is not None else out.new_empty(0) for x, wanted in needed)


def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    needed = zip(arguments, _needed_gradients(_backward_call_of(arguments)[0].options), strict=False)
    return tuple(x.new_empty(x.shape) if wanted else arguments[0].new_empty(0) for x, wanted in needed)


def _needed_gradients(options: Options) -> list[bool]:
    return [options[_GRADIENT_OPTIONS[name]] for name in Gradients._fields]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, tensors, ctx.options = _call_of(inputs)
    ctx.save_for_backward(*tensors, *output)
    declare_lse(ctx, output[1], ctx.options["lse_grad"])


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    if name := _unplanned_gradient(ctx):
        raise RuntimeError(
            f"this attnhub call was traced without a gradient for {name}: trace it again with a {name} that "
            "requires one"
        )
    return *gradients(ctx.saved_tensors, ctx.options, d_out, d_lse), *[None] * (
        len(ctx.needs_input_grad) - DIFFERENTIABLE
    )


def _differentiate_transformed(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    if name := _unplanned_gradient(ctx):
        raise NotImplementedError(
            f"attnhub cannot give {name} a gradient from outside vmap or another torch.func transform: put "
            "torch.func.grad inside vmap, or fold the mapped axis into the batch and call attnhub once"
        )
    return _differentiate(ctx, d_out, d_lse)


def _unplanned_gradient(ctx: Any) -> str | None:
    """Export and vmap can hide, when the call is checked, that an input will need a gradient."""
    needed = dict(zip(Tensors._fields, ctx.needs_input_grad, strict=False))
    if needed["alibi_slopes"]:
        raise ValueError(LEARNED_SLOPES)
    planned = zip(Gradients._fields, _needed_gradients(ctx.options), strict=True)
    return next((name for name, is_planned in planned if needed[name] and not is_planned), None)


class _TransformedAttention(torch.autograd.Function):
    """The forward op under torch.func, which cannot use the autograd formula that an op registers."""

    generate_vmap_rule = True
    setup_context = staticmethod(_setup_context)
    backward = staticmethod(_differentiate_transformed)

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
        return torch.ops.attnhub.forward(*arguments)


class _TransformedBackward(torch.autograd.Function):
    generate_vmap_rule = True
    backward = staticmethod(refuse_second_derivative)

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return torch.ops.attnhub.backward(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Nothing is saved, since its own backward pass only raises."""


class _TransformedRead(_TransformedBackward):
    """vmap hides that an input of a cache call requires a gradient, which the op would drop with only a warning."""

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return torch.ops.attnhub.read_cache(*arguments)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError("kvcache_attention is for inference, and has no gradient")


_library = torch.library.Library("attnhub", "DEF")


def _define(name: str, tuple_type: type, run: Any, shapes: Any, results: list[str], returns: int, **types: str) -> None:
    hints = get_type_hints(tuple_type).items()
    tensors = [f"{types.get(field, 'Tensor' if hint is Tensor else 'Tensor?')} {field}" for field, hint in hints]
    parameters, returned = (
        ", ".join([*tensors, *FIRST_SCHEMA, *results, *LATER_SCHEMA]),
        ", ".join(["Tensor"] * returns),
    )
    tags = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides
    _library.define(f"{name}({parameters}) -> ({returned})", tags=tags)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnhub::{name}", shapes, lib=_library)


def _define_forward(name: str, tuple_type: type, **types: str) -> None:
    _define(
        name, tuple_type, lambda *arguments: _run(_call_of(arguments, tuple_type)),
        lambda *arguments: _shapes(_call_of(arguments, tuple_type)), [], 2, **types,
    )  # fmt: skip


_define_forward("forward", Tensors)
_define_forward("read_cache", CacheTensors)
_define_forward("update_cache", CacheTensors, k_cache="Tensor(a!)", v_cache="Tensor(b!)")
_define("backward", Tensors, _backward, _backward_shapes, _RESULTS, DIFFERENTIABLE)
torch.library.register_autograd("attnhub::forward", _differentiate, setup_context=_setup_context, lib=_library)
torch.library.register_autograd("attnhub::backward", refuse_second_derivative, lib=_library)
