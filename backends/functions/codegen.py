"""From a program to a Triton function, and from a Function to the tuple C that it takes last.

C holds the integers, the floats, the reciprocals of the divisors, and each tensor followed by its sizes and strides. In
a backward pass the gradients of the tensors come last. No value in it decides which binary runs, save the dtypes and
alignments of the tensors.
"""

import functools
import hashlib
import inspect
import linecache
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnhub.functions.bounds import with_bounds
from attnhub.functions.derivatives import with_derivatives
from attnhub.functions.program import INPUTS, Function, Program, parse

from ..common import scores
from . import mask_bits, steps
from .steps import encode, reciprocal

_TYPES = {"bool": "tl.int1", "int": "tl.int32", "long": "tl.int64", "float": "tl.float32"}
_SIGNS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&",
    "or": "|", "xor": "^",
}  # fmt: skip
_TEMPLATES = {
    **{op: f"{{}} {sign} {{}}" for op, sign in _SIGNS.items()},
    **{op: f"tl.{op}({{}})" for op in ("abs", "floor", "exp", "exp2", "sigmoid", "erf")},
    **{op: f"steps.{op}({{}})" for op in ("sin", "cos", "tanh", "log2")},
    **{op: f"steps.{op}({{}}, {{}})" for op in ("floor_divide", "remainder", "shift_left", "shift_right")},
    **{op: f"tl.{op}({{}}, {{}}, tl.PropagateNan.ALL)" for op in ("minimum", "maximum")},
    **dict.fromkeys(("cast", "detach", "result"), "{}"),
    "neg": "{} * -1", "where": "tl.where({}, {}, {})", "pow": "steps.power({}, {})",
    "sqrt": "tl.sqrt({})", "log": f"steps.log2({{}}) * {math.log(2)}",
    "lowest": "tl.min({}, 2, keep_dims=True)", "highest": "tl.max({}, 2, keep_dims=True)",
}  # fmt: skip
# Those above may miss by an ulp or two, and so put i / 48 on the wrong side of a whole number.
_EXACT = {
    "div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})",
    **{op: f"tl.{op}({{}})" for op in ("log", "log2", "sin", "cos")},
}  # fmt: skip
_STEPWISE = "floor", "floor_divide", "remainder"
_BY_NUMBER = {"floor_divide": "divide_by", "remainder": "remainder_by"}


def values_of(function: Function, gradients: Sequence[Tensor | None] = ()) -> tuple[Any, ...]:
    integers = function.integers
    values: list[Any] = [*encode(*integers), *function.floats]
    values += encode(*[reciprocal(integers[slot]) for slot in _divisors(function.text).values()])
    for x in function.tensors:
        values += x.view(torch.uint8) if x.dtype == torch.bool else x, *encode(*x.shape, *x.stride())
    values += [x for x in gradients if x is not None]
    return tuple(values) or (0.0,)  # no launcher has to take an empty tuple


@functools.lru_cache(maxsize=1024)
def _divisors(text: str) -> dict[int, int]:
    """The nodes that divide an int32 by a captured integer, each with that one's slot."""
    nodes = parse(text).nodes
    dividing = [(at, nodes[node.operands[1]]) for at, node in enumerate(nodes) if node.op in _BY_NUMBER]
    return {at: divisor.value for at, divisor in dividing if (divisor.op, divisor.kind) == ("integer", "int")}


@functools.lru_cache(maxsize=1024)
def mask_function(text: str) -> Any:
    """It takes a tile's corner and the indices within it, as `modify_scores` does."""
    parameters = "b, h, q0, k0, queries, keys, C"
    if text == mask_bits.BITS:
        return _compiled(parameters, [f"return mask_bits.is_kept_in({parameters})"])
    program = parse(text)
    lines = "i, j = q0 + queries, k0 + keys", *_Writer(text, program).lines(), f"return v{program.results[0]}"
    return _compiled(parameters, lines)


@functools.lru_cache(maxsize=1024)
def bounds_function(text: str) -> Any:
    """The results of `with_bounds`, for i of shape (rows, 1, BLOCK) and j of shape (1, columns, BLOCK)."""
    program = with_bounds(text)
    return _compiled("b, h, i, j, C", [*_Writer(text, program).lines(), "return v{}, v{}".format(*program.results)])


@functools.lru_cache(maxsize=1024)
def score_function(text: str) -> Any:
    """It returns the new score and its derivative. Given `d_new`, it also adds to the gradients of its tensors."""
    program = with_derivatives(text)
    writer, (new, slope, *by_loads) = _Writer(text, program), program.results
    lines = list(writer.lines())
    for at, derivative in zip(parse(text).learned(), by_loads, strict=True):
        lines += "if d_new is not None:", f"    {writer.gradient(at, derivative)}"
    return _compiled("score, b, h, i, j, C, d_new=None", [*lines, f"return v{new}, v{slope}"])


