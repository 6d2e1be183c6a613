"""Bad offsets, length bounds and page numbers that the host never sees: NaN where they matter, and a warning later."""

import contextlib
import math
import random
import warnings

import pytest
import torch

import attnhub
from attnhub.api.explain import checked_call
from attnhub.backends.guards import backend as guards
from attnhub.backends.guards import kernels, plain
from attnhub.backends.guards.batch import Side
from attnhub.call import faults
from attnhub.conformance.oracle import reference
from attnhub.registry.specs import registry
from attnhub.runtime import plan, plan_cache
from tests.support.helpers import DEVICE, ON_CPU, ints, offsets, on, operands, randn, run_python
from tests.support.holding import in_both_passes, unless_it_declares_a_refusal

pytestmark = pytest.mark.filterwarnings("error::attnhub.BackendFailureWarning", "error::attnhub.BadIndicesWarning")


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """Under the interpreter the kernels are slow, so `test_the_kernels_agree_*` stand for them."""
    torch.manual_seed(0)
    if ON_CPU:
        monkeypatch.setattr(plan, "_VALUE_CHECKS", {})
        monkeypatch.setattr(guards, "device_checks", lambda device: plain)
    plan_cache.clear()
    yield
    plan_cache.clear()
    reported()


def reported():
    """What the next call would warn of."""
    if not ON_CPU:
        torch.cuda.synchronize()
    with warnings.catch_warnings(record=True, action="always") as caught:
        faults.warn_of_faults()
    return " ".join(str(warning.message) for warning in caught)


@contextlib.contextmanager
def reporting(words):
    yield
    assert words in reported()


def assert_close(got, truth):
    torch.testing.assert_close(got.double(), truth, rtol=0, atol=2**-6 * max(1, truth.abs().max().item()))


def results_of(run, inputs, grad, d_out):
    leaves = [x.detach().requires_grad_(grad) for x in inputs]
    out, lse = run(*leaves)
    if not ON_CPU:
        torch.cuda.synchronize()
    gradients = torch.autograd.grad(out, leaves, d_out.to(out.dtype)) if grad else ()
    return [out.detach(), lse.detach().T, *gradients]


def check_packed(backend, given, bounds, right, nan, words, **keywords):
    """`right` and `nan` are spans of tokens, on both sides."""
    inputs, d_out = [x[0] for x in operands(1, 300)], randn(300, 2, 64)
    keywords |= {"causal": True, "return_lse": "detached"}

    def check(grad):
        def attend(*qkv):
            return attnhub.varlen_attention(*qkv, *given, *bounds, **keywords, backend=backend)

        with reporting(words):
            got = results_of(attend, inputs, grad, d_out)
        for start, end in right:
            alone = [x[start:end].double() for x in inputs]
            own = {"cu_seqlens_q": offsets([end - start]), "cu_seqlens_k": offsets([end - start])}
            truth = results_of(lambda *qkv, own=own: reference(*qkv, **own, **keywords), alone, grad, d_out[start:end])
            for x, wanted in zip(got, truth, strict=True):
                assert_close(x[start:end], wanted)
        assert all(x[start:end].isnan().all() for x in got for start, end in nan)

    in_both_passes(check, backend)


@on("causal", call="packed")
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("bounds", "words"), [((199, 200), "max_seqlen_q"), ((200, 70), "max_seqlen_k")])
def test_a_sequence_longer_than_its_bound(bounds, words, deterministic, backend):
    tolerates = registry().specs[backend.split(",")[0]].tolerates
    is_confined = ("long_deterministic_sequences" if deterministic else "long_sequences") in tolerates
    right = [(0, 20), (290, 300)] if words == "max_seqlen_q" else [(0, 20)]
    right = [(0, 20), (220, 290), (290, 300)] if is_confined else right
    given = [offsets([20, 200, 70, 10])] * 2
    check_packed(backend, given, bounds, right, [(20, 220)], words, deterministic=deterministic)


