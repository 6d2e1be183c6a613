"""From a user's function to a Function."""

from collections.abc import Callable
from typing import Any

import torch

from attnhub.functions.operators import cast
from attnhub.functions.program import INPUTS, Function, Kind
from attnhub.functions.recorder import Recorder, Value
from attnhub.functions.stand_ins import call_on_tensors


def trace_score(function: Any, q: Any) -> Function:
    if not callable(function):
        raise TypeError(f"score_mod must be a function of (score, b, h, i, j), but is a {type(function).__name__}")
    device = q.device if isinstance(q, torch.Tensor) else torch.device("cpu")
    is_double = isinstance(q, torch.Tensor) and q.dtype == torch.float64
    recorder = Recorder("score_mod", device, torch.is_grad_enabled(), is_double)
    result = _result(recorder, function, _inputs(recorder))
    if result.kind == "bool":
        raise TypeError("score_mod must return a score, but returns a bool: give a mask function to block_mask")
    return _function(recorder, cast(recorder, result, "float"))


def trace_mask(function: Callable[..., Any], device: torch.device) -> tuple[Function, tuple[bool, bool]]:
    """Also says whether the function ignores b, and whether it ignores h."""
    recorder = Recorder("the mask function", device)
    result = _result(recorder, function, _inputs(recorder)[1:])
    recorder.tensors = [x.detach() for x in recorder.tensors]
    if result.kind != "bool":
        raise TypeError(f"the mask function must return a bool (True keeps), but returns {result.dtype}")
    used = [operand for node in recorder.nodes for operand in node[3]]
    return _function(recorder, result), (INPUTS.index("b") not in used, INPUTS.index("h") not in used)


def _inputs(recorder: Recorder) -> list[Value]:
    kinds: tuple[Kind, ...] = ("float", "int", "int", "int", "int")
    return [recorder.add(name, kind) for name, kind in zip(INPUTS, kinds, strict=True)]


def _result(recorder: Recorder, function: Callable[..., Any], inputs: list[Value]) -> Value:
    # torch.compile cannot resume inside a loop. So after a graph break in the function, this frame runs uncompiled and
    # no tensor stands for a value across two graphs.
    for _ in range(1):
        result = call_on_tensors(function, inputs) if torch.compiler.is_dynamo_compiling() else function(*inputs)
    if result is None or isinstance(result, tuple):
        raise TypeError(f"{recorder.name} must return one value, but returns {'None' if result is None else 'a tuple'}")
    return recorder.lift(result)


def _function(recorder: Recorder, result: Value) -> Function:
    recorder.add("result", result.kind, (result.node,))
    lines = [f"{op} {kind} {value} " + " ".join([str(at) for at in of]) for op, kind, value, of in recorder.nodes]
    tensors = tuple([x.resolve_neg() for x in recorder.tensors])
    return Function(";".join(lines), tensors, tuple(recorder.integers), tuple(recorder.floats), tuple(recorder.limits))
