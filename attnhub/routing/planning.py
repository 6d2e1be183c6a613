"""When a backend that plans each new shape is worth its plan.

cuDNN spends tens of milliseconds on a shape that it has not seen, which its lead on one call never repays. So a shape
starts on the best backend without plans. It moves over once it has repeated, if its kind of call has kept to a few
shapes so far; otherwise only when the time lost by not moving has come to the cost of a plan.
"""

import functools
from collections import Counter
from collections.abc import Hashable

import torch

from attnhub.call.problem import Problem
from attnhub.routing.decision import Decision

REPEATS = 3
FREE_PLANS = 2  # for each kind of call

_plans_made: Counter[Hashable] = Counter()


class _History:
    calls = 0
    is_planned = False


@functools.lru_cache(1024)
def _history(problem: Problem, device: torch.device, choice: str) -> _History:
    return _History()


class Promotion:
    """To a better decision. Near lengths share one, but each earns its own plan."""

    def __init__(self, better: Decision, kind: Hashable, break_even_calls: float) -> None:
        self.better, self._kind, self._break_even_calls = better, kind, break_even_calls
        self._choice = better._route.choice

    def is_made(self, problem: Problem, device: torch.device) -> bool:
        return _history(problem, device, self._choice).is_planned

    def count_call(self, problem: Problem, device: torch.device) -> bool:
        """Whether this call, and every later one of its shape, takes the better decision."""
        history = _history(problem, device, self._choice)
        if not history.is_planned:
            history.calls += 1
            is_due = history.calls >= REPEATS and (
                _plans_made[self._kind] < FREE_PLANS or history.calls >= self._break_even_calls
            )
            if is_due and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
                history.is_planned = True
                _plans_made[self._kind] += 1
        return history.is_planned
