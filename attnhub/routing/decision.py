"""The report of how a call was routed: what won, what lost, and what could not take part."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import torch

from attnhub.call.problem import Problem
from attnhub.registry.vocabulary import Pass
from attnhub.routing.ranking import rank
from attnhub.routing.reasons import grouped_reasons
from attnhub.routing.router import Basis, Router


@dataclass(frozen=True)
class Decision:
    """The backends chosen for a call.

    Attributes:
        forward: The backend of the forward pass.
        backward: That of the backward pass, or None when nothing needs a gradient.
        basis: "forced" by the backend selection, ranked by "measured" times, or ranked by the "default" order.
        problem: The call's sizes and features.
    """

    forward: str
    backward: str | None
    basis: Basis
    problem: Problem = field(repr=False, compare=False)
    _router: Router = field(repr=False, compare=False)  # of a call in the same bucket

    @cached_property
    def rejected(self) -> dict[str, list[str]]:
        """Why each backend that cannot serve the call cannot. Found on first use, since it imports them all."""
        router = self._router.for_problem(self.problem, self._router.may_plan)
        router.route()
        return router.rejected()

    @cached_property
    def outranked(self) -> list[str]:
        """The backends that could serve the call and lost, best first."""
        order = self._router.ranking.order["forward"]
        return [name for name in order if name not in (self.forward, self.backward, *self.rejected)]

    def __str__(self) -> str:
        passes = ", ".join(f"{pass_}: {name}" for pass_, name in _chosen(self).items())
        lines = [f"{self.problem} on {self._router.target.gpu}", f"{passes} ({self.basis})"]
        if self.outranked:
            lines += _outranked(self)
        if self.rejected:
            lines += ["rejected:", grouped_reasons(self.rejected, self._router.target)]
        return "\n".join(lines)


def _chosen(decision: Decision) -> dict[Pass, str]:
    return {"forward": decision.forward} | ({"backward": decision.backward} if decision.backward else {})  # type: ignore[return-value]


def _outranked(decision: Decision) -> list[str]:
    costs = decision._router.ranking.costs
    own = {pass_: costs[name, pass_] for pass_, name in _chosen(decision).items() if (name, pass_) in costs}
    ratios = {
        name: [f"{costs[name, pass_] / cost:.2f}x {pass_}" for pass_, cost in own.items() if (name, pass_) in costs]
        for name in decision.outranked
    }
    if not any(ratios.values()):
        return [f"outranked, best first: {', '.join(ratios)}"]
    lines = ["outranked, with the estimated time against the chosen:"]
    lines += [f"  {name}: {', '.join(found)}" for name, found in ratios.items() if found]
    if unmeasured := [name for name, found in ratios.items() if not found]:
        lines.append(f"  {', '.join(unmeasured)}: never measured on such a call")
    return lines


def what_would_be_faster(decision: Decision) -> list[str]:
    """What keeps the call off the backends that rank above the one it ran on."""
    # A dtype that few kernels take says little about the others' speed, so rank as for the usual one.
    order = rank(decision.problem._replace(dtype=torch.bfloat16), decision._router.target).order
    ahead = [name for pass_, own in _chosen(decision).items() for name in order[pass_][: order[pass_].index(own)]]
    by_cause = defaultdict(list)
    for name in dict.fromkeys(ahead):
        if reasons := decision.rejected.get(name):
            by_cause[_cause(reasons)].append(name)
    return [_sentence(cause, names) for cause, names in by_cause.items()]


def _cause(reasons: list[str]) -> str:
    """One reason. A feature comes before a missing package, since installing it would not be enough."""
    plain = [reason.removeprefix("backward: ") for reason in reasons]
    for reason in plain:
        if reason.startswith("does not support "):
            return reason.split(" (only ")[0]
    return "not installed" if plain[0].startswith("not installed") and len(plain) == 1 else plain[-1]


def _sentence(cause: str, names: list[str]) -> str:
    listed = ", ".join(names)
    if cause == "not installed":
        return f"{listed} {'is' if len(names) == 1 else 'are'} not installed"
    if cause.startswith("does not support "):
        return f"{cause.removeprefix('does not support ')} rules out {listed}"
    return f"{listed}: {cause}"
