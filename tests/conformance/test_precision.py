"""Long sums, huge scores, extreme scalars, and tensors whose memory is not their value."""

import pytest
import torch

import attnhub
from attnhub.conformance.oracle import reference
from attnhub.conformance.verdict import ROUNDING_FLOOR
from tests.support.helpers import BACKENDS, DEVICE, ints, is_interpreted, offsets, on, operands, randn
from tests.support.holding import hold_call, unless_it_declares_a_refusal

pytestmark = pytest.mark.filterwarnings("error::attnhub.BackendFailureWarning")
OURS = pytest.mark.parametrize(
    "backend", [b for b in BACKENDS if b in ("triton-cuda", "triton-hopper", "sdpa-chunked", "sdpa-cpu")]
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@on("gqa", backward=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_many_queries_and_heads_add_up_in_float32(dtype, backend):
    if is_interpreted(backend):
        pytest.skip("too slow for Triton's interpreter")
    q, k, v = randn(1, 4096, 32, 32, dtype=dtype), *randn(2, 1, 77, 1, 32, dtype=dtype)
    hold_call((q, k, v), backend, make_gradient=torch.ones_like)


HUGE_SCORES = {
    "plain": {},
    "causal": {"causal": True},
    "alibi": {"alibi_slopes": torch.tensor([0.3, 0.02], device=DEVICE), "window": (50, 9)},
    "sinks": {"sinks": torch.tensor([0.0, 9e6], device=DEVICE)},
}


def assert_true_dv(backend, inputs, **keywords):
    """Each row has one clear winner, so only the rounding of the result may show."""
    dtype, attend = inputs[0].dtype, attnhub.varlen_attention if "cu_seqlens_q" in keywords else attnhub.attention
    leaves, d_out = [x.requires_grad_() for x in inputs], torch.randn_like(inputs[2])
    with unless_it_declares_a_refusal(backend):
        out = attend(*leaves, **keywords, backend=backend)
    truth = reference(*(x.double() for x in leaves), **keywords)[0]
    *others, dv = torch.autograd.grad(out, leaves, d_out)
    for got, wanted in (out, truth), (dv, torch.autograd.grad(truth, leaves[2], d_out.double())[0]):
        allowed = ROUNDING_FLOOR[dtype] * torch.finfo(dtype).eps * wanted.abs().max().item()
        torch.testing.assert_close(got.double(), wanted.double(), rtol=0, atol=allowed)
    assert all(x.isfinite().all() for x in others)


@OURS
@pytest.mark.parametrize("features", HUGE_SCORES)
def test_scores_near_nine_million_have_a_true_dv(features, backend):
    q, k, v = operands(1, 70)
    assert_true_dv(backend, (q * 2048, k * 2048, v), **HUGE_SCORES[features])


@OURS
@pytest.mark.parametrize(
    ("dtype", "dim", "size"),
    [(torch.bfloat16, 128, 1e12), (torch.float16, 192, 3e4), (torch.bfloat16, 256, 9e6), (torch.float32, 64, 9e6)],
    ids=str,
)
def test_huge_scores_in_each_kernel_and_dtype(dtype, dim, size, backend):
    q, k, v = randn(3, 1, 40, 2, dim, dtype=dtype)
    v = v[..., :128].contiguous() if dim == 192 else v
    assert_true_dv(backend, (q * (size / 2) ** 0.5, k * (size / 2) ** 0.5, v), causal=True)


@OURS
def test_huge_scores_in_one_packed_sequence_with_ties(backend):
    (q, k, v), given = (x[0] for x in operands(1, 90)), offsets([20, 70])
    q, k[21::2] = q * 2048, k[20::2]
    assert_true_dv(backend, (q, k * 2048, v), cu_seqlens_q=given, cu_seqlens_k=given, max_seqlen_q=70, max_seqlen_k=70)


@OURS
@pytest.mark.parametrize("scale", [9e5, 1e12])
def test_a_huge_scale(scale, backend):
    q, k, v = operands(1, 70)
    assert_true_dv(backend, (q, k, v), scale=scale)


@pytest.mark.parametrize("backend", ["auto", *BACKENDS])
@pytest.mark.parametrize("scale", [1e-40, 1e-46])
@pytest.mark.parametrize("feature", [{"causal": True}, {"alibi_slopes": torch.ones(2, device=DEVICE)}], ids=list)
def test_a_tiny_scale_is_as_a_scale_of_zero(feature, scale, backend):
    inputs, found = operands(1, 9), []
    for each in scale, 0.0:
        try:
            found.append(attnhub.attention(*inputs, scale=each, **feature, backend=backend))
        except attnhub.UnsupportedError:
            assert backend != "auto"
            found.append(None)
    torch.testing.assert_close(*found)


@on("softcap")
@pytest.mark.parametrize("softcap", [1e-46, 1e-40, 1e5, 1e38])
def test_an_extreme_softcap(softcap, backend):
    (q, k, v), keywords = operands(1, 9), {"softcap": softcap, "causal": True}
    with unless_it_declares_a_refusal(backend):
        out = attnhub.attention(q, k, v, **keywords, backend=backend)
    torch.testing.assert_close(
        out.double(), reference(q.double(), k.double(), v.double(), **keywords)[0], rtol=0, atol=2**-6
    )


def negated(x):
    """Equal to x, with -x in its memory."""
    return torch._neg_view(-x)


@on()
def test_lazily_negated_operands_and_gradients(backend):
    (q, k, v), d_out = operands(1, 9), randn(1, 9, 2, 64)
    found = []
    for disguise in torch.clone, negated:
        leaves = [disguise(x).requires_grad_() for x in (q, k, v)]
        with unless_it_declares_a_refusal(backend):
            out = attnhub.attention(*leaves, backend=backend)
        found.append([out, *torch.autograd.grad(out, leaves, disguise(d_out))])
    torch.testing.assert_close(*found)


@on(call="cache")
def test_a_lazily_negated_cache(backend):
    q, k, v = operands(1, 1, 9)
    keywords = {"cache_lengths": ints(8, device=DEVICE), "finite_cache": True, "backend": backend}
    expected = attnhub.kvcache_attention(q, k, v, **keywords)
    assert torch.equal(attnhub.kvcache_attention(q, k, negated(v), **keywords), expected)
    before = k.clone()
    with pytest.raises(ValueError, match="v_new cannot be written into a lazily negated cache"):
        attnhub.kvcache_attention(q, k, negated(v), k_new=q, v_new=q, **keywords)
    assert torch.equal(k, before)


@on("append", call="cache")
@pytest.mark.parametrize("made_in_inference", [(True, True), (False, True)], ids=["both", "values"])
def test_appending_to_a_cache_made_in_inference_mode(made_in_inference, backend):
    (q, k_new, v_new), caches = operands(1, 1), []
    for mode in made_in_inference:
        with torch.inference_mode(mode):
            caches.append(q.new_zeros(1, 4, 2, 64))
    out = attnhub.kvcache_attention(
        q, *caches, cache_lengths=0, k_new=k_new, v_new=v_new, finite_cache=True, backend=backend
    )
    assert torch.equal(out, v_new) and torch.equal(caches[0][:, :1], k_new) and torch.equal(caches[1][:, :1], v_new)
