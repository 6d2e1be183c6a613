"""attnhub.flash_attn against flash-attn's documented meanings. test_flash_attn_gpu.py compares it with the real one."""

import inspect

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import attnhub
from attnhub import flash_attn as fa
from attnhub.conformance.oracle import reference
from attnhub.flash_attn import bert_padding
from tests.support.helpers import ints, qkv

SHARED = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
LENGTHS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {SHARED}",
    "flash_attn_kvpacked_func": f"q, kv, {SHARED}",
    "flash_attn_qkvpacked_func": f"qkv, {SHARED}",
    "flash_attn_varlen_func": f"q, k, v, {LENGTHS}, {SHARED}, block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {LENGTHS}, {SHARED}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {SHARED}",
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
        "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
        "return_softmax_lse=False"
    ),
}
SLOPES = torch.tensor([0.5, 0.25, 0.1, 0.02])
OFFSETS = ints(0, 7, 7, 20, 48)
FORMS = {
    "func": lambda q, k, v, *rest: fa.flash_attn_func(q, k, v, *rest),
    "kvpacked": lambda q, k, v, *rest: fa.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), *rest),
    "qkvpacked": lambda q, k, v, *rest: fa.flash_attn_qkvpacked_func(torch.stack([q, k, v], 2), *rest),
    "varlen": lambda q, k, v, *rest: fa.flash_attn_varlen_func(q, k, v, OFFSETS, OFFSETS, 28, 28, *rest),
    "varlen_kvpacked": lambda q, k, v, *rest: fa.flash_attn_varlen_kvpacked_func(
        q, torch.stack([k, v], 1), OFFSETS, OFFSETS, 28, 28, *rest
    ),
    "varlen_qkvpacked": lambda q, k, v, *rest: fa.flash_attn_varlen_qkvpacked_func(
        torch.stack([q, k, v], 1), OFFSETS, 28, *rest
    ),
}


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64)


def inputs_for(form):
    q, k, v = qkv(kv_heads=4 if "qkv" in form else 2, dtype=torch.float64, grad=True)
    if "varlen" not in form:
        return (q, k, v), {}
    return [x.flatten(0, 1) for x in (q, k, v)], {"cu_seqlens_q": OFFSETS, "cu_seqlens_k": OFFSETS}


@pytest.mark.parametrize("name", SIGNATURES)
def test_names_order_and_defaults(name):
    parameters = inspect.signature(getattr(fa, name)).parameters.values()
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == SIGNATURES[name]
    assert getattr(fa.flash_attn_interface, name) is getattr(fa, name)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("positional", "meaning"),
    [
        ((), {}),
        ((0.0, 0.3, True), {"scale": 0.3, "causal": True}),
        ((0.0, None, False, (5, 2), 1.5, SLOPES, True), {"window": (5, 2), "softcap": 1.5, "alibi_slopes": SLOPES}),
        ((0.0, None, True, [-7, 9], -1.0), {"causal": True}),
    ],
)
def test_outputs_and_gradients(form, positional, meaning):
    inputs, packing = inputs_for(form)
    out, truth = FORMS[form](*inputs, *positional), reference(*inputs, **packing, **meaning)[0]
    d_out = torch.randn_like(out)
    assert_close(out, truth)
    assert_close(torch.autograd.grad(out, inputs, d_out), torch.autograd.grad(truth, inputs, d_out))


@pytest.mark.parametrize("form", FORMS)
def test_return_attn_probs_gives_the_lse_with_its_true_gradient(form):
    inputs, packing = inputs_for(form)
    out, lse, probabilities = FORMS[form](*inputs, 0.0, None, True, (-1, -1), 0.0, None, False, True)
    truth = reference(*inputs, **packing, causal=True)
    assert_close((out, lse, probabilities), (*truth, out.new_empty(0)))
    assert_close(torch.autograd.grad(lse.sum(), inputs[:2]), torch.autograd.grad(truth[1].sum(), inputs[:2]))


@pytest.mark.parametrize("form", FORMS)
def test_dropout_and_determinism_reach_the_backend(form):
    with attnhub.record() as decisions:
        FORMS[form](*inputs_for(form)[0], 0.25, None, False, (-1, -1), 0.0, None, True)
    problem = decisions[0].problem
    assert (problem.dropout_p, problem.deterministic) == (0.25, True)


@pytest.mark.parametrize("form", FORMS)
def test_return_attn_probs_with_dropout_gives_the_lse_and_no_pattern(form):
    inputs, packing = inputs_for(form)
    torch.manual_seed(0)
    out, lse, pattern = FORMS[form](*inputs, 0.25, None, True, (-1, -1), 0.0, None, False, True)
    torch.manual_seed(0)
    plain = FORMS[form](*inputs, 0.25, None, True)
    assert_close((out, lse, pattern), (plain, reference(*inputs, **packing, causal=True)[1], out.new_empty(0)))
    assert_close(torch.autograd.grad(out.sum(), inputs), torch.autograd.grad(plain.sum(), inputs))


