"""Packages that are missing, broken or not what they seem, and kernels that fail. All of them are stand-ins."""

import json
import sys
import warnings

import pytest
import torch

import attnhub
from attnhub.conformance.oracle import reference
from attnhub.registry.specs import registry
from tests.support.helpers import ints, meta_qkv, qkv, run_python

CPU = torch.device("cpu")
BUILD_ERROR = pytest.importorskip("triton").OutOfResources(300_000, 227_000, "shared memory")


FA2 = """
    def _flash_attn_forward(q, k, v, {window}, **keywords):
        {body}

    def _flash_attn_backward(**keywords):
        pass
"""


def fa2(
    window="window_size_left", body="return q, q.new_zeros(1, 2, 16).float(), None, None", extra="", version="2.8.3"
):
    interface = FA2.format(window=window, body=body) + f"\n    {extra}"
    return {"flash_attn/__init__.py": f"__version__ = {version!r}", "flash_attn/flash_attn_interface.py": interface}


def fa4(version):
    return {
        "flash_attn/__init__.py": "",
        "flash_attn/cute/interface.py": "def _flash_attn_bwd(q, k, v, dlse=None): pass",
        f"flash_attn_4-{version}.dist-info/METADATA": f"Name: flash-attn-4\nVersion: {version}",
    }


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
    status, install = attnhub.capabilities(CPU).backends[backend], registry().specs[backend].install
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


@pytest.mark.parametrize("version", ["4.0.0b19", "4.0.0b40", "4.0.0b42", "4.0.0b43.dev3+g1234567", "0.0.0"])
def test_an_old_fa4_is_unavailable_even_by_name(version, stage):
    stage.install(fa4(version))
    stage.pretend_gpu("h100")
    status = attnhub.capabilities(CPU).backends["fa4"]
    assert (status.available, status.version) == (False, version)
    assert "dq is wrong" in status.reason and "flash-attn-4>=4.0.0b43" in status.reason
    for grad in False, True:
        with pytest.raises(attnhub.UnsupportedError, match="known defect, dq is wrong"):
            attnhub.attention(*qkv(dim=72, dtype=torch.bfloat16, grad=grad), backend="fa4")


@pytest.mark.parametrize("version", ["4.0.0b43", "4.0.0b44.dev1+g1234567", "4.0.0"])
def test_a_current_fa4_serves_both_passes(version, stage):
    stage.install(fa4(version))
    stage.pretend_gpu("b200")
    decision = attnhub.explain(*meta_qkv(dim=72, grad=True), gpu=CPU)
    assert (decision.forward, decision.backward) == ("fa4", "fa4")


@pytest.mark.parametrize(("version", "serves"), [("2.8.3", True), ("2.8.3.post2", True), ("2.8.4", False)])
def test_an_fa2_that_waits_for_the_gpu_gets_no_paged_call(version, serves, stage):
    stage.install(fa2(version=version))
    stage.pretend_gpu("a100")
    q, k, v = meta_qkv(seq=1, keys=256)
    keywords = {"cache_lengths": ints(5, 5, device="meta"), "gpu": CPU}
    assert attnhub.explain(q, k, v, **keywords).forward == "fa2"
    paged = attnhub.explain(q, k, v, **keywords, page_table=ints(0, 1, device="meta")[:, None])
    assert (paged.forward == "fa2") == serves


FA3 = """
    import torch

    launches = []

    def _flash_attn_forward(q, k, v, softcap, window_size_left, page_table=None, **keywords):
        launches.append("forward")
        if {forward_fails}:
            raise RuntimeError("left out of this build")
        return torch.zeros_like(q), torch.zeros(q.shape[:-1]).mT.contiguous()

    def _flash_attn_backward(q, deterministic, **keywords):
        launches.append("backward")
        if {backward_fails}:
            raise RuntimeError("left out of this build")
"""


def fa3(forward_fails=False, backward_fails=False, **flags):
    files = {"flash_attn_interface.py": FA3.format(forward_fails=forward_fails, backward_fails=backward_fails)}
    return files | ({"flash_attn_config.py": f"CONFIG = {{'build_flags': {flags}}}"} if flags else {})


def test_a_partial_build_serves_only_what_it_has(stage):
    lacks = "q.dtype == torch.float16 or q.shape[-1] > 128 or softcap or page_table is not None"
    stage.install(fa3(lacks, backward_fails=True, FLASHATTENTION_DISABLE_SM8x=False))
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


