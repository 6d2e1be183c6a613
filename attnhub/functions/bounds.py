"""What a mask function can return anywhere in a block, as more nodes of its program (interval arithmetic).

What depends on the query alone or on the key alone is computed for each token, and cut down to its lowest and highest
value in the block. The steps that combine the two then run once for the block, where they would run for each score.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from attnhub.functions.operators import cast, where
from attnhub.functions.program import KINDS, Node, Program, parse
from attnhub.functions.recorder import Recorder, Value

_SAFE = 2**30  # below it no sum or product overflows, since products have 64 bits


class _Range(NamedTuple):
    """A bool's range is always known: `low` says that it holds throughout, and `high` that it may hold somewhere."""

    low: Any
    high: Any
    is_known: Any = True


class _Bounder(Recorder):
    def number(self, x: Any) -> Value:
        return self.add("constant", "int", (), x)


@functools.lru_cache(maxsize=1024)
def with_bounds(text: str) -> Program:
    """Its results say that the mask surely keeps all of a block, and that it may keep some. i and j are vectors."""
    program, recorder = parse(text), _Bounder("the mask function", torch.device("cpu"))
    recorder.nodes += program.nodes
    axes, ranges = program.axes(), dict[int, _Range]()
    for at in program.needed():
        node = program.nodes[at]
        if len(axes[at]) == 2:
            ranges[at] = _combined(recorder, node, [ranges[each] for each in node.operands])
        else:
            x = Value(recorder, at, node.kind)
            ranges[at] = _over_tokens(recorder, x) if axes[at] else _Range(x, x)
    low, high, _ = ranges[program.results[0]]
    return Program(tuple(Node(*node) for node in recorder.nodes), (low.node, high.node))


def _over_tokens(r: Recorder, x: Value) -> _Range:
    if x.kind == "float":  # NaN has no place in an order
        unknown = cast(r, 0, "float")
        return _Range(unknown, unknown, False)
    number = cast(r, x, "int") if x.kind == "bool" else x
    return _Range(*(cast(r, r.add(op, number.kind, (number.node,)), x.kind) for op in ("lowest", "highest")))


def _combined(r: Recorder, node: Node, operands: list[_Range]) -> _Range:
    op, kinds = node.op, [x.low.kind for x in operands]
    if "float" in (node.kind, *kinds):
        return _of_single_values(r, node, operands)
    is_widening = op == "cast" and KINDS.index(kinds[0]) < KINDS.index(node.kind)
    if is_widening or op in ("minimum", "maximum", "result") or (op in ("and", "or") and node.kind == "bool"):
        lows, highs, known = zip(*operands, strict=True)  # none of these falls as an operand rises
        return _Range(_applied(r, node, lows), _applied(r, node, highs), _all(known))
    if op in ("lt", "le", "eq", "ne"):
        return _comparison(op, *operands)
    if op in ("add", "sub", "mul", "neg", "abs"):
        is_safe = _all([x.is_known & (x.low > -_SAFE) & (x.high < _SAFE) for x in operands])
        return _Range(*_arithmetic(op, *operands), is_safe)
    return _choice(r, *operands) if op == "where" else _of_single_values(r, node, operands)


def _comparison(op: str, x: _Range, y: _Range) -> _Range:
    if op == "lt":
        always, never = x.high < y.low, x.low >= y.high
    elif op == "le":
        always, never = x.high <= y.low, x.low > y.high
    else:
        is_equal, is_apart = (x.high <= y.low) & (y.high <= x.low), (x.high < y.low) | (y.high < x.low)
        always, never = (is_equal, is_apart) if op == "eq" else (is_apart, is_equal)
    is_known = _all([x.is_known, y.is_known])
    return _Range(always & is_known, ~(never & is_known))


def _arithmetic(op: str, x: _Range, y: Any = None) -> tuple[Any, Any]:
    if op == "add":
        return x.low + y.low, x.high + y.high
    if op == "sub":
        return x.low - y.high, x.high - y.low
    if op == "neg":
        return -x.high, -x.low
    if op == "abs":
        return x.low.maximum(-x.high).clamp(min=0), x.high.maximum(-x.low)
    corners = [a * b for a in x[:2] for b in y[:2]]
    return functools.reduce(torch.minimum, corners), functools.reduce(torch.maximum, corners)


def _choice(r: Recorder, condition: _Range, x: _Range, y: _Range) -> _Range:
    either = x.low.minimum(y.low), x.high.maximum(y.high), _all([x.is_known, y.is_known])
    return _Range(*(
        where(r, condition.low, own, where(r, condition.high, both, other))
        for own, both, other in zip(x, either, y, strict=True)
    ))  # fmt: skip


def _of_single_values(r: Recorder, node: Node, operands: list[_Range]) -> _Range:
    """Any other step is known where each operand has one value throughout, as in `chosen[i // 128, j // 128]`."""
    is_known = _all([x.is_known if x.low is x.high else x.is_known & (x.low == x.high) for x in operands])
    value = _applied(r, node, [x.low for x in operands])
    return _Range(value & is_known, ~(~value & is_known)) if node.kind == "bool" else _Range(value, value, is_known)


def _applied(r: Recorder, node: Node, operands: Sequence[Value]) -> Any:
    return r.add(node.op, node.kind, tuple(x.node for x in operands), node.value)


def _all(conditions: Sequence[Any]) -> Any:
    return functools.reduce(operator.and_, conditions)
