"""A malformed call gets one clear error before any kernel runs, and ordinary spellings just work."""

import math

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import attnhub
from attnhub.conformance.oracle import reference
from tests.support.fakes import Wrapped, staged
from tests.support.helpers import ints, meta_qkv, qkv


@pytest.fixture
def spy(tmp_path):
    """A backend that would serve every call, and lists those that reach it."""
    torch.manual_seed(0)
    with staged(tmp_path) as stage:
        yield stage.add_backend("spy")


def dense(**changes):
    return dict(zip("qkv", qkv(2, 6, 4, 8, keys=10, kv_heads=2), strict=True)) | changes


def packed(**changes):
    operands = {name: x[0] for name, x in dense().items()}
    offsets = {"cu_seqlens_q": ints(0, 2, 6), "cu_seqlens_k": ints(0, 7, 10), "max_seqlen_q": 4, "max_seqlen_k": 7}
    return operands | offsets | changes


def cached(**changes):
    (q, k_new, v_new), (_, k_cache, v_cache) = qkv(2, 3, 4, 8, kv_heads=2), qkv(2, 10, 2, 8)
    names = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "k_new": k_new, "v_new": v_new}
    return names | {"cache_lengths": ints(2, 7)} | changes


def zeros(*shape, **keywords):
    return torch.zeros(shape, **keywords)


