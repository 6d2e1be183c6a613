"""The torch ops, and autograd for them.

The ops are opaque: they select a backend at run time, when shapes are concrete, so one compiled graph serves every
length. A plain eager call runs the same functions without the dispatcher, which would add some 40 microseconds.
"""

from typing import Any, NoReturn, get_type_hints

import torch
from torch import Tensor

from attnhub.call.check_calls import refuse_tangents
from attnhub.call.check_tensors import LEARNED_SLOPES, statistics_dtype
from attnhub.call.errors import UnsupportedError
from attnhub.call.inputs import CacheTensors, Options, Tensors
from attnhub.call.problem import Problem, describe
from attnhub.call.torch_internals import (
    activation_memory_budget,
    direct_apply,
    is_batched_gradient,
    is_plain_eager,
    is_transformed,
)
from attnhub.plugin import Forward, Gradients
from attnhub.routing import selector
from attnhub.runtime import dispatch as _dispatch


def attend(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    if tensors.q.is_meta or not is_plain_eager(tensors):
        op = _TransformedAttention.apply if is_transformed() else torch.ops.attnhub.forward
        return op(*(_seeded(tensors) if options.dropout_p > 0 else tensors), *options)
    return attend_eagerly(describe(tensors, options), tensors, options)


def attend_eagerly(problem: Problem, tensors: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    if options.dropout_p:
        tensors = _seeded(tensors)
    if not options.grad:
        return _dispatch.forward(problem, tensors, options)[0][:2]
    differentiable = tensors[: _DIFFERENTIABLE if options.bias_grad or options.sinks_grad else 3]
    results = _apply_eagerly((problem, tensors, options), *differentiable)
    return results if options.returns_lse else (results, None)


def _seeded(tensors: Tensors) -> Tensors:
    # Drawn outside the op: inside, the compiler would merge two equal calls into one mask.
    return Tensors(*tensors[:-1], torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=tensors.q.device))


def attend_to_cache(tensors: CacheTensors, options: Options) -> tuple[Tensor, Tensor | None]:
    if tensors.q.is_meta or not is_plain_eager(tensors):
        if tensors.k_new is not None:
            return torch.ops.attnhub.update_cache(*tensors, *options)
        may_hide_gradient = is_transformed() and not torch.compiler.is_compiling()  # Dynamo cannot trace the Function
        op = _TransformedRead.apply if may_hide_gradient else torch.ops.attnhub.read_cache
        return op(*tensors, *options)
    return _dispatch.cache(tensors, options)[:2]


_DIFFERENTIABLE = len(Gradients._fields)
_TENSORS = len(Tensors._fields)
_INPUTS = _TENSORS + len(Options._fields)


class _EagerAttention(torch.autograd.Function):
    """Every input and output costs autograd time, so it sees only those that the call needs."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Problem, Tensors, Options], *_differentiable: Tensor | None) -> Any:
        (out, lse, ctx.rng_state), ctx.decision = _dispatch.forward(*call)
        _, tensors, options = call
        if options.returns_lse:
            _save(ctx, tensors, options, out, lse)
            return out, lse
        ctx.options = options
        ctx.save_for_backward(*tensors, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        refuse_tangents((d_out, d_lse))
        if not is_plain_eager((d_out, d_lse)) or is_batched_gradient(d_out) or is_batched_gradient(d_lse):
            # A raw kernel cannot read a wrapped gradient. The op unwraps it, but may pick a backend with another mask.
            if not ctx.options.dropout_p:
                return None, *_gradients_by_op(ctx, d_out, d_lse)
            d_out, d_lse = (None if x is None else _unwrapped(x) for x in (d_out, d_lse))
        *inputs, out, lse = ctx.saved_tensors
        d_out = torch.zeros_like(out) if d_out is None else d_out
        arguments = (ctx.decision, Tensors(*inputs), Forward(out, lse, ctx.rng_state), d_out, d_lse)
        if not torch.is_grad_enabled():
            return None, *_dispatch.backward(*arguments)
        return None, *_NoSecondDerivative.apply(arguments, d_out, d_lse, *inputs[:_DIFFERENTIABLE])


_apply_eagerly = direct_apply(_EagerAttention)


class _NoSecondDerivative(torch.autograd.Function):
    """The backward pass under `create_graph=True`. Gradients that looked constant would give a silent zero."""

    @staticmethod
    def forward(ctx: Any, arguments: tuple[Any, ...], *_differentiable: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(_dispatch.backward(*arguments))

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError("attnhub has no second derivative")


def _unwrapped(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)


def _save(ctx: Any, tensors: Tensors, options: Options, out: Tensor, lse: Tensor | None) -> None:
    ctx.options = options
    ctx.save_for_backward(*tensors, out, lse)
    ctx.set_materialize_grads(False)
    if not options.lse_grad:
        ctx.mark_non_differentiable(lse)


def _split(arguments: tuple[Any, ...]) -> tuple[Tensors, Options]:
    return Tensors(*arguments[:_TENSORS]), Options(*arguments[_TENSORS:_INPUTS])


def _split_cache(arguments: tuple[Any, ...]) -> tuple[CacheTensors, Options]:
    count = len(CacheTensors._fields)
    return CacheTensors(*arguments[:count]), Options(*arguments[count:])


def _empty_results(q: Tensor, v: Tensor, needs_lse: bool) -> tuple[Tensor, Tensor]:
    lse_shape = (*q.shape[:-3], q.shape[-2], q.shape[-3]) if needs_lse else (0,)
    return q.new_empty((*q.shape[:-1], v.shape[-1])), q.new_empty(lse_shape, dtype=statistics_dtype(q.dtype))


def _op_results(result: Forward) -> tuple[Tensor, Tensor]:
    """An op must return a tensor, so an LSE that nobody needs is an empty one."""
    out, lse, _ = result
    return out, out.new_empty(0, dtype=statistics_dtype(out.dtype)) if lse is None else lse


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, options = _split(arguments)
    return _op_results(_dispatch.forward(describe(tensors, options, traced=True), tensors, options)[0])


def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, options = _split(arguments)
    if options.dropout_p > 0 and options.grad and activation_memory_budget() < 1:
        raise UnsupportedError(
            "dropout_p > 0 cannot be compiled with activation_memory_budget < 1: the compiler may draw a new seed "
            "for the backward pass. Use torch.utils.checkpoint instead"
        )
    return _empty_results(tensors.q, tensors.v, options.returns_lse or options.grad)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = _split(arguments)
    out, lse, d_out, d_lse = arguments[_INPUTS:]
    # The choice is a pure function of these arguments, so this repeats the forward op's decision.
    decision = selector.select(describe(tensors, options, traced=True), out.device, options.choice)
    gradients = _dispatch.backward(decision, tensors, Forward(out.contiguous(), lse.contiguous()), d_out, d_lse)
    needed = zip(gradients, _needed_gradients(options), strict=True)
    return tuple(x.contiguous() if wanted and x is not None else out.new_empty(0) for x, wanted in needed)


def _needed_gradients(options: Options) -> tuple[bool, ...]:
    return options.grad, options.grad, options.grad, options.bias_grad, options.sinks_grad


def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    needed = zip(arguments, _needed_gradients(_split(arguments)[1]), strict=False)
    return tuple(x.new_empty(x.shape) if wanted else arguments[0].new_empty(0) for x, wanted in needed)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _save(ctx, *_split(inputs), *output)


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    if name := _unplanned_gradient(ctx):
        raise RuntimeError(
            f"this attnhub call was traced without a gradient for {name}: trace it again with a {name} that "
            "requires one"
        )
    return *_gradients_by_op(ctx, d_out, d_lse), *[None] * (_INPUTS - _DIFFERENTIABLE)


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


def _gradients_by_op(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> list[Tensor | None]:
    *inputs, out, lse = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else d_out
    op = _TransformedBackward.apply if is_transformed() else torch.ops.attnhub.backward
    found = op(*inputs, *ctx.options, out, lse, d_out, d_lse if ctx.options.lse_grad else None)
    return [x if wanted else None for x, wanted in zip(found, _needed_gradients(ctx.options), strict=True)]


class _TransformedAttention(torch.autograd.Function):
    """The forward op under torch.func, which cannot use the autograd formula that an op registers."""

    generate_vmap_rule = True
    setup_context = staticmethod(_setup_context)
    backward = staticmethod(_differentiate_transformed)

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
        return torch.ops.attnhub.forward(*arguments)


class _TransformedBackward(_NoSecondDerivative):
    generate_vmap_rule = True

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


def _cache(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _op_results(_dispatch.cache(*_split_cache(arguments)))


def _cache_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, options = _split_cache(arguments)
    return _empty_results(tensors.q, tensors.v_cache, options.returns_lse)


_SCHEMA_TYPES = {
    Tensor: "Tensor", Tensor | None: "Tensor?", int | None: "SymInt?", float: "float", float | None: "float?",
    bool: "bool", str: "str",
}  # fmt: skip


def _parameters(*groups: type, **overrides: str) -> str:
    fields = [field for group in groups for field in get_type_hints(group).items()]
    return ", ".join(f"{overrides.get(name, _SCHEMA_TYPES[kind])} {name}" for name, kind in fields)


_library = torch.library.Library("attnhub", "DEF")


def _define(name: str, schema: str, run: Any, shapes: Any) -> None:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnhub::{name}", shapes, lib=_library)


_RESULTS = "Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse"
_GRADIENTS = ", ".join(["Tensor"] * _DIFFERENTIABLE)
_WRITTEN = {"k_cache": "Tensor(a!)", "v_cache": "Tensor(b!)"}
_define("forward", f"({_parameters(Tensors, Options)}) -> (Tensor, Tensor)", _forward, _forward_shapes)
_define("backward", f"({_parameters(Tensors, Options)}, {_RESULTS}) -> ({_GRADIENTS})", _backward, _backward_shapes)
_define("read_cache", f"({_parameters(CacheTensors, Options)}) -> (Tensor, Tensor)", _cache, _cache_shapes)
_define(
    "update_cache", f"({_parameters(CacheTensors, Options, **_WRITTEN)}) -> (Tensor, Tensor)", _cache, _cache_shapes
)
torch.library.register_autograd("attnhub::forward", _differentiate, setup_context=_setup_context, lib=_library)
torch.library.register_autograd("attnhub::backward", _NoSecondDerivative.backward, lib=_library)
