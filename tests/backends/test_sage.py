"""The real SageAttention behind its adapter: what is installed on a GPU, and version 1 interpreted without one."""

from dataclasses import replace

import pytest
import torch
from torch.linalg import vector_norm

import attnhub
from attnhub.conformance.oracle import reference
from attnhub.conformance.suite import INT8_CASES, cases_for
from attnhub.conformance.verdict import INT8_NORM_BOUND, check_case
from attnhub.conformance.worker import outcome_of
from attnhub.registry.specs import registry
from tests.support.fakes import staged
from tests.support.helpers import DEVICE, HALF, ON_CPU, exhaustive_unless, qkv
from tests.tools.int8_error import error_of

sageattention = pytest.importorskip("sageattention")
pytestmark = pytest.mark.filterwarnings("error::attnhub.BackendFailureWarning")
CASES = cases_for(registry().specs["sage"])


@pytest.fixture(scope="module", autouse=True)
def _runnable(tmp_path_factory):
    with staged(tmp_path_factory.mktemp("sage")), pytest.MonkeyPatch.context() as patch:
        if ON_CPU:
            from tests.support.interpreted_sage import on_the_cpu

            on_the_cpu(patch)
        yield


def sage(q, k, v, **keywords):
    return attnhub.attention(q, k, v, allow_int8=True, backend="sage", **keywords)


def operands(seq=128):
    torch.manual_seed(0)
    return qkv(1, seq, 2, 128, **HALF)


def error(out, q, k, v, dims=None):
    truth = reference(q.double(), k.double(), v.double())[0]
    return (vector_norm(out - truth, dim=dims) / vector_norm(truth, dim=dims)).max()


@pytest.mark.parametrize("name", [exhaustive_unless(name != "longest-keys", name) for name in INT8_CASES])
def test_extreme_inputs_are_within_the_bound(name):
    check_case(CASES[name], "sage", DEVICE)


def test_the_common_cases_pass_or_are_refused():
    outcomes = {name: outcome_of(case, "sage", DEVICE) for name, case in CASES.items() if name not in INT8_CASES}
    assert {name: found for name, found in outcomes.items() if found[0] not in ("passed", "refused")} == {}
    assert {outcomes[name][0] for name in ("gqa", "float16", "dim-64", "dim-128", "unaligned")} == {"passed"}


@pytest.mark.parametrize(("keys", "words"), [(77, "last 64 keys"), (2**17 + 64, "noise on longer sequences")])
def test_what_cannot_be_corrected_is_refused(keys, words):
    with pytest.raises(attnhub.UnsupportedError, match=words):
        check_case(replace(CASES["int8"], queries=(1,), keys=(keys,), heads=1, kv_heads=1, dim=64), "sage", DEVICE)


def test_real_activations_are_within_the_bound():
    assert error_of("sage", DEVICE) < INT8_NORM_BOUND


def test_each_channel_of_the_values_keeps_its_own_precision():
    q, k, v = operands()
    v *= torch.logspace(-30, 30, 128, device=DEVICE)
    assert error(sage(q, k, v), q, k, v, dims=(0, 1, 2)) < INT8_NORM_BOUND


def test_the_callers_tensors_are_left_alone():
    given = operands()
    before = [x.clone() for x in given]
    sage(*given)
    assert all(map(torch.equal, given, before))


@pytest.mark.parametrize("at", range(3), ids=list("qkv"))
def test_nan_reaches_the_rows_that_use_it_and_no_others(at):
    given = operands()
    given[at][0, 5, 1, 7] = torch.nan
    assert torch.equal(sage(*given).isnan(), reference(*given)[0].isnan())


def test_it_passes_the_check_of_each_call_under_autocast(monkeypatch):
    monkeypatch.setenv("ATTNHUB_CHECK", "1")
    given = operands()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = sage(*(x.float() for x in given))
    assert out.dtype == torch.bfloat16 and error(out, *given) < INT8_NORM_BOUND


@pytest.mark.gpu
def test_no_call_waits_for_the_gpu():
    given = operands()
    expected = sage(*given)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = sage(*given)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(out, expected)


@pytest.mark.gpu
def test_a_cuda_graph_replays_on_new_values():
    given, graph, side = operands(256), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        sage(*given)
    with torch.cuda.graph(graph):
        out = sage(*given)
    for x in given:
        x.normal_()
    graph.replay()
    assert error(out, *given) < INT8_NORM_BOUND


@pytest.mark.gpu
def test_the_longest_sequence_is_right_in_slices_of_a_tensor_past_32_bit_offsets():
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB")
    q, k, v = torch.randn(1, 2**17, 3, 48, 128, **HALF).unbind(2)
    out = sage(q, k, v)
    assert error(out[:, ::1021, -1:], q[:, ::1021, -1:], k[:, :, -1:], v[:, :, -1:]) < INT8_NORM_BOUND
