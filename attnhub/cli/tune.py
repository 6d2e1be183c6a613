"""`attnhub tune`."""

import warnings
from pathlib import Path
from typing import Annotated

import torch
from typer import Exit, Option

import attnhub
from attnhub.bench.compare import available_backends, measuring_on, worth_timing
from attnhub.bench.conversion import problem_of
from attnhub.bench.grid import default_grid
from attnhub.bench.tuner import Fault, WrongResult, distinct, measure, without
from attnhub.bench.workloads import load_suite
from attnhub.cli.output import errors, printable, progress_bar
from attnhub.registry.targets import resolve
from attnhub.routing import stored
from attnhub.routing.choice import parse
from attnhub.routing.tables import own_table_path, package_versions


def tune(
    calls: Annotated[Path | None, Option(help="Calls saved by record(save=...), in place of the default grid.")] = None,
    output: Annotated[Path | None, Option(help="The default is ATTNHUB_ROUTES, or else the cache folder.")] = None,
    backend: Annotated[str, Option(help="The backends to measure, as a backend text.")] = "auto",
) -> None:
    """Measure this machine, and write the table that routing will use on it. Exits with 1 if a backend was wrong."""
    target = resolve(None)
    device = target.device
    assert device is not None
    if calls:
        workloads = distinct(stored.load(calls, stored.SavedCalls).calls)
    else:
        workloads = default_grid() if device.type == "cuda" else list(load_suite(None, device, []).values())
    allowed = [name for name in available_backends(device) if any(name in entry.names for entry in parse(backend))]
    names, points, faults = worth_timing(allowed, device), [], list[Fault]()
    # The table that a warning would be about is the one being replaced.
    quiet = warnings.catch_warnings(action="ignore", category=attnhub.RoutesWarning)
    with quiet, progress_bar() as bar, measuring_on(device):
        for workload in bar.track(workloads, description="measuring"):
            try:
                point, found = measure(workload, names, device)
            except torch.OutOfMemoryError:
                errors.print(f"{problem_of(workload)}: skipped, too large for this GPU")
                continue
            points.append(point)
            faults += found
            for name, _, words in found:
                errors.print(printable(f"{problem_of(workload)}: no time for {name}: {words}"), soft_wrap=True)
    # Its times on other calls would be carried over to the very call on which it is wrong.
    wrong = {fault.backend for fault in faults if fault.kind is WrongResult}
    for name in sorted(wrong):
        errors.print(f"{name} was wrong, so it keeps no time. To avoid it: ATTNHUB_BACKEND=-{name}", soft_wrap=True)
    if not (points := without(points, wrong)):
        raise ValueError("nothing was measured, so no table is written")
    path, versions = output or own_table_path(target), {"attnhub": attnhub.__version__} | package_versions()
    stored.save(stored.RouteTable(gpu=target.gpu, versions=versions, points=points), path)
    print(f"Measured {len(points)} calls on {', '.join(names)}. Wrote {path}")
    if any(fault.kind is not torch.OutOfMemoryError for fault in faults):
        raise Exit(1)
