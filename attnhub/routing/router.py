"""One call's way through the allowed backends, in rank order, to a Decision."""

import math
from collections.abc import Iterator, Mapping

import torch

from attnhub.call.errors import UnsupportedError
from attnhub.call.problem import Problem, kind_of
from attnhub.plugin import Backend
from attnhub.registry import probing
from attnhub.registry.files import printable
from attnhub.registry.records import fallback, registry
from attnhub.registry.targets import Target
from attnhub.registry.vocabulary import Pass
from attnhub.routing.choice import Entry, parse
from attnhub.routing.decision import Decision, Route
from attnhub.routing.eligibility import Demand, objections
from attnhub.routing.explanation import grouped_reasons, list_reasons
from attnhub.routing.planning import Promotion
from attnhub.routing.ranking import rank
from attnhub.routing.tables import measurements_for

Failures = Mapping[tuple[str, str], str]  # (backend, pass) -> what went wrong when it ran a call like this one

_NOT_RUNNABLE = Backend()


class Contest:
    def __init__(
        self, problem: Problem, target: Target, choice: str, failures: Failures, may_plan: bool = False
    ) -> None:
        self.problem, self.target, self.choice, self.failures = problem, target, choice, failures
        self.entries, self.demand, self.ranking = parse(choice), Demand(problem), rank(problem, target)
        self.passes: tuple[Pass, ...] = ("forward", "backward") if problem.grad else ("forward",)
        self.may_plan, self.passed_over = may_plan, set[str]()

    def decide(self) -> Decision:
        for entry in self.entries:
            if self.problem.dropout_p:  # only the backend that drew a mask can draw it again
                forward = backward = self._best(entry, self.passes)
            else:
                forward = self._best(entry, ("forward",))
                backward = self._best(entry, ("backward",)) if forward and self.problem.grad else forward
            if forward and backward:
                return self._decision(forward, backward, entry)
        reasons = {name: found for name, found in self.rejected().items() if self._entry_of(name)}
        is_named = all(entry.forced for entry in self.entries)
        listed = list_reasons(reasons) if is_named else grouped_reasons(reasons, self.target)
        raise UnsupportedError(
            f"no backend allowed by {self.choice or 'auto'!r} can serve this call ({self.problem}) on "
            f"{self.target.gpu}:\n{listed or '  every backend is left out'}"
        )

    def rejected(self) -> dict[str, list[str]]:
        found = {name: self._reasons(name) for name in registry().records}
        found |= {name: [reason] for name, reason in registry().broken_plugins.items()}
        return {name: reasons for name, reasons in found.items() if reasons}

    def _rejected_for(self, problem: Problem) -> dict[str, list[str]]:
        """A Precedent passes this method on to calls of other lengths, whose reasons quote those."""
        if problem == self.problem:
            return self.rejected()
        return Contest(problem, self.target, self.choice, self.failures, self.may_plan).decide().rejected

    def _best(self, entry: Entry, passes: tuple[Pass, ...]) -> str | None:
        """A backend that plans each shape waits its turn (see planning.py), unless only the fallback is behind it."""
        records, planner = registry().records, None
        for name in self.ranking.order[passes[0]]:
            if name in entry.names and self._serves(name, passes, entry.forced):
                if records[name].plan_ms and not self.may_plan:
                    planner = planner or name
                elif planner and records[name].fallback:
                    break
                else:
                    self.passed_over.update([planner] if planner else [])
                    return name
        return planner

    def _promotion(self, forward: str, backward: str) -> Promotion | None:
        if not self.passed_over or self.problem.dropout_p or self.problem.deterministic or self.problem.is_empty:
            return None
        with_plans = Contest(self.problem, self.target, self.choice, self.failures, may_plan=True)
        better = with_plans.decide()
        self.demand.comparisons += with_plans.demand.comparisons
        moves = list(zip(self.passes, (forward, backward), (better.forward, better.backward), strict=False))
        costs, records = self.ranking.costs, registry().records
        saved_us = sum(costs.get((old, pass_), 0) - costs.get((new, pass_), 0) for pass_, old, new in moves if new)
        plan_us = 1000 * sum(records[new].plan_ms for _, _, new in moves if new)
        return Promotion(better, kind_of(self.problem), plan_us / saved_us if saved_us > 0 else math.inf)

    def _serves(self, name: str, passes: tuple[Pass, ...], forced: bool) -> bool:
        # The record comes first, so that a backend is imported only for a call that it may serve.
        if any(objections(registry().records[name], (), self.demand, "forward", forced)):
            return False
        found = probing.installed(name, self.target)
        return not found.reason and not any(any(self._objections(name, found, pass_, forced)) for pass_ in passes)

    def _objections(self, name: str, found: probing.Installation, pass_: Pass, forced: bool) -> Iterator[str]:
        yield from objections(registry().records[name], found.limits, self.demand, pass_, forced)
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
        reasons += self._objections(name, found, "forward", entry.forced)
        if self.problem.grad:
            backward = self._objections(name, found, "backward", entry.forced)
            reasons += [f"backward: {reason}" for reason in backward if reason not in reasons]
        if name in self.passed_over and not reasons:
            reasons.append(
                f"would take {registry().records[name].plan_ms:g} ms to plan this shape, and may not repay it"
            )
        return list(dict.fromkeys(reasons))

    def _entry_of(self, name: str) -> Entry | None:
        return next((entry for entry in self.entries if name in entry.names), None)

    def _decision(self, forward: str, backward: str, entry: Entry) -> Decision:
        problem, target, plain = self.problem, self.target, fallback().name
        # An empty call needs no kernel, and many kernels crash on one: the fallback writes its zeros.
        backends = [
            probing.backend_for(plain if problem.is_empty else name, target, problem) for name in (forward, backward)
        ]
        is_slow_path = plain in (forward, backward) and not (entry.forced or problem.is_empty)
        route = Route(
            problem, target, self.choice, target.device or torch.device("meta"),
            backends[0] or _NOT_RUNNABLE, backends[1] or _NOT_RUNNABLE,
            is_slow_path and target.gpu.architecture != "cpu", self._promotion(forward, backward),
        )  # fmt: skip
        is_measured = self.ranking.costs.keys() >= set(zip((forward, backward), self.passes, strict=False))
        basis = "forced" if entry.forced else "measured" if is_measured else "default"
        return Decision(forward, backward if problem.grad else None, basis, route, self._rejected_for)  # type: ignore[arg-type]
