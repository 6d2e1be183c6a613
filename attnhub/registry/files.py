"""Reading TOML data files into checked models, with errors that name the file and the field."""

import re
import reprlib
import tomllib
from collections.abc import Iterator, Mapping
from importlib import resources
from importlib.resources.abc import Traversable
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from attnhub.call.errors import suggest

MAX_BYTES = 4 * 2**20

_Model = TypeVar("_Model")
_PYDANTIC_STEP = re.compile(r"\[key\]|(function-\w+|list|tuple|dict|frozenset|literal)\[.*\]")
_WORDING = {"tuple_type": "Input should be a list", "model_type": "Input should be a table of fields"}
_UNUSUAL_SPACE = re.compile("[\u00a0\u2000-\u200b\u202f\u3000]")  # as pasted from a web page


def shipped(name: str) -> Traversable:
    return resources.files("attnhub.configs") / name


def printable(text: str) -> str:
    """With escapes in place of control codes, which a terminal would obey."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def read_text(file: Traversable, max_bytes: int = MAX_BYTES) -> str:
    try:
        with file.open("rb") as stream:
            content = stream.read(max_bytes + 1)
    except OSError as error:
        raise ValueError(f"{file}: {error.strerror}") from None
    if len(content) > max_bytes:
        raise ValueError(f"{file}: larger than the limit of {max_bytes >> 20} MiB")
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{file}: line {line} is not UTF-8 text. Save the file as UTF-8") from None
    return _UNUSUAL_SPACE.sub(" ", text.replace("\r\n", "\n").replace("\r", "\n"))


def load(file: Traversable, kind: type[_Model]) -> _Model:
    text = read_text(file)
    try:
        content = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        at = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        line = ": " + text.split("\n")[int(at[1]) - 1].strip()[:120] if at else ""
        raise ValueError(printable(f"{file}: not valid TOML: {error}{line}")) from None
    return validate(content, kind, str(file))


def validate(content: object, kind: type[_Model], origin: str) -> _Model:
    adapter = TypeAdapter(kind)
    try:
        return adapter.validate_python(content)
    except ValidationError as error:
        fields = set(_field_names(adapter.json_schema()))
        # A misspelt field comes first, since it explains the one that is then missing.
        ranked = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        faults = [_describe(fault, fields) for fault in ranked[:5]]
        raise ValueError(printable(f"{origin}: {'; '.join(faults)}")) from None


def _describe(fault: Mapping[str, Any], fields: set[str]) -> str:
    place = ".".join(str(step) for step in fault["loc"] if not _PYDANTIC_STEP.fullmatch(str(step)))
    if fault["type"] == "extra_forbidden":
        hint = suggest(str(fault["loc"][-1]).strip().lower(), fields)
        if isinstance(fault["input"], dict) and fields & fault["input"].keys():
            hint += f' A name with a dot needs quotes: "{place}"'
        return f"{place}: unknown field.{hint}"
    if fault["type"] == "literal_error":
        allowed = re.findall(r"'([^']*)'", fault["ctx"]["expected"])
        hint = suggest(str(fault["input"]), allowed) or f" Use {fault['ctx']['expected']}"
        return f"{place}: {fault['input']!r} is not allowed.{hint}"
    words = _WORDING.get(fault["type"]) or fault["msg"].removeprefix("Value error, ")
    if fault["type"] not in ("value_error", "missing"):
        words += f", but is {reprlib.repr(fault['input'])}"
    return f"{place}: {words}" if place else words


def _field_names(schema: object) -> Iterator[str]:
    if isinstance(schema, dict):
        yield from schema.get("properties", ())
        for part in schema.values():
            yield from _field_names(part)
