"""`allow_int8` is a permission: who gets it, and where it changes a route. The backend that runs here is a stand-in."""

import contextlib
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import attnhub
from attnhub.conformance.suite import CASES
from attnhub.conformance.verdict import Mismatch, check_case
from attnhub.plugin import Forward
from attnhub.routing import ranking, stored, tables
from tests.support.helpers import meta_qkv, qkv

CONSUMERS = "RTX 3090", "RTX 4090", "RTX 5090"


def route(gpu, seq=16384, grad=False, keys=None, **keywords):
    return attnhub.explain(*meta_qkv(1, seq, 24, 128, grad=grad, keys=keys), gpu=gpu, **keywords).forward


@contextlib.contextmanager
def runs_on(*names):
    with attnhub.record() as decisions:
        yield
    assert tuple(decision.forward for decision in decisions) == names


@pytest.fixture
def rounding(stage):
    limits = [{"has": ["needed_lse"], "because": "it is for inference"}]
    yield stage.add_backend("rounding", int8=True, backward=False, outranks=(), limits=limits)
    attnhub.uninstall()


def spoil(backend, factor):
    forward = backend.forward
    backend.forward = lambda *arguments: Forward(forward(*arguments).out * factor, None)


@pytest.mark.parametrize("gpu", [*CONSUMERS, "A100"])
def test_sage_goes_first_only_in_long_inference_calls_that_permit_it(gpu):
    assert route(gpu, allow_int8=True) == "sage" != route(gpu)
    for other in {"seq": 2048}, {"keys": 512}, {"grad": True}, {"return_lse": True}, {"backend": "-sage"}:
        assert route(gpu, allow_int8=True, **other) == route(gpu, **other)


def test_an_image_of_flux_repays_rounding_on_rtx_cards_but_not_on_an_a100():
    assert [gpu for gpu in (*CONSUMERS, "A100") if route(gpu, 4608, allow_int8=True) == "sage"] == [*CONSUMERS]


@pytest.mark.parametrize("gpu", ["H100", "B200", "T4", "MI300X"])
def test_other_gpus_keep_their_exact_kernels(gpu):
    assert route(gpu, allow_int8=True) == route(gpu)


def test_a_table_of_measured_routes_does_not_take_the_permission_away(monkeypatch):
    measured = tables.measurements_for(attnhub.explain(*meta_qkv(), gpu="H100")._router.target)
    monkeypatch.setattr(ranking, "measurements_for", lambda target: measured)
    assert route("RTX 4090", allow_int8=True) == "sage"


def test_naming_sage_is_no_permission(monkeypatch):
    assert route("H100", allow_int8=True, backend="sage") == "sage"
    with pytest.raises(attnhub.UnsupportedError, match=r"sage: .*needs allow_int8=True"):
        route("RTX 4090", backend="sage")
    monkeypatch.setenv("ATTNHUB_BACKEND", "sage")
    with pytest.raises(attnhub.UnsupportedError, match=r"sage: .*needs allow_int8=True"):
        route("RTX 4090")


def test_a_call_that_it_cannot_serve_does_not_load_it(rounding):
    attnhub.attention(*qkv())
    attnhub.attention(*qkv(grad=True), allow_int8=True)
    assert rounding.calls == []


class Model(torch.nn.Module):
    def forward(self, q, k, v):
        return attnhub.attention(attnhub.attention(q, k, v, allow_int8=True), k, v)


def test_the_permission_stays_with_its_call_when_compiled_or_exported(rounding, tmp_path):
    given = tuple(qkv())
    torch.export.save(torch.export.export(Model(), given), tmp_path / "model.pt2")
    exported = torch.export.load(tmp_path / "model.pt2").module()
    for model in Model(), torch.compile(Model(), backend="aot_eager", fullgraph=True), exported:
        with runs_on("rounding", "sdpa-cpu"):
            model(*given)


def test_a_derivative_is_never_taken_of_a_rounded_call(rounding):
    q, k, v = qkv()
    torch.func.jvp(lambda q: attnhub.attention(q, k, v, allow_int8=True), (q,), (q,))
    torch.func.grad(lambda q: attnhub.attention(q, k, v, allow_int8=True).sum())(q)
    assert "forward" not in rounding.calls


def test_the_latest_install_decides_also_for_compiled_code(rounding):
    def model(q, k, v):
        return scaled_dot_product_attention(q, k, value=v, scale=0.5)

    given, compiled = qkv(), torch.compile(model, backend="aot_eager", fullgraph=True)
    for allow_int8, name in (False, "sdpa-cpu"), (True, "rounding"), (False, "sdpa-cpu"), (True, "rounding"):
        attnhub.install(allow_int8=allow_int8)
        with runs_on(name, name, "sdpa-cpu", "sdpa-cpu"):
            model(*given), compiled(*given), attnhub.attention(*given), attnhub.scaled_dot_product_attention(*given)
    attnhub.uninstall()
    with runs_on("sdpa-cpu"), attnhub.patch_sdpa():
        model(*given)


def test_diffusers_gets_the_permission_from_either_function(rounding):
    dispatch = pytest.importorskip("diffusers.models.attention_dispatch")
    given = qkv()

    def model():
        return dispatch.dispatch_attention_fn(*given, backend="attnhub")

    with runs_on("rounding", "rounding", "sdpa-cpu", "rounding"):
        attnhub.register_diffusers(allow_int8=True)
        model()
        attnhub.install()
        model()
        attnhub.register_diffusers()
        model()
        attnhub.install(allow_int8=True)
        model()


@pytest.mark.parametrize("function", [attnhub.install, attnhub.register_diffusers])
def test_a_word_is_no_permission(function):
    with pytest.raises(TypeError, match="allow_int8"):
        function(allow_int8="false")


def test_a_rounded_call_is_saved_as_the_exact_one(rounding, tmp_path):
    with attnhub.record(save=tmp_path / "calls.json"), runs_on("rounding", "sdpa-cpu"):
        Model()(*qkv())
    assert len(stored.load(tmp_path / "calls.json", stored.SavedCalls).calls) == 1


def test_the_wider_bound_is_only_for_the_backend_that_rounds(rounding, stage):
    case, cpu = replace(CASES["no-lse"], allow_int8=True), torch.device("cpu")
    spoil(rounding, 1.07), spoil(stage.add_backend("exact"), 1.07)
    check_case(case, "rounding", cpu)
    with pytest.raises(Mismatch):
        check_case(case, "exact", cpu)
    spoil(rounding, 1.07)
    with pytest.raises(Mismatch, match="of its norm"):
        check_case(case, "rounding", cpu)


@pytest.mark.parametrize("fault", [1.3, torch.nan, torch.inf])
def test_the_check_of_each_call_passes_rounding_and_catches_a_fault(fault, rounding, monkeypatch):
    monkeypatch.setenv("ATTNHUB_CHECK", "1")
    spoil(rounding, 1.1)
    attnhub.attention(*qkv(), allow_int8=True)
    spoil(rounding, fault)
    with pytest.raises(RuntimeError, match="ATTNHUB_CHECK: rounding disagrees"):
        attnhub.attention(*qkv(), allow_int8=True)
