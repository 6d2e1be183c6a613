"""The adapters for AMD, Apple and Intel GPUs, on CPU tensors. This holds their own logic, not those GPUs' kernels."""

from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnhub
from attnhub.backends.adapters import device_family, sdpa_devices
from attnhub.conformance import verdict, worker
from attnhub.conformance.suite import CASES, cases_for
from attnhub.conformance.verdict import check_case
from attnhub.registry.specs import registry
from tests.support import device_kernels
from tests.support.device_kernels import DEVICE_BACKENDS, on_the_cpu
from tests.support.helpers import ON_CPU, meta_qkv, qkv
from tests.support.holding import hold_to_spec, is_declared

CPU = torch.device("cpu")
XPU_SAMPLE = {"plain", "gqa", "cross", "no-lse", "value-dim", "fewer-queries", "mask", "unaligned", "mixed-prefill"}
pytestmark = pytest.mark.filterwarnings("error::attnhub.BackendFailureWarning")


def declared_cases():
    for backend in DEVICE_BACKENDS:
        spec = registry().specs[backend]
        for name, case in cases_for(spec).items():
            if is_declared(replace(case, grad=False), spec):
                # Without the LSE, sdpa-xpu takes the same way as sdpa-mps, but for the causal flag.
                is_new = backend != "sdpa-xpu" or name in XPU_SAMPLE
                yield pytest.param(
                    case, backend, id=f"{name}-{backend}", marks=() if is_new else pytest.mark.exhaustive
                )


@pytest.fixture(scope="class")
def stand_ins():
    with pytest.MonkeyPatch.context() as patch, on_the_cpu(patch):
        yield


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.skipif(not ON_CPU, reason="the cases are made on the GPU")
class TestOnStandIns:
    def test_the_probes_take_nothing_away(self):
        for status in map(attnhub.capabilities(CPU).backends.get, DEVICE_BACKENDS):
            assert status.available and not [limit for limit in status.limits if "trial" in limit]

    @pytest.mark.parametrize(("case", "backend"), list(declared_cases()))
    def test_case(self, case, backend):
        if not hold_to_spec(case, backend):  # an LSE is what these backends most often refuse
            served = hold_to_spec(replace(case, grad=False, return_lse=False), backend)
            assert served or case.bias

    @pytest.mark.parametrize("backend", DEVICE_BACKENDS)
    @pytest.mark.parametrize("name", ["more-queries", "two-sided-window", "causal-key-range", "bias-and-mask", "gqa"])
    def test_in_several_blocks(self, name, backend, monkeypatch):
        monkeypatch.setattr(device_family, "_WINDOW_ROWS", 33)
        monkeypatch.setattr(device_family, "_BLOCK_SCORES", 2**14)
        trains = backend == "sdpa-rocm"
        check_case(replace(CASES[name], learned=False, grad=trains, return_lse=trains and "detached"), backend, CPU)

    @pytest.mark.parametrize("backend", DEVICE_BACKENDS)
    def test_install_does_not_send_the_adapter_back_to_attnhub(self, backend):
        q, k, v = (x.transpose(1, 2) for x in qkv())
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v)
        attnhub.install()
        try:
            with attnhub.use_backend(backend), attnhub.record() as decisions:
                out = torch.nn.functional.scaled_dot_product_attention(q, k, v)
        finally:
            attnhub.uninstall()
        assert [decision.forward for decision in decisions] == [backend]
        torch.testing.assert_close(out, expected)

    @pytest.mark.parametrize("backend", DEVICE_BACKENDS)
    def test_verify_checks_what_a_backend_serves_only_without_the_lse(self, backend):
        assert worker.outcome_of(CASES["sliding-window"], backend, CPU) == ("passed", "")

    def test_mps_gets_no_causal_flag_no_odd_strides_and_no_call_with_many_scores(self, monkeypatch):
        calls, run = [], sdpa_devices.composite_sdpa
        monkeypatch.setattr(device_family, "_BLOCK_SCORES", 2**10)
        monkeypatch.setattr(sdpa_devices, "composite_sdpa", lambda *x, **named: calls.append(x) or run(*x, **named))
        for causal in False, True:
            attnhub.attention(*qkv(heads=1), causal=causal, backend="sdpa-mps")
        assert len(calls) == 4
        for q, k, v, _, _, is_causal in calls:
            assert not is_causal and q.shape[:3].numel() * k.shape[2] <= 2**10
            assert all(x.stride() == torch.empty(x.shape).stride() for x in (q, k, v))

    @pytest.mark.parametrize("name", ["q", "k", "bias"])
    def test_nan_shows_even_if_the_kernel_takes_it_for_a_hidden_score(self, name, monkeypatch):
        run = sdpa_devices.composite_sdpa
        monkeypatch.setattr(sdpa_devices, "composite_sdpa", lambda *x, **named: run(*x, **named).nan_to_num())
        arguments = dict(zip("qkv", qkv(kv_heads=2), strict=True)) | {"bias": torch.zeros(2, 4, 24, 24)}
        arguments[name][1, 1, 1] = torch.nan
        out = attnhub.attention(**arguments, backend="sdpa-mps")
        assert out[1, 1, 2 if name == "k" else 1].isnan().all() and not out[0].isnan().any()


