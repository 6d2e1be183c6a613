"""What keeps a call off the backends that rank above the one it ran on."""

from collections import defaultdict

import torch

from attnhub.registry.vocabulary import Pass
from attnhub.routing.decision import Decision
from attnhub.routing.ranking import rank


def what_would_be_faster(decision: Decision) -> list[str]:
    route = decision._route
    # A dtype that few kernels take says little about the others' speed, so rank as for the usual one.
    order = rank(route.problem._replace(dtype=torch.bfloat16), route.target).order
    chosen: dict[Pass, str | None] = {"forward": decision.forward, "backward": decision.backward}
    ahead = [name for pass_, own in chosen.items() if own for name in order[pass_][: order[pass_].index(own)]]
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
