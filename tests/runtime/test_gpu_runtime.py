"""What only a GPU shows: CUDA graphs, streams, waits for the host, recompiles, and other GPUs' tiles."""

import itertools
import subprocess
import sys
import warnings
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch

import attnhub
from attnhub.api.explain import function_for
from attnhub.conformance.case import Case, Inputs
from attnhub.conformance.oracle import reference
from attnhub.conformance.suite import CASES
from attnhub.conformance.verdict import check_case
from attnhub.registry.probing import installed
from attnhub.registry.targets import target_of
from attnhub.runtime import plan_cache
from tests.support.helpers import BACKENDS, DEVICE, HALF, OURS, PORTABLE, backends_with, ints, qkv, train_step
from tests.support.holding import declared_refusal, hold_to_spec

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::attnhub.BackendFailureWarning")]


def captured(step):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    return graph, results


@pytest.mark.skipif("fa3" not in BACKENDS, reason="needs a backend that wins only without its host time")
def test_a_capture_may_be_the_first_call_on_its_backend():
    case = Case("cache", (64,) * 4, (4000,) * 4, 32, 8, causal=True, page_size=16, append=True, finite_cache=True)
    inputs = Inputs(case, DEVICE)
    q, k, v, keywords = inputs.q, inputs.k, inputs.v, inputs.keywords | {"return_lse": False}
    keywords["backend"] = "auto,-triton-hopper"  # which would win in a graph and out of one
    with attnhub.record() as decisions:
        graph, out = captured(lambda: attnhub.kvcache_attention(q, k, v, **keywords))
    assert [decision.forward for decision in decisions] == ["triton-cuda", "fa3"]
    q.normal_()
    graph.replay()
    torch.testing.assert_close(out, attnhub.kvcache_attention(q, k, v, **keywords), atol=0.01, rtol=0.01)


@pytest.mark.parametrize("backend", backends_with("append", "rotary", call="cache"))
@pytest.mark.parametrize("page_size", [None, 256])
def test_decoding_replays_in_a_graph_while_the_lengths_change(backend, page_size):
    if page_size and backend not in backends_with("paged", call="cache"):
        pytest.skip("no paged cache")
    case = replace(CASES["rotary"], queries=(1,) * 4, keys=(1200,) * 4, page_size=page_size)
    inputs = Inputs(case, DEVICE)
    q, k, v, keywords = inputs.q, inputs.k, inputs.v, inputs.keywords | {"return_lse": False}
    graph, out = captured(lambda: attnhub.kvcache_attention(q, k, v, **keywords, backend=backend))
    for lengths in (1200, 3, 700, 0), (-1, 1100, 256, 255), (17, -1, -1, 1023):
        keywords["cache_lengths"].copy_(ints(*lengths))
        for x in q, keywords["k_new"], keywords["v_new"]:
            x.normal_()
        as_double = {name: keywords[name].double() for name in ("k_new", "v_new")}
        expected, _ = reference(q.double(), k.double(), v.double(), **keywords | as_double)
        graph.replay()
        torch.testing.assert_close(out.double(), expected, atol=0.02, rtol=0.01)


@pytest.mark.parametrize("backend", backends_with("causal", backward=True))
def test_training_replays_in_a_graph(backend):
    q, k, v = qkv(2, 300, 2, 64, grad=True, **HALF)
    d_out = torch.randn_like(q)
    graph, results = captured(lambda: train_step(q, k, v, d_out, causal=True, backend=backend))
    for _ in range(2):
        for x in q, k, v, d_out:
            x.detach().normal_()
        graph.replay()
        expected = train_step(q, k, v, d_out, causal=True, backend=backend)
        torch.testing.assert_close(results, expected, atol=1e-3, rtol=2**-7)  # dq may be summed in another order


