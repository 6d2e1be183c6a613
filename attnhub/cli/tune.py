"""`attnhub tune`."""

import sys
import warnings
from pathlib import Path
from typing import Annotated

import torch
from typer import Exit, Option

import attnhub
from attnhub.bench.compare import available_backends, measuring_on, worth_timing
from attnhub.bench.grid import default_grid
from attnhub.bench.progress import Progress
from attnhub.bench.tuner import Fault, distinct, measure
from attnhub.call.errors import summarize
from attnhub.cli.output import errors, printable, progress_bar, unwinding_on_sigterm, user_path
from attnhub.registry.targets import resolve
from attnhub.registry.workloads import Workload, load_suite
from attnhub.routing import destination, stored
from attnhub.routing.choice import parse
from attnhub.routing.conversion import problem_of
from attnhub.routing.tables import own_table_path


def tune(
    calls: Annotated[Path | None, Option(help="Calls saved by record(save=...), in place of the default grid.")] = None,
    # Not a Path, which would drop the slash that marks a folder.
    output: Annotated[
        str | None, Option(metavar="PATH", help="The default is ATTNHUB_ROUTES, or else the cache folder.")
    ] = None,
    backend: Annotated[str, Option(help="The backends to measure, as a backend selection.")] = "auto",
) -> None:
    """Measure this machine, and write the table that routing will use on it. Exits with 1 if a backend was wrong."""
    target = resolve(None)
    device = target.device
    assert device is not None
    calls = calls and user_path(calls)
    if calls:
        workloads = distinct(stored.load(calls, stored.SavedCalls).calls)
    else:
        workloads = default_grid() if device.type == "cuda" else list(load_suite(None, device, []).values())
    allowed = [name for name in available_backends(device) if any(name in entry.names for entry in parse(backend))]
    names, path = worth_timing(allowed, device), destination.checked(output or own_table_path(target))
    if not names:
        raise ValueError(
            f"--backend {backend!r} leaves nothing to measure here: `attnhub info` lists what is available"
        )
    if calls and path.is_file() and path.samefile(calls):
        raise ValueError(f"the table would overwrite the calls in {calls}. Give --output another file")

    progress = Progress(path, target)
    with unwinding_on_sigterm():
        try:
            faults = _measure_all(workloads, names, device, progress)
        except BaseException:
            if kept := progress.save_interim():
                _say(f"Stopped after {len(progress.points)} of {len(workloads)} calls, which are kept in {kept}")
            raise
    for name in sorted(progress.wrong):
        _say(f"{name} was wrong, so this table keeps calls off it. Without the table: ATTNHUB_BACKEND=-{name}")
    if progress.points:
        progress.save_complete()
        summary = f"Measured {len(progress.points)} calls on {', '.join(names)}. Wrote {path}"
        print(summary, file=sys.stderr if destination.is_stream(path) else sys.stdout)  # it may be /dev/stdout
    elif kept := progress.save_interim():
        _say(f"No call has a time. Added what was wrong to {kept}")
    else:
        raise ValueError("nothing was measured, so no table is written")
    if any(fault.kind is not torch.OutOfMemoryError for fault in faults):
        raise Exit(1)


def _measure_all(workloads: list[Workload], names: list[str], device: torch.device, progress: Progress) -> list[Fault]:
    faults = []
    # The table that a warning would be about is the one being replaced.
    quiet = warnings.catch_warnings(action="ignore", category=attnhub.RoutesWarning)
    with quiet, progress_bar() as bar, measuring_on(device):
        for workload in bar.track(workloads, description="measuring"):
            try:
                measured = measure(workload, names, device)
            except (torch.OutOfMemoryError, ValueError) as error:  # the latter if not even its inputs fit
                _say(f"{problem_of(workload)}: skipped: {summarize(error.__cause__ or error)}")
                continue
            progress.add(measured)
            faults += measured.faults
            for name, _, words in measured.faults:
                _say(f"{problem_of(workload)}: no time for {name}: {words}")
    return faults


def _say(line: str) -> None:
    errors.print(printable(line), soft_wrap=True)