@on("causal", call="packed")
@pytest.mark.parametrize(
    ("given", "right", "nan"),
    [
        ((0, 20, 90, 50, 120, 150), [(0, 20), (120, 150)], [(20, 120)]),
        ((0, 20, 90, 301), [(0, 20), (20, 90)], [(90, 300)]),
        ((0, 20, 2**31 - 1, 2**31 - 1), [(0, 20)], [(20, 300)]),
        ((-(2**31), 20, 90), [(20, 90)], [(0, 20)]),
        ((90, 20), [], [(0, 300)]),
    ],
    ids=["falling", "past the end", "far past the end", "negative", "reversed"],
)
def test_bad_offsets(given, right, nan, backend):
    check_packed(backend, [ints(*given, device=DEVICE)] * 2, (300, 300), right, nan, "cu_seqlens_q")


@on(call="packed")
def test_bad_offsets_of_the_keys_spoil_their_queries(backend):
    q, k, v = (x[0] for x in operands(1, 30, 40))
    with reporting("cu_seqlens_k"):
        out = attnhub.varlen_attention(
            q, k, v, ints(0, 10, 30, device=DEVICE), ints(0, 25, 41, device=DEVICE), 40, 40, backend=backend
        )
    assert_close(out[:10], reference(q[None, :10].double(), k[None, :25].double(), v[None, :25].double())[0][0])
    assert out[10:].isnan().all()


def test_a_bound_of_zero_is_no_empty_call():
    q, given = randn(8, 2, 64), offsets([8])
    with reporting("max_seqlen_q"):
        assert attnhub.varlen_attention(q, q, q, given, given, 0, 0).isnan().all()


@on("sinks_grad", call="packed", backward=True)
def test_a_bad_sequence_spoils_the_gradient_of_the_sinks(backend):
    q, sinks, given = randn(8, 2, 64), torch.zeros(2, device=DEVICE, requires_grad=True), ints(0, 8, 12, device=DEVICE)
    with reporting("cu_seqlens_q"), warnings.catch_warnings(action="ignore"):
        attnhub.varlen_attention(q, q, q, given, given, 8, 8, sinks=sinks, backend=backend).sum().backward()
    assert sinks.grad.isnan().all()


def check_cache(backend, bad, words, lengths, table=None, new=0, packed=False, **keywords):
    """The sequences in `bad` must get NaN and write nothing. The others must be right."""
    store, (q, k_new, v_new) = randn(2, 8, 256, 2, 64), operands(3, max(new, 1))
    caches = store[:, 1:4] if table is None else store[:, 1:7]  # with neighbours on both sides
    keywords |= {"finite_cache": True, "return_lse": True, "page_table": table and ints(*table, device=DEVICE)}
    if packed:
        keywords |= {"cu_seqlens_q": offsets([q.shape[1]] * 3)}
        q, k_new, v_new = (x.flatten(0, 1) for x in (q, k_new, v_new))
    idle = ints(*[-1 if at in bad else length for at, length in enumerate(lengths)], device=DEVICE)
    expected = store.double()
    tokens = {"k_new": k_new, "v_new": v_new} if new else {}
    exact = {name: x.double() for name, x in tokens.items()}
    truth = reference(q.double(), *expected[:, 1 : 1 + caches.shape[1]], cache_lengths=idle, **exact, **keywords)[0]
    with unless_it_declares_a_refusal(backend), reporting(words):
        out, lse = attnhub.kvcache_attention(
            q, *caches, cache_lengths=ints(*lengths, device=DEVICE), **tokens, **keywords, backend=backend
        )
    assert torch.equal(store.double(), expected)
    for at, (rows, rows_lse) in enumerate(zip(out.chunk(3), lse.chunk(3, int(packed)), strict=True)):
        if at in bad:
            assert rows.isnan().all() and rows_lse.isnan().all()
        else:
            assert_close(rows, truth.chunk(3)[at])


PACKED = pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed"])


