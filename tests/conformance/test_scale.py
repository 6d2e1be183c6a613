"""Sizes past the limits of launch grids and of 32-bit offsets, and memory over many or long calls."""

import gc
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import attnhub
from attnhub.conformance.case import Inputs
from attnhub.conformance.oracle import reference
from attnhub.conformance.verdict import GRADIENT_FACTOR, find_fault
from tests.support.helpers import (
    BACKENDS,
    DEVICE,
    HALF,
    OURS,
    PORTABLE,
    backends_with,
    ints,
    only,
    qkv,
    run_python,
    train_step,
)
from tests.support.holding import declared_refusal, hold_to_spec
from tests.support.random_cases import random_case

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::attnhub.BackendFailureWarning")]

FUSED = [name for name in BACKENDS if name != "sdpa-chunked"]
RANDOM_KINDS = 24
CALLS_PER_KIND = 22


@pytest.fixture
def large_gpu():
    if torch.cuda.get_device_properties(DEVICE).total_memory < 70 * 2**30:
        pytest.skip("needs an 80 GB GPU")
    yield
    gc.collect()
    torch.cuda.empty_cache()


def check_some_sequences(results, operands, d_out, picks):
    """Results of a causal call against the oracle, for the sequences or spans in `picks`."""
    for pick in picks:

        def oracle(dtype, pick=pick):
            leaves = [x.detach()[pick].to(dtype).requires_grad_() for x in operands]
            out = reference(*(x if x.ndim == 4 else x[None] for x in leaves), causal=True)[0].view(leaves[0].shape)
            return out.detach(), *torch.autograd.grad(out, leaves, d_out[pick].to(dtype))

        for name, got, truth, plain in zip(
            ("out", "dq", "dk", "dv"), results, oracle(torch.float64), oracle(torch.bfloat16), strict=True
        ):
            assert find_fault(name, got[pick], truth, plain, torch.bfloat16) is None


def served(step, backend):
    """Ours and `auto` must serve these sizes. A third party may refuse them, but only by a declared limit."""
    try:
        return step()
    except attnhub.UnsupportedError as refusal:
        assert refusal.__cause__ is None and backend not in ("auto", *OURS)
        assert "65535" in str(refusal) or "32 bits" in str(refusal) or "does not support" in str(refusal)
        pytest.skip("refused by its spec")


@pytest.mark.usefixtures("large_gpu")
@pytest.mark.parametrize("backend", ["auto", *BACKENDS])
@pytest.mark.parametrize("batch", [65535, 70000])
def test_huge_batch(batch, backend):
    operands = qkv(batch, 4, 2, 64, grad=True, **HALF)
    d_out = torch.randn_like(operands[0])
    results = served(lambda: train_step(*operands, d_out, causal=True, backend=backend), backend)
    check_some_sequences(results, operands, d_out, [slice(0, 2), slice(65533, 65538), slice(-2, None)])


@pytest.mark.usefixtures("large_gpu")
@pytest.mark.parametrize("backend", ["auto", *backends_with(call="cache")])
def test_huge_decoding_batch(backend):
    q, k, v = qkv(70000, 1, 2, 64, keys=8, **HALF)
    keywords = {"cache_lengths": 8, "finite_cache": True, "backend": backend}
    out = served(lambda: attnhub.kvcache_attention(q, k, v, **keywords), backend)
    expected = reference(q[-3:].double(), k[-3:].double(), v[-3:].double())[0]
    torch.testing.assert_close(out[-3:].double(), expected, atol=0.02, rtol=0.01)


