"""The two files that users keep: tables of measured times, and the calls that `record()` saved.

Both are JSON with a format number. A later release must open every earlier format.
"""

import contextlib
import json
import os
import tempfile
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field

from attnhub.bench.workloads import Workload
from attnhub.registry import files
from attnhub.registry.schema import Data, Gpu
from attnhub.registry.vocabulary import Pass

FORMAT = 1

_Microseconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_File = TypeVar("_File", bound=Data)


class Point(Data):
    call: Workload
    times: dict[str, dict[Pass, tuple[_Microseconds, _Microseconds]]]  # by backend: on the device, and on the host


class RouteTable(Data):
    format: int = FORMAT
    gpu: Gpu
    versions: dict[str, str]
    points: list[Point]


class SavedCalls(Data):
    format: int = FORMAT
    calls: list[Workload]


def load(file: Traversable, kind: type[_File]) -> _File:
    """Raises ValueError, naming the file."""
    try:
        content = json.loads(files.read_text(file))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{file}: not valid JSON: {error}") from None
    found = content.get("format") if isinstance(content, dict) else None
    if found != FORMAT:
        raise ValueError(f"{file}: its format is {found!r}, and this attnhub reads format {FORMAT}")
    return files.validate(content, kind, str(file))


def save(content: RouteTable | SavedCalls, path: Path) -> None:
    """Atomically, so that other processes may read the file meanwhile. An entry takes one line."""
    fields: dict[str, Any] = {"format": FORMAT} | content.model_dump(mode="json", exclude_defaults=True)
    name, entries = fields.popitem()
    lines = ",\n".join(json.dumps(entry, separators=(",", ":")) for entry in entries)
    text = f'{json.dumps(fields)[:-1]}, "{name}": [\n{lines}\n]}}\n'
    if len(text) > files.MAX_BYTES:
        raise ValueError(f"{path}: {len(entries)} entries would pass the limit of {files.MAX_BYTES >> 20} MiB")
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, partial = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(handle, "w", encoding="utf-8") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(handle)
        os.chmod(partial, 0o644)  # other users' ranks may share it
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)
