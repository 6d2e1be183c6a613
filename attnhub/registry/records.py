"""The capability records: those in configs/, and those that other packages register."""

import functools
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from attnhub.call.errors import summarize
from attnhub.registry import files
from attnhub.registry.schema import Defect, Order, Record, SharedLimit

ENTRY_POINT_GROUP = "attnhub.backends"


class Registry(NamedTuple):
    records: dict[str, Record]
    broken_plugins: dict[str, str]  # name -> why its record did not load
    shared_limits: list[SharedLimit]  # known defects among them
    orders: list[Order]


@functools.cache
def registry() -> Registry:
    found = [files.load(file, Record) for file in files.shipped("backends").iterdir() if file.name.endswith(".toml")]
    records, broken = {record.name: record for record in sorted(found, key=lambda record: record.name)}, {}
    for entry in metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            if entry.name in records:
                raise ValueError(f"the name {entry.name!r} is taken")
            records[entry.name] = _plugin_record(entry)
        except Exception as error:
            label = f"{entry.name} ({entry.module})" if entry.name in records else entry.name
            broken[label] = f"the entry point {entry.value} did not load: {summarize(error)}"
    defects = files.load(files.shipped("defects.toml"), dict[str, list[Defect]])["defect"]
    limits = files.load(files.shipped("limits.toml"), dict[str, list[SharedLimit]])["limit"]
    orders = files.load(files.shipped("order.toml"), dict[str, list[Order]])["order"]
    return Registry(records, broken, [*limits, *defects], orders)


def fallback() -> Record:
    """The backend that serves every call."""
    return next(record for record in registry().records.values() if record.fallback)


def _plugin_record(entry: metadata.EntryPoint) -> Record:
    content = entry.load()
    if isinstance(content, Mapping):
        record = files.validate(content, Record, entry.value)
    else:
        record = files.load(Path(content), Record)
    if record.name != entry.name:
        raise ValueError(f"its record is named {record.name!r}, not {entry.name!r}")
    return record