WINDOWS = {
    "tensor": lambda left, right, device: torch.tensor([left, right], device=device),
    "0-D sides": lambda left, right, device: tuple(torch.tensor([left, right], device=device)),
    "1-D sides": lambda left, right, device: [torch.tensor([left], device=device), torch.tensor([right])],
    "array": lambda left, right, _: np.array([left, right]),
    "NumPy sides": lambda left, right, _: (np.int32(left), np.array(right)),
}


@pytest.mark.parametrize("sides", [(5, 2), (-3, 1)])
@pytest.mark.parametrize("kind", WINDOWS)
def test_a_window_may_be_a_tensor_or_an_array(kind, sides, device):
    window, meaning = WINDOWS[kind](*sides, device), (max(sides[0], -1), sides[1])
    for form, call in FORMS.items():
        inputs, packing = inputs_for(form)
        assert_close(call(*inputs, 0.0, None, False, window), reference(*inputs, **packing, window=meaning)[0])
    q, k, v = qkv(seq=3, keys=16, dtype=torch.float64)
    assert_close(fa.flash_attn_with_kvcache(q, k, v, window_size=window), reference(q, k, v, window=meaning)[0])


BOXES = {
    "0-D tensor": torch.tensor,
    "1-D tensor": lambda x: torch.tensor([x]),
    "NumPy scalar": lambda x: np.array(x)[()],
    "0-D array": np.array,
}


@pytest.mark.parametrize("box", BOXES.values(), ids=BOXES)
def test_every_scalar_may_be_a_tensor_or_a_numpy_value(box):
    q, k, v = qkv(dtype=torch.float64)
    scoring = {"softmax_scale": 0.5, "causal": True, "softcap": 2.0}
    training = scoring | {"dropout_p": 0.0, "deterministic": True, "return_attn_probs": True}
    packed = training | {"max_seqlen_q": 28, "max_seqlen_k": 28}
    flat, tables = [x.flatten(0, 1) for x in (q, k, v)], {"block_table": ints([0, 1], [0, 1], [1, 0], [0, 1])}
    step = (q[:, :2], k.clone(), v.clone(), k[:, :2], v[:, :2], *doubles(2, 24, 8), ints(3, 9))
    cache = scoring | {"rotary_interleaved": False, "num_splits": 2, "return_softmax_lse": True}
    for function, tensors, more, numbers in [
        (fa.flash_attn_func, (q, k, v), {}, training),
        (fa.flash_attn_varlen_func, (*flat, OFFSETS, OFFSETS), {}, packed),
        (fa.flash_attn_varlen_func, (flat[0], k, v, OFFSETS, OFFSETS), tables, packed),
        (fa.flash_attn_with_kvcache, step, {}, cache),
    ]:
        boxed = {name: box(number) for name, number in numbers.items()}
        assert_close(function(*tensors, **more, **boxed), function(*tensors, **more, **numbers))
    packed, places, *_ = bert_padding.unpad_input(q, torch.ones(2, 24))
    assert_close(bert_padding.pad_input(packed, places, box(2), box(24)), q)


@pytest.mark.parametrize("length", [np.int64(9), torch.tensor(9)], ids=["NumPy", "tensor"])
def test_one_length_may_stand_for_every_sequence(length):
    q, k, v = qkv(seq=3, keys=16, dtype=torch.float64)
    assert_close(fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=length), reference(q, k[:, :9], v[:, :9])[0])


def test_none_is_false_and_false_is_zero():
    q, k, v = qkv(dtype=torch.float64)
    out = fa.flash_attn_func(q, k, v, False, causal=None, deterministic=None, return_attn_probs=None)
    assert_close(out, reference(q, k, v)[0])


def test_a_malformed_call_raises_flash_attns_error_and_attnhubs_in_one():
    q, k, v = qkv()
    for error, call in [
        (TypeError, lambda: fa.flash_attn_func(q, k.double(), v)),
        (TypeError, lambda: fa.flash_attn_func(q, k, v, window_size=torch.tensor([2.5, 1]))),
        (TypeError, lambda: fa.flash_attn_func(q, k, v, window_size=torch.tensor([1, 2, 3]))),
        (ValueError, lambda: fa.flash_attn_varlen_func(q, k, v, OFFSETS, OFFSETS, 28, 28)),
        (ValueError, lambda: fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=25)),
    ]:
        with pytest.raises(error) as caught:
            call()
        assert isinstance(caught.value, RuntimeError)


