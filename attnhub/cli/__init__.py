"""The `attnhub` command. Private as a module."""

from typing import Annotated

import typer

import attnhub
from attnhub.call.errors import UnsupportedError
from attnhub.cli import bench, explain, info, run, tune, verify, warm
from attnhub.cli.output import errors, printable

app = typer.Typer(
    help="One attention call for PyTorch, on the fastest kernel that computes exactly what was asked.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"attnhub {attnhub.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


app.command()(info.info)
app.command()(explain.explain)
app.command()(bench.bench)
app.command()(tune.tune)
app.command()(warm.warm)
app.command()(verify.verify)
app.command(context_settings=run.SETTINGS)(run.run)


def main() -> None:
    try:
        app(prog_name="attnhub")
    except (UnsupportedError, ValueError) as error:
        errors.print(f"attnhub: {error}", soft_wrap=True)
        raise SystemExit(1 if isinstance(error, UnsupportedError) else 2) from None
    except OSError as error:
        words = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        errors.print(printable(f"attnhub: {words}"), soft_wrap=True)
        raise SystemExit(2) from None
