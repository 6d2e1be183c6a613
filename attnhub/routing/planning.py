"""When a backend that plans each new shape is worth its plan.

cuDNN spends tens of milliseconds on a shape that it has not seen, which its lead on one call never repays. So a shape
starts on the best backend without plans. It moves over once it has repeated, if its kind of call has kept to a few
shapes so far; otherwise only when the time lost by not moving has come to the cost of a plan.
"""

from collections import Counter
from collections.abc import Hashable

import torch

from attnhub.routing.decision import Decision

REPEATS = 3
FREE_PLANS = 2  # for each kind of call

_plans_made: Counter[Hashable] = Counter()


class Promotion:
    def __init__(self, better: Decision, kind: Hashable, break_even_calls: float) -> None:
        self.better, self._kind, self._break_even_calls = better, kind, break_even_calls
        self.is_made, self._calls = False, 0

    def for_another_shape(self, better: Decision) -> "Promotion":
        return Promotion(better, self._kind, self._break_even_calls)

    def count_call(self) -> bool:
        """Whether this call, and every later one, takes the better decision."""
        if not self.is_made:
            self._calls += 1
            is_due = self._calls >= REPEATS and (
                _plans_made[self._kind] < FREE_PLANS or self._calls >= self._break_even_calls
            )
            if is_due and not (self.better._route.device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
                self.is_made = True
                _plans_made[self._kind] += 1
        return self.is_made
