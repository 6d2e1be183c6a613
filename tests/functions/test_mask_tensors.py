"""The portable kernels skip the tiles of a long mask tensor by themselves."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

import attnhub
from attnhub.backends.triton import backend as portable
from attnhub.call.problem import has_long_mask
from attnhub.conformance.case import Case, Inputs
from attnhub.conformance.oracle import reference
from attnhub.conformance.verdict import check_call
from attnhub.registry.workloads import Workload
from attnhub.routing.conversion import problem_of
from tests.support.helpers import DEVICE, PORTABLE, exhaustive_unless, qkv

pytestmark = pytest.mark.filterwarnings("error::attnhub.BackendFailureWarning")


@pytest.fixture
def packs_always(monkeypatch):
    monkeypatch.setattr(portable, "has_long_mask", lambda problem: True)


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


@pytest.mark.parametrize("backend", [exhaustive_unless(name != "triton-rocm", name) for name in PORTABLE])
@pytest.mark.parametrize("name", CASES)
def test_its_bits_agree_with_the_oracle(packs_always, name, backend):
    case, make_mask = CASES[name]
    inputs = Inputs(case, DEVICE)
    arguments = {"q": inputs.q, "k": inputs.k, "v": inputs.v, **inputs.keywords, "mask": make_mask()}
    wanted = "q", "k", "v", "bias", "sinks"
    check_call(arguments | {"backend": backend}, wanted, lambda like: inputs.random(*like.shape, dtype=like.dtype))


@pytest.mark.parametrize("backend", PORTABLE[:1])
def test_empty_tiles_are_never_read_and_a_changed_mask_counts(packs_always, backend):
    q, k, v = qkv(1, 64, 1, 16, keys=384, device=DEVICE)
    keys = torch.arange(384, device=DEVICE).expand(1, 1, 64, -1)
    mask = torch.empty_like(keys, dtype=torch.bool)
    for start in 0, 128:
        mask.copy_((keys < start) | (keys > start + 130))
        poisoned = v.clone()
        poisoned[:, start : start + 128] = torch.nan
        out = attnhub.attention(q, k, poisoned, mask=mask, finite_padding=True, backend=backend)
        torch.testing.assert_close(out, reference(q, k, v, mask=mask)[0])


@pytest.mark.parametrize(
    ("sizes", "packs"),
    [
        ({"seq": 4096}, True),
        ({"seq": 512}, False),
        ({"batch": 4096, "seq": 197}, False),
        ({"batch": 64, "seq": 8, "seq_k": 32768}, False),
    ],
)
def test_only_long_calls_are_packed(sizes, packs):
    assert has_long_mask(problem_of(Workload(**sizes, heads=(16, 16), dim=64, mask=True))) == packs


@pytest.mark.gpu
def test_a_long_call_never_waits_for_the_gpu():
    q, k, v = qkv(1, 4099, 8, 64, dtype=torch.bfloat16, device=DEVICE, grad=True)
    mask = patchy(1, 1, 4099, 4099)

    def step(backend):
        out = attnhub.attention(q, k, v, mask=mask, backend=backend)
        return out, *torch.autograd.grad(out, (q, k, v), out.detach())

    step("triton")
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step("triton")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for got, expected in zip(found, step("sdpa-chunked"), strict=True):
        assert (got - expected).abs().max() <= 2**-6 * expected.abs().max()
