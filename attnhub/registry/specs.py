"""The backends' specs, read from their capability files: those in configs/, and those that other packages register."""

import functools
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from attnhub.call.errors import summarize
from attnhub.registry import files
from attnhub.registry.schema import BackendSpec, Defect, Order, SharedLimit

ENTRY_POINT_GROUP = "attnhub.backends"


class Registry(NamedTuple):
    specs: dict[str, BackendSpec]
    broken_plugins: dict[str, str]  # name -> why its spec did not load
    shared_limits: list[SharedLimit]  # known defects among them
    orders: list[Order]


@functools.cache
def registry() -> Registry:
    found = [
        files.load(file, BackendSpec) for file in files.shipped("backends").iterdir() if file.name.endswith(".toml")
    ]
    specs, broken = {spec.name: spec for spec in sorted(found, key=lambda spec: spec.name)}, {}
    for entry in metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            if entry.name in specs:
                raise ValueError(f"the name {entry.name!r} is taken")
            specs[entry.name] = _plugin_spec(entry)
        except Exception as error:
            label = f"{entry.name} ({entry.module})" if entry.name in specs else entry.name
            broken[label] = f"the entry point {entry.value} did not load: {summarize(error)}"
    defects = files.load(files.shipped("defects.toml"), dict[str, list[Defect]])["defect"]
    limits = files.load(files.shipped("limits.toml"), dict[str, list[SharedLimit]])["limit"]
    orders = files.load(files.shipped("order.toml"), dict[str, list[Order]])["order"]
    return Registry(specs, broken, [*limits, *defects], orders)


def fallback() -> BackendSpec:
    """The backend that serves every call."""
    return next(spec for spec in registry().specs.values() if spec.fallback)


def _plugin_spec(entry: metadata.EntryPoint) -> BackendSpec:
    content = entry.load()
    if isinstance(content, Mapping):
        spec = files.validate(content, BackendSpec, entry.value)
    else:
        spec = files.load(Path(content), BackendSpec)
    if spec.name != entry.name:
        raise ValueError(f"its capability file is named {spec.name!r}, not {entry.name!r}")
    return spec
