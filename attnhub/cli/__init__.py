"""The `attnhub` command. Private as a module."""

import typer

from attnhub._errors import UnsupportedError
from attnhub.cli import bench, explain, info, tune, verify
from attnhub.cli.output import errors

app = typer.Typer(
    help="One attention call for PyTorch, on the fastest kernel that computes exactly what was asked.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(info.info)
app.command()(explain.explain)
app.command()(bench.bench)
app.command()(tune.tune)
app.command()(verify.verify)


def main() -> None:
    try:
        app(prog_name="attnhub")
    except (UnsupportedError, ValueError) as error:
        errors.print(f"attnhub: {error}", soft_wrap=True)
        raise SystemExit(1 if isinstance(error, UnsupportedError) else 2) from None
