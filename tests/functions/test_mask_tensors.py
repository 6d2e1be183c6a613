"""Masks as bits: the kernels and the fallback skip the tiles of a long mask tensor by themselves."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

import attnhub
from attnhub.api.explain import checked_call
from attnhub.backends.chunked import summary
from attnhub.backends.functions import masked
from attnhub.backends.guards import padding, unseen_keys
from attnhub.call.problem import has_long_mask
from attnhub.conformance.case import Case, Inputs
from attnhub.conformance.oracle import reference
from attnhub.conformance.suite import CASES as SUITE_CASES
from attnhub.conformance.verdict import check_call, check_case
from attnhub.plugin import Tensors
from attnhub.registry.specs import registry
from attnhub.registry.workloads import Workload
from attnhub.routing.conversion import problem_of
from tests.support.helpers import DEVICE, ON_CPU, finest_precision, on, qkv
from tests.support.holding import is_declared

pytestmark = pytest.mark.filterwarnings("error::attnhub.BackendFailureWarning")


@pytest.fixture
def always_long(monkeypatch):
    for module in masked, summary:
        monkeypatch.setattr(module, "has_long_mask", lambda problem: True)


def patchy(*shape):
    """With empty, full and partial blocks."""
    generator = torch.Generator().manual_seed(0)
    cells = torch.randint(3, (*shape[:2], -(-shape[2] // 64), -(-shape[3] // 64)), generator=generator)
    shares = cells.repeat_interleave(64, 2).repeat_interleave(64, 3)[:, :, : shape[2], : shape[3]] / 2
    return (torch.rand(shape, generator=generator) < shares).to(DEVICE)


_CASE = Case(queries=(100,), keys=(200,), heads=1, dim=16)
CASES = {
    "by-batch-and-head": (replace(_CASE, queries=(70,) * 2, keys=(80,) * 2, heads=2), lambda: patchy(2, 2, 70, 80)),
    "keys": (replace(_CASE, queries=(140,)), lambda: patchy(1, 1, 1, 200)),
    "queries": (_CASE, lambda: patchy(1, 1, 100, 1).expand(-1, -1, -1, 200)),
    "transposed-wide": (replace(_CASE, queries=(150,), dim=256), lambda: patchy(1, 1, 201, 150)[:, :, 1:].mT),
    "narrow-tiles": (
        replace(_CASE, queries=(50,), keys=(70,), dim=320, dtype=torch.float32), lambda: patchy(1, 1, 50, 70),
    ),
    "featured": (
        replace(_CASE, window=(60, 9), key_range=True, bias="hqk", sinks=True, softcap=5.0, return_lse=True),
        lambda: patchy(1, 1, 100, 200),
    ),
}  # fmt: skip


@on("block_mask", backward=True)
@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_the_oracle(always_long, name, backend):
    case, make_mask = CASES[name]
    if backend == "triton-hopper" and not is_declared(case, registry().specs[backend]):
        pytest.skip("its spec refuses this case")
    inputs = Inputs(case, DEVICE)
    arguments = {"q": inputs.q, "k": inputs.k, "v": inputs.v, **inputs.keywords, "mask": make_mask()}
    wanted = "q", "k", "v", "bias", "sinks"
    check_call(arguments | {"backend": backend}, wanted, lambda like: inputs.random(*like.shape, dtype=like.dtype))


@on("block_mask")
def test_empty_tiles_are_never_read_and_a_changed_mask_counts(always_long, backend):
    if backend == "sdpa-chunked" and not ON_CPU:
        pytest.skip("on a GPU it would have to wait for the summary")
    dtype, tolerance = finest_precision(backend)
    q, k, v = qkv(1, 64, 1, 16, keys=384, device=DEVICE, dtype=dtype)
    keys = torch.arange(384, device=DEVICE).expand(1, 1, 64, -1)
    mask = torch.empty_like(keys, dtype=torch.bool)
    for start in 0, 128:
        mask.copy_((keys < start) | (keys > start + 130))
        poisoned = v.clone()
        poisoned[:, start : start + 128] = torch.nan
        out = attnhub.attention(q, k, poisoned, mask=mask, finite_padding=True, backend=backend)
        expected = reference(q.float(), k.float(), v.float(), mask=mask)[0].to(dtype)
        torch.testing.assert_close(out, expected, **tolerance)


@pytest.mark.parametrize(
    ("sizes", "packs"),
    [
        ({"seq": 4096}, True),
        ({"seq": 512}, False),
        ({"batch": 4096, "seq": 197}, False),
        ({"batch": 64, "seq": 8, "seq_k": 32768}, False),
    ],
)
def test_only_long_calls_are_summarized(sizes, packs):
    assert has_long_mask(problem_of(Workload(**sizes, heads=(16, 16), dim=64, mask=True))) == packs


def long_call():
    return qkv(1, 4099, 4, 64, dtype=torch.bfloat16, device=DEVICE), patchy(1, 1, 4099, 4099)


@pytest.mark.gpu
def test_a_long_call_agrees_with_the_oracle():
    (q, k, v), mask = long_call()
    check_call({"q": q, "k": k, "v": v, "mask": mask, "backend": "triton"}, ("q", "k", "v"))


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_a_changed_mask():
    """A capture also fails if the host waits."""
    operands, mask = long_call()

    def step():
        q, k, v = (x.detach().requires_grad_() for x in operands)
        out = attnhub.attention(q, k, v, mask=mask, backend="triton")
        return out.detach(), *torch.autograd.grad(out, (q, k, v), out.detach())

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    mask.logical_not_()
    graph.replay()
    torch.testing.assert_close(replayed, step(), rtol=0, atol=0)


@on("block_mask", backward=True)
@pytest.mark.parametrize("name", ["block-mask-cross", "block-mask-holes"])
def test_a_function_whose_bits_would_be_too_large_runs_in_the_kernel(monkeypatch, name, backend):
    monkeypatch.setattr(masked, "fits_as_bits", lambda tensors: False)
    check_case(replace(SUITE_CASES[name], dtype=torch.bfloat16), backend, DEVICE)


@pytest.mark.parametrize(("tokens", "heads", "fits"), [(16384, 1, True), (65536, 32, True), (65536, 8, False)])
def test_bits_take_no_more_memory_than_q_and_the_output_unless_they_are_small(tokens, heads, fits):
    mask = attnhub.block_mask(lambda b, h, i, j: j <= i, (1, 1, tokens, tokens), device="meta")
    q = torch.empty(1, tokens, heads, 128, dtype=torch.bfloat16, device="meta")
    assert masked.fits_as_bits(Tensors(q, q, q, block_mask=mask)) == fits


@pytest.mark.parametrize("has_range", [False, True])
@pytest.mark.parametrize("shape", [(2, 4, 300, 70), (2, 1, 300, 70), (1, 1, 1, 70), (1, 4, 300, 1)])
def test_the_kernel_that_zeroes_unseen_keys_agrees_with_plain_pytorch(shape, has_range):
    q, k, v = qkv(2, 300, 4, 24, keys=70, device=DEVICE)
    mask = (torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.5 / shape[1] / shape[2]).to(DEVICE)
    bounds = torch.tensor([[3, 0], [70, 41]], dtype=torch.int32, device=DEVICE)
    keywords = {"mask": mask, "key_range": tuple(bounds)}
    problem, tensors, _ = checked_call(q, k[:, :, ::2], v[:, :, ::2, :9], keywords)
    got, wanted = (module.with_unseen_keys_zeroed(problem, tensors, has_range) for module in (unseen_keys, padding))
    torch.testing.assert_close(got[1:3], wanted[1:3], rtol=0, atol=0)