BAD_SCALARS = [
    ({"causal": "yes"}, TypeError, "causal must be True or False, but is 'yes'"),
    ({"causal": None}, TypeError, "causal must be True or False, but is None"),
    ({"causal": np.zeros(3)}, TypeError, "causal must be True or False"),
    ({"scale": math.nan}, ValueError, "scale must be finite.* nan"),
    ({"scale": 1e39}, ValueError, "scale must be finite in float32"),
    ({"scale": torch.tensor(0.5)}, TypeError, "scale must be a Python number, but is a torch.float32 tensor"),
    ({"scale": True}, TypeError, "scale must be a Python number"),
    ({"softcap": -1.0}, ValueError, "softcap must be positive.* -1.0"),
    ({"softcap": math.inf}, ValueError, "softcap must be finite"),
    ({"window": 4}, TypeError, r"window=4 is ambiguous.*\(3, 0\) keeps 4 keys.*\(4, 0\) keeps"),
    ({"window": 0}, TypeError, "window must be a pair .* or None for no window, but is 0"),
    ({"window": -1}, TypeError, "window must be a pair .* or None for no window, but is -1"),
    ({"window": (1, 2, 3)}, TypeError, r"window must be a pair.*\(1, 2, 3\)"),
    ({"window": (-2, 0)}, ValueError, "window must be 0 or more.* -2"),
    ({"window": (2.5, 0)}, TypeError, "window must be an int.* 2.5"),
    ({"return_lse": "yes"}, ValueError, "return_lse must be True, False or \"detached\", but is 'yes'"),
    ({"backend": 3}, TypeError, "backend must be a string.* 3"),
    ({"backend": "fa5"}, ValueError, "unknown backend 'fa5'.*Did you mean 'fa"),
    ({"sinks": zeros(2)}, ValueError, r"sinks must have shape \(4,\).*\(2,\)"),
    ({"sinks": [0.0] * 4}, TypeError, "sinks must be a tensor"),
    ({"alibi_slopes": zeros(3, 4)}, ValueError, r"alibi_slopes must have shape \(4,\) or \(2, 4\).*\(3, 4\)"),
    ({"alibi_slopes": zeros(4, requires_grad=True)}, ValueError, "alibi_slopes requires a gradient.*detach"),
    ({"alibi_slopes": zeros(4, device="meta")}, ValueError, "alibi_slopes is on meta, but q is on cpu"),
    ({"q": None}, TypeError, "q must be a tensor, but is None"),
]
BAD_DENSE = [
    ({"layout": "BHSD"}, ValueError, 'layout must be "bshd" or "bhsd", but is \'BHSD\''),
    ({"layout": ["bshd"]}, ValueError, "layout must be"),
    ({"q": zeros(2, 6, 32)}, ValueError, r"q must be 4-D, \(batch, seq, heads, dim\), but has shape \(2, 6, 32\)"),
    ({"q": np.zeros((2, 6, 4, 8))}, TypeError, "q must be a tensor, but is of type ndarray"),
    ({"q": zeros(2, 6, 4, 8).to_sparse()}, TypeError, "q must be an ordinary strided tensor"),
    ({"q": zeros(2, 6, 4, 8, dtype=torch.int64)}, TypeError, "q must be float16.*torch.int64"),
    ({"q": zeros(2, 6, 4, 8, dtype=torch.float8_e4m3fn)}, TypeError, "q must be float16.*float8"),
    ({"q": zeros(2, 6, 4, 8).half()}, TypeError, "share a dtype, but are torch.float16, torch.float32 and"),
    ({"v": zeros(2, 10, 2, 8, device="meta")}, ValueError, "v is on meta, but q is on cpu"),
    ({"q": zeros(3, 6, 4, 8)}, ValueError, "batch size, but have 3 and 2"),
    ({"q": zeros(2, 6, 4, 16)}, ValueError, "head dim, but have 16 and 8"),
    ({"q": zeros(2, 6, 5, 8)}, ValueError, "the 2 heads of k must divide the 5 heads of q.$"),
    ({"v": zeros(2, 9, 2, 8)}, ValueError, r"k and v must agree.*\(2, 10, 2, 8\) and \(2, 9, 2, 8\)"),
    ({"v": zeros(2, 9, 2, 8), "layout": "bhsd"}, ValueError, r"\(2, 10, 2, 8\) and \(2, 9, 2, 8\)"),
    ({"layout": "bhsd"}, ValueError, "10 heads of k must divide the 6 heads of q. Are the heads and seq axes swapped"),
    ({name: x.transpose(1, 2) for name, x in dense().items()}, ValueError, "axes swapped.*layout"),
    ({"dropout_p": 1.0}, ValueError, "dropout_p must be at least 0 and below 1, but is 1.0"),
    ({"dropout_p": -0.1}, ValueError, "dropout_p must be at least 0 and below 1, but is -0.1"),
    ({"dropout_p": math.nan}, ValueError, "dropout_p must be finite"),
    ({"dropout_p": None}, TypeError, "dropout_p must be a Python number, but is None"),
    ({"deterministic": "no"}, TypeError, "deterministic must be True or False"),
    ({"mask": zeros(2, 10).bool()}, ValueError, r"mask must be 4-D.*\(2, 10\).*mask\[:, None, None, :\]"),
    ({"bias": zeros(4, 6, 10)}, ValueError, r"bias must be 4-D.*bias\[:, None\].*bias\[None\]"),
    ({"mask": zeros(2, 1, 10, 6).bool()}, ValueError, r"\(2, 4, 6, 10\) or 1, but its shape is \(2, 1, 10, 6\)"),
    ({"bias": zeros(1, 2, 6, 10)}, ValueError, "each axis of bias"),
    ({"mask": zeros(2, 1, 1, 10)}, TypeError, "mask must be boolean.*as bias"),
    ({"mask": zeros(2, 1, 1, 10).long()}, TypeError, r"mask must be boolean.*mask.bool\(\)"),
    ({"bias": zeros(2, 1, 1, 10).bool()}, TypeError, "bias must be a float tensor.*as mask"),
    ({"key_range": ints(1, 2)}, TypeError, "key_range must be a pair"),
    ({"key_range": (0, 5)}, TypeError, "start of key_range must be a tensor, but is 0"),
    ({"key_range": (None, ints(1, 2, 3))}, ValueError, r"end of key_range.*batch 2, but has \(3,\)"),
    ({"key_range": (zeros(2), None)}, TypeError, "start of key_range must hold integers"),
]
BAD_PACKED = [
    ({"q": zeros(1, 6, 4, 8)}, ValueError, r"q must be 3-D, \(tokens, heads, dim\)"),
    ({"cu_seqlens_q": [0, 2, 6]}, TypeError, r"cu_seqlens_q must be a tensor, but is \[0, 2, 6\]"),
    ({"cu_seqlens_q": zeros(3)}, TypeError, "cu_seqlens_q must hold integers"),
    ({"cu_seqlens_q": ints()}, ValueError, "cu_seqlens_q must have batch . 1 entries.*empty"),
    ({"cu_seqlens_q": ints(0, 6)}, ValueError, "batch . 1 entries, but have 2 and 3"),
    ({"cu_seqlens_q": ints(-1, 4, 6)}, ValueError, "cu_seqlens_q must start at 0 or above, but starts at -1"),
    ({"cu_seqlens_k": ints(0, 7, 5)}, ValueError, "cu_seqlens_k must never fall, but goes from 7 to 5"),
    ({"cu_seqlens_k": ints(0, 7, 11)}, ValueError, "cu_seqlens_k ends at 11, but k has only 10 tokens"),
    ({"cu_seqlens_k": torch.tensor([0, 7, 2**32 + 10])}, ValueError, "k has only 10 tokens"),
    ({"max_seqlen_q": 3}, ValueError, "max_seqlen_q is 3, but cu_seqlens_q has a sequence of 4"),
    ({"max_seqlen_k": 0}, ValueError, "max_seqlen_k is 0, but cu_seqlens_k has a sequence of 7"),
    ({"max_seqlen_k": -1}, ValueError, "max_seqlen_k must be 0 or more"),
    ({"max_seqlen_k": None}, TypeError, "max_seqlen_k must be an int on the host, but is None"),
    ({"max_seqlen_k": zeros(dtype=torch.int32, device="meta")}, TypeError, "max_seqlen_k must be an int on the host"),
]
BAD_CACHED = [
    ({"cache_lengths": ints(2, 8)}, ValueError, "holds 8, which with 3 new tokens passes the capacity of 10"),
    ({"cache_lengths": 8}, ValueError, "holds 8, which with 3 new tokens passes the capacity of 10"),
    ({"cache_lengths": torch.tensor([2, 2**32 + 1])}, ValueError, "passes the capacity of 10"),
    ({"cache_lengths": [2, 7]}, TypeError, r"cache_lengths must be an int on the host, but is \[2, 7\]"),
    ({"cache_lengths": ints(2)}, ValueError, r"cache_lengths must have shape \(batch,\) with batch 2"),
    ({"cache_starts": ints(0, 0, 0)}, ValueError, "cache_starts must have shape"),
    ({"max_seqlen_k": 9}, ValueError, "max_seqlen_k is 9, but a sequence has 10 keys"),
    ({"max_seqlen_q": 2}, ValueError, "max_seqlen_q is 2, but q has sequences of 3"),
    ({"v_new": None}, ValueError, "k_new and v_new go together, but v_new is None"),
    ({"v_new": zeros(2, 2, 2, 8)}, ValueError, r"same tokens, but are \(2, 3, 2, 8\) and \(2, 2, 2, 8\)"),
    ({"v_new": zeros(2, 3, 4, 8)}, ValueError, r"v_new must have.*\(2, 8\), but has shape \(2, 3, 4, 8\)"),
    ({"v_new": zeros(2, 3, 2, 8).half()}, TypeError, "v_new must have the cache's dtype"),
    ({"v_cache": zeros(1, 10, 2, 8).expand(2, -1, -1, -1)}, ValueError, "v_new cannot be written into an expanded"),
    ({"k_cache": zeros(5, 10, 2, 8), "v_cache": zeros(5, 10, 2, 8)}, ValueError, "has 5. A paged cache needs page_t"),
    ({"page_table": ints(0, 1)}, ValueError, r"page_table must have shape \(batch, pages per sequence\)"),
    ({"page_table": ints(0, 2)[:, None]}, ValueError, r"page_table\[1, 0\] is 2, but must be from 0 to 1"),
    ({"page_table": ints(-1, 1)[:, None]}, ValueError, r"page_table\[0, 0\] is -1"),
    ({"cu_seqlens_q": ints(0, 3, 6)}, ValueError, "q must be 3-D"),
    ({"rotary_cos": zeros(10, 4)}, TypeError, "rotary_sin must be a tensor, but is None"),
    ({"rotary_cos": zeros(10, 8), "rotary_sin": zeros(10, 8)}, ValueError, r"\(positions, at most 4\)"),
    ({"rotary_cos": zeros(9, 4), "rotary_sin": zeros(9, 4)}, ValueError, "capacity of 9.*rotary_cos"),
    ({"rotary_cos": zeros(10, 4), "rotary_sin": zeros(10, 4), "k_new": None, "v_new": None}, ValueError, "need k_new"),
    ({"k_new": zeros(2, 3, 2, 8, requires_grad=True)}, ValueError, "k_new requires a gradient.*torch.no_grad"),
    ({"finite_cache": "yes"}, TypeError, "finite_cache must be True or False"),
    ({"backend": "sdpa-cpu", "softcap": 5.0}, attnhub.UnsupportedError, "sdpa-cpu: does not support softcap"),
]