@pytest.mark.parametrize("backend", backends_with("dropout", backward=True))
def test_each_replay_draws_a_fresh_dropout_mask_that_its_backward_shares(backend):
    q, k, _ = qkv(1, 128, 2, 128, grad=True, **HALF)
    v = torch.eye(128, **HALF)[None, :, None].repeat(1, 1, 2, 1).requires_grad_()
    graph, (out, _, _, dv) = captured(lambda: train_step(q, k, v, v.detach(), dropout_p=0.25, backend=backend))
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(out != 0)
        assert torch.equal(dv.transpose(1, 3) != 0, masks[-1])  # with one-hot v and d_out, both are the weights
    assert 0.3 < (masks[0] != masks[1]).float().mean() < 0.45


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["gqa", "packed-causal", "rotary", "mixed-prefill", "mask", "dropout"])
def test_no_call_waits_for_the_gpu(name, backend):
    inputs = Inputs(CASES[name], DEVICE)
    operands, keywords = (inputs.q, inputs.k, inputs.v), inputs.keywords | {"return_lse": False, "backend": backend}
    trains = "cache_lengths" not in keywords

    def step():
        if not trains:
            return [attnhub.kvcache_attention(*operands, **keywords)]
        return train_step(*(x.detach().requires_grad_() for x in operands), torch.ones_like(inputs.q), **keywords)

    if refusal := declared_refusal([x.detach().requires_grad_(trains) for x in operands], keywords):
        assert backend not in (*PORTABLE, "sdpa-chunked")
        pytest.skip(refusal)
    step()
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        torch.cuda.set_sync_debug_mode("error")
    try:
        results = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(x.isfinite().all() for x in results)


@pytest.mark.parametrize("backend", backends_with("causal", backward=True))
def test_eight_threads_on_their_own_streams_agree_with_one(backend):
    is_exact = backend in backends_with("deterministic", backward=True)
    keywords = {"causal": True, "deterministic": is_exact, "backend": backend}
    jobs = [
        (*qkv(2, 640 + 128 * (n % 2), 8, 128, grad=True, **HALF), torch.randn(1, 1, 8, 128, **HALF)) for n in range(8)
    ]
    jobs = [(q, k, v, d_out.expand_as(q)) for q, k, v, d_out in jobs]
    expected = [train_step(*job, **keywords) for job in jobs]
    torch.cuda.synchronize()

    def work(job):
        with torch.cuda.stream(torch.cuda.Stream()):
            leaves = [x.detach().requires_grad_() for x in job[:3]]
            results = [train_step(*leaves, job[3], **keywords) for _ in range(10)]
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(8) as pool:
        for results, wanted in zip(pool.map(work, jobs), expected, strict=True):
            for result in results:
                torch.testing.assert_close(result, wanted, atol=0 if is_exact else 1e-3, rtol=0 if is_exact else 2**-7)


@pytest.fixture
def rival_process():
    """Another process that keeps the GPU busy, so that kernels longer than a time slice are preempted."""
    script = "import torch\nx = torch.ones(8192, 8192, device='cuda').half()\nx @ x\nprint(flush=True)\n"
    script += "while True: (x @ x).sum().item()"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield
        process.kill()


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("dim", "causal"), [(64, False), (128, True), (256, True)])
def test_preemption_changes_no_result(dim, causal, deterministic, backend, request):
    operands = qkv(4, 8192, 16, dim, grad=True, **HALF)
    d_out, keywords = torch.randn_like(operands[0]), {"causal": causal, "deterministic": deterministic}
    out, dq, dk, dv = train_step(*operands, d_out, **keywords, backend=backend)
    request.getfixturevalue("rival_process")  # only now, so that the first results are undisturbed
    for _ in range(5):
        again = train_step(*operands, d_out, **keywords, backend=backend)
        assert torch.equal(again[0], out) and torch.equal(again[2], dk) and torch.equal(again[3], dv)
        torch.testing.assert_close(again[1], dq, atol=2e-4, rtol=2**-6)  # its sum may come in any order


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize(
    "name", ["gqa", "sliced", "unaligned", "sinks", "shared-bias", "mask", "causal-dropout", "packed-deterministic",
             "pages-of-24", "mixed-prefill", "decode-long", "value-dim"],
)  # fmt: skip
def test_direct_launches_take_the_new_tensors(name, backend):
    for seed in range(3):  # from the second call on, launches skip Triton's Python
        if not hold_to_spec(replace(CASES[name], seed=seed), backend):
            assert backend not in PORTABLE
            pytest.skip("refused by its spec")


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize("name", ["gqa", "sinks", "packed-uneven-causal", "value-dim"])
def test_the_output_is_the_same_without_the_lse(name, backend):
    inputs = Inputs(CASES[name], DEVICE)
    attend = partial(function_for(inputs.keywords), inputs.q, inputs.k, inputs.v, **inputs.keywords, backend=backend)
    with torch.no_grad():
        assert torch.equal(attend(return_lse=False), attend(return_lse=True)[0])


