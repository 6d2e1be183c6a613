"""Calls with functions: against the oracle, against FlexAttention, and as what they capture changes."""

from dataclasses import replace
from random import Random

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import attnhub
from attnhub.conformance.case import Case, Inputs
from attnhub.conformance.oracle import reference
from attnhub.conformance.verdict import check_call
from attnhub.functions.tracing import trace_score
from tests.support.helpers import DEVICE, ON_CPU, OURS, exhaustive_unless, finest_precision, meta_qkv, on, qkv
from tests.support.random_functions import on_grid, random_mask, random_score

pytestmark = pytest.mark.filterwarnings("error::attnhub.BackendFailureWarning")
GAIN = 1.0


def random_case(seed):
    draw = Random(seed)
    queries, keys, heads = draw.randint(1, 150), draw.randint(1, 200), draw.choice([1, 2])
    case = Case(queries=(queries,), keys=(keys,), heads=heads, kv_heads=1, dim=draw.choice([16, 24, 64]), seed=seed)
    features = {
        "causal": True, "window": (draw.randint(0, 90), 20), "key_range": True, "dropout_p": 0.2, "softcap": 5.0,
        "sinks": True, "alibi": "h", "bias": draw.choice(["hqk", "k"]), "return_lse": True, "dtype": torch.float32,
    }  # fmt: skip
    return replace(case, **{name: value for name, value in features.items() if draw.random() < 0.3})


def hopper_case(seed):
    """Longer and wider, for its larger tiles, and without what it leaves to the portable kernels."""
    case = random_case(seed)
    lengths = {"queries": (3 * case.queries[0],), "keys": (3 * case.keys[0],)}
    return replace(case, **lengths, dim=4 * case.dim, dropout_p=0.0, bias=None, dtype=torch.bfloat16)


SEEDS = [(seed, "sdpa-chunked") for seed in range(24)]
SEEDS += [exhaustive_unless(seed < 4 and name != "triton-rocm", seed, name) for name in OURS for seed in range(24)]


@pytest.mark.parametrize(("seed", "backend"), SEEDS)
def test_random_functions_and_features_agree_with_the_oracle(seed, backend):
    is_hopper = backend == "triton-hopper"
    case = hopper_case(seed) if is_hopper else random_case(seed)
    inputs, shape = Inputs(case, DEVICE), (1, case.heads, *case.queries, *case.keys)
    arguments = {"q": inputs.q, "k": inputs.k, "v": inputs.v, **inputs.keywords, "backend": backend}
    if seed % 3 != 1:
        function = random_mask(seed, shape, DEVICE)
        arguments["mask"] = attnhub.block_mask(function, shape, device=DEVICE)
        arguments["dense_mask"] = on_grid(function, shape, DEVICE)
    if seed % 3 != 2:
        arguments["table"], arguments["make_score_mod"] = random_score(seed, shape, DEVICE)
        arguments["captured"] = ("table",)
    wanted = "q", "k", "v", "bias", "sinks", *(() if is_hopper else ("table",))
    check_call(arguments, wanted, lambda like: inputs.random(*like.shape, dtype=like.dtype))


@on("block_mask", "score_mod", dtype="float32")
@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")
@pytest.mark.parametrize("seed", range(3))
def test_flex_attention_means_what_pytorchs_does(seed, backend):
    torch.manual_seed(seed)
    shape = 2, 2, 40, 90
    q, k, v = (x.transpose(1, 2) for x in qkv(2, 40, 2, 16, keys=90, kv_heads=1, device=DEVICE))
    k, v = (k[:1], v[:1]) if seed == 1 else (k, v)
    function, (table, make_score_mod) = random_mask(seed, shape, DEVICE), random_score(seed, shape, DEVICE)
    blocks, keywords = flex.create_block_mask(function, *shape, DEVICE), {"scale": 0.3, "enable_gqa": True}
    expected = flex.flex_attention(q, k, v, make_score_mod(table), blocks, **keywords, return_lse=True)
    blocks = attnhub.block_mask(function, shape, device=DEVICE) if seed == 2 else blocks
    with attnhub.use_backend(backend):
        found = attnhub.flex_attention(q, k, v, make_score_mod(table), blocks, **keywords, return_lse=True)
    torch.testing.assert_close(found, tuple(expected), rtol=1e-4, atol=1e-5)


def test_flex_attention_wants_enable_gqa():
    with pytest.raises(ValueError, match="enable_gqa=True"):
        attnhub.flex_attention(*(x.transpose(1, 2) for x in qkv(kv_heads=2)))


@on("score_mod", dtype="float32")
def test_nothing_that_a_function_reads_goes_stale(backend, monkeypatch):
    q, k, v = qkv(1, 20, 1, 16, device=DEVICE)
    table, state = torch.randn(20, device=DEVICE), {"period": 3, "negates": False}

    def score_mod(score, b, h, i, j):
        return GAIN * (-score if state["negates"] else score) + table[j] * (i % state["period"])

    def assert_is_fresh():
        found = attnhub.attention(q, k, v, score_mod=score_mod, backend=backend)
        torch.testing.assert_close(found, reference(q, k, v, score_mod=score_mod)[0])

    assert_is_fresh()
    for change in table.neg_, lambda: state.update(period=5), lambda: state.update(negates=True):
        change()
        assert_is_fresh()
    monkeypatch.setitem(globals(), "GAIN", 0.5)
    assert_is_fresh()
    table = torch.randn(60, device=DEVICE)[::2]
    assert_is_fresh()


