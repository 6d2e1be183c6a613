"""`attnhub tune`."""

import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import torch
from typer import Exit, Option

import attnhub
from attnhub.bench.compare import available_backends, measuring_on, worth_timing
from attnhub.bench.grid import default_grid
from attnhub.bench.progress import Progress
from attnhub.bench.tuner import Fault, distinct, measure
from attnhub.call.errors import summarize
from attnhub.cli.output import JobsOption, progress_bar, say, unwinding_on_sigterm, user_path
from attnhub.registry.specs import registry
from attnhub.registry.targets import resolve
from attnhub.registry.workloads import Workload, load_suite
from attnhub.routing import destination, stored
from attnhub.routing.choice import parse
from attnhub.routing.conversion import problem_of
from attnhub.routing.tables import own_table_path
from attnhub.tuning.workers import default_jobs

if TYPE_CHECKING:
    from attnhub.tuning.tile_tuner import TileTuner

_PORTABLE = "triton-cuda", "triton-rocm"


def tune(
    calls: Annotated[Path | None, Option(help="Calls saved by record(save=...), in place of the default grid.")] = None,
    # Not a Path, which would drop the slash that marks a folder.
    output: Annotated[
        str | None, Option(metavar="PATH", help="For routes. The default is ATTNHUB_ROUTES, or else the cache folder.")
    ] = None,
    backend: Annotated[str, Option(help="The backends to measure, as a backend selection.")] = "auto",
    tiles: Annotated[bool, Option(help="Search for the portable kernels' tiles.")] = True,
    routes: Annotated[bool, Option(help="Time every backend, with those tiles.")] = True,
    minutes: Annotated[float, Option(min=0, help="After this long, no further tile is tried.")] = 5,
    tiles_output: Annotated[
        str | None, Option(metavar="PATH", help="For tiles. The default is ATTNHUB_TILES, or else the cache folder.")
    ] = None,
    start_from: Annotated[
        str | None, Option(metavar="FAMILY", help="Another family's tiles in place of this GPU's, such as nvidia.")
    ] = None,
    jobs: JobsOption = None,
    timeout: Annotated[float, Option(min=1, max=86400, help="Seconds after which a build or a tile has hung.")] = 90,
    fresh: Annotated[bool, Option("--fresh", help="Start again, and not where an earlier run stopped.")] = False,
) -> None:
    """Find the best tiles and backends for this machine, for later processes. Exits with 1 if a backend was wrong."""
    target = resolve(None)
    device = target.device
    assert device is not None
    calls = calls and user_path(calls)
    if calls:
        workloads = distinct(stored.load(calls, stored.SavedCalls).calls)
    else:
        workloads = default_grid() if device.type == "cuda" else list(load_suite(None, device, []).values())
    # The files that a warning would be about are those being replaced.
    with warnings.catch_warnings(action="ignore", category=attnhub.RoutesWarning), unwinding_on_sigterm():
        allowed = [name for name in available_backends(device) if any(name in each.names for each in parse(backend))]
        names = worth_timing([name for name in allowed if not registry().specs[name].int8], device)
        if not names:
            raise ValueError(
                f"--backend {backend!r} leaves nothing to measure here: `attnhub info` lists what is available"
            )
        portable = next((name for name in names if tiles and name in _PORTABLE), None)
        if not portable and (start_from or tiles_output or not routes):
            cause = f"{' and '.join(_PORTABLE)} are left out or unavailable" if tiles else "--no-tiles is given"
            raise ValueError(f"there are no tiles to tune, since {cause}")
        path = _checked(output or own_table_path(target), "--output", {"calls": calls}) if routes else None
        progress = path and Progress(path, target, names)
        may_resume = not fresh

        if portable:
            from attnhub.tuning.tile_tuner import TileTuner  # it needs Triton

            tiles_path = _checked(
                tiles_output or TileTuner.default_path(target), "--tiles-output", {"calls": calls, "routes": path}
            )
            tuner = TileTuner(portable, device, tiles_path, start_from, fresh)
            tuner.plan(workloads)
            # A run that stopped among the routes had ended its search, and its times are for those tiles.
            if not (progress and progress.resumable(workloads) and tuner.progress[0]):
                may_resume = may_resume and tuner.progress[0] == tuner.progress[1]
                _tune_tiles(tuner, tiles_path, 60 * minutes, jobs or default_jobs(), timeout)
        if path and progress:
            if may_resume:
                progress.resume(workloads)
            _tune_routes(workloads, names, device, progress, path)


