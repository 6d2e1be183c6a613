"""Routing one call: through the allowed backends, in rank order, to the first that can serve each pass."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from attnhub.call.errors import UnsupportedError
from attnhub.call.problem import Problem, largest_in_bucket, smallest_in_bucket
from attnhub.registry import probing
from attnhub.registry.files import printable
from attnhub.registry.schema import Range
from attnhub.registry.specs import fallback, registry
from attnhub.registry.targets import Target
from attnhub.registry.vocabulary import MONOTONIC_SIZES, SIZES, Pass
from attnhub.routing import history
from attnhub.routing.choice import Entry, parse
from attnhub.routing.eligibility import Requirements, unsupported_reasons
from attnhub.routing.ranking import rank
from attnhub.routing.reasons import grouped_reasons, list_reasons
from attnhub.routing.tables import measurements_for

Basis = Literal["measured", "default", "forced"]


class Route(NamedTuple):
    forward: str
    backward: str | None
    basis: Basis
    is_slow_path: bool  # an unforced GPU call runs in plain PyTorch


class Router:
    def __init__(
        self, problem: Problem, target: Target, choice: str, failures: history.Failures, may_plan: bool = False,
        is_captured: bool = False,
    ) -> None:  # fmt: skip
        """`may_plan` admits at once the backends that spend time planning each new shape."""
        self.problem, self.target, self.choice, self.failures = problem, target, choice, failures
        self.entries, self.needs = parse(choice), Requirements(problem)
        self.is_captured, self.ranking = is_captured, rank(problem, target, is_captured)
        self.passes: tuple[Pass, ...] = ("forward", "backward") if problem.grad else ("forward",)
        self.may_plan, self.passed_over = may_plan, set[str]()

    def route(self) -> Route:
        for entry in self.entries:
            if self.problem.dropout_p:  # only the backend that drew a mask can draw it again
                forward = backward = self._best(entry, self.passes)
            else:
                forward = self._best(entry, ("forward",))
                backward = self._best(entry, ("backward",)) if forward and self.problem.grad else forward
            if forward and backward:
                is_measured = self.ranking.costs.keys() >= set(zip((forward, backward), self.passes, strict=False))
                is_plain = fallback().name in (forward, backward) and self.target.gpu.architecture != "cpu"
                return Route(
                    forward, backward if self.problem.grad else None,
                    "forced" if entry.forced else "measured" if is_measured else "default",
                    is_plain and not (entry.forced or self.problem.is_empty),
                )  # fmt: skip
        reasons = {name: found for name, found in self.rejected().items() if self._entry_of(name)}
        is_named = all(entry.forced for entry in self.entries)
        listed = list_reasons(reasons) if is_named else grouped_reasons(reasons, self.target)
        raise UnsupportedError(
            f"no backend allowed by {self.choice or 'auto'!r} can serve this call ({self.problem}) on "
            f"{self.target.gpu}:\n{listed or '  every backend is left out'}"
        )

    def for_problem(self, problem: Problem, may_plan: bool) -> "Router":
        return Router(problem, self.target, self.choice, self.failures, may_plan, self.is_captured)

    def calls_to_repay_planning(self, route: Route) -> float:
        """After how many calls the faster backend that `route` passed over repays its plan. 0 if there is none."""
        if not self.passed_over or self.problem.dropout_p or self.problem.deterministic or self.problem.is_empty:
            return 0
        with_plans = self.for_problem(self.problem, may_plan=True)
        moves: list[Any] = list(zip(self.passes, route, with_plans.route(), strict=False))
        self.needs.comparisons += with_plans.needs.comparisons
        costs, specs = self.ranking.costs, registry().specs
        saved_us = sum(costs.get((old, pass_), 0) - costs.get((new, pass_), 0) for pass_, old, new in moves)
        return 1000 * sum(specs[new].plan_ms for _, _, new in moves) / saved_us if saved_us > 0 else math.inf

    def size_checks(self) -> list[Callable[[Problem], bool]]:
        """What must hold of another problem in this bucket for it to get the same route.

        Such problems rank alike, so only a limit on a size can route them apart. Most limits lie far from the whole
        bucket, and are left out: each would cost every new length a microsecond or two.
        """
        if self.problem.dropout_p and history.any_dropout_failed():  # which holds for its own lengths alone
            return [self.problem.__eq__]
        smallest, largest = smallest_in_bucket(self.problem), largest_in_bucket(self.problem)
        return [
            _comes_out_as(SIZES[size], span, outcome)
            for size, span, outcome in dict.fromkeys(self.needs.comparisons)
            if size not in MONOTONIC_SIZES or span.may_divide(SIZES[size](smallest), SIZES[size](largest))
        ]

    def rejected(self) -> dict[str, list[str]]:
        found = {name: self._reasons(name) for name in registry().specs}
        found |= {name: [reason] for name, reason in registry().broken_plugins.items()}
        return {name: reasons for name, reasons in found.items() if reasons}

    def _best(self, entry: Entry, passes: tuple[Pass, ...]) -> str | None:
        """A backend that plans each shape waits its turn (see history.py), unless only the fallback is behind it."""
        specs, planner, forced = registry().specs, None, self._forces(entry, passes)
        for name in self.ranking.order[passes[0]]:
            if name in entry.names and self._serves(name, passes, forced):
                if specs[name].plan_ms and not self.may_plan:
                    planner = planner or name
                elif planner and specs[name].fallback:
                    break
                else:
                    self.passed_over.update([planner] if planner else [])
                    return name
        return planner

    def _forces(self, entry: Entry, passes: tuple[Pass, ...]) -> bool:
        """A name such as "triton" lifts the `unless_forced` limits only if it has no fused backend within them."""
        names = [name for name in self.ranking.order[passes[0]] if name in entry.names and name != fallback().name]
        return entry.forced and not any(self._serves(name, passes, forced=False) for name in names)

    def _serves(self, name: str, passes: tuple[Pass, ...], forced: bool) -> bool:
        # The spec comes first, so that a backend is imported only for a call that it may serve.
        spec = registry().specs[name]
        limits = probing.declared(name, self.target).limits if spec.int8 else ()  # first in rank, but for few calls
        if any(unsupported_reasons(spec, limits, self.needs, "forward", forced)):
            return False
        found = probing.installed(name, self.target)
        return not found.reason and not any(any(self._reasons_for_pass(name, found, pass_, forced)) for pass_ in passes)

    def _reasons_for_pass(self, name: str, found: probing.Installation, pass_: Pass, forced: bool) -> Iterator[str]:
        yield from unsupported_reasons(registry().specs[name], found.limits, self.needs, pass_, forced)
        if (name, pass_) in self.failures:
            yield self.failures[name, pass_]
        # The fallback must serve every call.
        if not forced and (finding := measurements_for(self.target).wrong.get(name)) and name != fallback().name:
            yield f"`attnhub tune` found it wrong ({printable(finding)})"

    def _reasons(self, name: str) -> list[str]:
        entry, expected = self._entry_of(name), probing.declared(name, self.target)
        if expected.reason:
            return [expected.reason]
        if entry is None:
            return [f"left out by {self.choice!r}"]
        found = probing.installed(name, self.target)
        reasons = [found.reason] if found.reason else []
        found = expected if found.reason else found
        for pass_ in self.passes:
            forced = self._forces(entry, self.passes if self.problem.dropout_p else (pass_,))
            own = [reason for reason in self._reasons_for_pass(name, found, pass_, forced) if reason not in reasons]
            reasons += own if pass_ == "forward" else [f"backward: {reason}" for reason in own]
        if name in self.passed_over and not reasons:
            reasons.append(f"would take {registry().specs[name].plan_ms:g} ms to plan this shape, and may not repay it")
        return list(dict.fromkeys(reasons))

    def _entry_of(self, name: str) -> Entry | None:
        return next((entry for entry in self.entries if name in entry.names), None)


def _comes_out_as(size_of: Callable[[Problem], int], span: Range, outcome: bool) -> Callable[[Problem], bool]:
    return lambda problem: (size_of(problem) in span) == outcome
