"""The order in which backends are offered a pass of a call."""

import functools

from attnhub._problem import CallKind
from attnhub.registry.probing import runs_on
from attnhub.registry.records import fallback, registry
from attnhub.registry.schema import matches
from attnhub.registry.targets import Target


@functools.cache
def default_order(target: Target, call: CallKind) -> tuple[str, ...]:
    """The backends that run on the target, best first."""
    records, architecture = registry().records, target.gpu.architecture
    rule = next(
        order
        for order in registry().orders
        if matches(architecture, order.architectures) and (not order.calls or call in order.calls)
    )
    names = list(rule.backends)
    for record in records.values():
        if record.name not in names:
            # Interpreted kernels are for testing: they rank below even the fallback.
            rivals = [names.index(name) for name in (*record.outranks, fallback().name) if name in names]
            names.insert(len(names) if record.interpretable and target.interprets else min(rivals), record.name)
    return tuple(name for name in names if runs_on(records[name], target))
