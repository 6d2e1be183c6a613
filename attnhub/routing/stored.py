"""The two files that users keep: tables of measured times, and the calls that `record()` saved.

Both are JSON with a format number. A later release must open every earlier format.
"""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from attnhub.registry.schema import Data, Gpu
from attnhub.registry.versioned import MAX_BYTES
from attnhub.registry.versioned import load as load
from attnhub.registry.vocabulary import Pass
from attnhub.registry.workloads import Workload
from attnhub.routing import destination

FORMAT = 1

_Microseconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Point(Data):
    call: Workload
    times: dict[str, dict[Pass, tuple[_Microseconds, _Microseconds]]]  # by backend: on the device, and on the host


class Unfinished(Data):
    """What a stopped run had measured, for the next one to go on from."""

    backends: list[str]
    wrong: dict[str, str] = Field(default={})
    points: list[Point]


class RouteTable(Data):
    format: int = FORMAT
    gpu: Gpu
    versions: dict[str, str]
    wrong: dict[str, str] = Field(default={})  # the backends that gave a wrong result, and on what
    unfinished: Unfinished | None = None
    points: list[Point]


class SavedCalls(Data):
    format: int = FORMAT
    calls: list[Workload]


def save(content: Data, path: Path) -> None:
    """The last field must be the list of entries, of which each takes one line."""
    fields: dict[str, Any] = content.model_dump(include={"format"})
    fields |= content.model_dump(mode="json", exclude_defaults=True)
    name, entries = fields.popitem()
    lines = ",\n".join(json.dumps(entry, separators=(",", ":")) for entry in entries)
    text = f'{json.dumps(fields)[:-1]}, "{name}": [\n{lines}\n]}}\n'
    if len(text) > MAX_BYTES:
        raise ValueError(f"{path}: {len(entries)} entries would pass the limit of {MAX_BYTES >> 20} MiB")
    destination.write(path, text.encode())
