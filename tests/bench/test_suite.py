"""The workloads that name a mask function or a score function."""

import pytest
import torch

from attnhub.bench.compare import compare
from attnhub.bench.suite import BenchWorkload
from attnhub.registry.workloads import load_suite
from tests.support.helpers import DEVICE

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
    ours, flex = compare(small(name, seq=1024).make(DEVICE), ["auto", "torch-flex"], "forward", rounds=1)
    assert (ours.route, flex.skipped) == ("triton-cuda", None)
    assert max(ours.error, flex.error) < 2**-6


def test_a_mask_function_needs_a_dense_call():
    with pytest.raises(ValueError, match="mask_mod does not go with lengths"):
        BenchWorkload(lengths=(5, 9), heads=(1, 1), dim=16, mask_mod="prefix")
