"""The stand-ins for FlashAttention-3, xformers and flash-attn's rotary embedding, against the real ones.

The truth is the stand-in's result in float64. Both packages must be within rounding of it in half precision.
"""

import inspect

import pytest
import torch

import attnhub
from attnhub import flash_attn_interface as our_fa3
from attnhub.flash_attn.layers import rotary as our_rotary
from attnhub.xformers import ops as our_xformers
from tests.support.helpers import ints
from tests.support.xformers_cases import BIASES

pytestmark = pytest.mark.gpu
DTYPE = torch.float16


def real(name):
    module = pytest.importorskip(name, exc_type=ImportError)
    assert not hasattr(module, "__attnhub_stand_in__")
    return module


@pytest.fixture
def fa3():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("FlashAttention-3 needs sm_90")
    return real("flash_attn_interface")


@pytest.fixture
def xformers():
    ops = real("xformers.ops")
    if not hasattr(ops, "memory_efficient_attention"):
        pytest.skip("this xformers has no attention")
    return ops


def compare(theirs, ours, call, *shapes, grad=True):
    """`call(module, *tensors)` gives a list. Its first member is differentiated, and the tensors are compared after."""

    def evaluate(module, dtype):
        torch.manual_seed(0)
        tensors = [torch.randn(shape, device="cuda", dtype=DTYPE).to(dtype).requires_grad_(grad) for shape in shapes]
        results = call(module, *tensors)
        d_out = torch.randn(results[0].shape, device="cuda", dtype=DTYPE).to(dtype)
        return [x.detach() for x in (*results, *(torch.autograd.grad(results[0], tensors, d_out) if grad else tensors))]

    # PyTorch's kernels need no build, and the conformance suite holds the other backends to the same meaning.
    with attnhub.use_backend("sdpa"):
        got = evaluate(ours, DTYPE)
    with attnhub.use_backend("sdpa-chunked"):
        truths = evaluate(ours, torch.float64)
    for mine, other, truth in zip(got, evaluate(theirs, DTYPE), truths, strict=True):
        assert mine.dtype == other.dtype
        rounding = 4 * torch.finfo(DTYPE).eps * float(truth[truth.isfinite()].abs().max())
        torch.testing.assert_close([other.double(), mine.double()], [truth, truth], atol=rounding, rtol=0)


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def test_signatures_of_fa3(fa3):
    for name in our_fa3.__all__:
        assert parameters(getattr(our_fa3, name)) == parameters(getattr(fa3, name))


def test_fa3_dense_and_varlen(fa3):
    def dense(module, *qkv):  # 70 rows see no key
        return module.flash_attn_func(*qkv, 0.1, True, window_size=(40, 0), return_attn_probs=True)

    def packed(module, qkv):
        return [module.flash_attn_qkvpacked_func(qkv, window_size=(30, 9), num_heads_q=4)]

    def varlen(module, *qkv):
        offsets = ints(0, 70, 71, 200, device="cuda"), ints(0, 90, 300, 429, device="cuda")
        return module.flash_attn_varlen_func(*qkv, *offsets, 129, 210, causal=True, return_attn_probs=True)

    compare(fa3, our_fa3, dense, (2, 200, 4, 64), (2, 130, 2, 64), (2, 130, 2, 64))
    compare(fa3, our_fa3, packed, (2, 150, 8, 64))
    compare(fa3, our_fa3, varlen, (200, 4, 64), (429, 2, 64), (429, 2, 64))


@pytest.mark.parametrize(("is_packed", "causal"), [(False, True), (False, False), (True, True)])
def test_fa3_cache(is_packed, causal, fa3):
    def step(module, q, k_cache, v_cache, k, v, angles):
        offsets = ints(0, 5, 6, device="cuda")
        packing = {"cu_seqlens_q": offsets, "cu_seqlens_k_new": offsets, "max_seqlen_q": 5} if is_packed else {}
        cos, sin = (x.to(DTYPE).to(q.dtype) for x in (angles.float().cos(), angles.float().sin()))
        return module.flash_attn_with_kvcache(
            q, k_cache, v_cache, k, v, None, cos, sin, ints(200, 31, device="cuda"), causal=causal,
            page_table=ints([3, 1], [0, 2], device="cuda"), return_softmax_lse=True, **packing,
        )[:2]  # fmt: skip

    tokens, cache = (6,) if is_packed else (2, 3), (4, 128, 2, 64)
    compare(fa3, our_fa3, step, (*tokens, 4, 64), cache, cache, *[(*tokens, 2, 64)] * 2, (256, 16), grad=False)


def test_signature_of_xformers(xformers):
    assert parameters(our_xformers.memory_efficient_attention) == parameters(xformers.memory_efficient_attention)


@pytest.mark.parametrize("case", BIASES)
def test_xformers_biases(case, xformers):
    make = BIASES[case][0]

    def attend(module, *qkv):
        return [module.memory_efficient_attention(*qkv, make(module.fmha.attn_bias))]

    assert torch.equal(*(make(module.fmha.attn_bias).materialize((5, 7)) for module in (xformers, our_xformers)))
    # The real one has no backward pass for some of these when the lengths differ.
    compare(xformers, our_xformers, attend, (1, 5, 2, 64), (1, 7, 2, 64), (1, 7, 2, 64), grad=False)


def test_xformers_layouts_and_gradients(xformers):
    def with_bias(module, q, k, v, bias):
        return [module.memory_efficient_attention(q, k, v, bias, scale=0.1)]

    def in_blocks(module, *qkv):
        bias = module.fmha.BlockDiagonalMask.from_seqlens([30, 1, 33]).make_causal()
        return [module.memory_efficient_attention(*qkv, bias)]

    def grouped(module, q, k, v):
        return [module.memory_efficient_attention(q, k.expand_as(q), v.expand_as(q), module.LowerTriangularMask())]

    def padded(module, *qkv):
        bias = module.fmha.attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([1, 3], 32, [20, 7])
        return [module.memory_efficient_attention(*qkv, bias)]

    compare(xformers, our_xformers, with_bias, *[(2, 64, 2, 64)] * 3, (2, 2, 64, 64))
    compare(xformers, our_xformers, with_bias, *[(2, 64, 64)] * 4, grad=False)
    compare(xformers, our_xformers, in_blocks, *[(1, 64, 2, 64)] * 3)
    compare(xformers, our_xformers, grouped, (2, 64, 2, 3, 64), *[(2, 64, 2, 1, 64)] * 2, grad=False)
    compare(xformers, our_xformers, padded, (1, 4, 2, 64), *[(1, 64, 2, 64)] * 2, grad=False)


def test_rotary():
    theirs = real("flash_attn.layers.rotary")
    angles = torch.arange(40 * 16, device="cuda").view(40, 16).float()

    def packed(module, x):
        cos, sin = (table.to(DTYPE).to(x.dtype) for table in (angles.cos(), angles.sin()))
        firsts, offsets = ints(7, 0, device="cuda"), ints(0, 9, 30, device="cuda")
        return [module.apply_rotary_emb(x, cos, sin, True, False, firsts, offsets, 21)]

    def layer(module, qkv):
        return [module.RotaryEmbedding(32, device="cuda")(qkv, seqlen_offset=3)]

    for name in set(our_rotary.__all__) - {"RotaryEmbedding"}:
        assert parameters(getattr(our_rotary, name)) == parameters(getattr(theirs, name))
    compare(theirs, our_rotary, packed, (30, 2, 64))
    compare(theirs, our_rotary, layer, (2, 9, 3, 2, 64), grad=False)
