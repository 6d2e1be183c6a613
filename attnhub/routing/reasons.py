"""The reasons why backends cannot serve a call, as text."""

from collections import defaultdict

from attnhub.registry.probing import runs_on
from attnhub.registry.specs import registry
from attnhub.registry.targets import Target


def list_reasons(reasons: dict[str, list[str]]) -> str:
    """A line for each backend."""
    return "\n".join(f"  {name}: {'; '.join(found)}" for name, found in reasons.items())


def grouped_reasons(reasons: dict[str, list[str]], target: Target) -> str:
    """Each reason once, after the backends that it rules out. Those for other hardware come last, as one."""
    specs = registry().specs
    foreign = [name for name in reasons if name in specs and not runs_on(specs[name], target)]
    by_reason, by_names = defaultdict(list), defaultdict(list)
    for name, found in reasons.items():
        # Where a feature is missing, neither the finer limits nor a missing package matter.
        lacks = [reason for reason in found if reason.startswith("does not support ")]
        for reason in [] if name in foreign else lacks or found:
            by_reason[reason].append(name)
    for reason, names in by_reason.items():
        by_names[", ".join(names)].append(reason)
    return list_reasons(by_names | ({", ".join(foreign): ["for other hardware"]} if foreign else {}))
