"""Imports point one way, those inside functions too."""

import ast
import graphlib
from importlib.util import resolve_name

import pytest

from tests.support.helpers import ROOT

# A layer may import only from itself and those before it.
HUB = [
    "functions", "call", "plugin", "registry", "routing", "runtime", "api", "integrations", "flash_attn",
    "flash_attn_interface", "xformers", "distributed", "conformance", "bench", "tuning", "cli", "__main__",
]  # fmt: skip
MAY_IMPORT = {layer: set(HUB[: at + 1]) for at, layer in enumerate(HUB)} | {
    f"backends.{folder}": {*HUB[:4], *(f"backends.{name}" for name in (folder, *below))}
    for folder, below in {
        "support": [], "chunked": ["support"], "common": ["support"], "guards": ["support", "common"],
        "functions": ["support", "common"], "triton": ["support", "common", "functions"],
        "hopper": ["support", "common", "functions"], "adapters": ["support", "common", "chunked"],
    }.items()
}  # fmt: skip
MAY_IMPORT["tuning"] |= {"backends.common", "backends.triton"}  # it exists for our own kernels
FILES = {
    ".".join((*prefix, *file.relative_to(ROOT).with_suffix("").parts)): file
    for folder, prefix in (("attnhub", ()), ("backends", ("attnhub",)))
    for file in (ROOT / folder).rglob("*.py")
}


def imports_of(module):
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{base}.{alias.name}" if f"{base}.{alias.name}" in FILES else base for alias in node.names)


def layer_of(module):
    return ".".join(module.split(".")[1 : 3 if module.startswith("attnhub.backends.") else 2])


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_from_those_before_it(layer):
    found = {(module, name) for module in FILES if layer_of(module) == layer for name in imports_of(module)}
    assert found
    own = {(module, name) for module, name in found if name.startswith("attnhub.")}
    assert {(module, name) for module, name in own if layer_of(name) not in MAY_IMPORT[layer]} == set()


def test_every_module_lies_in_a_layer():
    assert {layer_of(module) for module in FILES} - {"__init__", "backends.__init__"} == MAY_IMPORT.keys()


def test_no_modules_import_each_other_in_a_circle():
    graphlib.TopologicalSorter({module: set(imports_of(module)) & FILES.keys() for module in FILES}).prepare()
