"""The two files that users keep: tables of measured times, and the calls that `record()` saved.

Both are JSON with a format number. A later release must open every earlier format.
"""

import json
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field

from attnhub.registry import files
from attnhub.registry.schema import Data, Gpu
from attnhub.registry.vocabulary import Pass
from attnhub.registry.workloads import Workload
from attnhub.routing import destination

FORMAT = 1
MAX_BYTES = 256 * 2**20  # only so that a checkpoint or an endless stream, named by mistake, is not read to its end

_Microseconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_File = TypeVar("_File", bound=Data)


class Point(Data):
    call: Workload
    times: dict[str, dict[Pass, tuple[_Microseconds, _Microseconds]]]  # by backend: on the device, and on the host


class RouteTable(Data):
    format: int = FORMAT
    gpu: Gpu
    versions: dict[str, str]
    wrong: dict[str, str] = Field(default={})  # the backends that gave a wrong result, and on what
    points: list[Point]


class SavedCalls(Data):
    format: int = FORMAT
    calls: list[Workload]


def load(file: Traversable, kind: type[_File]) -> _File:
    """Raises ValueError, naming the file."""
    try:
        content = json.loads(files.read_text(file, MAX_BYTES))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{file}: not valid JSON: {error}") from None
    found = content.get("format") if isinstance(content, dict) else None
    if found != FORMAT:
        raise ValueError(f"{file}: its format is {found!r}, and this attnhub reads format {FORMAT}")
    return files.validate(content, kind, str(file))


def save(content: RouteTable | SavedCalls, path: Path) -> None:
    """An entry takes one line."""
    fields: dict[str, Any] = {"format": FORMAT} | content.model_dump(mode="json", exclude_defaults=True)
    name, entries = fields.popitem()
    lines = ",\n".join(json.dumps(entry, separators=(",", ":")) for entry in entries)
    text = f'{json.dumps(fields)[:-1]}, "{name}": [\n{lines}\n]}}\n'
    if len(text) > MAX_BYTES:
        raise ValueError(f"{path}: {len(entries)} entries would pass the limit of {MAX_BYTES >> 20} MiB")
    destination.write(path, text.encode())
