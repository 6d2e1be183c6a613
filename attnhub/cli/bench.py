"""`attnhub bench`."""

from pathlib import Path
from typing import Annotated, get_args

from typer import Argument, Option

from attnhub.bench.baselines import BASELINES
from attnhub.bench.compare import Measurement, Mode, available_backends, compare, measuring_on, worth_timing
from attnhub.bench.report import HEADINGS, table_rows
from attnhub.bench.workloads import load_suite
from attnhub.cli.output import JsonFlag, console, print_json, print_table, printable, progress_bar, versions
from attnhub.registry.targets import resolve
from attnhub.routing.choice import parse


def bench(
    names: Annotated[list[str] | None, Argument(help="Workloads to run. The default is all of them.")] = None,
    workloads: Annotated[Path | None, Option(help="A TOML file of workloads, in place of the shipped suite.")] = None,
    backend: Annotated[
        list[str] | None, Option(help=f"A backend text, or one of {', '.join(BASELINES)}. Repeat it for each.")
    ] = None,
    rounds: Annotated[int, Option(min=1, help="Turns that each contender takes.")] = 5,
    plot: Annotated[Path | None, Option(help="Draw the comparison into this file. Needs matplotlib.")] = None,
    json: JsonFlag = False,
) -> None:
    """Time each available backend, `auto`, and PyTorch's own SDPA and FlexAttention, side by side."""
    target = resolve(None)
    device = target.device
    assert device is not None
    suite = load_suite(workloads, device, names or [])
    for text in set(backend or ()) - BASELINES.keys():
        parse(text)
    available = worth_timing(available_backends(device), device)
    baselines = [name for name in BASELINES if name.startswith("torch-") or name.removeprefix("direct-") in available]
    contenders = backend or ["auto", *available, *baselines]
    if plot:
        _check_plot_file(plot)
    if not json:
        console.print(f"{target.gpu}; " + ", ".join(f"{name} {version}" for name, version in versions().items()))

    results: dict[str, list[Measurement]] = {}
    with progress_bar() as bar, measuring_on(device):
        task = bar.add_task("", total=len(suite))
        for name, workload in suite.items():
            bar.update(task, description=printable(name))
            call = workload.make(device)
            for learned in {"bias", "sinks"} & call.keywords.keys():
                call.keywords[learned].requires_grad_()
            modes: tuple[Mode, ...] = ("forward",) if workload.cache else get_args(Mode)
            results[name] = [found for mode in modes for found in compare(call, contenders, mode, rounds)]
            if not json:
                _print_workload(name, results[name])
            bar.advance(task)
    if plot:
        from attnhub.bench.plot import plot as draw

        draw(results, f"Attention on {target.gpu.name}", plot)
    if json:
        rows = [{"workload": name, **found.model_dump()} for name, each in results.items() for found in each]
        print_json({"format": 1, "gpu": target.gpu.name, "versions": versions(), "results": rows})


def _check_plot_file(file: Path) -> None:
    """Before the suite runs, not after."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ValueError("--plot needs matplotlib: pip install matplotlib") from None
    if file.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes() or not file.parent.is_dir():
        raise ValueError(f"--plot must name a picture, such as bench.png, in a folder that exists, but is {file}")


def _print_workload(name: str, measurements: list[Measurement]) -> None:
    print_table(name, HEADINGS, table_rows(measurements))
    if skipped := dict.fromkeys(found.backend for found in measurements if found.skipped):
        console.print(f"Not timed in every pass (--json says why): {', '.join(skipped)}\n")
