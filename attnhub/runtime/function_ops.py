"""The torch ops of calls with a score function or a block mask, and the op that summarizes a mask.

An op cannot take a function, so it takes the program's text and what the function captured. These come before the
arguments of the ops in ops.py, which stay as they are for the calls and exported programs that use no function.
"""

import dataclasses
import pkgutil
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from attnhub.call.inputs import CacheTensors, CheckedCall, Options, Tensors
from attnhub.call.torch_internals import is_batched_gradient, is_transformed
from attnhub.functions.block_mask import BLOCK, BlockMask
from attnhub.functions.program import Function, parse
from attnhub.runtime import ops


def _schema_of(name: str) -> list[str]:
    return [f"str {name}", f"Tensor[] {name}_tensors", f"SymInt[] {name}_integers", f"float[] {name}_floats"]


_FUNCTIONS = [*_schema_of("score_mod"), *_schema_of("block_mask")]  # a mask's first tensor is its blocks
_COUNT = len(_FUNCTIONS)
_SCORE_TENSORS, _MASK_TENSORS = 1, 5


def has_functions(call: CheckedCall) -> bool:
    return call.tensors.score_mod is not None or (call.kind == "dense" and call.tensors.block_mask is not None)


def attend(call: CheckedCall) -> tuple[Tensor, Tensor]:
    if is_transformed():
        _refuse_transform()
    kind, tensors, _ = call
    op = torch.ops.attnhub.flex_forward
    if kind == "cache":
        op = torch.ops.attnhub.flex_read_cache if tensors.k_new is None else torch.ops.attnhub.flex_update_cache
    return op(*_functions_of(call), *ops.arguments_of(call))


def gradients(call: CheckedCall, out: Tensor, lse: Tensor, d_out: Tensor | None, d_lse: Tensor | None) -> list[Tensor]:
    """What `ops.run_backward` gives, through its op."""
    saved = *call.tensors[: ops.TENSOR_COUNT], out, lse
    return _call_backward(_functions_of(call), saved, call.options, d_out, d_lse)


def _call_backward(
    functions: Sequence[Any], saved: Sequence[Any], options: Options, d_out: Tensor | None, d_lse: Tensor | None
) -> list[Tensor]:
    if is_batched_gradient(d_out) or is_batched_gradient(d_lse):
        _refuse_transform()
    return torch.ops.attnhub.flex_backward(*functions, *ops.backward_arguments(saved, options, d_out, d_lse))


def _functions_of(call: CheckedCall) -> tuple[Any, ...]:
    mask = call.tensors.block_mask if call.kind == "dense" else None
    of_mask = _arguments_of(None) if mask is None else _arguments_of(mask.function, mask.blocks)
    return *_arguments_of(call.tensors.score_mod), *of_mask


def _refuse_transform(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "score_mod and block masks do not work under vmap or another torch.func transform, or with is_grads_batched"
    )


def summarize(function: Function, shape: Sequence[int], device: torch.device) -> Tensor:
    """The blocks of a BlockMask."""
    return torch.ops.attnhub.summarize_mask(*_arguments_of(function), list(shape), torch.empty(0, device=device))


def _arguments_of(function: Function | None, *first: Tensor) -> tuple[Any, ...]:
    if function is None:
        return "", [], [], []
    return function.text, [*first, *function.tensors], list(function.integers), list(function.floats)


def _function_of(text: str, tensors: Sequence[Tensor], integers: Sequence[int], floats: Sequence[float]) -> Function:
    return Function(text, tuple(tensors), tuple(integers), tuple(floats))


def _with_functions(call: CheckedCall, arguments: Sequence[Any]) -> CheckedCall:
    tensors, score, mask = call.tensors, _function_of(*arguments[:4]), _function_of(*arguments[4:_COUNT])
    if score.text:
        tensors = tensors._replace(score_mod=score)
    if mask.text:
        blocks, function = mask.tensors[0], dataclasses.replace(mask, tensors=mask.tensors[1:])
        shape = blocks.shape[0], blocks.shape[1], tensors.q.shape[1], tensors.k.shape[1]
        tensors = tensors._replace(block_mask=BlockMask(shape, function, blocks.contiguous()))
    return call._replace(tensors=tensors)


def _define_forward(name: str, tuple_type: type, **types: str) -> None:
    ops.define(
        name, [*_FUNCTIONS, *ops.schema_of(tuple_type, (), **types)], "(Tensor, Tensor)",
        lambda *arguments: ops.run_forward(_with_functions(ops.call_of(arguments[_COUNT:], tuple_type), arguments)),
        lambda *arguments: ops.forward_shapes(ops.call_of(arguments[_COUNT:], tuple_type)),
    )  # fmt: skip


