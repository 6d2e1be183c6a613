"""`attnhub run`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

# All that follows the script or the module belongs to it.
SETTINGS = {"allow_interspersed_args": False}
_STARTUP = Path(__file__).resolve().with_name("startup")


def run(
    command: Annotated[
        list[str], typer.Argument(help="A script, a module or a launcher such as torchrun, and its arguments.")
    ],
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
) -> None:
    """Run a Python program with attnhub.install() in it and in its child processes."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ValueError("run needs PYTHONPATH and the site module, which python's -E, -I and -S turn off")
    if module or os.path.exists(command[0]):
        command = [sys.executable, *_python_options(), *(["-m"] if module else []), *command]
    elif launcher := shutil.which(command[0]) or shutil.which(command[0], path=Path(sys.executable).parent):
        command = [launcher, *command[1:]]
    else:
        raise ValueError(f"{command[0]} is neither a file nor a command")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(_python_path())}
    if sys.platform == "win32":  # its exec returns to the shell at once
        raise typer.Exit(subprocess.call(command, env=environment))
    # In place of this process, so that signals and the exit status are the program's own.
    os.execve(command[0], command, environment)


def _python_options() -> list[str]:
    """Those that this Python was given, such as the -u of `torchrun -m attnhub run`."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if options and not options[-1].startswith("--") and options[-1].startswith("-") and options[-1].endswith("m"):
        last = options.pop().removesuffix("m")  # -m, or -um
        return options if last == "-" else [*options, last]
    return options


def _python_path() -> list[str]:
    home, given = _STARTUP.parents[2], os.environ.get("PYTHONPATH")
    # A checkout that only the current folder makes importable would be lost to a script elsewhere.
    return [str(_STARTUP), *([given] if given else []), *([str(home)] if home == Path.cwd().resolve() else [])]
