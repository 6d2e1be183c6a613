"""The torch operators that a function may use, written in the few that a program has. Types promote as in torch."""

import math
from collections.abc import Callable
from typing import Any

import torch

from attnhub.functions.program import KINDS, Kind
from attnhub.functions.recorder import IN_PLACE, KIND_OF, OPERATORS, Recorded, Recorder, Slice, Value

Operator = Callable[..., Any]
_MAX_UNROLLED_POWER = 8


def cast(r: Recorder, x: Any, kind: Kind) -> Value:
    value = r.lift(x)
    return value if value.kind == kind else r.add("cast", kind, (value.node,))


def _promoted(r: Recorder, x: Any, y: Any, least: Kind = "bool") -> tuple[Value, Value]:
    x, y = r.lift(x), r.lift(y)
    if x.kind == y.kind and least == "bool":
        return x, y
    kind = KINDS[max(KINDS.index(x.kind), KINDS.index(y.kind), KINDS.index(least))]
    return cast(r, x, kind), cast(r, y, kind)


def _binary(op: str, least: Kind, on_bools: str | None = None, result: Kind | None = None) -> Operator:
    def record(r: Recorder, input: Any, other: Any) -> Value:
        x, y = r.lift(input), r.lift(other)
        if on_bools and x.kind == y.kind == "bool":
            return r.add(on_bools, "bool", (x.node, y.node))
        x, y = _promoted(r, x, y, least)
        return r.add(op, result or x.kind, (x.node, y.node))

    return record


def _bitwise(op: str, least: Kind = "bool") -> Operator:
    def record(r: Recorder, input: Any, other: Any) -> Value:
        x, y = _promoted(r, input, other, least)
        if x.kind == "float":
            r.refuse(f"applies the bitwise operator {op} to a float", "put parentheses round each comparison")
        return r.add(op, x.kind, (x.node, y.node))

    return record


def _logical(op: str) -> Operator:
    return lambda r, input, other: r.add(op, "bool", (cast(r, input, "bool").node, cast(r, other, "bool").node))


def _of_floats(op: str) -> Operator:
    return lambda r, input: r.add(op, "float", (cast(r, input, "float").node,))


def _keeps_kind(op: str) -> Operator:
    def record(r: Recorder, input: Any) -> Value:
        x = r.lift(input)
        if x.kind == "bool":
            r.refuse(f"applies {op} to a bool", "convert it with .int(), or use ~")
        return x if op == "floor" and x.kind != "float" else r.add(op, x.kind, (x.node,))

    return record


def _with_alpha(operator: Operator) -> Operator:
    return lambda r, input, other, alpha=None: operator(r, input, other if alpha is None else _mul(r, other, alpha))


def _swapped(operator: Operator) -> Operator:
    return lambda r, x, y: operator(r, y, x)


_add, _sub = _binary("add", "int", "or"), _binary("sub", "int")
_mul = _binary("mul", "long", "and")  # a product of two indices may not fit in 32 bits
_true_divide, _floor_divide = _binary("div", "float"), _binary("floor_divide", "int")
_remainder, _float_power = _binary("remainder", "int"), _binary("pow", "float")
_lt, _le, _eq, _ne = (_binary(op, "int", result="bool") for op in ("lt", "le", "eq", "ne"))
_minimum, _maximum = _binary("minimum", "int", "and"), _binary("maximum", "int", "or")
_neg, _abs, _floor = _keeps_kind("neg"), _keeps_kind("abs"), _keeps_kind("floor")
_exp, _log, _sqrt, _sigmoid = _of_floats("exp"), _of_floats("log"), _of_floats("sqrt"), _of_floats("sigmoid")
_shift_left = _bitwise("shift_left", "long")


def _constant(r: Recorder, value: int) -> Value:
    return r.add("constant", "int", (), value)


def where(r: Recorder, condition: Any, input: Any, other: Any) -> Value:
    chooses = r.lift(condition)
    if chooses.kind != "bool":
        r.refuse(f"gives where a condition that is a {chooses.kind}", "compare it with 0")
    x, y = _promoted(r, input, other)
    return r.add("where", x.kind, (chooses.node, x.node, y.node))


def _invert(r: Recorder, input: Any) -> Value:
    x = r.lift(input)
    return OPERATORS["bitwise_xor"](r, x, True if x.kind == "bool" else _constant(r, -1))


