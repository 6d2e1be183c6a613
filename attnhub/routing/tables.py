"""Finding the tables of measured times that apply: this machine's own, then the shipped one."""

import functools
import os
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from attnhub.call.errors import RoutesWarning, suggest, warn
from attnhub.registry import files, versioned
from attnhub.registry.specs import registry
from attnhub.registry.targets import Target
from attnhub.routing import stored
from attnhub.routing.estimate import Estimator

# How unlike every measured call a call may be, and still be ranked by them. A user's table may hold only a few calls,
# and then the shipped one knows more about the rest.
_OWN_REACH, _SHIPPED_REACH = 6.0, 60.0


class Measurements(NamedTuple):
    estimators: tuple[Estimator, ...]
    wrong: dict[str, str]  # the backends that the tuner found wrong on this machine, and on what


def own_table_path(target: Target) -> Path:
    return versioned.own_path(os.environ.get("ATTNHUB_ROUTES", ""), "routes", target.gpu)


def package_versions() -> dict[str, str]:
    """The versions that a table's times depend on, read without importing anything."""
    found = {"torch": str(torch.__version__)}
    declared = {spec.distribution for spec in registry().specs.values() if spec.distribution}
    for name in sorted({*declared, "triton-windows"}):  # Triton's name there
        # Given a path of its own, the search skips the stand-ins that `install()` adds.
        if installed := next(iter(metadata.distributions(name=name, path=list(sys.path))), None):
            found[name] = installed.version
    return found


def measurements_for(target: Target) -> Measurements:
    return _measurements(target, os.environ.get("ATTNHUB_ROUTES", "") if target.device else "")


@functools.cache
def _measurements(target: Target, named: str) -> Measurements:
    """Read once, so that routes hold still while a process runs."""
    shipped = files.shipped("routes") / f"{target.gpu.architecture}.json"
    found = [Estimator(stored.load(shipped, stored.RouteTable), _SHIPPED_REACH)] if shipped.is_file() else []
    path, wrong = own_table_path(target), {}
    if target.device and (named.strip() or os.path.exists(path)):
        try:
            table = own_table(path, target)
            if table.points:
                found.insert(0, Estimator(table, _OWN_REACH if found else _SHIPPED_REACH))
            wrong = table.wrong
        except ValueError as error:
            warn(f"{error}. The shipped routes apply instead; `attnhub tune` makes a new table", RoutesWarning)
    return Measurements(tuple(found), wrong)


def own_table(path: Path, target: Target) -> stored.RouteTable:
    """Raises ValueError unless the table applies to this machine."""
    table = stored.load(path, stored.RouteTable)
    if table.gpu != target.gpu:
        raise ValueError(f"{path}: measured on {table.gpu}, but this is {target.gpu}")
    # attnhub's own version is not compared: a table must outlive an upgrade.
    for name, version in package_versions().items():
        if table.versions.get(name) != version:
            raise ValueError(f"{path}: stale, measured with {name} {table.versions.get(name, 'absent')}, not {version}")
    known = registry().specs
    for name in {name for point in table.points for name in point.times} - known.keys():
        raise ValueError(f"{path}: times: unknown backend {name!r}.{suggest(name, known)}".rstrip("."))
    if not table.wrong and not any(passes for point in table.points for passes in point.times.values()):
        raise ValueError(f"{path}: points: holds no times")
    return table
