"""The wheel holds all of attnhub and nothing else, and works away from the checkout. So do the source's tests."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest

import attnhub
from tests.support.helpers import ROOT

FOLDERS = {"attnhub": "attnhub", "backends": "attnhub/backends", "configs": "attnhub/configs"}
BESIDE_THE_PACKAGE = "tests", "docs", "examples", "benchmarks", ".ci"
BUILD = "import sys; from setuptools import build_meta; getattr(build_meta, sys.argv[1])(sys.argv[2])"

SESSION = """
import json, sys, torch, attnhub

q = torch.randn(1, 9, 2, 8, requires_grad=True)
out = attnhub.attention(q, q, q, causal=True, softcap=30.0)
out.sum().backward()
assert torch.allclose(out[:, 0], q[:, 0]) and q.grad.isfinite().all()
meta = torch.empty(2, 4096, 8, 128, dtype=torch.bfloat16, device="meta")
print(json.dumps({
    "route": attnhub.explain(meta, meta, meta, gpu="mi300x", backend="triton").forward,
    "files": [module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "attnhub"],
}))
"""


def run(*command, cwd, **environment):
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """The source archive. It is built from a copy, since a build leaves files behind."""
    folder = tmp_path_factory.mktemp("build")
    source, ignored = folder / "source", shutil.ignore_patterns(".*", "*.egg-info")
    for name in *FOLDERS, *BESIDE_THE_PACKAGE:
        shutil.copytree(ROOT / name, source / name, ignore=ignored)
    for file in filter(os.path.isfile, ROOT.glob("[!.]*")):
        shutil.copy(file, source)
    run(sys.executable, "-c", BUILD, "build_sdist", folder, cwd=source)
    shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder)
    return folder / f"attnhub-{attnhub.__version__}"


@pytest.fixture(scope="module")
def wheel(unpacked):
    """Built as a release is, by way of the source archive."""
    run(sys.executable, "-c", BUILD, "build_wheel", unpacked.parent, cwd=unpacked)
    return next(unpacked.parent.glob("*.whl"))


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    # Importing pip here would stop inductor from importing setuptools later in this process.
    if not list(metadata.distributions(name="pip")):
        pytest.skip("needs pip")
    folder = tmp_path_factory.mktemp("site")
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-compile",
        "-t",
        folder,
        wheel,
        cwd=folder,
    )
    return folder


def test_the_source_archive_holds_the_tests_and_all_that_they_read(unpacked):
    def held(root):
        found = [*root.glob("*.md"), *(file for name in BESIDE_THE_PACKAGE for file in (root / name).rglob("[!.]*"))]
        return {file.relative_to(root) for file in found if file.is_file()}

    assert held(unpacked) == {file for file in held(ROOT) if "__pycache__" not in file.parts}


def test_tests_run_from_the_source_archive(unpacked, tmp_path):
    source = shutil.copytree(unpacked, tmp_path / "source")
    tests = "tests/package/test_public_surface.py", "tests/package/test_examples.py", "-k", "has_gone or readme"
    assert " passed" in run(sys.executable, "-m", "pytest", *tests, cwd=source, PYTHONPATH=str(source))


def test_the_wheel_holds_every_source_and_data_file_and_nothing_else(wheel):
    expected = {
        f"{home}/{file.relative_to(ROOT / folder).as_posix()}"
        for folder, home in FOLDERS.items()
        for file in (ROOT / folder).rglob("[!.]*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    about = f"attnhub-{attnhub.__version__}.dist-info/"
    assert {name for name in names if not name.startswith(about)} == expected
    assert {"attnhub/py.typed", "attnhub/configs/backends/triton-cuda.toml", f"{about}licenses/LICENSE"} <= names
    assert wheel.name.endswith("-py3-none-any.whl")


def test_the_installed_package_works_without_the_checkout(site, tmp_path):
    seen = json.loads(run(sys.executable, "-c", SESSION, cwd=tmp_path, PYTHONPATH=str(site)))
    assert seen["route"] == "triton-rocm"
    assert str(site / "attnhub" / "backends" / "chunked" / "backend.py") in seen["files"]
    assert [file for file in seen["files"] if not file.startswith(str(site))] == []


def test_the_installed_command_runs(site, tmp_path):
    printed = run(site / "bin" / "attnhub", "info", "--gpu", "h100", "--json", cwd=tmp_path, PYTHONPATH=str(site))
    assert json.loads(printed) == attnhub.capabilities("h100").model_dump(mode="json")
