"""Registration refuses a release of transformers or diffusers that is too old."""

import sys
import tomllib
from types import SimpleNamespace

import pytest

import attnhub
from attnhub.integrations import versions
from attnhub.integrations.diffusers import add_backend
from tests.support.helpers import ROOT


@pytest.mark.parametrize(("library", "found"), [("transformers", "5.0.0"), ("diffusers", "0.42.1")])
def test_an_old_release_is_refused_before_anything_is_imported_from_it(library, found, monkeypatch):
    monkeypatch.setitem(sys.modules, library, SimpleNamespace(__version__=found))
    with pytest.raises(ImportError, match=f"needs {library} .* or newer, but {found} is installed"):
        {"transformers": attnhub.register_transformers, "diffusers": add_backend}[library].__wrapped__()


def test_a_development_build_counts_as_its_release(monkeypatch):
    library = SimpleNamespace(__version__="0.43.0.dev0")
    monkeypatch.setitem(sys.modules, "diffusers", library)
    versions.require("diffusers")
    library.__version__ = "0.42.0.dev0"
    with pytest.raises(ImportError):
        versions.require("diffusers")


def test_the_extras_ask_for_the_same_releases():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for library, oldest in versions.OLDEST.items():
        assert extras[library] == [f"{library}>={oldest}"]
