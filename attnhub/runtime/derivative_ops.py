"""The ops for tangents and second derivatives, and one description of a call of any op of dense and packed calls.

Each op is a derivative of attention along some directions. It gives that derivative of the output and the LSE or, if it
takes a `d_out`, the gradients of their inner product with that:

    directions   without d_out     with d_out
    0            forward           backward
    1            tangent           backward_tangent
    2            second_tangent
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnhub.call.arguments import FIRST_SCHEMA
from attnhub.call.inputs import CheckedCall, Options, Tensors
from attnhub.call.tangents import Tangents
from attnhub.plugin import Forward
from attnhub.runtime import ops


class Kind(NamedTuple):
    is_reverse: bool
    directions: int

    @property
    def order(self) -> int:
        return self.is_reverse + self.directions

    def extra_parameters(self) -> list[str]:
        """Those between the first options and the later ones."""
        results = ops.RESULTS[: 4 if self.is_reverse else 2 if self.order else 0]
        return results + [f"Tensor? {prefix}_{name}" for prefix in "tu"[: self.directions] for name in Tangents._fields]


NAMES = {
    Kind(False, 0): "forward", Kind(True, 0): "backward", Kind(False, 1): "tangent",
    Kind(True, 1): "backward_tangent", Kind(False, 2): "second_tangent",
}  # fmt: skip
_EXTRA_COUNTS = {kind: len(kind.extra_parameters()) for kind in NAMES}
_EXTRAS_AT = ops.TENSOR_COUNT + len(FIRST_SCHEMA)


class OpCall(NamedTuple):
    tensors: Sequence[Any]  # the first fields of Tensors
    options: Options
    saved: Sequence[Any] = ()  # the output and the LSE. They follow from the tensors, and get no derivative themselves
    incoming: Sequence[Any] = ()  # d_out and d_lse
    directions: Sequence[Sequence[Any]] = ()

    @property
    def kind(self) -> Kind:
        return Kind(bool(self.incoming), len(self.directions))

    @property
    def is_packed(self) -> bool:
        return Tensors(*self.tensors).cu_seqlens_q is not None

    def all_tensors(self) -> list[Any]:
        return [*self.tensors, *self.saved, *self.incoming, *(x for each in self.directions for x in each)]

    def with_tensors(self, values: Sequence[Any]) -> "OpCall":
        """The inverse of `all_tensors`."""
        return _assembled(self.kind, values[: ops.TENSOR_COUNT], self.options, values[ops.TENSOR_COUNT :])

    def arguments(self) -> tuple[Any, ...]:
        extras, options = self.all_tensors()[ops.TENSOR_COUNT :], list(self.options.values())
        return *self.tensors, *options[: len(FIRST_SCHEMA)], *extras, *options[len(FIRST_SCHEMA) :]

    def run(self) -> tuple[Tensor, ...]:
        return op_of(self.kind)(*self.arguments())


def op_of(kind: Kind) -> Any:
    return getattr(torch.ops.attnhub, NAMES[kind]).default


def parse(kind: Kind, arguments: Sequence[Any]) -> OpCall:
    end = _EXTRAS_AT + _EXTRA_COUNTS[kind]
    options = ops.options_of((*arguments[ops.TENSOR_COUNT : _EXTRAS_AT], *arguments[end:]))
    return _assembled(kind, arguments[: ops.TENSOR_COUNT], options, arguments[_EXTRAS_AT:end])


def _assembled(kind: Kind, tensors: Sequence[Any], options: Options, extras: Sequence[Any]) -> OpCall:
    first, size = 4 if kind.is_reverse else 2, len(Tangents._fields)
    directions = [extras[at : at + size] for at in range(first, len(extras), size)]
    return OpCall(tensors, options, extras[:2], extras[2:first], directions)


def _run(kind: Kind, *arguments: Any) -> tuple[Tensor, ...]:
    from attnhub.runtime import derivative_passes  # here, since routing needs pydantic, which would slow the import

    call = parse(kind, arguments)
    tensors = Tensors(*call.tensors)
    plan, problem = ops.plan_of(CheckedCall("packed" if call.is_packed else "dense", tensors, call.options))
    directions = [
        Tangents(*(t if t is None else t.to(x.dtype) for t, x in zip(each, call.tensors, strict=False)))
        for each in call.directions
    ]
    if not kind.is_reverse:
        saved = Forward(call.saved[0].contiguous(), call.saved[1].contiguous())
        return derivative_passes.tangents(plan, problem, tensors, saved, directions)
    found = derivative_passes.backward_tangent(plan, problem, tensors, directions[0], *call.incoming)
    return tuple(tensors.q.new_empty(0) if x is None else x for x in found[: ops.DIFFERENTIABLE])


def _shapes(kind: Kind, *arguments: Any) -> tuple[Tensor, ...]:
    call = parse(kind, arguments)
    if kind.is_reverse:
        return ops.backward_shapes(*call._replace(directions=()).arguments())
    return tuple(x.new_empty(x.shape) for x in call.saved)


def _define(kind: Kind) -> None:
    returned = ", ".join(["Tensor"] * (ops.DIFFERENTIABLE if kind.is_reverse else 2))
    parameters = ops.schema_of(Tensors, kind.extra_parameters())
    ops.define(
        NAMES[kind], parameters, f"({returned})", functools.partial(_run, kind), functools.partial(_shapes, kind)
    )


for _kind in NAMES:
    if _kind.directions:
        _define(_kind)
