"""The workloads that name a mask function or a score function."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from attnhub.bench import flex
from attnhub.bench.compare import compare
from attnhub.bench.suite import BenchWorkload
from attnhub.registry.workloads import load_suite
from tests.support.helpers import DEVICE, OURS

SUITE = load_suite(None, torch.device("cuda"), [], BenchWorkload)
WITH_FUNCTIONS = [name for name, workload in SUITE.items() if workload.mask_mod or workload.score_mod]


def small(name, **sizes):
    return SUITE[name].model_copy(update={"batch": 1, "seq": 300, "heads": (2, 1), **sizes})


@pytest.mark.parametrize("name", WITH_FUNCTIONS)
def test_a_row_is_timed_and_checked(name):
    call = small(name, dim=16, dtype="float32").make(torch.device("cpu"))
    ours, sdpa = compare(call, ["sdpa-chunked", "torch-sdpa"], "training", rounds=1)
    assert ours.tflops > 0 and ours.error < 1e-5
    assert sdpa.skipped.startswith("not timed with")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["chosen-blocks", "temperature"])
def test_flex_attention_gets_the_same_call(name):
    ours, theirs = compare(small(name, seq=1024).make(DEVICE), ["auto", "torch-flex"], "forward", rounds=1)
    assert (ours.route, theirs.skipped) == ("triton-hopper" if "triton-hopper" in OURS else "triton-cuda", None)
    assert max(ours.error, theirs.error) < 2**-6


def test_a_mask_function_needs_a_dense_call():
    with pytest.raises(ValueError, match="mask_mod does not go with lengths"):
        BenchWorkload(lengths=(5, 9), heads=(1, 1), dim=16, mask_mod="prefix")


@pytest.mark.parametrize("block_keys", [64, 128])
def test_a_flex_mask_made_in_parts_is_the_whole(block_keys, monkeypatch):
    monkeypatch.setattr(flex, "_ROWS_AT_ONCE", 128)
    keeps = small("prefix-lm").make(torch.device("cpu")).keywords["mask"]
    found = flex.block_mask_in_parts(keeps, (1, 2, 300, 300), block_keys, torch.device("cpu"))
    whole = create_block_mask(keeps, 1, 2, 300, 300, "cpu", (128, block_keys))
    for ours, theirs in zip(found.as_tuple(), whole.as_tuple(), strict=True):
        assert ours.equal(theirs) if isinstance(ours, torch.Tensor) else ours == theirs


def test_the_masks_benchmark_compares_like_with_like(monkeypatch):
    script, cpu = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "masks.py")), torch.device("cpu")
    row = small("chosen-blocks", dim=16, dtype="float32")
    found = script["plain_tensor"](row, cpu, rounds=1)
    assert found["read_ms"] > 0 and found["training"]["difference"] < 1e-5
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: function)
    found = script["preparing"](row, cpu, rounds=1, tokens=256)
    assert found["attnhub"]["ms"] > 0 and found["flex"]["ms"] > 0
