"""Choosing a backend, and asking what was or would be chosen."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest
import torch
from torch.nn.attention import SDPBackend
from torch.utils.checkpoint import checkpoint

import attnhub
from attnhub.conformance.oracle import reference
from attnhub.registry.specs import registry
from attnhub.routing.choice import parse
from tests.support.helpers import ints, meta_qkv, qkv


def on_a100(backend=None, grad=False, **keywords):
    return attnhub.explain(*meta_qkv(grad=grad), gpu="a100", backend=backend, **keywords)


def runs_on(**keywords):
    with attnhub.record() as decisions:
        attnhub.attention(*qkv(), **keywords)
    return decisions[0].forward


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


SINKS = {"sinks": torch.empty(8, device="meta")}


@pytest.mark.parametrize(
    ("text", "keywords", "expected", "basis"),
    [
        (None, {}, "fa2", "default"),
        ("", {}, "fa2", "default"),
        (" Auto ", {}, "fa2", "default"),
        ("fa3", {}, "fa3", "forced"),
        ("  FA3\n", {}, "fa3", "forced"),
        ("triton", {}, "triton-cuda", "forced"),
        ("sdpa", {}, "sdpa-flash", "forced"),
        ("sdpa", SINKS, "sdpa-chunked", "forced"),
        ("fa3, triton", {}, "fa3", "forced"),
        ("triton,fa3", {}, "triton-cuda", "forced"),
        ("fa3,triton", SINKS, "triton-cuda", "forced"),
        ("fa3,auto,", {}, "fa3", "forced"),
        ("fa3,auto", SINKS, "triton-cuda", "default"),
        ("-fa2", {}, "fa3", "default"),
        ("- FA2, -fa3", {}, "sdpa-flash", "default"),
        ("-sdpa-flash,sdpa", {}, "sdpa-efficient", "forced"),
        ("sdpa,-sdpa-flash,-efficient", {}, "sdpa-cudnn", "forced"),
    ],
)
@pytest.mark.parametrize("way", ["argument", "use_backend", "variable"])
def test_the_text(way, text, keywords, expected, basis, monkeypatch):
    if way == "variable" and text is not None:
        monkeypatch.setenv("ATTNHUB_BACKEND", text)
    with attnhub.use_backend(text if way == "use_backend" else None):
        decision = on_a100(text if way == "argument" else None, **keywords)
    assert (decision.forward, decision.backward, decision.basis) == (expected, None, basis)


def test_a_name_for_several_backends_passes_over_one_that_auto_would():
    q, k = meta_qkv(2, 48, 8, 128)[0], meta_qkv(2, 30_000, 8, 128)[0]
    decision = attnhub.explain(q, k, k, gpu="h100", backend="triton")
    assert decision.forward == "triton-cuda"
    assert "does not split the keys" in decision.rejected["triton-hopper"][0]
    for text in "triton-hopper", "triton,-triton-cuda":
        assert attnhub.explain(q, k, k, gpu="h100", backend=text).forward == "triton-hopper"


def test_a_forced_choice_never_falls_back_and_gives_each_reason():
    with pytest.raises(attnhub.UnsupportedError) as caught:
        on_a100("fa3,cudnn,hopper", **SINKS)
    assert str(caught.value).splitlines()[1:] == [
        "  fa3: does not support sinks",
        "  sdpa-cudnn: does not support sinks",
        "  triton-hopper: runs on sm_90; not on A100 (sm_80)",
    ]


@pytest.mark.parametrize("text", ["fa3,-fa3", "-auto"])
def test_leaving_everything_out_says_so(text):
    with pytest.raises(attnhub.UnsupportedError, match="every backend is left out"):
        on_a100(text)


def test_an_entry_must_serve_both_passes():
    assert on_a100("fa4,fa3").forward == "fa4"
    decision = on_a100("fa4,fa3", grad=True)
    assert (decision.forward, decision.backward) == ("fa3", "fa3")
    with pytest.raises(attnhub.UnsupportedError, match="fa4: backward: its backward pass needs sm_90"):
        on_a100("fa4", grad=True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("tritn", "unknown backend 'tritn'.*Did you mean .*'triton"),
        ("fa3,-sdpa-cudn", "unknown backend 'sdpa-cudn' in 'fa3,-sdpa-cudn'.*Did you mean 'sdpa-cudnn'"),
        ("fa", "unknown backend 'fa'"),
        ("-", "unknown backend"),
        ("auto,zzz", "unknown backend 'zzz'.*The backends are: fa2, "),
    ],
)
def test_an_unknown_name(text, words, monkeypatch):
    with pytest.raises(ValueError, match=words):
        runs_on(backend=text)
    with pytest.raises(ValueError, match=words):
        attnhub.use_backend(text)
    monkeypatch.setenv("ATTNHUB_BACKEND", text)
    with pytest.raises(ValueError, match="ATTNHUB_BACKEND"):
        runs_on()


@pytest.mark.parametrize(
    ("alias", "name"),
    [
        ("flash_attention_2", "fa2"),
        ("FLASH_ATTN", "fa2"),
        ("Flash Attention 2", "fa2"),
        ("cuda-fa2", "fa2"),
        ("fa3-hopper", "fa3"),
        ("cudnn", "sdpa-cudnn"),
        ("SDPA_EFFICIENT", "sdpa-efficient"),
        ("chunked", "sdpa-chunked"),
    ],
)
def test_other_spellings(alias, name):
    assert on_a100(alias).forward == name


def test_every_alias_means_its_own_backend():
    for spec in registry().specs.values():
        for alias in spec.aliases:
            assert parse(alias) == parse(spec.name), alias


def test_precedence(stage, monkeypatch):
    stage.add_backend("mine", outranks=())
    assert runs_on() == "sdpa-cpu"
    monkeypatch.setenv("ATTNHUB_BACKEND", "chunked")
    assert runs_on() == "sdpa-chunked"
    with attnhub.use_backend("mine"):
        assert runs_on() == "mine"
        assert runs_on(backend="auto") == runs_on(backend="") == "sdpa-cpu"
        with attnhub.use_backend("auto"):
            assert runs_on() == "sdpa-cpu"
        with attnhub.use_backend(None):
            assert runs_on() == "mine"
        assert runs_on() == "mine"
    assert runs_on() == "sdpa-chunked"


def test_use_backend_ends_with_an_exception_and_can_be_entered_again():
    choice = attnhub.use_backend("chunked")
    with pytest.raises(KeyError), choice, choice:
        raise KeyError
    assert runs_on() == "sdpa-cpu"
    with choice:
        assert runs_on() == "sdpa-chunked"


def test_use_backend_and_record_belong_to_their_thread():
    with attnhub.use_backend("chunked"), attnhub.record() as decisions:
        assert on_another_thread(runs_on) == "sdpa-cpu"
    assert not decisions


def test_the_backward_pass_keeps_the_choice_of_its_call(stage):
    mine = stage.add_backend("mine", outranks=())
    with attnhub.use_backend("mine"):
        out = attnhub.attention(*qkv(grad=True))
    with attnhub.use_backend("fa3"):
        out.sum().backward()
    assert mine.calls == ["probe", "forward", "backward"]


def test_the_passes_may_run_on_different_backends(stage):
    mine = stage.add_backend("mine", backward=False)
    inputs = qkv(grad=True)
    with attnhub.record() as decisions:
        out = attnhub.attention(*inputs, causal=True)
    assert (decisions[0].forward, decisions[0].backward) == ("mine", "sdpa-cpu")
    assert decisions[0].rejected["mine"] == ["backward: has no backward pass"]
    expected = reference(*inputs, causal=True)[0]
    torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), inputs) for x in (out, expected)))
    assert mine.calls == ["probe", "forward"]


def test_record_lists_the_calls_that_ran_in_order():
    q, k, v = qkv(grad=True)
    with attnhub.record() as outer:
        attnhub.attention(q, k, v).sum().backward()
        attnhub.explain(q, k, v)
        with pytest.raises(attnhub.UnsupportedError):
            attnhub.attention(q, k, v, backend="fa3")
        with attnhub.record() as inner, torch.no_grad():
            attnhub.varlen_attention(q[0], k[0], v[0], ints(0, 24), ints(0, 24), 24, 24)
            attnhub.kvcache_attention(q, k, v, cache_lengths=24, backend="chunked")
    attnhub.attention(q, k, v)
    assert [(d.forward, d.backward, d.basis) for d in outer] == [
        ("sdpa-cpu", "sdpa-cpu", "default"),
        ("sdpa-cpu", None, "default"),
        ("sdpa-chunked", None, "forced"),
    ]
    assert inner == outer[1:]


def test_record_sees_a_recomputation_on_another_thread():
    with attnhub.record() as decisions:
        out = checkpoint(attnhub.attention, *qkv(grad=True), use_reentrant=False)
        on_another_thread(out.sum().backward)
    assert len(decisions) == 2


def test_a_decision_reads_well():
    decision = on_a100("-fa3", grad=True, softcap=30.0, dropout_p=0.25)
    assert isinstance(decision, attnhub.Decision)
    assert decision.forward not in decision.rejected
    assert decision.outranked == ["sdpa-chunked"]
    lines = str(decision).splitlines()
    assert lines[:4] == [
        "dense bfloat16 B2 Sq1024 Sk1024 H8/8 D64 on A100 (sm_80)",
        "forward: triton-cuda, backward: triton-cuda (default)",
        "outranked, best first: sdpa-chunked",
        "rejected:",
    ]
    assert "  fa3: left out by '-fa3'" in lines
    assert "  sage, sdpa-cudnn, sdpa-efficient, sdpa-flash, xformers: does not support softcap=30.0" in lines
    assert repr(decision) == "Decision(forward='triton-cuda', backward='triton-cuda', basis='default')"


def test_a_decision_on_a_cpu_is_short():
    heading, *lines = str(attnhub.explain(*meta_qkv(), softcap=5.0, gpu="cpu")).splitlines()
    assert heading.endswith(" on CPU")
    assert lines[:-1] == ["forward: sdpa-chunked (default)", "rejected:", "  sdpa-cpu: does not support softcap=5.0"]
    assert lines[-1].startswith("  fa2, fa2-rocm, fa3, ") and lines[-1].endswith(", xformers: for other hardware")


@pytest.mark.parametrize("gpu", ["cpu", "t4", "a100", "h100", "mi300x"])
@pytest.mark.parametrize("keywords", [{}, {"softcap": 5.0, "window": (9, 0), "deterministic": True}, SINKS])
@pytest.mark.parametrize("dim", [64, 512])
def test_a_decision_names_every_backend_and_no_reason_twice(gpu, keywords, dim):
    decision = attnhub.explain(*meta_qkv(dim=dim, grad=True), gpu=gpu, **keywords)
    assert set(re.findall(r"[\w-]+", str(decision))) >= registry().specs.keys()
    lines = str(decision).partition("rejected:\n")[2].splitlines()
    reasons = [reason for line in lines for reason in line.split(": ", 1)[1].split("; ")]
    assert len(set(reasons)) == len(reasons) > 0


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("math", "plain PyTorch is 'sdpa-chunked'"),
        ("eager", "plain PyTorch is 'sdpa-chunked'"),
        ("paged|eager", "plain PyTorch is 'sdpa-chunked'"),
        ("_native_math", "plain PyTorch is 'sdpa-chunked'"),
        ("SDPBackend.MATH", "plain PyTorch is 'sdpa-chunked'"),
        ("FLASH_ATTENTION", "flash kernel is 'sdpa-flash', and flash-attn's is 'fa2'"),
        ("SDPBackend.CUDNN_ATTENTION", "is 'sdpa-cudnn'"),
        ("TORCH_SDPA", "own kernels are 'sdpa'"),
        ("kernels-community/flash-attn3", "is 'fa3'"),
        ("kernels-community/flash-attn", "is 'fa2'"),
        ("flex_attention", "does not run FlexAttention"),
        ("flashinfer", "has no such backend"),
        ("_sage_qk_int8_pv_fp8_cuda", "is 'sage'"),
        ("atuo", "Did you mean 'auto'"),
    ],
)
def test_another_librarys_name_leads_to_ours(text, hint):
    with pytest.raises(ValueError, match=hint):
        runs_on(backend=text)


def test_pytorchs_enum_leads_to_our_name():
    with pytest.raises(TypeError, match=r"must be a string .* plain PyTorch is 'sdpa-chunked'"):
        attnhub.use_backend(SDPBackend.MATH)


def test_the_backward_pass_is_chosen_only_where_a_gradient_is_needed():
    assert on_a100(bias=torch.empty(1, 1, 1, 1024, device="meta", requires_grad=True)).backward == "triton-cuda"
    with torch.no_grad():
        assert on_a100(grad=True).backward is None


def test_only_a_differentiable_lse_restricts_the_backward_pass():
    assert on_a100(grad=True, return_lse="detached").backward == "fa2"
    decision = on_a100(grad=True, return_lse=True)
    assert (decision.forward, decision.backward) == ("fa2", "triton-cuda")
    assert "gradient through the LSE" in decision.rejected["fa2"][0]


def test_deterministic_follows_torch_unless_given_and_never_changes_it():
    torch.use_deterministic_algorithms(True)
    try:
        assert "sdpa-cudnn" in on_a100(grad=True).rejected
        assert "sdpa-cudnn" not in on_a100(grad=True, deterministic=False).rejected
    finally:
        torch.use_deterministic_algorithms(False)
    assert "sdpa-cudnn" not in on_a100(grad=True).rejected
    attnhub.attention(*qkv(grad=True), deterministic=True).sum().backward()
    assert not torch.are_deterministic_algorithms_enabled()


def test_explain_takes_each_call_and_runs_nothing(stage):
    mine = stage.add_backend("mine", calls=("packed", "cache"))
    (q, k, v), offsets = qkv(), ints(0, 24)
    caches, state = (torch.zeros_like(k), torch.zeros_like(v)), torch.get_rng_state()
    packing = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": 24, "max_seqlen_k": 24}
    assert attnhub.explain(q, k, v).forward == "sdpa-cpu"
    assert attnhub.explain(q[0], k[0], v[0], **packing, dropout_p=0.5).forward == "mine"
    assert attnhub.explain(q, *caches, cache_lengths=0, k_new=k, v_new=v).forward == "mine"
    assert mine.calls == ["probe"]
    assert not caches[0].any()
    assert torch.equal(torch.get_rng_state(), state)


def test_explain_names_a_keyword_that_the_call_does_not_take():
    with pytest.raises(TypeError, match=r"attention\(\) got an unexpected keyword argument 'is_causal'"):
        on_a100(is_causal=True)
    with pytest.raises(TypeError, match=r"varlen_attention\(\) missing .*'cu_seqlens_k'"):
        on_a100(cu_seqlens_q=ints(0, 3))


def test_capabilities_of_a_named_gpu_count_everything_as_installed():
    found = attnhub.capabilities("a100")
    assert isinstance(found, pydantic.BaseModel)
    assert type(found).model_validate(json.loads(found.model_dump_json())) == found
    assert found.backends.keys() == registry().specs.keys()
    fa2, fa4, hopper = (found.backends[name] for name in ("fa2", "fa4", "triton-hopper"))
    assert (fa2.available, fa2.reason, fa2.evidence) == (True, None, "declared")
    assert "paged" in fa2.forward.features and "paged" not in fa2.backward.features
    assert (fa4.forward.head_dim.max, fa4.backward) == (128, None)
    assert (hopper.available, hopper.forward) == (False, None)
    assert "not on A100" in hopper.reason
    assert found.backends["triton-cuda"].evidence == "compiled"
    assert attnhub.capabilities("h100").backends["triton-cuda"].evidence == "run"


def test_capabilities_print_as_a_table():
    lines = str(attnhub.capabilities("a100")).splitlines()
    cells = {line.split()[0]: dict(zip(lines[2].split(), line.split()[1:], strict=False)) for line in lines[3:] if line}
    assert lines[0] == "A100 (sm_80)"
    assert [cells["sinks"][name] for name in ("fa2", "fa4", "triton-cuda")] == ["-", "fwd", "yes"]
    assert any(line.startswith("  triton-hopper: runs on sm_90") for line in lines)


def test_capabilities_of_this_machine(device):
    assert attnhub.capabilities() == attnhub.capabilities(device)
    found = attnhub.capabilities(torch.device("cpu")).backends
    assert (found["sdpa-cpu"].available, found["sdpa-cpu"].version) == (True, torch.__version__)
    assert not found["fa2"].available


@pytest.mark.parametrize(
    ("gpu", "error", "words"),
    [
        ("h1000", ValueError, "unknown GPU 'h1000'. Did you mean 'h100'"),
        ("", ValueError, "unknown GPU ''"),
        (" CUDA:63", ValueError, "gpu is cuda:63, but this machine has"),
        (63, ValueError, "gpu is cuda:63, but this machine has"),
        (-1, TypeError, "gpu must be None, .* but is -1"),
        (True, TypeError, "gpu must be None"),
    ],
)
def test_a_bad_gpu(gpu, error, words):
    with pytest.raises(error, match=words):
        attnhub.capabilities(gpu)