def _learned_slots(text: str) -> set[int]:
    return parse(text).learned_slots() if text else set()


def _backward(*arguments: Any) -> list[Tensor]:
    call, results = ops.backward_call_of(arguments[_COUNT:])
    return ops.run_backward(_with_functions(call, arguments), *results)


def _backward_shapes(*arguments: Any) -> list[Tensor]:
    q, slots = arguments[_COUNT], _learned_slots(arguments[0])
    captured = enumerate(arguments[_SCORE_TENSORS] if slots else ())
    gradients = [x.new_empty(x.shape) if slot in slots else q.new_empty(0) for slot, x in captured]
    return [*ops.backward_shapes(*arguments[_COUNT:]), *gradients]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, tensors, ctx.options = ops.call_of(inputs[_COUNT:])
    score_tensors, mask_tensors = inputs[_SCORE_TENSORS], inputs[_MASK_TENSORS]
    ctx.functions = [None if at in (_SCORE_TENSORS, _MASK_TENSORS) else x for at, x in enumerate(inputs[:_COUNT])]
    ctx.counts = len(score_tensors), len(score_tensors) + len(mask_tensors)
    ctx.save_for_backward(*score_tensors, *mask_tensors, *tensors[: ops.TENSOR_COUNT], *output)
    ops.declare_lse(ctx, output[1], ctx.options["lse_grad"])


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    needs, options, functions = ctx.needs_input_grad, ctx.options, list(ctx.functions)
    slots = _learned_slots(functions[0])
    if name := ops.unplanned_gradient(options, needs[_COUNT:]):
        ops.refuse_unplanned(name)
    if any(is_needed and slot not in slots for slot, is_needed in enumerate(needs[_SCORE_TENSORS])):
        ops.refuse_unplanned("tensor of score_mod")
    saved, (middle, end) = ctx.saved_tensors, ctx.counts
    functions[_SCORE_TENSORS], functions[_MASK_TENSORS] = list(saved[:middle]), list(saved[middle:end])
    found = _call_backward(functions, saved[end:], options, d_out, d_lse)
    gradients: list[Any] = [[None] * len(each) if isinstance(each, list) else None for each in needs]
    for at, is_needed in enumerate(ops.needed_gradients(options)):
        gradients[_COUNT + at] = found[at] if is_needed else None
    for slot in slots:
        gradients[_SCORE_TENSORS][slot] = found[ops.DIFFERENTIABLE + slot]
    return tuple(gradients)


def _new_blocks(*arguments: Any) -> Tensor:
    (batch, heads, seq_q, seq_k), like = arguments[4:]
    return like.new_empty((batch, heads, (seq_q + BLOCK - 1) // BLOCK, (seq_k + BLOCK - 1) // BLOCK), dtype=torch.uint8)


def _summarize(*arguments: Any) -> Tensor:
    mask = BlockMask(tuple(arguments[4]), _function_of(*arguments[:4]), _new_blocks(*arguments))
    if not mask.blocks.numel():
        return mask.blocks
    if pkgutil.resolve_name("attnhub.backends.common.acceleration:triton_works")(mask.device):
        with torch.cuda.device(mask.device):
            pkgutil.resolve_name("attnhub.backends.functions.summary:summarize")(mask)
    else:
        pkgutil.resolve_name("attnhub.backends.chunked.summary:summarize")(mask)
    return mask.blocks


_define_forward("flex_forward", Tensors)
_define_forward("flex_read_cache", CacheTensors)
_define_forward("flex_update_cache", CacheTensors, **ops.WRITTEN_CACHES)
ops.define(
    "flex_backward", [*_FUNCTIONS, *ops.schema_of(Tensors, ops.RESULTS)], "Tensor[]", _backward, _backward_shapes
)
ops.define("summarize_mask", [*_schema_of("mask"), "SymInt[] shape", "Tensor like"], "Tensor", _summarize, _new_blocks)
torch.library.register_autograd("attnhub::flex_forward", _differentiate, setup_context=_setup_context, lib=ops.library)
torch.library.register_autograd("attnhub::flex_backward", ops.refuse_second_derivative, lib=ops.library)
for _name in "flex_backward", "summarize_mask":
    torch.library.register_vmap(f"attnhub::{_name}", _refuse_transform, lib=ops.library)
