"""Running a program in plain PyTorch, on inputs that broadcast against each other."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnhub.functions.program import INPUTS, Function, Program
from attnhub.functions.recorder import DTYPES


def _dividing(divide: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """An integer divided by 0 gives 0. torch would raise, even for a score that is hidden."""
    return lambda x, y: divide(x, y) if y.is_floating_point() else divide(x, y.masked_fill(y == 0, 1)) * (y != 0)


_TORCH_NAMES = (
    "add sub mul div pow neg abs floor sqrt exp exp2 log log2 sin cos tanh sigmoid erf lt le eq ne minimum maximum "
    "where"
)
_OPERATORS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _TORCH_NAMES.split()},
    **dict.fromkeys(("cast", "detach", "result"), lambda x: x),
    "and": torch.bitwise_and, "or": torch.bitwise_or, "xor": torch.bitwise_xor,
    "shift_left": torch.bitwise_left_shift, "shift_right": torch.bitwise_right_shift,
    "floor_divide": _dividing(torch.floor_divide), "remainder": _dividing(torch.remainder),
}  # fmt: skip


def evaluate(
    program: Program, function: Function, inputs: Sequence[Any], dtype: torch.dtype = torch.float32
) -> dict[int, Tensor]:
    """The value of each needed node. `inputs` are the score, or None for a mask, and b, h, i and j."""
    values: dict[int, Tensor] = {}
    for at in program.needed():
        op, kind, value, operands = program.nodes[at]
        arguments, own = [values[each] for each in operands], dtype if kind == "float" else DTYPES[kind]
        if op in INPUTS:
            result = inputs[at]
        elif op in ("constant", "integer", "float"):
            number = value if op == "constant" else (function.integers if op == "integer" else function.floats)[value]
            if own == torch.float32 and abs(number) > torch.finfo(own).max:  # torch refuses to round it to infinity
                number *= torch.inf
            result = torch.full((), number, dtype=own, device=inputs[-1].device)
        elif op in ("load", "learned"):
            result = _load(function.tensors[value].detach(), arguments)
        else:
            result = _OPERATORS[op](*arguments)
        values[at] = result.to(own)
    return values


def locate(shape: Sequence[int], indices: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
    """Indices that are safe to use, and whether the given ones lie inside. Negative ones count from the end."""
    safe, inside = [], []
    for size, index in zip(shape, indices, strict=True):
        index = index.long()
        inside.append((index >= -size) & (index < size))
        safe.append(torch.where(index < 0, index + size, index).clamp(0, max(size - 1, 0)))
    is_inside = inside[0]
    for each in inside[1:]:
        is_inside = is_inside & each
    return safe, is_inside


def _load(x: Tensor, indices: list[Tensor]) -> Tensor:
    if not indices:
        return x
    safe, is_inside = locate(x.shape, indices)
    outside = x.new_full((), torch.nan if x.is_floating_point() else 0)
    # An index with no axes would be read on the host.
    return torch.where(is_inside, x[tuple(torch.atleast_1d(safe))] if x.numel() else outside, outside)
