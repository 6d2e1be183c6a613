"""The torch ops of the forward pass, the backward pass and cache calls. autograd.py has their derivatives.

The ops are opaque: they find their plan at run time, when shapes are concrete, so one compiled graph serves every
length. Their arguments are the tensors, for the backward op the results too, and the options.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, get_type_hints

import torch
from torch import Tensor

from attnhub.call.arguments import DEFAULT_OPTIONS, FIRST_SCHEMA, LATER_SCHEMA, TENSORS
from attnhub.call.check_calls import refuse_tangents
from attnhub.call.check_tensors import LEARNED_SLOPES, statistics_dtype
from attnhub.call.compiler_internals import repair_offsets
from attnhub.call.errors import UnsupportedError
from attnhub.call.inputs import CacheTensors, CallKind, CheckedCall, Options, Tensors
from attnhub.call.problem import Problem
from attnhub.call.torch_internals import activation_memory_budget
from attnhub.plugin import Forward, Gradients
from attnhub.runtime.plan_cache import plan_for_checked

if TYPE_CHECKING:
    from attnhub.runtime.plan import Plan

# Exported programs name the tensors of the first release, which come before the options. These come after them.
_LATER_TENSORS: dict[Any, tuple[str, ...]] = {Tensors: (), CacheTensors: ("k_scale", "v_scale", "tree_mask")}
# The other fields that are tensors. Calls that use those that are not go to function_ops.py.
TENSOR_TYPES = {
    kind: {name: "Tensor" if hint is Tensor else "Tensor?" for name, hint in get_type_hints(kind).items()
           if hint in (Tensor, Tensor | None) and name not in later}
    for kind, later in _LATER_TENSORS.items()
}  # fmt: skip
TENSOR_COUNT = len(TENSOR_TYPES[Tensors])
_GRADIENTS = [name for name in Gradients._fields if name in TENSOR_TYPES[Tensors]]
DIFFERENTIABLE = len(_GRADIENTS)
_GRADIENT_OPTIONS = {row.name: row.gradient for row in TENSORS if row.gradient}
_RESULTS_AT = TENSOR_COUNT + len(FIRST_SCHEMA)  # in the backward op, the later options come after the results
RESULTS = ["Tensor out", "Tensor lse", "Tensor d_out", "Tensor? d_lse"]


def arguments_of(call: CheckedCall) -> tuple[Any, ...]:
    """Those of the call's forward or cache op."""
    tensors = seeded(call.tensors) if call.options["dropout_p"] > 0 else call.tensors
    tuple_type = CacheTensors if call.kind == "cache" else Tensors
    later = [getattr(tensors, name) for name in _LATER_TENSORS[tuple_type]]
    return *tuple(tensors)[: len(TENSOR_TYPES[tuple_type])], *call.options.values(), *later


def seeded(tensors: Tensors) -> Tensors:
    # Drawn outside the op: inside, the compiler would merge two equal calls into one mask.
    seed = torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=tensors.q.device)
    fields: list[Any] = [*tensors[: TENSOR_COUNT - 1], seed, *tensors[TENSOR_COUNT:]]
    return Tensors(*fields)


def backward_arguments(
    saved: Sequence[Any], options: Options, d_out: Tensor | None, d_lse: Tensor | None
) -> tuple[Any, ...]:
    """For a backward op that has no derivative of its own."""
    refuse_tangents((d_out, d_lse))
    *inputs, out, lse = saved
    arguments = [*inputs, *options.values()]
    results = out, lse, torch.zeros_like(out) if d_out is None else d_out, d_lse if options["lse_grad"] else None
    return *arguments[:_RESULTS_AT], *results, *arguments[_RESULTS_AT:]


def declare_lse(ctx: Any, lse: Tensor | None, has_gradient: bool) -> None:
    ctx.set_materialize_grads(False)
    if not has_gradient:
        ctx.mark_non_differentiable(lse)


def refuse_second_derivative(ctx: Any, *_: Tensor) -> NoReturn:
    raise NotImplementedError("attnhub has no second derivative of a call with a score_mod or a block mask")


def options_of(arguments: Sequence[Any]) -> Options:
    """The dispatcher leaves out the last options where they have their defaults."""
    return DEFAULT_OPTIONS | dict(zip(DEFAULT_OPTIONS, arguments, strict=False))


def call_of(arguments: tuple[Any, ...], tuple_type: Any = Tensors) -> CheckedCall:
    count = len(TENSOR_TYPES[tuple_type])
    later = zip(_LATER_TENSORS[tuple_type], arguments[count + len(DEFAULT_OPTIONS) :], strict=False)
    tensors = tuple_type(*arguments[:count], **dict(later))
    kind: CallKind = "cache" if tuple_type is CacheTensors else "dense" if tensors.cu_seqlens_q is None else "packed"
    return CheckedCall(kind, tensors, options_of(arguments[count:]))


def backward_call_of(arguments: tuple[Any, ...]) -> tuple[CheckedCall, tuple[Any, ...]]:
    end = _RESULTS_AT + len(RESULTS)
    return call_of(arguments[:_RESULTS_AT] + arguments[end:]), arguments[_RESULTS_AT:end]


