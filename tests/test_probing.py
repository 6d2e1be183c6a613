"""Packages that are missing, broken or not what they seem, and kernels that fail. All of them are stand-ins."""

import json
import warnings

import pytest
import torch

import attnhub
from attnhub.conformance.oracle import reference
from attnhub.registry.records import registry
from tests.helpers import ints, meta_qkv, qkv, run_python

CPU = torch.device("cpu")
BUILD_ERROR = RuntimeError("at line 3:\n  some source\nout of resource: shared memory")


FA2 = """
    def _flash_attn_forward(q, k, v, {window}, **keywords):
        {body}

    def _flash_attn_backward(**keywords):
        pass
"""


def fa2(window="window_size_left", body="return q, q.new_zeros(1, 2, 16).float(), None, None", extra=""):
    interface = FA2.format(window=window, body=body) + f"\n    {extra}"
    return {"flash_attn/__init__.py": "__version__ = '2.8.3'", "flash_attn/flash_attn_interface.py": interface}


EARLY_FA4 = {"flash_attn/cute/interface.py": "def _flash_attn_bwd(q, k, v): pass"}
UNUSABLE = {
    "missing-fa2": ("fa2", {}, "not installed"),
    "missing-fa3": ("fa3", {}, "not installed"),
    "missing-fa4": ("fa4", {}, "not installed"),
    "missing-xformers": ("xformers", {}, "not installed"),
    "built-for-another-torch": (
        "fa2", {"flash_attn/__init__.py": "raise ImportError('undefined symbol: _ZN3c104cuda')"},
        "unusable (ImportError: undefined symbol: _ZN3c104cuda)",
    ),
    "without-its-extension": ("fa3", {"flash_attn_interface.py": "import fa3_extension"}, "'fa3_extension'"),
    "exits-on-import": ("xformers", {"xformers/__init__.py": "raise SystemExit('no')"}, "unusable (SystemExit: no)"),
    "fa4-under-the-name-of-fa2": ("fa2", EARLY_FA4, "flash_attn.flash_attn_interface"),
    "fa2-under-the-name-of-fa4": ("fa4", fa2() | EARLY_FA4, "an early copy"),
    "too-old": ("fa2", fa2(window="window_size"), "older than 2.7"),
    "not-built-for-this-card": ("fa2", fa2(body="raise RuntimeError('no kernel image')"), "no kernel image"),
    "other-kernels": ("fa2-rocm", fa2(extra="USE_TRITON_ROCM = True"), "uses its Triton kernels"),
    "empty-mslk": ("xformers", {"xformers/__init__.py": "__version__ = '0.0.36'", "xformers/ops.py": ""}, "real mslk"),
}  # fmt: skip


@pytest.mark.parametrize("name", UNUSABLE)
def test_an_unusable_package_is_a_reason_with_the_way_to_install_it(name, stage):
    backend, files, words = UNUSABLE[name]
    stage.install(files)
    stage.pretend_gpu("mi300x" if backend == "fa2-rocm" else "a100")
    status, install = attnhub.capabilities(CPU).backends[backend], registry().records[backend].install
    assert not status.available
    assert words in status.reason
    assert "pip install" in install and install in status.reason

    decision = attnhub.explain(*meta_qkv(), gpu=CPU)
    assert decision.forward != backend
    assert decision.rejected[backend] == [status.reason]
    with pytest.raises(attnhub.UnsupportedError) as caught:
        attnhub.attention(*qkv(dtype=torch.bfloat16), backend=backend)
    assert status.reason in str(caught.value)
    assert attnhub.capabilities("mi300x" if backend == "fa2-rocm" else "a100").backends[backend].available


def test_a_working_package_is_chosen_and_its_probe_draws_no_random_numbers(stage):
    stage.install(fa2())
    stage.pretend_gpu("a100")
    state = torch.get_rng_state()
    status = attnhub.capabilities(CPU).backends["fa2"]
    assert (status.available, status.reason, status.version) == (True, None, "2.8.3")
    assert torch.equal(torch.get_rng_state(), state)
    assert attnhub.explain(*meta_qkv(), gpu=CPU).forward == "fa2"


