import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:
    # Each core has a worker already. numpy and torch read this as they load, here and in the tests' own processes.
    os.environ["OMP_NUM_THREADS"] = "1"

import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before Triton is imported
for variable in "ATTNHUB_BACKEND", "ATTNHUB_ROUTES", "ATTNHUB_TILES", "ATTNHUB_LOG":
    os.environ.pop(variable, None)
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture
def device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture
def stage(tmp_path):
    from tests.support.fakes import staged  # only once the variables above are set

    with staged(tmp_path) as stage:
        yield stage


@pytest.fixture(scope="module")
def compiler():
    """Calls a function in a process without TRITON_INTERPRET."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ):
            os.environ.pop("TRITON_INTERPRET", None)
            pool.submit(int).result()  # the process starts here
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture(autouse=True)
def _shared_gpu():
    """Parallel workers share one GPU, so none may sit on what a large test left in its allocator."""
    yield
    if HAS_GPU and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="without a GPU, also run the tests marked exhaustive")


def pytest_configure(config):
    # The slow tests are neighbours, so a worker that runs out must be able to take some from another. In addopts, this
    # would stop pytest wherever xdist is missing.
    if config.getoption("dist", None) == "load":
        config.option.dist = "worksteal"


def pytest_collection_modifyitems(config, items):
    if HAS_GPU:
        return
    for item in items:
        if "gpu" in item.keywords:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif item.get_closest_marker("exhaustive") and not config.getoption("exhaustive"):
            item.add_marker(pytest.mark.skip(reason="needs --exhaustive"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that torch and transformers imported


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks at exit
