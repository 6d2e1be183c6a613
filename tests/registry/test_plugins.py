"""The plugin of docs/plugins.md, built and installed from that page, then listed, routed to and checked."""

import json
import re
import subprocess
import sys
import zipfile
from typing import get_args

import pytest

from attnhub.registry import schema, vocabulary
from tests.support.helpers import ROOT, run_python

PAGE = (ROOT / "docs" / "plugins.md").read_text()

# A second package, whose specs are mappings, and each wrong in its own way.
FAULTY_SPECS = """
import tomllib
from textbook_attention import SPEC

honest = tomllib.loads(SPEC.read_text()) | {"outranks": []}
boastful = honest | {"name": "boastful", "features": ["causal", "softcap"]}
misspelt = honest | {"name": "misspelt", "features": ["casual"]}
unbuilt = honest | {"name": "unbuilt", "adapter": "no_such_extension:Kernel", "install": "Build it first"}
usurper = honest | {"name": "sdpa-cpu"}
"""
FAULTY_ENTRY_POINTS = """
[attnhub.backends]
boastful = faulty:boastful
misspelt = faulty:misspelt
unbuilt = faulty:unbuilt
sdpa-cpu = faulty:usurper
"""

SESSION = """
import dataclasses, json, sys, torch, attnhub
from attnhub.conformance.suite import CASES, cases_for
from attnhub.conformance.verdict import Mismatch, check_case
from attnhub.registry.specs import registry

def route(length=16, dtype=torch.float32, **keywords):
    q = torch.randn(1, length, 2, 8, dtype=dtype, requires_grad=True)
    with attnhub.record() as decisions:
        attnhub.attention(q, q, q, **keywords).sum().backward()
    return decisions[0]

def verdict(case, backend):
    try:
        check_case(case, backend, torch.device("cpu"))
    except (attnhub.UnsupportedError, Mismatch) as error:
        return type(error).__name__
    return "passed"

route(dtype=torch.float64)
seen = {"imported_early": "textbook_attention.adapter" in sys.modules}
routes = {
    "causal": route(causal=True), "window": route(window=(3, 0)), "long": route(800),
    "long, forced": route(800, backend="textbook"),
}
seen["routes"] = {name: [d.forward, d.backward, d.rejected.get("textbook")] for name, d in routes.items()}
seen["listed"] = attnhub.capabilities(torch.device("cpu")).model_dump(mode="json")["backends"]
seen["verdicts"] = {name: verdict(case, "textbook") for name, case in cases_for(registry().specs["textbook"]).items()}
seen["boastful"] = verdict(dataclasses.replace(CASES["plain"], softcap=2.0), "boastful")
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name, content in re.findall(r"^`([\w/]+\.\w+)`\n\n```\w+\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(content)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True, timeout=120)
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        wheel.extractall(site)

    (site / "faulty.py").write_text(FAULTY_SPECS)
    (site / "faulty-1.dist-info").mkdir()
    (site / "faulty-1.dist-info" / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1\n")
    (site / "faulty-1.dist-info" / "entry_points.txt").write_text(FAULTY_ENTRY_POINTS)
    return site


@pytest.fixture(scope="module")
def seen(site):
    """What a fresh process finds with both packages installed."""
    return json.loads(run_python("-c", SESSION, path=[site], timeout=300).stdout)


def test_it_is_listed(seen):
    status = seen["listed"]["textbook"]
    assert (status["available"], status["version"], status["evidence"]) == (True, "1.0", "declared")
    assert status["forward"]["features"] == status["backward"]["features"] == ["causal"]


def test_it_gets_the_calls_that_its_file_admits(seen):
    assert seen["routes"] == {
        "causal": ["textbook", "textbook", None],
        "window": ["sdpa-chunked", "sdpa-chunked", ["does not support window=(3, 0)"]],
        "long": ["sdpa-cpu", "sdpa-cpu", ["scores 1280000: it would hold every score in memory"]],
        "long, forced": ["textbook", "textbook", None],
    }
    assert not seen["imported_early"]


def test_it_passes_the_conformance_suite(seen):
    verdicts = seen["verdicts"]
    assert set(verdicts.values()) == {"passed", "UnsupportedError"}, verdicts
    assert {verdicts[name] for name in ("plain", "causal", "cross", "unaligned")} == {"passed"}


def test_the_suite_catches_a_feature_that_is_only_declared(seen):
    assert seen["boastful"] == "Mismatch"


def test_a_broken_plugin_is_only_a_reason(seen):
    reasons = {name: status["reason"] for name, status in seen["listed"].items()}
    assert "Did you mean 'causal'" in reasons["misspelt"]
    assert re.match(r"not installed .*no_such_extension.*Build it first", reasons["unbuilt"])
    assert "is taken" in reasons["sdpa-cpu (faulty)"] and reasons["sdpa-cpu"] is None


def test_the_page_explains_every_field_and_word():
    models = schema.BackendSpec, schema.Limit, schema.Range, schema.Evidence
    kinds = vocabulary.Feature, vocabulary.Circumstance, vocabulary.Size, vocabulary.DType, vocabulary.Pass
    words = {field for model in models for field in model.model_fields}
    words |= {word for kind in kinds for word in get_args(kind)}
    words |= set(get_args(get_args(schema.BackendSpec.model_fields["dropout"].annotation)[0]))
    assert not words - set(re.findall(r"`([\w-]+)`", PAGE))