PARTIAL_FA3 = """
    import torch

    def _flash_attn_forward(q, k, v, softcap, window_size_left, page_table=None, **keywords):
        if q.dtype == torch.float16 or q.shape[-1] > 128 or softcap or page_table is not None:
            raise RuntimeError("left out of this build")
        return torch.zeros_like(q), torch.zeros(q.shape[:-1]).mT.contiguous()

    def _flash_attn_backward(**keywords):
        raise RuntimeError("left out of this build")

    def flash_attn_func(return_attn_probs=False):
        pass
"""


def test_a_partial_build_serves_only_what_it_has(stage):
    stage.install({"flash_attn_interface.py": PARTIAL_FA3})
    stage.pretend_gpu("a100")
    status = attnhub.capabilities(CPU).backends["fa3"]
    assert (status.available, status.backward) == (True, None)
    assert (status.forward.dtypes, status.forward.head_dim.max) == (("bfloat16",), 128)
    assert {"window", "softcap", "paged"} & set(status.forward.features) == {"window"}

    training = attnhub.explain(*meta_qkv(grad=True), gpu=CPU)
    assert training.forward == "fa3" != training.backward
    assert training.rejected["fa3"] == ["backward: this build lacks the backward pass"]
    capped = attnhub.explain(*meta_qkv(), gpu=CPU, softcap=30.0)
    assert capped.rejected["fa3"] == ["softcap=30.0: this build lacks softcap"]


def test_a_backend_is_probed_once_and_only_for_a_call_that_it_may_serve(stage):
    halves = stage.add_backend("halves", dtypes=("float16",))
    runner_up = stage.add_backend("runner-up", outranks=())
    attnhub.attention(*qkv())
    assert not halves.calls
    for seq in 3, 4:
        attnhub.attention(*qkv(seq=seq, dtype=torch.float16))
    assert (halves.calls, runner_up.calls) == (["probe", "forward", "forward"], [])


def test_a_probe_that_runs_out_of_memory_is_tried_again(stage):
    backend = stage.add_backend("mine", {"probe": torch.OutOfMemoryError()})
    with pytest.raises(torch.OutOfMemoryError):
        attnhub.attention(*qkv())
    backend.faults.clear()
    attnhub.attention(*qkv())
    assert backend.calls == ["probe", "probe", "forward"]


def test_a_probe_is_not_swayed_by_the_autocast_of_the_first_call(stage, monkeypatch):
    backend, seen = stage.add_backend("mine"), []
    probe = backend.probe
    monkeypatch.setattr(backend, "probe", lambda device: seen.append(torch.is_autocast_enabled("cpu")) or probe(device))
    with torch.autocast("cpu"):
        attnhub.attention(*qkv())
    assert seen == [False]


def test_importing_and_a_first_call_import_only_what_they_need():
    script = """
import json, sys, torch
before = set(sys.modules)
import attnhub
imported = set(sys.modules) - before
attnhub.attention(*[torch.ones(1, 4, 2, 8)] * 3)
print(json.dumps([sorted(before), sorted(imported), sorted(sys.modules)]))
"""
    before, imported, called = json.loads(run_python("-c", script).stdout)
    assert not {"pydantic", "triton"} & {*before, *imported}
    assert not [name for name in imported if name.startswith(("attnhub.backends", "torch._dynamo", "typer", "rich"))]
    assert not {"triton", "flash_attn", "xformers", "torch._dynamo"} & set(called)
    adapters = {record.adapter.split(":")[0] for record in registry().records.values()}
    assert adapters & set(called) == {"attnhub.backends.sdpa_cpu", "attnhub.backends.chunked.backend"}


def test_a_kernel_that_fails_to_build_gives_one_warning_and_the_next_backend(stage):
    backend = stage.add_backend("mine", {"forward": BUILD_ERROR})
    with pytest.warns(attnhub.BackendFailureWarning) as caught, attnhub.record() as decisions:
        for seq in 5, 5, 9:
            inputs = qkv(seq=seq)
            torch.testing.assert_close(attnhub.attention(*inputs), reference(*inputs)[0])
    (warning,) = caught
    assert "mine failed to build" in str(warning.message) and "sdpa-cpu runs" in str(warning.message)
    assert [decision.forward for decision in decisions] == ["sdpa-cpu"] * 3
    assert backend.calls == ["probe", "forward"]
    assert "out of resource: shared memory" in attnhub.explain(*qkv()).rejected["mine"][0]
    assert attnhub.explain(*qkv(dim=16)).forward == "mine"


