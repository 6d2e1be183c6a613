"""attnhub.flash_attn_interface against FlashAttention-3's documented meanings."""

import pytest
import torch
from torch.testing import assert_close

import attnhub
from attnhub import flash_attn as fa2
from attnhub import flash_attn_interface as fa3
from attnhub.conformance.oracle import reference
from tests.support.helpers import ints, qkv

OFFSETS = ints(0, 7, 7, 20, 48)
SCORING = {"softmax_scale": 0.3, "window_size": (5, 2), "softcap": 1.5}
MEANING = {"scale": 0.3, "window": (5, 2), "softcap": 1.5}


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.fixture
def inputs():
    torch.manual_seed(0)
    return qkv(kv_heads=2, dtype=torch.float64, grad=True)


def assert_same(got, truth, inputs):
    assert_close(tuple(got), tuple(truth))
    assert_close(*(torch.autograd.grad(out.sin().sum(), inputs) for out, _ in (got, truth)))


def test_dense(inputs):
    got = fa3.flash_attn_func(*inputs, **SCORING, num_splits=4, pack_gqa=True, sm_margin=8, return_attn_probs=True)
    assert_same(got, reference(*inputs, **MEANING), inputs)
    assert_close(fa3.flash_attn_func(*inputs, 0.3, True), reference(*inputs, scale=0.3, causal=True)[0])


def test_a_row_with_no_key_has_an_lse_of_minus_infinity(inputs):
    q, k, v = inputs
    out, lse = fa3.flash_attn_func(q, k[:, :20], v[:, :20], causal=True, return_attn_probs=True)
    assert not out[:, :4].any() and (lse[..., :4] == -torch.inf).all() and lse[..., 4:].isfinite().all()


def test_both_forms_of_packed_qkv(inputs):
    got = fa3.flash_attn_qkvpacked_func(torch.cat(inputs, 2), **SCORING, num_heads_q=4, return_attn_probs=True)
    assert_same(got, reference(*inputs, **MEANING), inputs)
    stacked = doubles(2, 9, 3, 2, 8)
    assert_close(fa3.flash_attn_qkvpacked_func(stacked, None, True), reference(*stacked.unbind(2), causal=True)[0])
    with pytest.raises(ValueError, match="num_heads_q"):
        fa3.flash_attn_qkvpacked_func(torch.cat(inputs, 2))


def test_varlen(inputs):
    packed = [x.flatten(0, 1) for x in inputs]
    got = fa3.flash_attn_varlen_func(*packed, OFFSETS, OFFSETS, 28, torch.tensor(28), **SCORING, return_attn_probs=True)
    assert_same(got, reference(*packed, cu_seqlens_q=OFFSETS, cu_seqlens_k=OFFSETS, **MEANING), inputs)


def cache_call(new):
    torch.manual_seed(0)
    angles = 3 * doubles(16, 2)
    return {
        "q": doubles(2, new, 4, 8), "k_cache": doubles(5, 8, 2, 8), "v_cache": doubles(5, 8, 2, 8),
        "k": doubles(2, new, 2, 8), "v": doubles(2, new, 2, 8), "rotary_cos": angles.cos(), "rotary_sin": angles.sin(),
        "cache_seqlens": ints(9, 2),
    }  # fmt: skip


PAGES = ints([4, 1], [0, 3])


@pytest.mark.parametrize(
    ("keywords", "in_fa2"),
    [({"causal": True},) * 2, ({}, {}), ({"window_size": (4, 1)},) * 2, ({"window_size": (15, 2)}, {})],
)
def test_a_cache_call_means_what_flash_attn_2s_does(keywords, in_fa2):
    ours, theirs = cache_call(3), cache_call(3)
    out, lse, *rest = fa3.flash_attn_with_kvcache(**ours, page_table=PAGES, **keywords, return_softmax_lse=True)
    assert_close(
        (out, lse), fa2.flash_attn_with_kvcache(**theirs, block_table=PAGES, **in_fa2, return_softmax_lse=True)
    )
    assert_close(ours, theirs)
    assert len(rest) == 2


def test_a_packed_cache_call_is_one_call_for_each_sequence():
    packed, apart, offsets = cache_call(3), cache_call(3), ints(0, 3, 4)
    packed |= {name: packed[name].flatten(0, 1)[:4] for name in "qkv"}
    out = fa3.flash_attn_with_kvcache(
        **packed, page_table=PAGES, cu_seqlens_q=offsets, cu_seqlens_k_new=offsets.clone(), max_seqlen_q=3, causal=True
    )
    expected = []
    for at, new in enumerate((3, 1)):
        own = {name: apart[name][at : at + 1, :new] for name in "qkv"} | {"cache_seqlens": apart["cache_seqlens"][[at]]}
        expected.append(fa3.flash_attn_with_kvcache(**apart | own, page_table=PAGES[[at]], causal=True)[0])
    assert_close((out, packed["k_cache"], packed["v_cache"]), (torch.cat(expected), apart["k_cache"], apart["v_cache"]))


@pytest.mark.parametrize(
    "name", ["qv", "q_descale", "k_descale", "v_descale", "attention_chunk", "seqused_q", "seqused_k"]
)
def test_an_argument_that_cannot_be_honoured_raises(name, inputs):
    given = {name: 8 if name == "attention_chunk" else torch.ones(1)}
    with pytest.raises(attnhub.UnsupportedError, match=name):
        fa3.flash_attn_varlen_func(*(x.flatten(0, 1) for x in inputs), OFFSETS, OFFSETS, 28, 28, **given)
    for call in () if name.startswith("seqused") else (fa3.flash_attn_func, fa3.flash_attn_with_kvcache):
        with pytest.raises(attnhub.UnsupportedError, match=name):
            call(*inputs, **given)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"rotary_seqlens": ints(1, 1)}, "rotary_seqlens"),
        ({"cu_seqlens_q": ints(0, 3, 6), "cu_seqlens_k_new": ints(0, 2, 6)}, "must equal cu_seqlens_q"),
        ({"cu_seqlens_q": ints(0, 3, 6), "cu_seqlens_k_new": ints(0, 3, 6)}, "only if causal"),
    ],
)
def test_a_cache_call_that_cannot_be_honoured_raises(keywords, message):
    with pytest.raises(attnhub.UnsupportedError, match=message):
        fa3.flash_attn_with_kvcache(**cache_call(3), page_table=PAGES, **keywords)
