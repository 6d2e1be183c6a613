"""The outcome of routing one call."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch

from attnhub.call.problem import Problem
from attnhub.plugin import Backend

if TYPE_CHECKING:
    from attnhub.registry.targets import Target
    from attnhub.routing.planning import Promotion

Basis = Literal["measured", "default", "forced"]


class Route(NamedTuple):
    """What it takes to run a decision, or to make it again."""

    problem: Problem
    target: "Target"
    choice: str
    device: torch.device
    forward_backend: Backend
    backward_backend: Backend
    is_slow_path: bool
    promotion: "Promotion | None" = None  # to a faster decision that needs a plan


@dataclass(frozen=True)
class Decision:
    """The backends chosen for a call.

    Attributes:
        forward: The backend of the forward pass.
        backward: That of the backward pass, or None when nothing needs a gradient.
        basis: "forced" by a backend text, ranked by "measured" times, or ranked by the "default" order.
    """

    forward: str
    backward: str | None
    basis: Basis
    _route: Route = field(repr=False, compare=False)
    _find_rejected: Callable[[Problem], dict[str, list[str]]] = field(repr=False, compare=False)

    @cached_property
    def rejected(self) -> dict[str, list[str]]:
        """Why each backend that cannot serve the call cannot. Found on first use, since it imports them all."""
        return self._find_rejected(self._route.problem)

    @cached_property
    def outranked(self) -> list[str]:
        """The backends that could serve the call and lost, best first."""
        from attnhub.routing.ranking import rank

        order = rank(self._route.problem, self._route.target).order["forward"]
        return [name for name in order if name not in (self.forward, self.backward, *self.rejected)]

    def __str__(self) -> str:
        from attnhub.routing.explanation import explanation

        return explanation(self)


def moved(decision: Decision, problem: Problem) -> Decision:
    """The same choice, for a call that its precedent covers."""
    route = Route(problem, *decision._route[1:])
    return Decision(decision.forward, decision.backward, decision.basis, route, decision._find_rejected)