def _divide(r: Recorder, input: Any, other: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode != "trunc":
        return {None: _true_divide, "floor": _floor_divide}[rounding_mode](r, input, other)
    x, y = _promoted(r, input, other, "int")
    size = _floor_divide(r, _abs(r, x), _abs(r, y))
    return where(r, _eq(r, _lt(r, x, _constant(r, 0)), _lt(r, y, _constant(r, 0))), size, _neg(r, size))


def _pow(r: Recorder, input: Any, exponent: Any) -> Value:
    if isinstance(exponent, int | float) and 1 <= exponent <= _MAX_UNROLLED_POWER and exponent % 1 == 0:
        power = x = cast(r, input, "float") if isinstance(exponent, float) else r.lift(input)
        for _ in range(int(exponent) - 1):
            power = _mul(r, power, x)
        return power
    if isinstance(exponent, float) and exponent == 0.5:  # exact for squares, as a distance must be
        return _sqrt(r, input)
    x, y = _promoted(r, input, exponent)
    if x.kind == "float":
        return _float_power(r, x, y)
    if not (isinstance(input, int) and input == 2):
        r.refuse("uses pow on integers", "make the base a float")
    return where(r, _lt(r, y, _constant(r, 0)), _constant(r, 0), _shift_left(r, _constant(r, 1), y))


def _clamp(r: Recorder, input: Any, min: Any = None, max: Any = None) -> Value:
    """Unlike `maximum`, it gives all of the gradient to an input that equals a bound."""
    x = r.lift(input)
    if min is not None:
        low = r.lift(min)
        x = where(r, _lt(r, x, low), low, x)
    if max is not None:
        high = r.lift(max)
        x = where(r, _lt(r, high, x), high, x)
    return x


def _sign(r: Recorder, input: Any) -> Value:
    x, zero = r.lift(input), _constant(r, 0)
    return cast(r, _sub(r, _lt(r, zero, x), _lt(r, x, zero)), x.kind)


def _softplus(r: Recorder, input: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Value:
    x = _mul(r, input, beta)
    return where(r, _lt(r, threshold, x), input, _true_divide(r, _log(r, _add(r, _exp(r, x), _constant(r, 1))), beta))


def _to(r: Recorder, input: Any, *arguments: Any, **keywords: Any) -> Value:
    """Devices are ignored, and every float is that of the softmax."""
    for x in (*arguments, *keywords.values()):
        dtype = x.dtype if isinstance(x, torch.Tensor | Value) else x
        if isinstance(dtype, torch.dtype):
            if dtype not in KIND_OF or (KIND_OF[dtype] == "int" and dtype != torch.int32):
                r.refuse(f"converts to {dtype}", "use bool, int32, int64 or a float")
            r.check_precision(dtype, "converts to float64")
            return cast(r, input, KIND_OF[dtype])
    return r.lift(input)


def _full_like(r: Recorder, input: Any, fill_value: Any, dtype: torch.dtype | None = None, **_: Any) -> Value:
    return _to(r, fill_value, dtype or r.lift(input))


def _new_full(r: Recorder, input: Any, size: Any, fill_value: Any, **keywords: Any) -> Value:
    if not isinstance(size, tuple | list) or len(size):
        r.refuse(f"makes a tensor of shape {size}", "give it the shape ()")
    return _full_like(r, input, fill_value, **keywords)


def _extreme(name: str, operator: Operator) -> Operator:
    def record(r: Recorder, input: Any, other: Any = None, **keywords: Any) -> Value:
        if keywords or not isinstance(other, torch.Tensor | Value):
            r.refuse(f"uses {name} as a reduction", "compute that outside the function and index the result")
        return operator(r, input, other)

    return record


# Those that Python's operators reach as `__name__`, and with an "r" or an "i" before the name.
_ARITHMETIC: dict[str, Operator] = {
    "add": _add, "sub": _sub, "mul": _mul, "truediv": _true_divide, "div": _true_divide, "floordiv": _floor_divide,
    "mod": _remainder, "pow": _pow, "and": _bitwise("and"), "or": _bitwise("or"), "xor": _bitwise("xor"),
    "lshift": _shift_left, "rshift": _bitwise("shift_right", "int"),
}  # fmt: skip
_COMPARISONS = {"lt": _lt, "le": _le, "gt": _swapped(_lt), "ge": _swapped(_le), "eq": _eq, "ne": _ne}
_SPECIAL = {
    **{f"__{name}__": operator for name, operator in (_ARITHMETIC | _COMPARISONS).items()},
    **{f"__r{name}__": _swapped(operator) for name, operator in _ARITHMETIC.items()},
    **{f"__i{name}__": operator for name, operator in _ARITHMETIC.items()},
    "__neg__": _neg, "__abs__": _abs, "__invert__": _invert, "__pos__": _to,
}  # fmt: skip
NAMED: dict[str, Operator] = {
    "add": _with_alpha(_add), "sub": _with_alpha(_sub), "mul": _mul, "div": _divide, "true_divide": _true_divide,
    "floor_divide": _floor_divide, "remainder": _remainder, "pow": _pow, "neg": _neg, "abs": _abs, "sign": _sign,
    "square": lambda r, input: _pow(r, input, 2), "sqrt": _sqrt,
    "rsqrt": lambda r, input: _true_divide(r, _constant(r, 1), _sqrt(r, input)),
    "reciprocal": lambda r, input: _true_divide(r, _constant(r, 1), input),
    "floor": _floor, "ceil": lambda r, input: _neg(r, _floor(r, _neg(r, input))),
    **{op: _of_floats(op) for op in ("exp", "exp2", "log", "log2", "sin", "cos", "tanh", "sigmoid", "erf")},
    "log1p": lambda r, input: _log(r, _add(r, input, _constant(r, 1))),
    "log10": lambda r, input: _true_divide(r, _log(r, input), math.log(10)),
    "relu": lambda r, input, inplace=False: where(r, _le(r, input, _constant(r, 0)), _constant(r, 0), input),
    "silu": lambda r, input, inplace=False: _mul(r, input, _sigmoid(r, input)), "softplus": _softplus,
    **_COMPARISONS, "minimum": _minimum, "maximum": _maximum, "min": _extreme("min", _minimum),
    "max": _extreme("max", _maximum), "clamp": _clamp, "clip": _clamp, "clamp_min": _clamp,
    "clamp_max": lambda r, input, max: _clamp(r, input, None, max), "where": where,
    "masked_fill": lambda r, input, mask, value: where(r, mask, cast(r, value, r.lift(input).kind), input),
    **{f"bitwise_{op}": _bitwise(op) for op in ("and", "or", "xor")}, "bitwise_not": _invert,
    **{f"logical_{op}": _logical(op) for op in ("and", "or", "xor")},
    "logical_not": lambda r, input: _invert(r, cast(r, input, "bool")),
    "to": _to, "type_as": _to, "clone": _to, "bool": lambda r, input: cast(r, input, "bool"),
    "int": lambda r, input: cast(r, input, "int"), "long": lambda r, input: cast(r, input, "long"),
    "double": lambda r, input: _to(r, input, torch.float64),
    **dict.fromkeys(("float", "half", "bfloat16"), lambda r, input: cast(r, input, "float")),
    "detach": lambda r, input: r.add("detach", r.lift(input).kind, (r.lift(input).node,)),
    "full_like": _full_like, "new_full": _new_full,
    "zeros_like": lambda r, input, **keywords: _full_like(r, input, False, **keywords),
    "ones_like": lambda r, input, **keywords: _full_like(r, input, True, **keywords),
    "new_zeros": lambda r, input, size, **keywords: _new_full(r, input, size, False, **keywords),
    "new_ones": lambda r, input, size, **keywords: _new_full(r, input, size, True, **keywords),
}  # fmt: skip


def _index(r: Recorder, x: Any, at: Any) -> Any:
    return x[at] if isinstance(x, Slice) else r.index(x, (), at)


def _method(name: str) -> Operator:
    return lambda self, *arguments, **keywords: self.apply(name, (self, *arguments), keywords)


# torch reports `tensor += value` as `add_`. The tensor is left as it is, and Python binds the name to the result.
_IN_PLACE = {f"{name}_": NAMED[name] for name in ("add", "sub", "mul", "div", "floor_divide", "remainder", "pow")}
OPERATORS.update(_SPECIAL | NAMED | _IN_PLACE | {"__getitem__": _index, "positive": _to})
IN_PLACE.update(_IN_PLACE, (f"__i{name}__" for name in _ARITHMETIC))
OPERATORS["size"] = lambda r, input, dim=None: input.shape if dim is None else input.shape[dim]
OPERATORS["dim"] = lambda r, input: input.ndim
OPERATORS["__len__"] = lambda r, input: len(input)
OPERATORS["Tensor.where"] = lambda r, input, condition, other: where(r, condition, input, other)
# The last three are there to be refused by name.
for _name in *_SPECIAL, *NAMED, *_IN_PLACE, "size", "dim", "__round__", "__divmod__", "__matmul__":
    setattr(Recorded, _name, _method("Tensor.where" if _name == "where" else _name))