@pytest.mark.parametrize(("changes", "error", "words"), BAD_SCALARS + BAD_DENSE)
def test_a_bad_dense_call(changes, error, words, spy):
    for function in attnhub.attention, attnhub.explain:
        with pytest.raises(error, match=words):
            function(**dense(**changes))
    assert not spy.calls


@pytest.mark.parametrize(("changes", "error", "words"), BAD_SCALARS + BAD_PACKED)
def test_a_bad_packed_call(changes, error, words, spy):
    with pytest.raises(error, match=words):
        attnhub.varlen_attention(**packed(**changes))
    assert set(spy.calls) <= {"probe"}


@pytest.mark.parametrize(("changes", "error", "words"), BAD_SCALARS + BAD_CACHED)
def test_a_refused_cache_call_has_written_nothing(changes, error, words, spy):
    arguments = cached(**changes)
    before = arguments["k_cache"].clone(), arguments["v_cache"].clone()
    with pytest.raises(error, match=words):
        attnhub.kvcache_attention(**arguments)
    assert torch.equal(arguments["k_cache"], before[0])
    assert torch.equal(arguments["v_cache"], before[1])
    assert set(spy.calls) <= {"probe"}


def test_lengths_given_as_an_int_are_checked_on_any_device():
    with pytest.raises(ValueError, match="passes the capacity of 1024"):
        attnhub.kvcache_attention(*meta_qkv(), cache_lengths=1025)
    with pytest.raises(ValueError, match="max_seqlen_k is 9, but a sequence has 10 keys"):
        attnhub.kvcache_attention(*meta_qkv(), cache_lengths=10, max_seqlen_k=9)


