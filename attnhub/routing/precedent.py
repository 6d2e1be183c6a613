"""Reusing a decision for a call of nearly the same lengths, which costs a fraction of making one.

Calls with one coarse problem rank alike, so only a limit on a size can route them apart. A precedent keeps the
comparisons of sizes that its decision rested on, and applies where each comes out the same. Most limits lie far from
all of those calls, and are dropped: each would cost every call a microsecond or two.
"""

from attnhub.call.problem import Problem, coarsened, shortest_like
from attnhub.registry.vocabulary import MONOTONIC_SIZES, SIZES
from attnhub.routing.decision import Decision, moved
from attnhub.routing.router import Contest


class Precedent:
    def __init__(self, contest: Contest) -> None:
        self.decision = contest.decide()
        longest = coarsened(contest.problem)
        shortest = shortest_like(longest)
        self._comparisons = [
            (SIZES[size], span, outcome)
            for size, span, outcome in dict.fromkeys(contest.demand.comparisons)
            if size not in MONOTONIC_SIZES or span.may_divide(SIZES[size](shortest), SIZES[size](longest))
        ]

    def covers(self, problem: Problem) -> bool:
        """`problem` must coarsen as the precedent's own does."""
        for size, span, outcome in self._comparisons:  # noqa: SIM110, since a generator is slower
            if (size(problem) in span) != outcome:
                return False
        return True

    def decision_for(self, problem: Problem) -> Decision | None:
        return moved(self.decision, problem) if self.covers(problem) else None
