"""The benchmark's counts of work and its float64 sample, against direct computation."""

import json
import math
from dataclasses import replace

import pytest
import torch

from attnhub import BlockMask
from attnhub.api.explain import checked_call
from attnhub.bench import accuracy, work
from attnhub.bench.accuracy import sample_truth
from attnhub.bench.compare import Measurement
from attnhub.conformance.case import Case, Inputs
from attnhub.conformance.oracle import reference
from attnhub.registry.workloads import Call
from tests.support.helpers import run_python

DENSE = Case(queries=(140,) * 2, keys=(150,) * 2, heads=4, kv_heads=2, dim=8, dim_v=16, dtype=torch.float32)
PACKED = replace(DENSE, call="packed", queries=(7, 140, 0, 30), keys=(20, 135, 5, 10), tail=3)
CACHE = replace(DENSE, call="cache", queries=(3,) * 3, keys=(50, -1, 31), causal=True, finite_cache=True)
CASES = {
    "plain": DENSE,
    "causal": replace(DENSE, causal=True),
    "more queries": replace(DENSE, keys=(60,) * 2, causal=True),
    "window": replace(DENSE, window=(20, 5), softcap=2.0, alibi="bh", sinks=True, scale=0.7),
    "left side only": replace(DENSE, window=(20, None)),
    "key range": replace(DENSE, key_range=True, causal=True),
    "heads first": replace(DENSE, strides="bhsd", causal=True, alibi="h"),
    "packed": replace(PACKED, causal=True, alibi="bh"),
    "packed window": replace(PACKED, window=(9, 2), sinks=True),
    "cache": CACHE,
    "paged window": replace(CACHE, page_size=4, window=(12, 0), alibi="bh"),
    "cache starts": replace(CACHE, cache_starts=True),
    "block mask": replace(DENSE, block_mask="documents", window=(90, 5)),
    "block mask by head": replace(DENSE, block_mask="tiles"),
}
WITHOUT_SAMPLE = {
    "append": replace(CACHE, append=True),
    "mixed chunks": replace(CACHE, queries=(9, 2, 1), packed_queries=True, append=True, window=(12, 0)),
    "dropout": replace(DENSE, dropout_p=0.5),
}
WITH_SCORES = {"bias": replace(DENSE, bias="hqk", mask="bk"), "mask": replace(DENSE, bias="bk", mask="bhqk")}
WITH_SCORES |= {f"{case.call} score_mod": replace(case, score_mod="gated") for case in (DENSE, PACKED, CACHE)}


def make(case):
    inputs = Inputs(case, torch.device("cpu"))
    call = Call(inputs.q, inputs.k, inputs.v, inputs.keywords)
    return checked_call(*call)[0], call


@pytest.mark.parametrize("case", (CASES | WITHOUT_SAMPLE).values(), ids=CASES | WITHOUT_SAMPLE)
def test_flops_count_the_pairs_that_the_oracle_sees(case):
    problem, (q, k, v, keywords) = make(replace(case, alibi=None, sinks=False))
    # With every score 0, exp(LSE) is the number of keys in a row.
    pairs = round(float(reference(q.double() * 0, k.double(), v.double(), **in_float64(keywords))[1].exp().sum()))
    assert work.forward_flops(problem, Call(q, k, v, keywords)) == 2 * pairs * (8 + 16) > 0


def in_float64(keywords):
    keywords = {name: x.to_dense() if isinstance(x, BlockMask) else x for name, x in keywords.items()}
    return {name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in keywords.items()}


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("cache", 50 + 31),
        ("paged window", 15 + 15),
        ("cache starts", 34 + 21),
        ("append", 53 + 34),
        ("mixed chunks", 21 + 13),
    ],
)
def test_bytes_count_the_keys_and_values_that_are_read(name, keys):
    assert work.cache_bytes(*make((CASES | WITHOUT_SAMPLE)[name])) == keys * 2 * (8 + 16) * 4


@pytest.mark.parametrize("case", (CASES | WITH_SCORES).values(), ids=CASES | WITH_SCORES)
def test_the_sample_is_a_part_of_the_whole_float64_result(case, monkeypatch):
    monkeypatch.setattr(accuracy, "_SCORES_AT_ONCE", 0)  # the smallest blocks of rows, of which these have two
    problem, call = make(case)
    inputs = [x.double().requires_grad_() for x in call[:3]]
    out = reference(*inputs, **in_float64(call.keywords))[0]
    sample = sample_truth(problem, call, None)
    assert sample.parts["the output"].truth.count_nonzero() >= 3 * 2 * 16
    assert sample.error(out) < 1e-12
    assert sample.error(out * 1.01) == pytest.approx(0.01)
    if problem.call == "cache":
        return

    d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    dq, dk, dv = torch.autograd.grad(out, inputs, d_out.double())
    sample = sample_truth(problem, call, d_out)
    assert sample.error(out, (dq, dk, dv)) < 1e-12
    errors = sample.errors(out * 1.01, (dq * 0.97, dk * 1.05, dv * 0.93))
    assert errors == pytest.approx({"the output": 0.01, "dq": 0.03, "dk": 0.05, "dv": 0.07})


@pytest.mark.parametrize("at", range(4))
def test_nan_is_never_a_small_error(at):
    problem, call = make(DENSE)
    results = [reference(*call[:3], **call.keywords)[0], *call[:3]]
    sample = sample_truth(problem, call, results[0])
    results[at] = results[at] * torch.nan
    assert math.isnan(sample.error(results[0], results[1:]))


@pytest.mark.parametrize("case", WITHOUT_SAMPLE.values(), ids=WITHOUT_SAMPLE)
def test_there_is_no_sample_where_the_truth_is_unknown(case):
    assert sample_truth(*make(case), None) is None


def test_standings_compare_with_the_fastest_peer_and_name_what_they_leave_out(tmp_path):
    times = {
        "a": {"auto": 1.0, "triton-cuda": 0.5, "fa3": 4.0, "fa2": 8.0},
        "b": {"auto": 2.0, "fa3": None, "fa2": 0.5},
        "c": {"auto": None, "fa3": 1.0},
    }
    rows = [
        {"workload": workload, **Measurement(backend=name, mode="forward", ms=ms).model_dump()}
        for workload, each in times.items()
        for name, ms in each.items()
    ]
    (tmp_path / "results.json").write_text(json.dumps({"gpu": "H100", "results": rows}))
    lines = run_python("benchmarks/standings.py", tmp_path / "results.json").stdout.splitlines()
    assert lines[2:] == [
        "| a | forward | 1 | 4 (fa3) | 4.000 |",
        "| b | forward | 2 | 0.5 (fa2) | 0.250 |",
        "",
        "On H100: 2 timings from 0.250x to 4.000x, with a geometric mean of 1.000x.",
        "Not compared: c forward.",
    ]