def _checked(given: str | Path, option: str, others: dict[str, Path | None]) -> Path:
    path = destination.checked(given)
    for subject, other in others.items():
        is_linked = other and path.is_file() and other.exists() and path.samefile(other)
        if is_linked or (other and os.path.realpath(other) == str(path) and not destination.is_stream(path)):
            raise ValueError(f"the table would overwrite the {subject} in {other}. Give {option} another file")
    return path


def _tune_tiles(tuner: "TileTuner", path: Path, seconds: float, jobs: int, timeout: float) -> None:
    before, total = tuner.progress
    if not total:
        return say("None of these calls takes a tile that can be tuned")
    if before == total:
        return say(f"{path} has the tiles for these calls already. Add --fresh to search again")
    say(f"Searching for {total - before} tiles, for up to {seconds / 60:g} minutes, with {jobs} processes that build")
    try:
        with progress_bar() as bar:
            task = bar.add_task("tiles", total=total, completed=before)

            def tick(counts: str) -> None:
                bar.update(task, completed=tuner.progress[0], description=f"tiles: {counts or 'building'}")

            tuner.run(seconds, jobs, timeout, say, tick)
    finally:
        done = tuner.progress[0]
        kept = f", which are kept in {path}" if path.exists() else ""
        advice = ". The same command goes on from there" if done < total else ""
        say(f"Finished {done} of {total} searches for tiles{kept}{advice}")


def _tune_routes(
    workloads: list[Workload], names: list[str], device: torch.device, progress: Progress, path: Path
) -> None:
    if measured := {point.call for point in progress.points}:
        say(f"Going on after the {len(measured)} calls that a stopped run measured. Add --fresh to start again")
    try:
        faults = _measure_all([each for each in workloads if each not in measured], names, device, progress)
    except BaseException:
        if kept := progress.save_interim():
            say(f"Stopped after {len(progress.points)} of {len(workloads)} calls, which are kept in {kept}")
        raise
    for name in sorted(progress.wrong):
        say(f"{name} was wrong, so this table keeps calls off it. Without the table: ATTNHUB_BACKEND=-{name}")
    if progress.points:
        progress.save_complete()
        summary = f"Measured {len(progress.points)} calls on {', '.join(names)}. Wrote {path}"
        print(summary, file=sys.stderr if destination.is_stream(path) else sys.stdout)  # it may be /dev/stdout
    elif kept := progress.save_interim():
        say(f"No call has a time. Added what was wrong to {kept}")
    else:
        raise ValueError("nothing was measured, so no table is written")
    if progress.wrong or any(fault.kind is not torch.OutOfMemoryError for fault in faults):
        raise Exit(1)


def _measure_all(workloads: list[Workload], names: list[str], device: torch.device, progress: Progress) -> list[Fault]:
    faults = []
    with progress_bar() as bar, measuring_on(device):
        for workload in bar.track(workloads, description="measuring"):
            try:
                measured = measure(workload, names, device)
            except (torch.OutOfMemoryError, ValueError) as error:  # the latter if not even its inputs fit
                say(f"{problem_of(workload)}: skipped: {summarize(error.__cause__ or error)}")
                continue
            progress.add(measured)
            faults += measured.faults
            for name, _, words in measured.faults:
                say(f"{problem_of(workload)}: no time for {name}: {words}")
    return faults