def zeros(*arguments, **keywords):
    out, *rest = device_kernels.flash(*arguments, **keywords)
    return out * 0, *rest


def lse_in_base_two(*arguments, **keywords):
    out, lse, *rest = device_kernels.efficient(*arguments, **keywords)
    return out, lse * 1.4427, *rest


def no_kernel(*arguments, **keywords):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("kernels", "dtype", "serves_inference", "words"),
    [
        ({"flash": zeros}, torch.float16, False, "a trial call gave a wrong output"),
        ({"efficient": lse_in_base_two}, torch.float32, True, "a trial call gave a wrong LSE"),
        ({"flash_backward": no_kernel}, torch.bfloat16, True, "no kernel image"),
    ],
)
def test_the_probe_takes_away_what_it_finds_wrong(kernels, dtype, serves_inference, words, monkeypatch):
    state = torch.get_rng_state()
    with on_the_cpu(monkeypatch, **kernels):
        inference, training = (
            attnhub.explain(*meta_qkv(dtype=dtype, grad=grad), gpu=CPU).rejected for grad in (False, True)
        )
    assert ("sdpa-rocm" not in inference) == serves_inference
    assert words in training["sdpa-rocm"][0]
    assert torch.equal(torch.get_rng_state(), state)


def test_kernels_that_are_wrong_in_every_dtype_are_unavailable(monkeypatch):
    with on_the_cpu(monkeypatch, efficient=no_kernel):
        assert "no kernel image" in attnhub.capabilities(CPU).backends["sdpa-rocm"].reason


def test_where_pytorch_would_not_run_a_kernel_neither_does_attnhub(monkeypatch):
    with on_the_cpu(monkeypatch):
        monkeypatch.setattr(sdpa_devices, "_torch_runs", lambda kernel, device: False)
        assert "sdpa-xpu" not in attnhub.explain(*meta_qkv(), gpu=CPU).rejected
        rejected = attnhub.explain(*meta_qkv(grad=True), gpu=CPU).rejected
    assert "no flash kernel" in rejected["sdpa-xpu"][0]
    assert "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL" in rejected["sdpa-rocm"][0]


def test_pytorch_is_asked_about_the_device_and_not_about_the_callers_choice():
    with sdpa_kernel(SDPBackend.MATH):
        assert sdpa_devices._torch_runs(SDPBackend.FLASH_ATTENTION, CPU)
        assert not sdpa_devices._torch_runs(SDPBackend.EFFICIENT_ATTENTION, CPU)
        assert not torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize(
    ("gpu", "inference", "training"),
    [
        ("mps", "sdpa-mps", "sdpa-chunked"),
        ("Apple M3 Max", "sdpa-mps", "sdpa-chunked"),
        ("xpu", "sdpa-xpu", "sdpa-xpu"),
        ("gfx1151", "sdpa-rocm", "sdpa-rocm"),
        ("mi300x", "sdpa-rocm", "sdpa-rocm"),
        ("gfx1030", "sdpa-chunked", "sdpa-chunked"),
    ],
)
def test_each_device_gets_pytorchs_kernels_ahead_of_the_fallback(gpu, inference, training):
    for grad, expected in (False, inference), (True, training):
        decision = attnhub.explain(*meta_qkv(grad=grad), causal=True, gpu=gpu, backend="-triton,-fa2")
        assert (decision.forward, decision.backward) == (expected, expected if grad else None)


def test_verify_on_a_device_without_float64(monkeypatch):
    assert verdict.has_float64(CPU) and not verdict.has_float64(torch.device("mps"))
    for module in verdict, worker:
        monkeypatch.setattr(module, "has_float64", lambda device: False)
    case, attend = CASES["everything"], verdict._attend
    assert worker.outcome_of(case, "sdpa-chunked", CPU) == ("passed", "")
    assert worker.outcome_of(replace(case, dtype=torch.float64), "sdpa-chunked", CPU) == ("refused", "")
    monkeypatch.setattr(verdict, "_attend", lambda **arguments: attend(**arguments | {"key_range": None}))
    assert worker.outcome_of(case, "sdpa-chunked", CPU)[0] == "wrong"