@pytest.mark.parametrize(
    ("spelling", "meaning"),
    [
        ({"window": [3, 1]}, {"window": (3, 1)}),
        ({"window": (np.int64(3), np.int32(-1))}, {"window": (3, None)}),
        ({"window": (2**70, -1)}, {}),
        ({"window": (None, None)}, {}),
        ({"window": (3, 2), "causal": True}, {"window": (3, 0)}),
        ({"causal": np.True_}, {"causal": True}),
        ({"causal": 1}, {"causal": True}),
        ({"scale": np.float32(0.5), "softcap": np.float64(2)}, {"scale": 0.5, "softcap": 2.0}),
        ({"scale": 1, "softcap": 2}, {"scale": 1.0, "softcap": 2.0}),
        ({"softcap": 0, "dropout_p": np.float32(0)}, {}),
        ({"key_range": [None, torch.tensor([4, 2**40])]}, {"key_range": (None, ints(4, 10))}),
        ({"key_range": (torch.tensor([-(2**40), 3]), None)}, {"key_range": (ints(0, 3), None)}),
        ({"key_range": (None, None)}, {}),
        ({"sinks": torch.arange(8.0).bfloat16()[::2]}, {"sinks": torch.arange(0.0, 8, 2)}),
        ({"alibi_slopes": torch.ones(1, 1).double().expand(2, 4)}, {"alibi_slopes": torch.ones(4)}),
    ],
)
def test_ordinary_spellings(spelling, meaning):
    arguments = dense()
    torch.testing.assert_close(attnhub.attention(**arguments, **spelling), reference(**arguments, **meaning)[0])