@on("append", call="cache")
@PACKED
@pytest.mark.parametrize("table", [None, [[0], [1], [2]]], ids=["dense", "paged"])
@pytest.mark.parametrize("too_long", [255, 256, 2**31 - 1])
def test_an_append_to_a_full_cache_writes_nothing(too_long, table, packed, backend):
    check_cache(backend, {0}, "cache_lengths", [too_long, 254, 9], table, new=2, packed=packed)


@on("paged", call="cache")
@PACKED
@pytest.mark.parametrize("new", [0, 2])
@pytest.mark.parametrize("page", [-1, 6, 2**31 - 1])
@pytest.mark.parametrize("entry", [0, 1])
def test_a_bad_page_number(entry, page, new, packed, backend):
    table = [[0, -1], [1, 2], [3, 4]]
    table[1][entry] = page
    check_cache(backend, {1}, "page_table", [9, 300, 400], table, new, packed)


@on("paged", "append", call="cache")
@PACKED
def test_two_writers_of_one_slot(packed, backend):
    check_cache(backend, {0, 2}, "same slot", [5, 7, 6], [[1], [0], [1]], new=2, packed=packed)


@on("paged", "append", call="cache")
def test_sequences_may_append_to_one_page_at_different_slots(backend):
    check_cache(backend, set(), "", [3, 7, 5], [[1], [0], [1]], new=2)
    assert not reported()


@on("packed_queries", "append", call="cache")
def test_bad_offsets_of_packed_queries_append_nothing(backend):
    store, (q, k_new, v_new) = randn(2, 2, 64, 2, 64), (x[0] for x in operands(1, 9))
    expected = store.clone()
    expected[0, 0, 3:5], expected[1, 0, 3:5] = k_new[:2], v_new[:2]
    with reporting("max_seqlen_q"):
        out = attnhub.kvcache_attention(
            q, *store, cache_lengths=ints(3, 3, device=DEVICE), k_new=k_new, v_new=v_new,
            cu_seqlens_q=offsets([2, 7]), max_seqlen_q=6, finite_cache=True, backend=backend,
        )  # fmt: skip
    assert out[:2].isfinite().all() and out[2:].isnan().all()
    assert torch.equal(store, expected)


def test_any_later_call_warns_once():
    q, given = randn(8, 2, 64), ints(0, 9, device=DEVICE)
    attnhub.varlen_attention(q, q, q, given, given, 9, 9).tolist()
    with pytest.warns(attnhub.BadIndicesWarning, match="cu_seqlens_q fell, or lay outside") as caught:
        attnhub.attention(*operands())
    assert [warning.filename for warning in caught if warning.category is attnhub.BadIndicesWarning] == [__file__]
    attnhub.attention(*operands())


@pytest.mark.gpu
def test_the_last_call_of_a_program_warns_at_its_exit():
    script = """
import torch, attnhub
q, given = torch.randn(8, 2, 64, device="cuda").half(), torch.tensor([0, 8], device="cuda")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # so the flags are made during a capture
    out = attnhub.varlen_attention(q, q, q, given, given, 7, 7, backend="sdpa-flash")
graph.replay()
print(out.isnan().all().item())
"""
    done = run_python("-c", script)
    assert done.stdout.strip() == "True" and "BadIndicesWarning: in an earlier attnhub call, max_seq" in done.stderr


@pytest.mark.gpu
@on(call="packed")
@pytest.mark.parametrize("checks", [kernels, plain], ids=["kernels", "plain"])
def test_a_cuda_graph_checks_each_replay(checks, backend, monkeypatch):
    monkeypatch.setattr(guards, "device_checks", lambda device: checks)
    q, given = randn(40, 2, 64), ints(0, 10, 30, device=DEVICE)
    expected = attnhub.varlen_attention(q, q, q, given, given, 20, 20, backend=backend)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attnhub.varlen_attention(q, q, q, given, given, 20, 20, backend=backend)
    with reporting("max_seqlen_q"):
        given[2] = 31
        graph.replay()
        assert torch.equal(out[:10], expected[:10]) and out[10:31].isnan().all()
        given[2] = 30
        graph.replay()
    assert torch.equal(out, expected)


