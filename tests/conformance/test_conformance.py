"""Every backend against its own record: what it declares matches the oracle, and what it does not declare raises."""

from dataclasses import replace

import pytest
import torch

import attnhub
from attnhub.conformance.case import Inputs
from attnhub.conformance.oracle import reference
from attnhub.conformance.suite import CASES, cases_for
from attnhub.conformance.verdict import Mismatch, check_case
from attnhub.registry.records import registry
from attnhub.registry.vocabulary import features_of
from tests.support.helpers import BACKENDS, DEVICE

RECORDS = registry().records
pytestmark = pytest.mark.filterwarnings("error::attnhub.BackendFailureWarning")


def is_declared(case, record):
    """Read from the case itself, not through the selector. Only what no size can make void is counted."""
    is_cache, dims = case.call == "cache", (case.dim, case.dim_v or case.dim)
    training = case.grad and not is_cache
    used = {
        "gqa": case.kv_heads not in (None, case.heads),
        "value_dim": dims[0] != dims[1],
        "window": case.window,
        "key_range": case.key_range,
        "dropout": case.dropout_p,
        "softcap": case.softcap,
        "alibi": case.alibi,
        "sinks": case.sinks,
        "bias": case.bias,
        "mask": case.mask,
        "nonpositive_scale": case.scale is not None and case.scale <= 0,
        "deterministic": case.deterministic,
        "bias_grad": training and case.bias and case.learned,
        "sinks_grad": training and case.sinks and case.learned,
        "lse_grad": training and case.return_lse is True,
        "paged": case.page_size,
        "cache_starts": case.cache_starts,
        "packed_queries": case.packed_queries,
        "nonfinite_cache": is_cache and not case.finite_cache,
        "unaligned_cache": is_cache and case.strides == "odd",
    }
    return (
        case.call in record.calls
        and str(case.dtype).removeprefix("torch.") in record.dtypes
        and all(dim in record.head_dim for dim in dims)
        and all(feature in record.features for feature, value in used.items() if value)
    )


def hold_to_record(case, backend):
    if not is_declared(case, RECORDS[backend]):
        with pytest.raises(attnhub.UnsupportedError, match=f"{backend}: .*does not support"):
            check_case(case, backend, DEVICE)
        return False
    try:
        check_case(case, backend, DEVICE)
    except attnhub.UnsupportedError as error:
        # Only a declared limit may refuse a declared case.
        limits = attnhub.capabilities(DEVICE).backends[backend].limits
        assert error.__cause__ is None
        assert any(limit in str(error) for limit in (*limits, "dropout_p="))
        return False
    return True


@pytest.mark.parametrize(("name", "backend"), [(name, b) for b in BACKENDS for name in cases_for(RECORDS[b])])
def test_case(name, backend):
    case = cases_for(RECORDS[backend])[name]
    if not hold_to_record(case, backend) and case.grad:
        hold_to_record(replace(case, grad=False), backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_cases_run_everything_that_is_declared(backend):
    """Otherwise a record could pass by refusing every case."""
    covered = {"forward": set(), "backward": set()}
    for case in cases_for(RECORDS[backend]).values():
        inputs = Inputs(case, DEVICE)
        for pass_ in covered if case.call != "cache" else ["forward"]:
            for x in inputs.q, inputs.keywords.get("bias"), inputs.keywords.get("sinks"):
                if x is not None and (x is inputs.q or case.learned):
                    x.requires_grad_(pass_ == "backward")
            try:
                decision = attnhub.explain(inputs.q, inputs.k, inputs.v, **inputs.keywords, backend=backend)
            except attnhub.UnsupportedError:
                continue
            problem = decision.problem
            if not problem.is_empty:
                covered[pass_] |= {problem.call, str(problem.dtype).removeprefix("torch."), *features_of(problem)}
    status = attnhub.capabilities(DEVICE).backends[backend]
    for pass_, seen in covered.items():
        support = getattr(status, pass_)
        assert not support or not {*support.calls, *support.dtypes, *support.features} - seen


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("causal", {"causal": False}),
        ("sliding-window", {"window": (101, 0)}),
        ("softcap", {"softcap": None}),
        ("sinks", {"sinks": None}),
        ("rotary", {"rotary_interleaved": True}),
    ],
)
def test_the_check_catches_a_changed_argument(name, fault, monkeypatch):
    from attnhub.conformance import verdict

    attend = verdict._attend
    monkeypatch.setattr(verdict, "_attend", lambda **arguments: attend(**arguments | fault))
    with pytest.raises(Mismatch):
        check_case(replace(CASES[name], dtype=torch.float16), "sdpa-chunked", DEVICE)


def test_the_oracles_lse_has_its_true_gradient_where_scores_are_huge():
    q, k, v = torch.ones(3, 1, 4, 1, 8, dtype=torch.float64)
    bias = torch.full((1, 1, 4, 4), -1e30, dtype=torch.float64, requires_grad=True)
    reference(q, k, v, bias=bias)[1].sum().backward()
    torch.testing.assert_close(bias.grad, torch.full_like(bias, 1 / 4))
