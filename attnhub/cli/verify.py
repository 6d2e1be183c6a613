"""`attnhub verify`."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Annotated

import torch
from typer import Exit, Option

from attnhub.call.errors import UnsupportedError
from attnhub.cli.output import JsonFlag, print_json, print_table, printable, progress_bar, versions
from attnhub.conformance.supervisor import Verdict, verify_backend
from attnhub.registry.probing import declared
from attnhub.registry.specs import registry
from attnhub.registry.targets import resolve
from attnhub.routing.choice import exactly, parse

_SECONDS = 90  # for all backends; start-up and the last case come on top


def verify(
    backend: Annotated[str, Option(help="The backends to check, as a backend selection.")] = "auto",
    full: Annotated[bool, Option(help="Run the whole conformance suite, however long it takes.")] = False,
    timeout: Annotated[float, Option(min=1, help="Seconds without progress after which a backend has hung.")] = 120,
    json: JsonFlag = False,
) -> None:
    """Check every available backend against float64, each in its own process. Exits with 1 on any finding."""
    target = resolve(None)
    assert target.device is not None
    allowed = [name for name in registry().specs if any(name in entry.names for entry in parse(backend))]
    reasons = {name: declared(name, target).reason for name in allowed}
    verdicts = _verify_all([name for name in allowed if not reasons[name]], target.device, full, timeout)
    reasons |= {verdict.backend: verdict.unavailable for verdict in verdicts}
    verdicts = [verdict for verdict in verdicts if not verdict.unavailable]
    if not verdicts:
        listed = "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
        raise UnsupportedError(f"nothing to verify:{listed or ' every backend is left out'}")

    machine = {"gpu": str(target.gpu), "platform": platform.platform(), "python": platform.python_version()}
    machine |= versions() | {name: version for name in ("cuda", "hip") if (version := getattr(torch.version, name))}
    if json:
        backends = {v.backend: v.model_dump(exclude={"backend", "unavailable"}) for v in verdicts}
        print_json({"format": 1, "machine": machine, "backends": backends})
    else:
        kinds = "passed", "refused", "not reached"
        rows = [
            [v.backend, v.version or "-", *(str(v.counts.get(kind, 0)) for kind in kinds),
             "FAULTY" if v.findings else "ok"]
            for v in verdicts
        ]  # fmt: skip
        print_table("; ".join(map(" ".join, machine.items())), ["backend", "version", *kinds, "verdict"], rows)
        for verdict in verdicts:
            for finding in verdict.findings:
                print(printable(f"- {verdict.backend}, case {finding.case}, {finding.kind}: {finding.detail}"))
            if verdict.findings:
                print(f"  To repeat: attnhub verify --backend {exactly(verdict.backend)}{' --full' if full else ''}")
                print(f"  To avoid: ATTNHUB_BACKEND=-{verdict.backend}")
    if any(verdict.findings for verdict in verdicts):
        raise Exit(1)


def _verify_all(names: list[str], device: torch.device, full: bool, timeout: float) -> list[Verdict]:
    if not names:
        return []
    workers = min(len(names), os.cpu_count() or 1, 12)
    seconds = 0 if full else _SECONDS / -(-len(names) // workers)
    with ThreadPoolExecutor(workers) as pool, progress_bar() as bar:
        jobs = [pool.submit(verify_backend, name, device, seconds, timeout) for name in names]
        for _ in bar.track(as_completed(jobs), total=len(jobs), description="backends"):
            pass
    return [job.result() for job in jobs]
