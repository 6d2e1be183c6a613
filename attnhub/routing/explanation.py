"""A Decision in words: what won, what lost, and what could not take part."""

from collections import defaultdict

from attnhub.registry.probing import runs_on
from attnhub.registry.records import registry
from attnhub.registry.targets import Target
from attnhub.registry.vocabulary import Pass
from attnhub.routing.decision import Decision
from attnhub.routing.ranking import rank


def explanation(decision: Decision) -> str:
    route = decision._route
    passes = f"forward: {decision.forward}" + (f", backward: {decision.backward}" if decision.backward else "")
    lines = [f"{route.problem} on {route.target.gpu}", f"{passes} ({decision.basis})"]
    if decision.outranked:
        lines += _outranked(decision)
    if decision.rejected:
        lines += ["rejected:", grouped_reasons(decision.rejected, route.target)]
    return "\n".join(lines)


def list_reasons(reasons: dict[str, list[str]]) -> str:
    """A line for each backend."""
    return "\n".join(f"  {name}: {'; '.join(found)}" for name, found in reasons.items())


def grouped_reasons(reasons: dict[str, list[str]], target: Target) -> str:
    """Each reason once, after the backends that it rules out. Those for other hardware come last, as one."""
    records = registry().records
    foreign = [name for name in reasons if name in records and not runs_on(records[name], target)]
    by_reason, by_names = defaultdict(list), defaultdict(list)
    for name, found in reasons.items():
        # Where a feature is missing, neither the finer limits nor a missing package matter.
        lacks = [reason for reason in found if reason.startswith("does not support ")]
        for reason in [] if name in foreign else lacks or found:
            by_reason[reason].append(name)
    for reason, names in by_reason.items():
        by_names[", ".join(names)].append(reason)
    return list_reasons(by_names | ({", ".join(foreign): ["for other hardware"]} if foreign else {}))


def _outranked(decision: Decision) -> list[str]:
    costs = rank(decision._route.problem, decision._route.target).costs
    chosen: dict[Pass, str | None] = {"forward": decision.forward, "backward": decision.backward}
    own = {pass_: costs[name, pass_] for pass_, name in chosen.items() if name and (name, pass_) in costs}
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