@pytest.mark.filterwarnings("error")
def test_a_forced_kernel_that_fails_raises_each_time(stage):
    stage.add_backend("mine", {"forward": BUILD_ERROR})
    for _ in range(2):
        with pytest.raises(attnhub.UnsupportedError, match=r"mine: failed to build.*shared memory") as caught:
            attnhub.attention(*qkv(), backend="mine")
        assert caught.value.__cause__ is BUILD_ERROR


@pytest.mark.parametrize("compiles", [False, True])
def test_a_backward_kernel_that_fails_hands_over(compiles, stage):
    backend = stage.add_backend("mine", {"backward": BUILD_ERROR})
    function = torch.compile(lambda *x: attnhub.attention(*x), backend="aot_eager", disable=not compiles)
    inputs = qkv(grad=True)
    outs = [function(*inputs) for _ in range(2)]  # as two layers of a model
    with pytest.warns(attnhub.BackendFailureWarning, match="sdpa-cpu runs this backward pass") as caught:
        gradients = torch.autograd.grad(sum(outs).sum(), inputs)
    torch.testing.assert_close(gradients, torch.autograd.grad(2 * reference(*inputs)[0].sum(), inputs))
    assert len(caught) == 1
    assert backend.calls.count("forward") == 2


@pytest.mark.parametrize("keywords", [{"backend": "mine"}, {"dropout_p": 0.5}])
def test_a_backward_kernel_that_nothing_may_replace_raises_its_own_error(keywords, stage):
    stage.add_backend("mine", {"backward": BUILD_ERROR})
    with pytest.raises(RuntimeError) as caught:
        attnhub.attention(*qkv(grad=True), **keywords).sum().backward()
    assert caught.value is BUILD_ERROR


def test_an_append_survives_a_kernel_that_fails(stage):
    stage.add_backend("mine", {"cache": BUILD_ERROR})
    (q, k, v), caches = qkv(seq=2), torch.zeros(2, 2, 9, 4, 32)
    with pytest.warns(attnhub.BackendFailureWarning, match="sdpa-chunked runs"):
        out = attnhub.kvcache_attention(q, *caches, cache_lengths=ints(0, 0), k_new=k, v_new=v)
    torch.testing.assert_close(out, reference(q, k, v, causal=True)[0])
    assert torch.equal(caches[:, :, :2], torch.stack([k, v]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: an illegal memory access"), KeyboardInterrupt()]
)
def test_an_error_that_is_no_fault_of_the_kernel_is_passed_on_and_forgotten(error, stage):
    stage.add_backend("mine", {"forward": error})
    with pytest.raises(type(error)):
        attnhub.attention(*qkv())
    assert attnhub.explain(*qkv()).forward == "mine"


def test_the_slow_path_warns_once_with_the_reasons(stage):
    stage.install({})
    stage.pretend_gpu("a100")
    with pytest.warns(attnhub.SlowPathWarning) as caught:
        for seq in 5, 5, 9:
            attnhub.attention(*qkv(seq=seq, dtype=torch.float64))
    (warning,) = caught
    assert "does not support float64" in str(warning.message)


@pytest.mark.parametrize("category", [attnhub.SlowPathWarning, attnhub.BackendFailureWarning])
def test_a_warning_points_at_the_caller(category, stage):
    stage.install({})
    stage.add_backend("mine", {"forward": BUILD_ERROR})
    stage.pretend_gpu("a100")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        attnhub.attention(*qkv(dtype=torch.float64, grad=True))
    assert [warning.filename for warning in caught if warning.category is category] == [__file__]


def test_the_slow_path_is_silent_when_forced_or_empty_or_on_the_cpu(stage):
    inputs = qkv(dtype=torch.float64)
    with warnings.catch_warnings(action="error"):
        attnhub.attention(*inputs, softcap=5.0)
        stage.pretend_gpu("a100")
        attnhub.explain(*inputs)
        attnhub.attention(*inputs, backend="chunked")
        attnhub.attention(*qkv(seq=0, dtype=torch.float64))
    with pytest.warns(attnhub.SlowPathWarning):
        attnhub.attention(*inputs)