@pytest.mark.parametrize(
    "spelling",
    [
        {"cu_seqlens_q": torch.tensor([0, 2, 6]), "cu_seqlens_k": torch.tensor([0, 9, 7, 9, 10])[::2]},
        {"max_seqlen_q": np.int64(4), "max_seqlen_k": torch.tensor(7)},
        {"max_seqlen_q": 10**9, "max_seqlen_k": 2**40},
    ],
)
def test_ordinary_spellings_of_a_packed_batch(spelling):
    arguments = packed()
    torch.testing.assert_close(attnhub.varlen_attention(**arguments | spelling), reference(**arguments)[0])


@pytest.mark.parametrize(
    "lengths", [5, np.int64(5), torch.tensor([5, 5]), torch.tensor([5], dtype=torch.int32).expand(2)]
)
def test_ordinary_spellings_of_cache_lengths(lengths):
    arguments = cached(page_table=torch.tensor([[1], [0]]))
    out = attnhub.kvcache_attention(**arguments | {"cache_lengths": lengths})
    operands = [arguments.pop(name) for name in ("q", "k_cache", "v_cache")]
    expected, _ = reference(*operands, **arguments | {"cache_lengths": 5})
    torch.testing.assert_close(out, expected)
    assert (torch.as_tensor(lengths) == 5).all()


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (attnhub.attention, dense(causal=True, dropout_p=0.5, mask=torch.ones(1, 1, 1, 10).bool())),
        (attnhub.varlen_attention, packed(causal=True)),
        (attnhub.kvcache_attention, cached(page_table=ints(1, 0)[:, None], cache_starts=ints(1, 1))),
    ],
)
def test_the_device_comes_from_the_tensors_and_not_from_the_default(function, arguments):
    torch.manual_seed(0)
    expected = function(**arguments)
    torch.manual_seed(0)
    with torch.device("meta"):
        assert torch.equal(function(**arguments), expected)


