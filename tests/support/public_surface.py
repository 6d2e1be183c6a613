"""Everything that programs and stored files may rely on, a line each.

After adding to it on purpose: python -m tests.support.public_surface > tests/data/public-surface.txt
"""

import dataclasses
import importlib
import inspect
import re
from typing import get_args

import typer
from pydantic import BaseModel

from attnhub.backends.common import tuned
from attnhub.bench.compare import Measurement
from attnhub.bench.report import Benchmark
from attnhub.cli import app
from attnhub.registry import report, schema, vocabulary
from attnhub.registry.specs import registry
from attnhub.registry.workloads import Workload
from attnhub.routing import stored
from tests.support.helpers import ROOT

MODULES = [
    importlib.import_module(f"attnhub{name}")
    for name in (
        "", ".distributed", ".flash_attn", ".flash_attn.bert_padding", ".flash_attn.layers.rotary",
        ".flash_attn.ops.triton.rotary", ".flash_attn_interface", ".plugin", ".xformers.ops", ".xformers.ops.fmha",
        ".xformers.ops.fmha.attn_bias",
    )
]  # fmt: skip
RESULTS = report.Capabilities, report.BackendStatus, report.Support, Benchmark, Measurement
# A file leaves out the fields that have their defaults, so those are part of its format.
FILES = stored.RouteTable, stored.Point, stored.SavedCalls, Workload, schema.Gpu
FILES += stored.Unfinished, tuned.TileTable, tuned.Entry, tuned.Kind
PLUGIN_FILES = schema.BackendSpec, schema.Limit, schema.Range, schema.Evidence


def call(name, function):
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return f"{name}{inspect.Signature(bare)}"


def describe(name, thing):
    if not inspect.isclass(thing):
        yield call(name, thing) if callable(thing) else name
    elif issubclass(thing, BaseException):
        yield f"{name}: {thing.__base__.__name__}"
    elif issubclass(thing, BaseModel):
        for label, field in thing.model_fields.items():
            yield f"{name}.{label}" + ("" if field.is_required() else f" = {field.default!r}")
    else:
        fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        yield name if fields else call(name, thing)
        for label in dict.fromkeys([*fields, *vars(thing)]):
            if not label.startswith("_") and label not in getattr(thing, "_fields", ()):
                member = getattr(thing, label, None)
                yield call(f"{name}.{label}", member) if inspect.isfunction(member) else f"{name}.{label}"


def surface():
    for module in MODULES:
        for name in module.__all__:
            if not inspect.ismodule(thing := getattr(module, name)):
                yield from describe(f"{module.__name__}.{name}", thing)
    for model in *RESULTS, *FILES, *PLUGIN_FILES:
        yield from describe(model.__name__, model)
    for kind in "Feature", "Circumstance", "Size":
        yield from (f"{kind} {word}" for word in get_args(getattr(vocabulary, kind)))
    for spec in registry().specs.values():
        if spec.adapter.startswith("attnhub."):
            yield from (f"backend {name}" for name in (spec.name, *spec.aliases))
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            yield from (f"attnhub {name} {flag}" for flag in (*option.opts, *option.secondary_opts))
    source = "".join(path.read_text() for folder in ("attnhub", "backends") for path in (ROOT / folder).rglob("*.py"))
    yield from sorted(set(re.findall(r'"(ATTNHUB_[A-Z_]+)"', source)))


if __name__ == "__main__":
    print(*surface(), sep="\n")
