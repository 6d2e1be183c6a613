"""Reading TOML data files into checked models, with errors that name the file and the field."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from importlib import resources
from importlib.resources.abc import Traversable
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from attnhub._errors import suggest

MAX_BYTES = 4 * 2**20

_Model = TypeVar("_Model")


def shipped(name: str) -> Traversable:
    return resources.files("attnhub.configs") / name


def read_text(file: Traversable) -> str:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{file}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise ValueError(f"{file}: larger than the limit of {MAX_BYTES >> 20} MiB")
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        return content.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file}: not UTF-8 text (byte {error.start})") from None


def load(file: Traversable, kind: type[_Model]) -> _Model:
    try:
        content = tomllib.loads(read_text(file))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"{file}: not valid TOML: {error}") from None
    return validate(content, kind, str(file))


def validate(content: object, kind: type[_Model], origin: str) -> _Model:
    adapter = TypeAdapter(kind)
    try:
        return adapter.validate_python(content)
    except ValidationError as error:
        fields = set(_field_names(adapter.json_schema()))
        faults = [_describe(fault, fields) for fault in error.errors()[:5]]
        raise ValueError(f"{origin}: {'; '.join(faults)}") from None


def _describe(fault: Mapping[str, Any], fields: set[str]) -> str:
    place = ".".join(str(step) for step in fault["loc"] if "[" not in str(step))
    if fault["type"] == "extra_forbidden":
        return f"{place}: unknown field.{suggest(str(fault['loc'][-1]), fields)}"
    if fault["type"] == "literal_error":
        allowed = re.findall(r"'([^']*)'", fault["ctx"]["expected"])
        hint = suggest(str(fault["input"]), allowed) or f" Use {fault['ctx']['expected']}"
        return f"{place}: {fault['input']!r} is not allowed.{hint}"
    return f"{place}: {fault['msg'].removeprefix('Value error, ')}"


def _field_names(schema: object) -> Iterator[str]:
    if isinstance(schema, dict):
        yield from schema.get("properties", ())
        for part in schema.values():
            yield from _field_names(part)