def test_an_append_is_noticed_by_autograd():
    arguments = cached()
    loss = (arguments["k_cache"] * torch.ones(1, requires_grad=True)).sum()
    attnhub.kvcache_attention(**arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_cache_call_works_in_inference_mode():
    with torch.inference_mode():
        arguments = cached()
        attnhub.kvcache_attention(**arguments)
    assert torch.equal(arguments["v_cache"][1, 7:], arguments["v_new"][1])


def test_a_forward_mode_derivative_of_a_cache_call_raises():
    function, arguments, name = attnhub.kvcache_attention, cached(), "k_new"
    x = arguments[name]
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        function(**arguments | {name: forward_ad.make_dual(x, x)})

    def hidden_by_an_inner_jvp(outer):
        one = torch.tensor(1.0)
        return torch.func.jvp(lambda inner: inner * function(**arguments | {name: outer}), (one,), (one,))[1]

    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(hidden_by_an_inner_jvp, (x,), (x,))


@pytest.mark.parametrize(("kind", "dropout_p"), [("wrapped", 0.0), ("wrapped", 0.5), ("batched", 0.0)])
def test_a_backend_gets_an_incoming_gradient_that_has_memory(kind, dropout_p, spy, monkeypatch):
    q, k, v = qkv(grad=True)
    out, d_out = attnhub.attention(q, k, v, dropout_p=dropout_p), torch.randn(q.shape)
    (expected,) = torch.autograd.grad(out, q, d_out, retain_graph=True)
    backward, seen = spy.backward, []

    def watched(problem, tensors, saved, d_out, d_lse):
        seen.append((type(d_out), d_out.data_ptr() != 0))
        return backward(problem, tensors, saved, d_out, d_lse)

    monkeypatch.setattr(spy, "backward", watched)
    if kind == "wrapped":
        (dq,) = torch.autograd.grad(out, q, Wrapped(d_out))
    else:
        dq = torch.autograd.grad(out, q, d_out[None], is_grads_batched=True)[0][0]
    assert seen == [(torch.Tensor, True)]
    assert torch.equal(dq, expected)


@pytest.mark.parametrize(("return_lse", "has_gradient"), [(True, True), ("detached", False)])
def test_a_detached_lse_says_so(return_lse, has_gradient):
    out, lse = attnhub.attention(*qkv(grad=True), return_lse=return_lse)
    assert out.requires_grad
    assert lse.requires_grad == has_gradient


@pytest.mark.parametrize("function", [attnhub.attention, attnhub.varlen_attention])
def test_autocast_casts_q_k_and_v_alone(function):
    arguments = (dense if function is attnhub.attention else packed)(
        sinks=torch.randn(4), alibi_slopes=torch.rand(4), return_lse=True
    )
    q = arguments["q"].requires_grad_()
    arguments["v"] = arguments["v"].half()
    with torch.autocast("cpu", torch.bfloat16):
        out, lse = function(**arguments)
        (dq,) = torch.autograd.grad(out.sum(), q)
    expected = function(**arguments | {name: arguments[name].bfloat16() for name in "qkv"})
    assert (out.dtype, lse.dtype, dq.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    torch.testing.assert_close((out, lse, dq), (*expected, *torch.autograd.grad(expected[0].sum(), q)), rtol=0, atol=0)


def test_autocast_leaves_float64_alone():
    with torch.autocast("cpu", torch.bfloat16):
        out, lse = attnhub.attention(*qkv(dtype=torch.float64), return_lse=True)
    assert out.dtype == lse.dtype == torch.float64


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_under_autocast_a_cache_keeps_its_dtype_and_gets_the_append(dtype):
    angles = torch.randn(10, 4)
    arguments = cached(rotary_cos=angles.cos(), rotary_sin=angles.sin())
    cast = {name: arguments[name].to(dtype, copy=True) for name in ("q", "k_cache", "v_cache", "k_new", "v_new")}
    arguments |= {name: cast[name].clone() for name in ("k_cache", "v_cache")}
    with torch.autocast("cpu", torch.bfloat16):
        out = attnhub.kvcache_attention(**arguments)
    torch.testing.assert_close(out, attnhub.kvcache_attention(**arguments | cast), rtol=0, atol=0)
    assert torch.equal(arguments["k_cache"], cast["k_cache"])
    assert torch.equal(arguments["v_cache"][0, 2:5], cast["v_new"][0])


@pytest.mark.parametrize("backend", ["sdpa-cpu", "sdpa-chunked"])
@pytest.mark.parametrize("shape", [(2, 6, 4, 8), (1, 1, 4, 8), (2, 6, 1, 8), (2, 0, 4, 8)])
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_output_strides_depend_on_the_shape_alone(layout, shape, backend):
    batch, seq, heads, dim = shape
    heads_first = torch.randn(batch, heads, seq, dim)
    for x in heads_first.transpose(1, 2), heads_first.transpose(1, 2).contiguous():
        x = x.transpose(1, 2) if layout == "bhsd" else x
        out, lse = attnhub.attention(x, x, x, layout=layout, return_lse=True, backend=backend)
        assert (out.transpose(1, 2) if layout == "bhsd" else out).stride() == torch.empty(shape).stride()
        assert lse.stride() == torch.empty(batch, heads, seq).stride()


def parts_of(q, k, v, *spans, **keywords):
    results = [attnhub.attention(q, k[:, span], v[:, span], return_lse=True, **keywords) for span in spans]
    return [out for out, _ in results], [lse for _, lse in results]


@pytest.mark.parametrize("stacked", [False, True])
def test_merge_gives_the_whole_and_its_gradients(stacked):
    inputs = qkv(keys=30, kv_heads=2, dtype=torch.float64, grad=True)
    outs, lses = parts_of(*inputs, slice(7), slice(7, 7), slice(7, 29), slice(29, None))
    merged = attnhub.merge(torch.stack(outs), torch.stack(lses)) if stacked else attnhub.merge(outs, lses)
    whole = reference(*inputs)
    incoming = [torch.randn_like(x) for x in whole]
    torch.testing.assert_close(merged, whole)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs, incoming) for each in (merged, whole)))