def test_a_row_without_keys_has_flash_attns_lse():
    out, lse, _ = fa.flash_attn_func(*qkv(seq=5, keys=2), causal=True, return_attn_probs=True)
    assert (out[:, :3] == 0).all() and (lse[..., :3] == torch.inf).all() and lse[..., 3:].isfinite().all()


def test_max_seqlen_may_be_a_tensor(device):
    q, k, v = (x.flatten(0, 1) for x in qkv(device=device))
    offsets = OFFSETS.to(device)
    longest = offsets.diff().max()
    expected = fa.flash_attn_varlen_func(q, k, v, offsets, offsets, 28, 28)
    assert torch.equal(fa.flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest), expected)
    compiled = torch.compile(fa.flash_attn_varlen_func, fullgraph=True, backend="eager")
    assert_close(compiled(q, k, v, offsets, offsets, longest, longest), expected)


def test_autocast_leaves_half_types_alone():
    half = qkv(dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        kept, cast = fa.flash_attn_func(*half), fa.flash_attn_func(*qkv())
    assert torch.equal(kept, fa.flash_attn_func(*half)) and cast.dtype == torch.bfloat16


def test_varlen_reads_a_paged_cache():
    q, k, v, table = doubles(9, 4, 16), doubles(6, 8, 2, 16), doubles(6, 8, 2, 16), ints([4, 1, 3], [2, 0, 5])
    offsets_q, offsets_k = ints(0, 3, 9), ints(0, 21, 31)
    flat = [torch.cat([x[table[0]].flatten(0, 1)[:21], x[table[1]].flatten(0, 1)[:10]]) for x in (k, v)]
    for causal in False, True:
        got = fa.flash_attn_varlen_func(
            q, k, v, offsets_q, offsets_k, 6, 21, causal=causal, return_attn_probs=True, block_table=table
        )
        assert_close(got[:2], reference(q, *flat, cu_seqlens_q=offsets_q, cu_seqlens_k=offsets_k, causal=causal))


def turn(x, angles, interleaved):
    """Rotary as a product of complex numbers, for x (S, H, D) and angles (S, rotary dim / 2)."""
    half = angles.shape[-1]
    real = torch.arange(half) * (2 if interleaved else 1)
    imaginary = real + (1 if interleaved else half)
    product, turned = torch.complex(x[..., real], x[..., imaginary]) * (1j * angles[:, None]).exp(), x.clone()
    turned[..., real], turned[..., imaginary] = product.real, product.imag
    return turned


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(
    ("queries", "new", "keywords", "query_step"),
    [
        (1, 1, {}, 0),
        (4, 4, {"causal": True}, 1),
        (4, 4, {}, 0),
        (4, 4, {"window_size": (6, -1)}, 1),
        (4, 4, {"window_size": (99, -1)}, 0),  # flash-attn drops a window that is wider than the cache
        (2, 5, {"causal": True}, 1),
        (5, 2, {"causal": True, "cache_leftpad": ints(3, 0)}, 1),
        (1, 3, {"cache_batch_idx": ints(2, 0)}, 0),
        (3, 3, {"causal": True, "cache_batch_idx": ints(1, 2), "cache_leftpad": ints(3, 1), "softcap": 2.0}, 1),
    ],
)
def test_append_with_flash_attns_rotary_positions(queries, new, keywords, query_step, interleaved):
    q, k, v = doubles(2, queries, 4, 24), doubles(2, new, 2, 24), doubles(2, new, 2, 24)
    caches, lengths, angles = doubles(2, 3, 20, 2, 24), ints(11, 4), doubles(20, 8)
    expected = caches.clone()
    out, lse = fa.flash_attn_with_kvcache(
        q, *caches, k, v, angles.cos(), angles.sin(), lengths, rotary_interleaved=interleaved, alibi_slopes=SLOPES,
        return_softmax_lse=True, **keywords,
    )  # fmt: skip
    meaning = {"causal": keywords.get("causal"), "window": keywords.get("window_size"), "alibi_slopes": SLOPES}
    for b, held in enumerate([11, 4]):
        row, start = keywords.get("cache_batch_idx", [0, 1])[b], keywords.get("cache_leftpad", [0, 0])[b]
        expected[0, row, held : held + new] = turn(k[b], angles[held : held + new], interleaved)
        expected[1, row, held : held + new] = v[b]
        turned = turn(q[b], angles[held + query_step * torch.arange(queries)], interleaved)
        live = expected[:, row, None, start : held + new]
        assert_close(
            (out[b, None], lse[b, None]), reference(turned[None], *live, softcap=keywords.get("softcap"), **meaning)
        )
    assert_close(caches, expected)
    assert lengths.tolist() == [11, 4]


def test_the_cache_call_is_not_causal_and_reads_every_slot_by_default():
    q, k, v = qkv(seq=3, keys=16, dtype=torch.float64)
    assert_close(fa.flash_attn_with_kvcache(q, k, v), reference(q, k, v)[0])
    assert_close(fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=9), reference(q, k[:, :9], v[:, :9])[0])
    pages = [x.view(4, 8, 4, 32).flip(0) for x in (k, v)]
    paged = fa.flash_attn_with_kvcache(q, *pages, block_table=ints([3, 2], [1, 0]), num_splits=2)
    assert_close(paged, reference(q, k, v)[0])


