"""The torch ops, and autograd for them.

The ops are opaque: they select a backend at run time, when shapes are concrete, so one compiled graph serves every
length. A plain eager call runs the same functions without the dispatcher, which would add some 40 microseconds.
"""

from typing import Any, NoReturn, get_type_hints

import torch
from torch import Tensor

from attnhub import _dispatch
from attnhub._errors import UnsupportedError
from attnhub._inputs import CacheTensors, Options, Tensors
from attnhub._internals import activation_memory_budget, is_plain_eager
from attnhub._problem import describe
from attnhub.checks.tensors import statistics_dtype
from attnhub.plugin import Forward, Gradients
from attnhub.routing import selector


def attend(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    q = tensors.q
    if options.dropout_p > 0:
        # Drawn outside the op: inside, the compiler would merge two equal calls into one mask.
        tensors = Tensors(*tensors[:-1], torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=q.device))
    if q.is_meta or not is_plain_eager(tensors):
        return torch.ops.attnhub.forward(*tensors, *options)
    if options.grad:
        return _EagerAttention.apply(tensors, options, *tensors[:_DIFFERENTIABLE])
    return _dispatch.forward(describe(tensors, options), tensors, options)[0][:2]


def attend_to_cache(tensors: CacheTensors, options: Options) -> tuple[Tensor, Tensor | None]:
    if tensors.q.is_meta or not is_plain_eager(tensors):
        op = torch.ops.attnhub.read_cache if tensors.k_new is None else torch.ops.attnhub.update_cache
        return op(*tensors, *options)
    return _dispatch.cache(tensors, options)[:2]


_DIFFERENTIABLE = len(Gradients._fields)
_TENSORS = len(Tensors._fields)
_INPUTS = _TENSORS + len(Options._fields)


class _EagerAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensors: Tensors, options: Options, *_differentiable: Tensor | None) -> tuple[Tensor, Any]:
        problem = describe(tensors, options)
        (out, lse, rng_state), ctx.decision = _dispatch.forward(problem, tensors, options)
        ctx.problem, ctx.rng_state = problem, rng_state
        _save(ctx, tensors, options, out, lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        *inputs, out, lse = ctx.saved_tensors
        d_out = torch.zeros_like(out) if d_out is None else d_out
        arguments = (ctx.decision, Tensors(*inputs), Forward(out, lse, ctx.rng_state), d_out, d_lse)
        if not torch.is_grad_enabled():
            return None, None, *_dispatch.backward(*arguments)
        return None, None, *_NoSecondDerivative.apply(arguments, d_out, d_lse, *inputs[:_DIFFERENTIABLE])


class _NoSecondDerivative(torch.autograd.Function):
    """The backward pass under `create_graph=True`. Gradients that looked constant would give a silent zero."""

    @staticmethod
    def forward(ctx: Any, arguments: tuple[Any, ...], *_differentiable: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(_dispatch.backward(*arguments))

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError("attnhub has no second derivative")


def _save(ctx: Any, tensors: Tensors, options: Options, out: Tensor, lse: Tensor | None) -> None:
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


def _backward(*arguments: Any) -> list[Tensor]:
    tensors, options = _split(arguments)
    out, lse, d_out, d_lse = arguments[_INPUTS:]
    # The choice is a pure function of these arguments, so this repeats the forward op's decision.
    decision = selector.select(describe(tensors, options, traced=True), out.device, options.choice)
    gradients = _dispatch.backward(decision, tensors, Forward(out.contiguous(), lse.contiguous()), d_out, d_lse)
    return [gradient.contiguous() for gradient in gradients if gradient is not None]


def _needed_gradients(options: Options) -> tuple[bool, ...]:
    return True, True, True, options.bias_grad, options.sinks_grad


def _backward_shapes(*arguments: Any) -> list[Tensor]:
    needed = _needed_gradients(_split(arguments)[1])
    return [x.new_empty(x.shape) for x, wanted in zip(arguments, needed, strict=False) if wanted]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, ctx.options = _split(inputs)
    _save(ctx, tensors, ctx.options, *output)


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    if not ctx.options.grad:
        raise RuntimeError("this attnhub call was traced without gradients: trace it again with inputs that need them")
    *inputs, out, lse = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else d_out
    d_lse = d_lse if ctx.options.lse_grad else None
    found = iter(torch.ops.attnhub.backward(*inputs, *ctx.options, out, lse, d_out, d_lse))
    gradients = [next(found) if wanted else None for wanted in _needed_gradients(ctx.options)]
    return *gradients, *[None] * (_INPUTS - _DIFFERENTIABLE)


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
_WRITTEN = {"k_cache": "Tensor(a!)", "v_cache": "Tensor(b!)"}
_define("forward", f"({_parameters(Tensors, Options)}) -> (Tensor, Tensor)", _forward, _forward_shapes)
_define("backward", f"({_parameters(Tensors, Options)}, {_RESULTS}) -> Tensor[]", _backward, _backward_shapes)
_define("read_cache", f"({_parameters(CacheTensors, Options)}) -> (Tensor, Tensor)", _cache, _cache_shapes)
_define(
    "update_cache", f"({_parameters(CacheTensors, Options, **_WRITTEN)}) -> (Tensor, Tensor)", _cache, _cache_shapes
)
torch.library.register_autograd("attnhub::forward", _differentiate, setup_context=_setup_context, lib=_library)
torch.library.register_autograd("attnhub::backward", _NoSecondDerivative.backward, lib=_library)