def test_merge_takes_packed_parts_and_keeps_dtypes():
    q, k, v = qkv(1, dtype=torch.bfloat16)
    outs, lses = parts_of(q, k, v, slice(7), slice(7, None))
    out, lse = attnhub.merge([x[0] for x in outs], [x[0] for x in lses])
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    assert out.is_contiguous() and lse.is_contiguous()
    torch.testing.assert_close((out, lse), tuple(x[0] for x in attnhub.merge(outs, lses)), rtol=0, atol=0)


def test_merge_never_reads_an_absent_part():
    out, lse = torch.randn(1, 3, 2, 8), torch.randn(1, 2, 3) + 1e4
    out[:, 0], lse[..., 0] = 0, -math.inf
    leaves = [x.requires_grad_() for x in (out, torch.full_like(out, math.nan), lse, torch.full_like(lse, -math.inf))]
    merged = attnhub.merge(leaves[:2], leaves[2:])
    torch.testing.assert_close(merged, (out, lse))
    d_out, d_absent, d_lse, d_absent_lse = torch.autograd.grad(merged, leaves, [torch.ones_like(x) for x in merged])
    assert not (d_absent.any() or d_absent_lse.any() or d_out[:, 0].any() or d_lse[..., 0].any())
    torch.testing.assert_close((d_out[:, 1:], d_lse[..., 1:]), (torch.ones(1, 2, 2, 8), torch.ones(1, 2, 2)))


def test_merge_keeps_nan():
    outs, lses = parts_of(*qkv(), slice(7), slice(7, None))
    lses[0][0, 1, 2], outs[1][1, 3, 0] = math.nan, math.nan
    out, lse = attnhub.merge(outs, lses)
    assert out.isnan().any(-1).nonzero().tolist() == [[0, 2, 1], [1, 3, 0]]
    assert lse.isnan().nonzero().tolist() == [[0, 1, 2]]


@pytest.mark.parametrize(
    ("outs", "lses", "error", "words"),
    [
        (None, None, TypeError, "outs must be a sequence of tensors"),
        ([], [], ValueError, "at least one"),
        ([zeros(1, 6, 4, 8)] * 2, [zeros(1, 4, 6)], ValueError, "have 2 and 1"),
        ([zeros(1, 6, 4, 8)], [None], TypeError, r"lses\[0\] must be a tensor"),
        ([zeros(6, 8)], [zeros(6)], ValueError, r"outs\[0\] is \(6, 8\)"),
        ([zeros(1, 4, 6, 8)], [zeros(1, 4, 6)], ValueError, r"lses\[0\] must have shape \(1, 6, 4\).*bhsd"),
        ([zeros(6, 4, 8), zeros(6, 4, 8).half()], [zeros(4, 6)] * 2, ValueError, r"outs\[1\] is torch.float16"),
        ([zeros(6, 4, 8)], [zeros(4, 6, device="meta")], ValueError, "must be on cpu"),
    ],
)
def test_a_bad_merge(outs, lses, error, words):
    with pytest.raises(error, match=words):
        attnhub.merge(outs, lses)


@pytest.mark.parametrize("device", ["cpu", "meta"])  # the object itself is always on the CPU
@pytest.mark.parametrize("name", ["mask", "bias"])
@pytest.mark.parametrize(
    ("maker", "keys", "fix"),
    [
        ("causal_lower_right", 9, "causal=True instead"),
        ("causal_upper_left", 6, "causal=True instead"),
        ("causal_upper_left", 9, "attnhub.scaled_dot_product_attention"),
    ],
)
def test_a_causal_bias_object_gets_one_error_with_the_fix(maker, keys, fix, name, device):
    from torch.nn.attention import bias

    with pytest.raises(TypeError, match=rf"{name} is {maker}\(6, {keys}\), .*{fix}"):
        attnhub.attention(*qkv(seq=6, keys=keys, device=device), **{name: getattr(bias, maker)(6, keys)})