@pytest.mark.usefixtures("large_gpu")
@pytest.mark.parametrize("backend", ["auto", *FUSED])
@pytest.mark.parametrize("call", ["dense", "packed"])
def test_tensors_past_2_to_the_31_elements(call, backend):
    batch, seq = 2100, 256
    operands = qkv(batch, seq, 32, 128, **HALF)
    d_out, keywords, picks = (
        operands[2],
        {"causal": True, "backend": backend},
        [slice(0, 1), slice(2047, 2049), slice(-1, None)],
    )
    assert operands[0].numel() > 2**31
    if call == "packed":
        operands, d_out = [x.flatten(0, 1) for x in operands], d_out.flatten(0, 1)
        offsets = torch.arange(batch + 1, dtype=torch.int32, device=DEVICE) * seq
        keywords |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": seq, "max_seqlen_k": seq}
        picks = [slice(at * seq, (at + 1) * seq) for at in (0, 2048, batch - 1)]
    operands = [x.detach().requires_grad_() for x in operands]
    results = served(lambda: train_step(*operands, d_out, **keywords), backend)
    check_some_sequences(results, operands, d_out, picks)


@pytest.mark.usefixtures("large_gpu")
@pytest.mark.parametrize("backend", backends_with("causal", backward=True))
def test_small_views_whose_strides_pass_2_to_the_31(backend):
    memory = torch.empty(2**31 + 2**27, **HALF)
    views = [memory.as_strided((2, 136, 2, 64), (1024, 2**24, 64, 1), 128 * at).normal_() for at in range(4)]
    operands = [x.detach().requires_grad_() for x in views[:3]]
    results = train_step(*operands, views[3], causal=True, backend=backend)
    check_some_sequences(results, operands, views[3], [slice(None)])


@pytest.mark.usefixtures("large_gpu")
@pytest.mark.parametrize("backend", backends_with("paged", "append", call="cache"))
def test_pages_past_2_to_the_31_elements(backend):
    pages = 2**31 // (256 * 2 * 64) + 8
    k_cache, v_cache = torch.zeros(2, pages, 256, 2, 64, **HALF)
    for cache in k_cache, v_cache:
        cache[-2:].normal_()
    q, k_new, v_new = qkv(1, 1, 2, 64, **HALF)
    table = ints(pages - 1, pages - 2, device=DEVICE)[None]
    out = attnhub.kvcache_attention(
        q, k_cache, v_cache, cache_lengths=300, page_table=table, k_new=k_new, v_new=v_new, finite_cache=True,
        backend=backend,
    )  # fmt: skip
    assert torch.equal(k_cache[-2, 44], k_new[0, 0]) and torch.equal(v_cache[-2, 44], v_new[0, 0])
    k, v = (cache[table[0]].flatten(0, 1)[None, :301].double() for cache in (k_cache, v_cache))
    torch.testing.assert_close(out.double(), reference(q.double(), k, v)[0], atol=0.005, rtol=0.01)


@pytest.mark.parametrize("backend", OURS)
def test_a_packed_batch_with_nothing_mapped_round_it(backend):
    """A fresh process has no other allocation that would hide an address outside the tensors."""
    run_python("-c", f"""if True:
        import torch, attnhub
        q, k, v = torch.randn(3, 6423, 16, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True).unbind()
        offsets = torch.tensor([0, 778, 782, 6193, 6423], device="cuda")
        out = attnhub.varlen_attention(q, k, v, offsets, offsets, 5411, 5411, causal=True, backend={backend!r})
        assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out, (q, k, v), out)))
    """)  # fmt: skip


@pytest.mark.usefixtures("large_gpu")
def test_a_mask_past_2_to_the_31_elements():
    seq = 46400
    q, k, v = qkv(1, seq, 1, 64, grad=True, **HALF)
    mask, d_out = torch.ones(seq, seq, dtype=torch.bool, device=DEVICE).tril_()[None, None], torch.randn_like(q)
    masked, windowed = train_step(q, k, v, d_out, mask=mask), train_step(q, k, v, d_out, causal=True)
    for got, wanted in zip(masked, windowed, strict=True):
        for rows in slice(0, 256), slice(-256, None):
            error = (got[:, rows] - wanted[:, rows]).float().norm() / wanted[:, rows].float().norm()
            assert error < GRADIENT_FACTOR * torch.finfo(torch.bfloat16).eps


