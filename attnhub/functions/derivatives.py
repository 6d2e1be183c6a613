"""The derivatives of a score function, as more nodes of its program.

They are taken in forward mode. A `where` then selects between derivatives, so that NaN in the branch that it does not
take stays there.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from attnhub.functions.operators import cast, where
from attnhub.functions.program import Node, Program, parse
from attnhub.functions.recorder import Recorder, Value


def _share(wins: Any, ties: Any) -> Any:
    return wins + 0.5 * ties


# For each operand, the partial derivative, from the result y and the operands.
_PARTIALS: dict[str, tuple[Callable[..., Any], ...]] = {
    "result": (lambda y, x: 1,),
    "add": (lambda y, a, b: 1, lambda y, a, b: 1),
    "sub": (lambda y, a, b: 1, lambda y, a, b: -1),
    "mul": (lambda y, a, b: b, lambda y, a, b: a),
    "div": (lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    "remainder": (lambda y, a, b: 1, lambda y, a, b: -(a // b)),
    "pow": (lambda y, a, b: (b * a ** (b - 1)).where(b != 0, 0), lambda y, a, b: (y * a.log()).where(a != 0, 0)),
    "minimum": (lambda y, a, b: _share(a < b, a == b), lambda y, a, b: _share(b < a, a == b)),
    "maximum": (lambda y, a, b: _share(a > b, a == b), lambda y, a, b: _share(b > a, a == b)),
    "neg": (lambda y, x: -1,),
    "abs": (lambda y, x: x.sign(),),
    "sqrt": (lambda y, x: 0.5 / y,),
    "exp": (lambda y, x: y,),
    "exp2": (lambda y, x: y * math.log(2),),
    "log": (lambda y, x: 1 / x,),
    "log2": (lambda y, x: math.log2(math.e) / x,),
    "sin": (lambda y, x: x.cos(),),
    "cos": (lambda y, x: -x.sin(),),
    "tanh": (lambda y, x: 1 - y * y,),
    "sigmoid": (lambda y, x: y * (1 - y),),
    "erf": (lambda y, x: 2 / math.sqrt(math.pi) * (-x * x).exp(),),
}
_FLAT = "floor", "floor_divide", "detach"
_STEEP = "sqrt", "pow", "log", "log2"  # at 0, where a relu or a clamp may hold their operand still


class _Deriver(Recorder):
    def number(self, x: Any) -> Value:
        return self.add("constant", "float", (), float(x))


@functools.lru_cache(maxsize=1024)
def with_derivatives(text: str) -> Program:
    """Its results are the new score, its derivative by the old one, and one by each of `Program.learned()`."""
    program, recorder = parse(text), _Deriver("score_mod", torch.device("cpu"))
    recorder.nodes += program.nodes
    derivatives = [_derivative(program, recorder, leaf).node for leaf in (0, *program.learned())]
    return Program(tuple(Node(*node) for node in recorder.nodes), (*program.results, *derivatives))


def _derivative(program: Program, recorder: Recorder, leaf: int) -> Value:
    values = [Value(recorder, at, node.kind) for at, node in enumerate(program.nodes)]
    tangents: dict[int, Any] = {leaf: recorder.number(1)}  # none for what does not depend on the leaf
    for at in program.needed():
        op, kind, _, operands = program.nodes[at]
        if kind != "float" or op in _FLAT or tangents.keys().isdisjoint(operands):
            continue
        if op == "where":
            tangents[at] = where(recorder, values[operands[0]], *(tangents.get(each, 0) for each in operands[1:]))
            continue
        arguments = [values[each] for each in (at, *operands)]
        partials = zip(_PARTIALS[op], operands, strict=True)
        factors = [(tangents[each], partial(*arguments)) for partial, each in partials if each in tangents]
        first, *rest = (where(recorder, x == 0, 0, x * y) if op in _STEEP else x * y for x, y in factors)
        tangents[at] = sum(rest, first)
    return cast(recorder, tangents.get(program.results[0], 0), "float")
