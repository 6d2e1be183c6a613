"""The private parts of torch.compile that recording a function needs. Call these only while it traces."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NUMBER = "attnhub_number"


def _run_while_compiling(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def _newest_node() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return next(iter(reversed(InstructionTranslator.current_tx().output.graph.nodes)))


@_run_while_compiling
def number_newest_tensor(number: int) -> bool:
    _newest_node().meta[_NUMBER] = number
    return True


@_run_while_compiling
def _origin_of_newest() -> tuple[int, str]:
    node, names = _newest_node(), []
    while _NUMBER not in node.meta:
        if not node.all_input_nodes:
            return -1, ""
        names.append(getattr(node.target, "__name__", str(node.target)))
        node = node.all_input_nodes[0]
    return node.meta[_NUMBER], " ".join(reversed(names[1:]))


def numbered_origin(x: Tensor) -> tuple[int, str]:
    """The number of the tensor that `x` was computed from, or -1, and the names of the operators between them."""
    x.detach()  # makes it the input of the newest node
    return _origin_of_newest()


@_run_while_compiling
def autograd_function_depth() -> int:
    """How many autograd.Functions are being traced. Without an input that needs a gradient, nothing else shows one."""
    return sum(frame.f_code.co_name == "call_apply" for frame, _ in traceback.walk_stack(None))


def _call_in_mode(mode: Any, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    with mode:
        return function(*arguments)


def call_in_mode(mode: Any, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Inside a checkpoint, entering a function mode counts as a forbidden side effect, although leaving undoes it."""
    unchecked = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    return unchecked(_call_in_mode, mode, function, arguments)
