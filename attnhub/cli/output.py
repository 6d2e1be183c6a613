"""Terminal output. Text from users' files is printed literally, never as markup or control codes."""

import contextlib
import json
import os
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

import attnhub
from attnhub.registry.files import printable

console = Console(markup=False, emoji=False, highlight=False)
errors = Console(markup=False, emoji=False, highlight=False, stderr=True)

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
GpuOption = Annotated[str | None, typer.Option(help='A GPU by name, such as h100, "RTX 4090", mi300x or sm_89.')]
JobsOption = Annotated[
    int | None, typer.Option(min=1, help="Processes that build kernels. The default is one a core, up to 16.")
]


def say(line: str) -> None:
    errors.print(printable(line), soft_wrap=True)


def user_path(given: Path) -> Path:
    """A shell leaves the "~" in --option=~/file as it is."""
    return Path(os.path.expanduser(given))


@contextlib.contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """A scheduler's SIGTERM then runs `finally` blocks, as Ctrl-C does."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(printable(title), style="bold", soft_wrap=True)
    # A pipe or a file has no width to fit.
    (console if console.is_terminal else Console(markup=False, emoji=False, highlight=False, width=400)).print(table)


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2))


def progress_bar() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=errors, transient=True, redirect_stdout=console.is_terminal)


def versions() -> dict[str, str]:
    found = {"attnhub": attnhub.__version__, "torch": str(torch.__version__)}
    try:
        return found | {"triton": metadata.version("triton")}
    except metadata.PackageNotFoundError:
        return found
