"""The backward pass through a score function, a block at a time."""

import torch
from torch import Tensor

from attnhub.functions.derivatives import with_derivatives
from attnhub.functions.evaluation import locate
from attnhub.functions.program import Function, parse

from ..support.captured import finish_gradients, new_gradients


class ChainRule:
    def __init__(self, function: Function, dtype: torch.dtype) -> None:
        self._function, self._totals = function, new_gradients(function, dtype)
        self._program, self._learned = with_derivatives(function.text), parse(function.text).learned()

    def apply(self, d_new: Tensor, nodes: dict[int, Tensor]) -> Tensor:
        """The gradient of the scores that the function got. Adds to those of the tensors that it reads."""
        is_hidden = d_new == 0  # where a derivative may be NaN or infinite
        by_score, *by_loads = (nodes[at] for at in self._program.results[1:])
        for at, derivative in zip(self._learned, by_loads, strict=True):
            _, _, slot, indices = self._program.nodes[at]
            total = self._totals[slot]
            assert total is not None
            _add_at(total, [nodes[index] for index in indices], (d_new * derivative).masked_fill_(is_hidden, 0))
        return (d_new * by_score).masked_fill_(is_hidden, 0)

    def gradients(self) -> tuple[Tensor | None, ...]:
        return finish_gradients(self._function, self._totals)


def _add_at(total: Tensor, indices: list[Tensor], terms: Tensor) -> None:
    if not indices or not total.numel():
        total += terms.sum()
        return
    safe, is_inside = locate(total.shape, indices)
    places = torch.stack(torch.broadcast_tensors(*(x * step for x, step in zip(safe, total.stride(), strict=True))))
    places, terms = places.sum(0).flatten(), terms.sum_to_size(is_inside.shape).where(is_inside, 0).flatten()
    # Each adds in a fixed order on its own device, and with atomics on the other.
    if total.is_cpu:
        total.view(-1).index_add_(0, places, terms)
    else:
        total.view(-1).index_put_((places,), terms, accumulate=True)
