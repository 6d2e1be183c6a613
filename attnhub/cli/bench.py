"""`attnhub bench`."""

from pathlib import Path
from typing import Annotated, get_args

import torch
from typer import Argument, Option

from attnhub.bench.baselines import BASELINES
from attnhub.bench.compare import INVARIANT, Measurement, Mode, available_backends, compare, measuring_on, worth_timing
from attnhub.bench.report import HEADINGS, table_rows
from attnhub.bench.suite import BenchWorkload
from attnhub.cli.output import (
    JsonFlag,
    console,
    print_json,
    print_table,
    printable,
    progress_bar,
    unwinding_on_sigterm,
    user_path,
    versions,
)
from attnhub.registry.targets import resolve
from attnhub.registry.workloads import Workload, load_suite
from attnhub.routing import destination
from attnhub.routing.choice import parse

_OTHERS = INVARIANT, *BASELINES  # the contenders that are no backend selection


def bench(
    names: Annotated[list[str] | None, Argument(help="Workloads to run. The default is all of them.")] = None,
    workloads: Annotated[Path | None, Option(help="A TOML file of workloads, in place of the shipped suite.")] = None,
    backend: Annotated[
        list[str] | None,
        Option(help=f"A backend selection, or one of {', '.join(_OTHERS)}. Repeat it for each."),
    ] = None,
    rounds: Annotated[int, Option(min=1, help="Turns that each contender takes.")] = 5,
    plot: Annotated[Path | None, Option(help="Draw the comparison into this file. Needs matplotlib.")] = None,
    json: JsonFlag = False,
) -> None:
    """Time each available backend, `auto`, and PyTorch's own SDPA and FlexAttention, side by side."""
    target = resolve(None)
    device = target.device
    assert device is not None
    suite = load_suite(workloads and user_path(workloads), device, names or [], BenchWorkload)
    for text in set(backend or ()) - set(_OTHERS):
        parse(text)
    available = worth_timing(available_backends(device), device)
    baselines = [name for name in BASELINES if name.startswith("torch-") or name.removeprefix("direct-") in available]
    contenders = backend or ["auto", *available, *baselines]
    picture = plot and _checked_picture(plot)
    if not json:
        console.print(f"{target.gpu}; " + ", ".join(f"{name} {version}" for name, version in versions().items()))

    results: dict[str, list[Measurement]] = {}
    try:
        with unwinding_on_sigterm(), progress_bar() as bar, measuring_on(device):
            task = bar.add_task("", total=len(suite))
            for name, workload in suite.items():
                bar.update(task, description=printable(name))
                results[name] = _measure(workload, contenders, rounds, device)
                if not json:
                    _print_workload(name, results[name])
                bar.advance(task)
    finally:  # a run that is stopped still reports the workloads that it finished
        if results and json:
            rows = [{"workload": name, **found.model_dump()} for name, each in results.items() for found in each]
            print_json({"format": 1, "gpu": target.gpu.name, "versions": versions(), "results": rows})
        # But a part must not replace an earlier picture.
        if results and plot and picture and (len(results) == len(suite) or not picture.is_file()):
            from attnhub.bench.plot import plot as draw

            destination.write(picture, draw(results, f"Attention on {target.gpu.name}", plot.suffix[1:].lower()))


def _measure(workload: Workload, contenders: list[str], rounds: int, device: torch.device) -> list[Measurement]:
    call = workload.make(device)
    for learned in {"bias", "sinks"} & call.keywords.keys():
        call.keywords[learned].requires_grad_()
    modes: tuple[Mode, ...] = ("forward",) if workload.cache else get_args(Mode)
    return [found for mode in modes for found in compare(call, contenders, mode, rounds)]


def _checked_picture(given: Path) -> Path:
    """Before the suite runs, not after."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ValueError("--plot needs matplotlib: pip install matplotlib") from None
    file = user_path(given)
    if file.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes() or not file.parent.is_dir():
        raise ValueError(f"--plot must name a picture, such as bench.png, in a folder that exists, but is {file}")
    return destination.checked(file)


def _print_workload(name: str, measurements: list[Measurement]) -> None:
    print_table(name, HEADINGS, table_rows(measurements))
    if skipped := dict.fromkeys(found.backend for found in measurements if found.skipped):
        console.print(f"Not timed in every pass (--json says why): {', '.join(skipped)}\n")
