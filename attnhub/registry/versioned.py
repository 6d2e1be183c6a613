"""Finding and reading the JSON files that users keep. Each has a format number."""

import json
import os
import re
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import TypeVar

from attnhub.registry import files
from attnhub.registry.schema import Data, Gpu

MAX_BYTES = 256 * 2**20  # only so that a checkpoint or an endless stream, named by mistake, is not read to its end

_File = TypeVar("_File", bound=Data)


def load(file: Traversable, kind: type[_File]) -> _File:
    """Raises ValueError, naming the file."""
    try:
        content = json.loads(files.read_text(file, MAX_BYTES))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{file}: not valid JSON: {error}") from None
    found, known = content.get("format") if isinstance(content, dict) else None, kind.model_fields["format"].default
    if found != known:
        raise ValueError(f"{file}: its format is {found!r}, and this attnhub reads format {known}")
    return files.validate(content, kind, str(file))


def own_path(named: str, subject: str, gpu: Gpu) -> Path:
    """The file that the user has `named`, or else this GPU's file on the subject in the cache folder."""
    if named.strip():
        return Path(os.path.expanduser(named.strip()))  # as a shell does. Path's own raises for "~routes.json"
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "attnhub", file_name(subject, gpu))


def file_name(subject: str, gpu: Gpu) -> str:
    return f"{subject}-{re.sub('[^a-z0-9]+', '-', gpu.name.lower())}.json"