class _Writer:
    """Node n becomes the variable vn."""

    def __init__(self, text: str, program: Program) -> None:
        self._program = program
        ops = [node.op for node in program.nodes]
        self._floats_at = ops.count("integer")
        self._ranks = {node.value: len(node.operands) for node in program.nodes if node.op in ("load", "learned")}
        numbers = self._floats_at + ops.count("float")
        self._reciprocals_at = {at: numbers + place for place, at in enumerate(_divisors(text))}
        self._tensors_at, end = {}, numbers + len(self._reciprocals_at)
        for slot, rank in sorted(self._ranks.items()):
            self._tensors_at[slot], end = end, end + 1 + 2 * rank
        self._gradients_at = {slot: end + place for place, slot in enumerate(sorted(program.learned_slots()))}

    def lines(self) -> Iterator[str]:
        exact = self._exact_nodes()
        for at in self._program.needed():
            op, kind, value, operands = self._program.nodes[at]
            if op in INPUTS:
                text = op
            elif op == "constant":
                text = f"tl.cast({value!r}, {'tl.float32' if kind == 'float' else 'tl.int32'})"
            elif op == "integer":
                text = f"steps.decode(C[{value}])"
            elif op == "float":
                text = f"C[{self._floats_at + value}]"
            elif op in ("load", "learned"):
                for axis, index in enumerate(operands):
                    yield f"at{at}_{axis}, in{at}_{axis} = steps.locate(v{index}, {self._size(value, axis)})"
                text = self._load(at)
            elif at in self._reciprocals_at:
                x, y = operands
                text = f"steps.{_BY_NUMBER[op]}(v{x}, v{y}, steps.decode(C[{self._reciprocals_at[at]}]))"
            else:
                template = _EXACT[op] if op in _EXACT and at in exact else _TEMPLATES[op]
                text = template.format(*(f"v{each}" for each in operands))
            is_bool = op in _SIGNS or op in ("where", "result", "detach")
            yield f"v{at} = " + (f"tl.cast({text}, {_TYPES[kind]})" if kind != "bool" or is_bool else f"{text} != 0")

    def _exact_nodes(self) -> set[int]:
        """Those in which an ulp can make a step, as before a comparison. One that depends on the score never counts."""
        nodes, from_score, before_a_step = self._program.nodes, {0}, set[int]()
        for at in self._program.needed():
            from_score.update(() if from_score.isdisjoint(nodes[at].operands) else (at,))
        for at in reversed(self._program.needed()):
            if at in before_a_step or nodes[at].kind != "float" or nodes[at].op in _STEPWISE:
                before_a_step.update(nodes[at].operands)
        return before_a_step - from_score

    def gradient(self, at: int, derivative: int) -> str:
        """A hidden score's derivative may be NaN, so it is selected away."""
        slot, offset = self._program.nodes[at].value, "tl.cast(0, tl.int64)"
        for axis in range(self._ranks[slot]):
            offset = f"({offset} * {self._size(slot, axis)} + at{at}_{axis})"
        counts = " & ".join(["(d_new != 0)", *self._insides(at)])
        return f"steps.add_at(C[{self._gradients_at[slot]}], {offset}, tl.where({counts}, d_new * v{derivative}, 0.0))"

    def _load(self, at: int) -> str:
        _, _, slot, operands = self._program.nodes[at]
        first, rank = self._tensors_at[slot], len(operands)
        if not rank:
            return f"tl.load(C[{first}])"
        offset = " + ".join(f"at{at}_{axis} * steps.decode(C[{first + 1 + rank + axis}])" for axis in range(rank))
        return f"steps.load(C[{first}] + ({offset}), {' & '.join(self._insides(at))})"

    def _insides(self, at: int) -> list[str]:
        return [f"in{at}_{axis}" for axis in range(len(self._program.nodes[at].operands))]

    def _size(self, slot: int, axis: int) -> str:
        return f"steps.decode(C[{self._tensors_at[slot] + 1 + axis}])"


@functools.cache
def _library_source() -> str:
    return "".join(map(inspect.getsource, (steps, mask_bits, scores)))


def _compiled(parameters: str, lines: Sequence[str]) -> Any:
    # Triton's cache on disk knows a function in a tuple by its name alone, so that covers all that it calls.
    name = "f" + hashlib.sha256((repr(lines) + _library_source()).encode()).hexdigest()[:24]
    source = f"@triton.jit\ndef {name}({parameters}):\n" + "".join(f"    {x}\n" for x in lines)
    file = f"attnhub-{name}"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # where Triton reads it
    scope = {"triton": triton, "tl": tl, "steps": steps, "mask_bits": mask_bits, "__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    return tl.constexpr(scope[name])