@pytest.mark.parametrize("backend", ["auto", *OURS])
@pytest.mark.parametrize("dim", [24, 128])
def test_near_lengths_share_no_stride_or_alignment(dim, backend):
    """A kernel built for one call is launched for the next, and Triton specialises on both."""
    memory = torch.randn(3, 2 * 3 * 290 * dim + 8, **HALF)
    for seq, offset in itertools.product((272, 273, 274, 288, 287), (0, 8, 1)):
        q, k, v = memory[:, offset : offset + 2 * 3 * seq * dim].view(3, 2, 3, seq, dim)
        out = attnhub.attention(q, k, v, causal=True, layout="bhsd", backend=backend).transpose(1, 2)
        expected = reference(*(x.transpose(1, 2).double() for x in (q, k, v)), causal=True)[0]
        torch.testing.assert_close(out.double(), expected, atol=0.02, rtol=0.01)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_compiles_a_training_step_for_changing_lengths(mode):
    def layer(q, k, v):
        return attnhub.attention(q * 2, k, v, causal=True) * 2

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, mode=mode)
    for seq in 300, 2500, 300, 2500, 300, 2500:  # a CUDA graph is recorded at the second call, and replayed after
        torch.compiler.cudagraph_mark_step_begin()
        operands = qkv(3, seq, 16, 128, kv_heads=4, grad=True, **HALF)
        d_out, results = torch.randn_like(operands[0]), []
        for function in compiled, layer:
            out = function(*operands)
            results.append([x.float() for x in (out.detach(), *torch.autograd.grad(out, operands, d_out))])
        for got, wanted in zip(*results, strict=True):
            assert (got - wanted).norm() / wanted.norm() < torch.finfo(torch.bfloat16).eps


@pytest.fixture
def builds(monkeypatch):
    """The name of each kernel that Triton has to build or load."""
    import triton

    names = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda *, fn, **_: names.append(fn.name))
    return names


@pytest.mark.parametrize(
    ("backend", "call"),
    [(b, call) for b in OURS for call in ("dense", "packed", "cache") if b in backends_with(call=call)],
)
def test_200_lengths_build_a_handful_of_kernels(backend, call, builds):
    for length in range(20, 20 + 200 * 11, 11):
        q, k, v = qkv(1, length, 10, 48, kv_heads=5, grad=call != "cache", **HALF)  # widths that no other test builds
        keywords = {"causal": True, "backend": backend}
        if call == "cache":
            attnhub.kvcache_attention(q[:, -1:], k, v, cache_lengths=length, **keywords)
            continue
        if call == "packed":
            q, k, v, offsets = q[0], k[0], v[0], ints(0, length // 3, length, device=DEVICE)
            keywords |= {
                "cu_seqlens_q": offsets,
                "cu_seqlens_k": offsets,
                "max_seqlen_q": length,
                "max_seqlen_k": length,
            }
        train_step(q, k, v, torch.ones_like(q), **keywords)
    assert builds
    assert max(map(builds.count, builds)) <= 3, builds


def _rows_of_all_families():
    if not PORTABLE:
        return []
    from attnhub.backends.common.tiles import families

    rows = {
        row.model_dump_json(): (name, at) for name, family in families().items() for at, row in enumerate(family.tiles)
    }
    return list(rows.values())  # a row that several have runs once


@pytest.mark.parametrize("backend", PORTABLE)
@pytest.mark.parametrize(("name", "at"), _rows_of_all_families())
def test_every_tile_shape_of_every_family_is_right(name, at, backend, monkeypatch):
    from attnhub.backends.common.tiles import families

    adapter, family = installed(backend, target_of(DEVICE)).backend, families()[name]
    if family.shared_kib > adapter.family.shared_kib:
        pytest.skip("these tiles need more shared memory")
    row = family.tiles[at]
    for_any_call = row.model_copy(update={"when": frozenset()})
    monkeypatch.setattr(adapter, "family", adapter.family.model_copy(update={"tiles": (for_any_call,)}))
    monkeypatch.setattr(plan_cache, "_plans", OrderedDict())  # a plan keeps the tiles that it was prepared with
    sizes = {"dim": row.dim, "dtype": torch.float32 if "float32" in row.when else torch.bfloat16, "causal": True}
    bias = "hqk" if "dense_scores" in row.when else None
    check_case(Case(queries=(210,), keys=(300,), heads=4, kv_heads=2, bias=bias, **sizes), backend, DEVICE)
    paged = replace(CASES["pages-of-24"], append=False, rotary=None, **sizes)
    for keys, page_size in (paged.keys, 24), ((700,), 24), (paged.keys, None):  # pages have a tile of their own
        check_case(replace(paged, queries=(1,) * len(keys), keys=keys, page_size=page_size), backend, DEVICE)
