"""What `capabilities()` returns."""

import textwrap
from typing import Literal, get_args

from attnhub.call.inputs import CallKind
from attnhub.registry.probing import declared, installed
from attnhub.registry.schema import BackendSpec, Data, Gpu, Limit, Range
from attnhub.registry.specs import registry
from attnhub.registry.targets import Target
from attnhub.registry.vocabulary import CACHE_FEATURES, GRADIENT_FEATURES, DType, Feature, Pass


class Support(Data):
    """What one pass of a backend takes on one GPU. `BackendStatus.limits` lists the exceptions."""

    calls: tuple[CallKind, ...]
    dtypes: tuple[DType, ...]
    head_dim: Range
    features: tuple[Feature, ...]


class BackendStatus(Data):
    name: str
    summary: str = ""
    available: bool
    reason: str | None = None
    version: str | None = None
    evidence: Literal["run", "compiled", "declared"] = "declared"
    forward: Support | None = None
    backward: Support | None = None
    limits: tuple[str, ...] = ()


class Capabilities(Data):
    gpu: Gpu
    backends: dict[str, BackendStatus]

    def __str__(self) -> str:
        shown = [status for status in self.backends.values() if status.available]
        rows = table_rows(shown)
        widths = [max(len(row[column]) for row in rows) for column in range(len(shown) + 1)]
        lines = [str(self.gpu), ""]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines += ["", "yes: every pass that applies; fwd: forward only"]
        missing = [f"  {name}: {status.reason}" for name, status in self.backends.items() if not status.available]
        if missing:
            lines += ["", "Not available:", *(textwrap.fill(line, 120, subsequent_indent="    ") for line in missing)]
        return "\n".join(lines)

    __repr__ = __str__


def table_rows(statuses: list[BackendStatus]) -> list[list[str]]:
    """Features against backends, with a heading row."""
    rows = [["", *(status.name for status in statuses)], ["evidence", *(status.evidence for status in statuses)]]
    rows.append(["max head dim", *(str(s.forward.head_dim.max or "any") if s.forward else "-" for s in statuses)])
    for field, names in ("calls", CallKind), ("dtypes", DType), ("features", Feature):
        rows += [[name, *(_cell(status, field, name) for status in statuses)] for name in get_args(names)]
    return rows


def _cell(status: BackendStatus, field: str, name: str) -> str:
    forward, backward = (name in getattr(support, field, ()) for support in (status.forward, status.backward))
    if backward or (forward and (name == "cache" or name in CACHE_FEATURES)):
        return "yes"
    return "fwd" if forward else "-"


def report(target: Target) -> Capabilities:
    statuses = {name: _status(spec, target) for name, spec in registry().specs.items()}
    for name, reason in registry().broken_plugins.items():
        statuses[name] = BackendStatus(name=name, available=False, reason=reason)
    return Capabilities(gpu=target.gpu, backends=statuses)


def _status(spec: BackendSpec, target: Target) -> BackendStatus:
    found = installed(spec.name, target)
    known = found if found.reason is None else declared(spec.name, target)
    return BackendStatus(
        name=spec.name,
        summary=spec.summary,
        available=found.reason is None,
        reason=found.reason,
        version=found.version,
        evidence=spec.evidence.on(target.gpu.architecture, found.version),
        forward=None if known.reason else _support(spec, known.limits, "forward"),
        backward=None if known.reason or not spec.backward else _support(spec, known.limits, "backward"),
        limits=tuple(dict.fromkeys(limit.because for limit in known.limits)),
    )


def _support(spec: BackendSpec, limits: tuple[Limit, ...], pass_: Pass) -> Support | None:
    """The spec, less what a limit with a single condition takes away altogether."""
    gone: set[str] = set(GRADIENT_FEATURES if pass_ == "forward" else {"cache", *CACHE_FEATURES})
    head_dim = spec.head_dim
    for limit in limits:
        conditions = len(limit.has) + len(limit.lacks) + len(limit.sizes) + bool(limit.calls) + bool(limit.dtypes)
        if pass_ not in limit.passes or limit.unless_forced or conditions > 1:
            continue
        if conditions == 0:
            return None
        gone.update(limit.has, limit.calls, limit.dtypes)
        too_wide = limit.sizes.get("widest_dim")
        if too_wide and too_wide.min and too_wide.max is None:
            head_dim = head_dim.model_copy(update={"max": min(head_dim.max or too_wide.min, too_wide.min - 1)})
    if "cache" in gone:
        gone.update(CACHE_FEATURES)
    return Support(
        calls=tuple(call for call in spec.calls if call not in gone),
        dtypes=tuple(dtype for dtype in spec.dtypes if dtype not in gone),
        head_dim=head_dim,
        features=tuple(feature for feature in spec.features if feature not in gone),
    )