def same(a, b):
    return torch.equal(a.nan_to_num(7.0), b.nan_to_num(7.0))


@pytest.mark.parametrize("seed", range(40))
def test_the_kernels_agree_with_plain_pytorch_on_offsets(seed, monkeypatch):
    monkeypatch.setattr(kernels, "_BLOCK", 4 if ON_CPU else 512)
    draw = random.Random(seed)
    batch, shorten, sides = draw.randint(0, 9 if ON_CPU else 1500), seed % 2 == 0, []
    for fault in faults.Fault.CU_SEQLENS_Q, faults.Fault.CU_SEQLENS_K:
        given = offsets(draw.randint(0, 4) for _ in range(batch)) + draw.randint(0, 2)
        tokens = int(given[-1]) + draw.randint(0, 2)
        for _ in range(draw.choice((0, 0, 1, 2))):
            given[draw.randint(0, batch)] += draw.choice((-5, -1, 1, 5, 2**30, -(2**30)))
        sides.append(Side(given, tokens, draw.choice((0, 3, 4, 4, 4)), fault, faults.Fault(fault + 2)))
    queries, keys = sides[0], sides[1] if seed % 3 else None
    found = []
    for checks in plain, kernels:
        checked = checks.check_offsets(queries, keys, shorten)
        out, dq, dk, dv = (
            torch.ones(side.tokens, 2, 3, device=DEVICE) for side in [queries] * 2 + [keys or queries] * 2
        )
        lse = torch.ones(2, queries.tokens, device=DEVICE)
        checks.mark(checked, [out], lse)
        checks.mark(checked, [dq, dk, dv], None)
        found.append(([*checked, out, lse, dq, dk, dv], reported()))
        lengths = checked.offsets_q.diff()
        assert checked.offsets_q[0] >= 0 and checked.offsets_q[-1] <= queries.tokens
        assert ((lengths >= 0) & (lengths <= (queries.longest if shorten else math.inf))).all()
    assert all(map(same, found[0][0], found[1][0])) and found[0][1] == found[1][1]


@pytest.mark.parametrize("seed", range(40))
def test_the_kernels_agree_with_plain_pytorch_on_caches(seed, monkeypatch):
    monkeypatch.setattr(kernels, "_BLOCK", 2 if ON_CPU else 512)
    # What the array of writers holds beforehand must not matter, so it names a token that has no slot.
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda like, size, **kind: like.new_zeros(size, **kind).fill_(9))
    draw, batch, pages, counts = random.Random(seed), 5, 20, [3] * 5
    keywords = {
        "cache_lengths": ints(*(draw.randint(-2, 14) for _ in range(batch)), device=DEVICE),
        "max_seqlen_k": draw.choice((None, 12)),
        "page_table": ints(
            *([draw.randint(-1, pages) if seed % 4 else 0 for _ in range(4)] for _ in range(batch)), device=DEVICE
        ),
        "cache_starts": ints(*(draw.randint(-1, 9) for _ in range(batch)), device=DEVICE) if seed % 3 == 0 else None,
        "window": (draw.randint(0, 5), 0) if seed % 5 < 2 else None,
    }  # fmt: skip
    q, cache = randn(batch, 3, 1, 8), randn(pages, 4, 1, 8)
    if seed % 2:
        counts = [draw.randint(0, 3) for _ in range(batch)]
        q, keywords["cu_seqlens_q"] = q.flatten(0, 1), offsets(counts)
    if seed % 7:
        keywords |= {"k_new": q, "v_new": q}
    problem, tensors, _ = checked_call(q, cache, cache, keywords)
    found = []
    for checks in plain, kernels:
        is_bad = torch.arange(batch + 2, device=DEVICE) == 2 if seed % 2 else None
        lengths = checks.check_cache(problem, tensors, is_bad, -2)
        found.append((lengths.tolist(), None if is_bad is None else is_bad.tolist(), reported()))
    assert found[0] == found[1]