def plan_of(call: CheckedCall) -> tuple["Plan", Problem]:
    options = {"traced": call.kind != "cache", "lse_grad": call.options["grad"] and call.options["lse_grad"]}
    return plan_for_checked(call._replace(options=call.options | options))


def run_forward(call: CheckedCall) -> tuple[Tensor, Tensor]:
    """An op must return a tensor, so an LSE that nobody needs is an empty one."""
    plan, problem = plan_of(call)
    out, lse, _, _ = plan.forward(problem, call.tensors)
    return out, out.new_empty(0, dtype=statistics_dtype(out.dtype)) if lse is None else lse


def forward_shapes(call: CheckedCall) -> tuple[Tensor, Tensor]:
    (q, _, v), options = call.tensors[:3], call.options
    if options["dropout_p"] > 0 and options["grad"] and activation_memory_budget() < 1:
        raise UnsupportedError(
            "dropout_p > 0 cannot be compiled with activation_memory_budget < 1: the compiler may draw a new seed "
            "for the backward pass. Use torch.utils.checkpoint instead"
        )
    if (
        call.kind == "cache" and call.tensors.k_new is not None
    ):  # every compiler asks for shapes, also of a program that was loaded
        repair_offsets()
    lse_shape = (*q.shape[:-3], q.shape[-2], q.shape[-3]) if options["returns_lse"] or options["grad"] else (0,)
    return q.new_empty((*q.shape[:-1], v.shape[-1])), q.new_empty(lse_shape, dtype=statistics_dtype(q.dtype))


def run_backward(call: CheckedCall, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None) -> list[Tensor]:
    """Those for the tensors of a score function come last, if it has any. One that is not needed is empty."""
    plan, problem = plan_of(call)  # the forward op's, since it has the same arguments
    saved = Forward(out.contiguous(), lse.contiguous())
    found = plan.current(problem).backward(problem, call.tensors, saved, d_out, d_lse)
    needed = [x if wanted else None for x, wanted in zip(found, needed_gradients(call.options), strict=False)]
    return [out.new_empty(0) if x is None else x.contiguous() for x in (*needed, *(found.score_mod or ()))]


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    call, results = backward_call_of(arguments)
    return tuple(run_backward(call, *results))


def backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    needed = zip(arguments, needed_gradients(backward_call_of(arguments)[0].options), strict=False)
    return tuple(x.new_empty(x.shape) if wanted else arguments[0].new_empty(0) for x, wanted in needed)


def needed_gradients(options: Options) -> list[bool]:
    return [options[_GRADIENT_OPTIONS[name]] for name in _GRADIENTS]


def refuse_unplanned(name: str) -> NoReturn:
    raise RuntimeError(
        f"this attnhub call was traced without a gradient for {name}: trace it again with a {name} that requires one"
    )


def unplanned_gradient(options: Options, needs_input_grad: Sequence[Any]) -> str | None:
    """Export and vmap can hide, when the call is checked, that an input will need a gradient."""
    needed = dict(zip(TENSOR_TYPES[Tensors], needs_input_grad, strict=False))
    if needed["alibi_slopes"]:
        raise ValueError(LEARNED_SLOPES)
    planned = zip(_GRADIENTS, needed_gradients(options), strict=True)
    return next((name for name, is_planned in planned if needed[name] and not is_planned), None)


library = torch.library.Library("attnhub", "DEF")


def define(name: str, parameters: list[str], returned: str, run: Any, shapes: Any) -> None:
    tags = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides
    library.define(f"{name}({', '.join(parameters)}) -> {returned}", tags=tags)
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnhub::{name}", shapes, lib=library)


def schema_of(tuple_type: Any, results: Sequence[str] = (), **types: str) -> list[str]:
    tensors = [f"{kind} {field}" for field, kind in (TENSOR_TYPES[tuple_type] | types).items()]
    later = [f"Tensor? {field}=None" for field in _LATER_TENSORS[tuple_type]]
    return [*tensors, *FIRST_SCHEMA, *results, *LATER_SCHEMA, *later]


def _define_forward(name: str, tuple_type: type, **types: str) -> None:
    define(
        name, schema_of(tuple_type, (), **types), "(Tensor, Tensor)",
        lambda *arguments: run_forward(call_of(arguments, tuple_type)),
        lambda *arguments: forward_shapes(call_of(arguments, tuple_type)),
    )  # fmt: skip


def _refuse_mapped_append(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "kvcache_attention cannot append k_new under vmap: fold the mapped axis into the batch, or write the new "
        "tokens into the cache first and count them in cache_lengths"
    )


WRITTEN_CACHES = {"k_cache": "Tensor(a!)", "v_cache": "Tensor(b!)"}
_define_forward("forward", Tensors)
_define_forward("read_cache", CacheTensors)
_define_forward("update_cache", CacheTensors, **WRITTEN_CACHES)
torch.library.register_vmap("attnhub::update_cache", _refuse_mapped_append, lib=library)
define(
    "backward", schema_of(Tensors, RESULTS), f"({', '.join(['Tensor'] * DIFFERENTIABLE)})", _backward, backward_shapes
)
