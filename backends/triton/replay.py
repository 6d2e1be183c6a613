"""Replaying a host function's allocations and launches, which is several times faster than working them out again.

Once a function has been seen twice with the same problem and tensor layouts, what it did is kept as a script. The
function may allocate only through `launch.allocate` and launch only through `launch.launch`, and must not change a
tensor in place with a torch operator. Any other tensor that it makes, a copy for instance, rules the script out.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnhub.plugin import Forward, Gradients, Problem, Tensors

from ..common.launch import Journal, journaling

_MAX_SCRIPTS = 2048
_SEEN_ONCE, _UNSCRIPTABLE = object(), object()
_scripts: dict[Hashable, Any] = {}

Results = Sequence[Any]
_Rebuild = Callable[[list[Any]], Any]


def replay_forward(run: Callable[..., Forward], problem: Problem, tensors: Any, *settings: Hashable) -> Forward:
    """`run(problem, tensors, *settings)`, for Tensors or CacheTensors."""
    out, lse = _replayed(
        (run, problem, settings), lambda *flat: run(problem, type(tensors)(*flat), *settings)[:2], *tensors
    )
    return Forward(out, lse if problem.needs_lse else None)


def replay_backward(
    run: Callable[..., Gradients], problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor,
    d_lse: Tensor | None, *settings: Hashable,
) -> Gradients:  # fmt: skip
    def unflatten(out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, *flat: Any) -> Gradients:
        return run(problem, Tensors(*flat), Forward(out, lse), d_out, d_lse, *settings)

    return Gradients(*_replayed((run, problem, settings), unflatten, *saved[:2], d_out, d_lse, *tensors))


def _replayed(key: tuple[Hashable, ...], run: Callable[..., Results], *tensors: Any) -> Results:
    if not tensors[0].is_cuda or torch.version.hip:  # for AMD, Triton also specialises on the size of each storage
        return run(*tensors)
    layouts = [x if x is None else (x.shape, x.stride(), x.dtype, x.data_ptr() & 15) for x in tensors]
    precision = tensors[0].dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision
    key = (key, precision, tensors[0].get_device(), *layouts)
    script = _scripts.get(key)
    if isinstance(script, _Script):
        return script.run(list(tensors))
    if script is not _SEEN_ONCE:
        if len(_scripts) >= _MAX_SCRIPTS:
            _scripts.clear()
        _scripts.setdefault(key, _SEEN_ONCE)
        return run(*tensors)
    distinct = [x if x is None else x.detach() for x in tensors]  # q may be k in this call, and not in the next
    with journaling() as journal:
        results = run(*distinct)
    try:
        _scripts[key] = _Script(distinct, journal, results)
    except KeyError:
        _scripts[key] = _UNSCRIPTABLE
    return results


class _Script:
    """Tensors are numbered: the inputs, then the allocations. It keeps none of them alive."""

    def __init__(self, inputs: list[Any], journal: Journal, results: Results) -> None:
        numbers = {id(x): at for at, x in enumerate([*inputs, *(x for x, _ in journal.allocations)]) if x is not None}
        self._allocations = [(tuple(x.shape), x.dtype, is_zeroed) for x, is_zeroed in journal.allocations]
        self._launches = [
            (launcher, grid, _rebuilder(arguments, numbers)) for launcher, grid, arguments in journal.launches
        ]
        self._results = _rebuilder(results, numbers)

    def run(self, tensors: list[Any]) -> Results:
        first, device = tensors[0], tensors[0].get_device()
        for shape, dtype, is_zeroed in self._allocations:
            tensors.append((first.new_zeros if is_zeroed else first.new_empty)(size=shape, dtype=dtype))
        for launcher, grid, arguments in self._launches:
            launcher(grid, arguments(tensors), device)
        return self._results(tensors)


def _rebuilder(values: Sequence[Any], numbers: dict[int, int]) -> _Rebuild:
    """A function that makes `values` again, round other tensors. Raises KeyError if one of them has no number."""
    template, direct, nested = list(values), [], []
    for at, value in enumerate(values):
        if isinstance(value, Tensor) and not value.is_cpu:  # the pinned flags are the same in every call
            direct.append((at, numbers[id(value)]))
        elif isinstance(value, tuple) and any(isinstance(part, Tensor) for part in value):
            nested.append((at, _rebuilder(value, numbers)))
        elif hasattr(value, "base"):
            nested.append((at, _descriptor_rebuilder(value, numbers[id(value.base)])))
        else:
            continue
        template[at] = None

    def rebuild(tensors: list[Any]) -> tuple[Any, ...]:
        rebuilt = template.copy()
        for at, number in direct:
            rebuilt[at] = tensors[number]
        for at, part in nested:
            rebuilt[at] = part(tensors)
        return tuple(rebuilt)

    return rebuild


def _descriptor_rebuilder(descriptor: Any, number: int) -> _Rebuild:
    kind, fields = type(descriptor), vars(descriptor) | {"base": None}

    def rebuild(tensors: list[Any]) -> Any:
        rebuilt = object.__new__(kind)
        rebuilt.__dict__ = fields | {"base": tensors[number]}
        return rebuilt

    return rebuild