def test_a_new_closure_of_the_same_code_is_the_same_program():
    def closure(size, gain):
        table = torch.randn(size)
        return trace_score(lambda score, b, h, i, j: gain * score + table[(i - j) % size], table).text

    assert closure(1, 1.0) == closure(16, 0.0) == closure(33, -2.5)


@on("score_mod", backward=True, dtype="float32")
def test_an_index_outside_a_tensor_reads_nothing(backend):
    q, k, v = qkv(1, 20, 1, 16, device=DEVICE)
    memory = torch.ones(60, device=DEVICE, requires_grad=True)
    floats, integers = memory[20:40], memory.detach().int()[20:40]

    def attend(score_mod):
        return attnhub.attention(q, k, v, score_mod=score_mod, backend=backend)

    torch.testing.assert_close(attend(lambda s, b, h, i, j: s + j * integers[j + 20] * integers[-21 - j]), attend(None))
    out = attend(lambda s, b, h, i, j: s + floats[i + j // 10])[0]
    assert out[:19].isfinite().all() and out[19].isnan().all()
    out.sum().backward()
    assert not memory.grad[:20].any() and not memory.grad[40:].any()


@on("score_mod_grad", backward=True)
def test_a_captured_tensor_alone_may_need_a_gradient(backend):
    q, k, v = qkv(1, 20, 2, 16, device=DEVICE)
    gain, unused = (torch.nn.Parameter(torch.tensor(1.5, device=DEVICE)) for _ in range(2))

    def score_mod(score, b, h, i, j):
        return gain * score + gain * j / 20 + (unused * i).detach()

    [truth] = torch.autograd.grad(reference(q, k, v, score_mod=score_mod)[0].square().sum(), gain)
    attnhub.attention(q, k, v, score_mod=score_mod, backend=backend).square().sum().backward()
    torch.testing.assert_close(gain.grad, truth, rtol=1e-4, atol=0)
    assert unused.grad == 0


def test_on_hopper_only_a_lookup_for_each_score_leaves_its_own_kernels():
    mask, table = attnhub.block_mask(lambda b, h, i, j: j <= i, (1, 1, 4096, 4096), device="meta"), torch.empty(4096)
    table, operands = table.to("meta"), meta_qkv(seq=4096, dtype=torch.half, grad=True)
    calls = [{"mask": mask}] + [
        {"score_mod": function}
        for function in (lambda s, b, h, i, j: s * table[i] + table[j], lambda s, b, h, i, j: s + table[i - j])
    ]
    decisions = [attnhub.explain(*operands, **keywords, gpu="h100") for keywords in calls]
    assert [each.forward for each in decisions] == ["triton-hopper", "triton-hopper", "triton-cuda"]
    assert {each.backward for each in decisions} == {"triton-hopper"}


@pytest.mark.parametrize("gpu", ["a100", "rtx 4090", "b200", "t4", "mi300x", "gfx1100"])
def test_auto_takes_the_portable_kernels(gpu):
    mask = attnhub.block_mask(lambda b, h, i, j: j <= i, (1, 1, 4096, 4096), device="meta")
    for keywords in {"mask": mask}, {"score_mod": lambda score, b, h, i, j: score * 2}:
        decision = attnhub.explain(*meta_qkv(seq=4096, dtype=torch.half, grad=True), **keywords, gpu=gpu)
        assert {decision.forward, decision.backward} in ({"triton-cuda"}, {"triton-rocm"})
        assert list(decision.outranked) == ["sdpa-chunked"]


def test_a_deterministic_gradient_of_a_captured_tensor_takes_no_atomics():
    table = torch.empty(9, device="meta", requires_grad=True)
    keywords = {"score_mod": lambda score, b, h, i, j: score + table[j % 9], "deterministic": True, "gpu": "h100"}
    assert attnhub.explain(*meta_qkv(), **keywords).backward == "sdpa-chunked"
    with pytest.raises(attnhub.UnsupportedError, match="atomics"):
        attnhub.explain(*meta_qkv(), **keywords, backend="triton")


@on("block_mask", backward=True)
def test_empty_blocks_are_never_read(backend):
    if backend == "sdpa-chunked" and not ON_CPU:
        pytest.skip("on a GPU it would have to wait for the summary")
    dtype, tolerance = finest_precision(backend)
    q, k, v = qkv(1, 64, 1, 16, keys=384, device=DEVICE, dtype=dtype)
    mask = attnhub.block_mask(lambda b, h, i, j: (j < 100) | (j > 300), (1, 1, 64, 384), device=DEVICE)
    expected = reference(q.float(), k.float(), v.float(), mask=mask.to_dense())[0].to(dtype)
    unpoisoned = attnhub.attention(q, k, v, mask=mask, backend=backend)
    k[:, 128:256] = v[:, 128:256] = torch.nan
    out = attnhub.attention(*(x.requires_grad_() for x in (q, k, v)), mask=mask, backend=backend)
    torch.testing.assert_close(out, expected, **tolerance)
    assert torch.equal(out, unpoisoned)
    assert all(x.isfinite().all() for x in torch.autograd.grad(out.sum(), (q, k, v)))