@pytest.mark.parametrize("gpu", ["a100", "l4", "h100"])
@pytest.mark.parametrize(
    ("flags", "words"), [({"FLASHATTENTION_DISABLE_SM8x": True}, "was made without"), ({}, "no flash_attn_config")]
)
def test_fa3_launches_nothing_on_a_gpu_that_its_build_may_lack(flags, words, gpu, stage):
    stage.install(fa3(**flags))
    stage.pretend_gpu(gpu)
    status = attnhub.capabilities(CPU).backends["fa3"]
    assert status.available == bool(sys.modules["flash_attn_interface"].launches) == (gpu == "h100")
    assert gpu == "h100" or (words in status.reason and "sm_8x" in status.reason)


@pytest.mark.parametrize(
    ("build", "gpu", "is_deterministic"),
    [
        (fa3(), "h100", False),
        (fa3(backward_fails="deterministic and q.shape[-1] == 256"), "h100", True),
        (fa3(forward_fails="q.shape[-1] > 128"), "h100", False),
        (fa3(forward_fails="q.shape[-1] > 128", FLASHATTENTION_DISABLE_SM8x=False), "h100", True),
        (fa3(FLASHATTENTION_DISABLE_SM8x=False), "a100", False),
    ],
    ids=["ignores-the-flag", "checks-the-flag", "narrow-and-undated", "narrow-and-recent", "ampere"],
)
def test_fa3_is_deterministic_only_where_it_is_known_to_be(build, gpu, is_deterministic, stage):
    stage.install(build)
    stage.pretend_gpu(gpu)
    status = attnhub.capabilities(CPU).backends["fa3"]
    assert "deterministic" in status.forward.features
    assert ("deterministic" in status.backward.features) == is_deterministic


@pytest.mark.parametrize(
    ("flags", "by_default", "by_name"),
    [
        ({"FLASH_ATTENTION_DISABLE_HDIMDIFF192": False}, True, True),
        ({"FLASH_ATTENTION_DISABLE_HDIMDIFF192": True}, False, False),
        ({}, False, True),
    ],
)
def test_fa3_gets_unequal_dims_by_default_only_if_it_shows_their_kernels(flags, by_default, by_name, stage):
    stage.install(fa3(**flags))
    stage.pretend_gpu("h100")
    q, k, _ = meta_qkv(dim=192)
    for backend, serves in ("auto", by_default), ("fa3,auto", by_name):
        assert ("fa3" not in attnhub.explain(q, k, k[..., :128], gpu=CPU, backend=backend).rejected) == serves


TRAINABLE_DIMS = {(192, 128), (256, 256)}
WIDE_DIMS = {*TRAINABLE_DIMS, (136, 136), (160, 160), (192, 192), (248, 248), (192, 64), (256, 128), (128, 256)}


@pytest.mark.parametrize(
    ("gpu", "version", "forward"),
    [
        ("h100", 90800, set()),
        ("h100", 91002, WIDE_DIMS),
        ("h100", 92400, WIDE_DIMS),
        ("b200", 91002, set()),
        ("b200", 91100, {(192, 128)}),
        ("b200", 92200, {(192, 128)}),
        ("b200", 92300, WIDE_DIMS),
        ("a100", 92400, set()),
        ("sm_110", 92400, set()),
        ("rtx 5090", 92400, set()),
    ],
)
def test_the_head_dims_of_each_cudnn_release(gpu, version, forward, stage, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: version)
    stage.pretend_gpu(gpu)

    def serves(dim, dim_v, grad):
        (q, k, _), v = meta_qkv(dim=dim, grad=grad), meta_qkv(dim=dim_v)[2]
        return attnhub.explain(q, k, v, gpu=CPU, backend="sdpa-cudnn,chunked").forward == "sdpa-cudnn"

    narrow = {(128, 128), (64, 128)}
    for grad, expected in (False, forward), (True, forward & TRAINABLE_DIMS):
        assert {dims for dims in WIDE_DIMS | narrow if serves(*dims, grad)} == expected | narrow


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
    adapters = {spec.adapter.split(":")[0] for spec in registry().specs.values()}
    assert adapters & set(called) == {"attnhub.backends.adapters.sdpa_cpu", "attnhub.backends.chunked.backend"}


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
    with pytest.raises(type(BUILD_ERROR)) as caught:
        attnhub.attention(*qkv(grad=True), **keywords).sum().backward()
    assert caught.value is BUILD_ERROR


def test_an_append_survives_a_kernel_that_fails(stage):
    stage.add_backend("mine", {"cache": BUILD_ERROR})
    (q, k, v), caches = qkv(seq=2), torch.zeros(2, 2, 9, 4, 32)
    with pytest.warns(attnhub.BackendFailureWarning, match="sdpa-cpu runs"):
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
