"""Every backend against its own spec: what it declares matches the oracle, and what it does not declare raises."""

from dataclasses import replace

import pytest
import torch

import attnhub
from attnhub.conformance.case import Inputs
from attnhub.conformance.oracle import reference
from attnhub.conformance.suite import CASES, cases_for
from attnhub.conformance.verdict import Mismatch, check_case
from attnhub.registry.specs import registry
from attnhub.registry.vocabulary import features_of
from tests.support.helpers import BACKENDS, DEVICE, exhaustive_unless
from tests.support.holding import hold_to_spec

SPECS = registry().specs
pytestmark = pytest.mark.filterwarnings("error::attnhub.BackendFailureWarning")


# Interpreted, triton-rocm is triton-cuda with other tiles. So a sample of the cases will do.
ROCM_SAMPLE = {
    "causal", "two-sided-window", "bias-and-mask", "dim-128", "dim-256", "dim-512", "narrow-values-float32",
    "widest-float32", "dropout", "packed-window", "decode-long-sinks", "decode-widest", "cache-everything",
}  # fmt: skip


def each_case():
    for backend in BACKENDS:
        for name in cases_for(SPECS[backend]):
            yield exhaustive_unless(backend != "triton-rocm" or name in ROCM_SAMPLE, name, backend)


@pytest.mark.parametrize(("name", "backend"), list(each_case()))
def test_case(name, backend):
    case = cases_for(SPECS[backend])[name]
    if not hold_to_spec(case, backend) and case.grad:
        hold_to_spec(replace(case, grad=False), backend)


def test_the_rocm_sample_reaches_every_row_of_its_tiles():
    pytest.importorskip("triton")
    from attnhub.backends.common.tiles import family_of
    from tests.support.compile_ahead import problem_of

    family, cases = family_of("gfx942"), cases_for(SPECS["triton-rocm"])
    reached = [family.tiles_for(problem_of(cases[name])) for name in ROCM_SAMPLE]
    assert [row for row in family.tiles if row not in reached] == []


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_cases_run_everything_that_is_declared(backend):
    """Otherwise a spec could pass by refusing every case."""
    covered = {"forward": set(), "backward": set()}
    for case in cases_for(SPECS[backend]).values():
        inputs = Inputs(case, DEVICE)
        for pass_ in covered if case.call != "cache" else ["forward"]:
            for x in inputs.q, inputs.keywords.get("bias"), inputs.keywords.get("sinks"), *inputs.captured.values():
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