def test_the_cache_call_runs_outside_no_grad_but_has_no_backward():
    q, k, v = qkv(seq=1, grad=True)
    caches = torch.zeros(2, 2, 8, 4, 32)
    out = fa.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0)
    assert_close(out, v)
    assert not caches.requires_grad
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.sum().backward()


def test_what_cannot_be_honoured_raises():
    q, k, v = qkv()
    with pytest.raises(attnhub.UnsupportedError, match="block_table"):
        fa.flash_attn_varlen_func(q[0], k, v, ints(0, 24), ints(0, 24), 24, 24, 0.1, block_table=ints([0]))
    with pytest.raises(ValueError, match=r"qkv must be \(batch, seq, 3, heads, dim\)"):
        fa.flash_attn_qkvpacked_func(torch.stack([q, k], 2))
    with pytest.raises(ValueError, match="need cache_seqlens"):
        fa.flash_attn_with_kvcache(q, k, v, k, v)
    with pytest.raises(ValueError, match="cache_batch_idx cannot be combined"):
        fa.flash_attn_with_kvcache(q, k, v, cache_batch_idx=ints(0, 1), block_table=ints([0], [1]))
    with pytest.raises(ValueError, match="passes the capacity"):
        fa.flash_attn_with_kvcache(q, k, v, k, v, cache_seqlens=1)
    with pytest.raises(ValueError, match="a row for each of a sequence's 24 slots"):
        fa.flash_attn_with_kvcache(q[:, :2], k, v, k[:, :2], v[:, :2], *torch.ones(2, 10, 8), cache_seqlens=1)


def test_it_compiles_as_one_graph():
    def step(q, k, v, caches, lengths, table):
        out = fa.flash_attn_qkvpacked_func(torch.stack([q, k, v], 2), causal=True, window_size=(2, -1))
        return out + fa.flash_attn_with_kvcache(q, caches[0], caches[1], k, v, table.cos(), table.sin(), lengths)

    q, k, v = qkv(seq=4)
    caches, rest = torch.randn(2, 2, 16, 4, 32), (ints(3, 9), torch.randn(16, 8))
    compiled_caches = list(caches.clone())
    got = torch.compile(step, fullgraph=True, backend="eager")(q, k, v, compiled_caches, *rest)
    assert_close((got, compiled_caches), (step(q, k, v, caches, *rest), list(caches)))


def test_unpad_and_pad():
    states = torch.randn(3, 4, 2, 5, requires_grad=True)
    mask = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]])
    packed, places, offsets, longest, used = bert_padding.unpad_input(states, mask)
    assert_close(packed, states[mask.bool()])
    assert_close((places, offsets, used), (torch.tensor([0, 1, 9, 10, 11]), ints(0, 2, 2, 5), ints(2, 0, 3)))
    assert type(longest) is int and longest == 3
    restored = bert_padding.pad_input(packed, places, 3, 4)
    assert_close(restored, states * mask[..., None, None])
    assert_close(torch.autograd.grad(restored.sum(), states)[0], mask[..., None, None].expand_as(states).float())

    spare = torch.tensor([[0, 0, 1, 1], [1, 0, 0, 0], [0, 0, 0, 0]])
    packed, _, offsets, longest, used = bert_padding.unpad_input(states, mask, spare)
    assert (len(packed), offsets.tolist(), longest, used.tolist()) == (8, [0, 4, 5, 8], 4, [2, 0, 3])
    with pytest.raises(ValueError, match=r"attention_mask must have the \(batch, seq\)"):
        bert_padding.unpad_input(states, mask[:, :3])


def test_unpad_concatenated_sequences():
    states, lengths = torch.arange(10).view(2, 5, 1), torch.tensor([[1, 2, 0, 0, 0], [4, 1, 0, 0, 0]])
    packed, places, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(states, lengths)
    assert packed.flatten().tolist() == places.tolist() == [0, 1, 2, 5, 6, 7, 8, 9]
    assert_close((offsets, longest), (ints(0, 1, 3, 7, 8), 4))


def test_the_residual_carries_its_own_gradient():
    x = torch.randn(4, 3, requires_grad=True)
    rows, residual = bert_padding.index_first_axis_residual(x, torch.tensor([2, 0]))
    (2 * rows.sum() + residual.sum()).backward()
    assert_close(rows, x[[2, 0]])
    assert x.grad[:, 0].tolist() == [3, 1, 3, 1]