@pytest.fixture
def backward_on_this_thread():
    """Autograd's own thread lets go of a graph, and so of its tensors, some time after the backward pass returns."""
    with torch.autograd.set_multithreading_enabled(False):
        yield


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


@pytest.mark.usefixtures("backward_on_this_thread")
@pytest.mark.parametrize("backend", ["auto", *OURS[:1]])
def test_10000_calls_of_changing_shapes_leave_memory_flat(backend):
    operands = qkv(3, 2600, 2, 64, **HALF)

    def run(calls):
        for n in calls:
            q, k, v = (
                x[: 1 + n % 3, :length].requires_grad_()
                for x, length in zip(operands, (2 + n % 2503, *[2 + n % 2579] * 2), strict=True)
            )
            train_step(q, k, v, q.detach(), causal=True, backend=backend)
        torch.cuda.synchronize()
        gc.collect()
        return resident_mib(), torch.cuda.memory_allocated(), torch.cuda.memory_reserved() / 2**20

    host, allocated, reserved = run(range(2600))  # builds the kernels, and fills the bounded caches
    later_host, later_allocated, later_reserved = run(range(2600, 12600))
    print(f"host {later_host - host:+.1f} MiB, GPU {later_reserved - reserved:+} MiB")
    assert later_allocated == allocated
    assert later_reserved - reserved < 32
    assert later_host - host < 16


def peak_bytes(seq, heads, backend):
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    q, k, v = qkv(1, seq, heads, 128, grad=True, **HALF)
    train_step(q, k, v, torch.ones_like(q), causal=True, backend=backend)
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.usefixtures("backward_on_this_thread")
@pytest.mark.parametrize(
    ("backend", "heads"), [("auto", 32), *((name, 8) for name in ("auto", *backends_with("causal", backward=True)))]
)
def test_ten_times_the_length_takes_about_ten_times_the_memory(backend, heads):
    short, long = (peak_bytes(seq, heads, backend) for seq in (4096, 40960))
    print(f"{backend}: {short >> 20} MiB, then {long >> 20} MiB")
    assert long / short < 11


@pytest.mark.usefixtures("backward_on_this_thread")
def test_a_change_of_route_adds_only_the_new_backends_workspace():
    """The host bounds the short call, which may then take a backward pass that needs no float32 copy of dQ."""
    with attnhub.record() as decisions:
        short, long = (peak_bytes(seq, 8, "auto") for seq in (4096, 40960))
    print(f"{decisions[0].backward}: {short >> 20} MiB, then {decisions[1].backward}: {long >> 20} MiB")
    assert long / peak_bytes(4096, 8, only(decisions[1].backward)) < 11


def random_cases(kind):
    return [random_case(kind + call * RANDOM_KINDS, RANDOM_KINDS) for call in range(CALLS_PER_KIND)]


def is_admitted(case, backend):
    inputs = Inputs(case, DEVICE)
    return declared_refusal((inputs.q, inputs.k, inputs.v), inputs.keywords | {"backend": backend}) is None


@pytest.mark.parametrize("backend", BACKENDS)
def test_enough_random_calls_are_admitted(backend):
    """A backend may refuse a whole kind, so the least number that must run is set over all of them."""
    admitted = [is_admitted(case, backend) for kind in range(RANDOM_KINDS) for case in random_cases(kind)[:4]]
    assert sum(admitted) >= (0.9 if backend in (*PORTABLE, "sdpa-chunked") else 0.1) * len(admitted)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", range(RANDOM_KINDS))
def test_random_calls(kind, backend, record_property):
    cases, ran = random_cases(kind), 0
    least = sum(is_admitted(case, backend) for case in cases)
    for case in cases:
        try:
            ran += hold_to_spec(case, backend) or (case.grad and hold_to_spec(replace(case, grad=False), backend))
        except AssertionError as error:
            raise AssertionError(f"{error}: {case}") from error
    record_property("calls_run", ran)
    assert ran >= least
    if not ran:
        pytest.skip("its spec refuses every call of this kind")
