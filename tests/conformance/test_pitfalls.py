"""Small inputs on which attention kernels have gone wrong elsewhere, each held to the right value on every backend.

They use bfloat16 and head dim 64 unless the fault needs another, since each combination costs a build on a GPU.
"""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnhub
from attnhub.conformance.case import Case
from attnhub.conformance.oracle import reference
from attnhub.conformance.verdict import ROUNDING_FLOOR, check_case
from tests.support.helpers import (
    DEVICE,
    ON_CPU,
    backends_with,
    ints,
    is_interpreted,
    offsets,
    on,
    only,
    operands,
    randn,
)
from tests.support.holding import QKV, hold_call, hold_case, in_both_passes, unless_it_declares_a_refusal

pytestmark = pytest.mark.filterwarnings("error::attnhub.BackendFailureWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def one_hot(length, batch=1):
    """(batch, length, 2, 64). Sequence b picks out positions 64 * b onward."""
    eye = torch.eye(length, 64 * batch, device=DEVICE, dtype=torch.bfloat16).view(length, batch, 1, 64)
    return eye.transpose(0, 1).repeat(1, 1, 2, 1)


def side_by_side(x, width):
    """Undoes `one_hot`: (2, rows, width)."""
    return x.permute(2, 1, 0, 3).flatten(2)[..., :width].cpu()


def visible(seq_q, seq_k, causal=False, window=(None, None)):
    left, right = (math.inf if side in (None, -1) else side for side in window)
    positions = range(seq_k - seq_q, seq_k)
    rows = [[p - left <= j <= p + (0 if causal else right) for j in range(seq_k)] for p in positions]
    return torch.tensor(rows, dtype=torch.bool).view(seq_q, seq_k)


def assert_sees(out, lse, expected):
    """`out` is (2, Sq, Sk or more) and `lse` is (2, Sq), from equal scores and one-hot values."""
    out, seq_k = out.cpu(), expected.shape[1]
    assert torch.equal(out[..., :seq_k] > 0, expected.expand(2, -1, -1))
    assert out.count_nonzero() == 2 * expected.sum()
    torch.testing.assert_close(lse.cpu(), expected.sum(-1).log().expand(2, -1), atol=1e-4, rtol=0)


# One argument, several meanings

BANDS = pytest.mark.parametrize(
    "window",
    [{"causal": True}, {"window": (-1, 0)}, {"window": (3, 0)}, {"window": (1, 100)}, {"window": (None, 1)}],
    ids=str,
)


@on("causal")
@BANDS
@pytest.mark.parametrize("lengths", [(2, 5), (9, 9), (8, 2), (70, 200), (200, 200), (200, 70)], ids=str)
def test_the_mask_of_both_passes_is_exact(lengths, window, backend):
    seq_q, seq_k = lengths
    if is_interpreted(backend) and max(lengths) > 64:
        pytest.skip("too slow for Triton's interpreter")
    batch, expected = -(-max(lengths) // 64), visible(seq_q, seq_k, **window)

    def check(grad):
        q, k, _ = operands(batch, seq_q, seq_k)
        v = one_hot(seq_k, batch).requires_grad_(grad)
        out, lse = attnhub.attention(q.zero_(), k, v, **window, return_lse="detached", backend=backend)
        assert_sees(side_by_side(out.detach(), None), lse[0], expected)
        if grad:
            out.backward(one_hot(seq_q, batch))
            assert torch.equal(side_by_side(v.grad, seq_q).mT != 0, expected.expand(2, -1, -1))

    in_both_passes(check, backend)


@on("causal", call="packed")
@BANDS
@pytest.mark.parametrize("keys", [(5, 9, 2, 64), None], ids=["unequal", "equal"])
def test_the_mask_of_each_packed_sequence_is_exact(keys, window, backend):
    queries = 2, 9, 8, 40
    cu_q = offsets(queries)
    keys, cu_k = keys or queries, offsets(keys) if keys else cu_q
    q, k, v = randn(sum(queries), 2, 64).zero_(), randn(sum(keys), 2, 64), torch.cat([one_hot(n)[0] for n in keys])
    with unless_it_declares_a_refusal(backend):
        out, lse = attnhub.varlen_attention(q, k, v, cu_q, cu_k, 40, 64, **window, return_lse=True, backend=backend)
    for rows, rows_lse, seq_k in zip(out.split(queries), lse.split(queries, 1), keys, strict=True):
        assert_sees(rows.transpose(0, 1), rows_lse, visible(len(rows), seq_k, **window))


@on("causal", call="cache")
@BANDS
@pytest.mark.parametrize("seq_q", [1, 8])
def test_the_mask_over_a_cache_is_exact(seq_q, window, backend):
    held, (q, k, _) = (2, 8, 63), operands(3, seq_q, 64)
    with unless_it_declares_a_refusal(backend):
        out, lse = attnhub.kvcache_attention(
            q.zero_(), k, one_hot(64).repeat(3, 1, 1, 1), cache_lengths=ints(*held, device=DEVICE), finite_cache=True,
            **{"causal": False} | window, return_lse=True, backend=backend,
        )  # fmt: skip
    for sequence, seq_k in enumerate(held):
        assert_sees(out[sequence].transpose(0, 1), lse[sequence], visible(seq_q, seq_k, **window))


@on("alibi")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("call", ["dense", "packed", "cache"])
def test_alibi_measures_distance_from_the_bottom_right(call, causal, backend):
    (q, k, _), v, slopes = operands(1, 3, 9), one_hot(9), torch.tensor([0.5, 0.125])
    keywords = {"alibi_slopes": slopes.to(DEVICE), "causal": causal, "return_lse": True, "backend": backend}
    q.zero_()
    with unless_it_declares_a_refusal(backend):
        if call == "dense":
            out, lse = attnhub.attention(q, k, v, **keywords)
        elif call == "packed":
            out, lse = attnhub.varlen_attention(q[0], k[0], v[0], offsets([3]), offsets([9]), 3, 9, **keywords)
        else:
            out, lse = attnhub.kvcache_attention(q, k, v, cache_lengths=9, finite_cache=True, **keywords)
    scores = -slopes[:, None, None] * (torch.arange(6, 9)[:, None] - torch.arange(9)).abs()
    scores = scores.masked_fill(~visible(3, 9, causal), -math.inf)
    weights = out.view(3, 2, 64).transpose(0, 1)[..., :9].float().cpu()
    torch.testing.assert_close(weights, scores.softmax(-1), rtol=2**-6, atol=0)  # two roundings to bfloat16
    torch.testing.assert_close(lse.view(2, 3).cpu(), scores.logsumexp(-1), rtol=0, atol=1e-4)


# An argument or gradient is dropped


@on()
def test_a_boolean_mask_is_applied_or_refused(backend):
    if backend in map(only, backends_with("mask")):
        hold_case(Case(queries=(10,), mask="qk"), backend)
    else:
        with pytest.raises(attnhub.UnsupportedError, match="does not support mask"):
            check_case(Case(queries=(10,), mask="qk"), backend, DEVICE)


@on(backward=True)
@pytest.mark.parametrize("causal", [False, True])
def test_the_backward_pass_uses_the_forward_mask(causal, backend):
    hold_case(Case(queries=(40,), causal=causal), backend)


@on()
def test_a_loss_of_the_lse_alone_has_its_gradient_or_is_refused(backend):
    inputs = [x.requires_grad_() for x in operands()]
    if backend not in map(only, backends_with("lse_grad", backward=True)):
        with pytest.raises(attnhub.UnsupportedError, match="backward: "):
            attnhub.attention(*inputs, return_lse=True, backend=backend)
        return
    got = torch.autograd.grad(attnhub.attention(*inputs, return_lse=True, backend=backend)[1].sum(), inputs)
    exact = [x.detach().double().requires_grad_() for x in inputs]
    for gradient, truth in zip(got, torch.autograd.grad(reference(*exact)[1].sum(), exact[:2]), strict=False):
        assert (gradient - truth).abs().max() <= 2**-7 * truth.abs().max()
    assert not got[2].any()


@on("bias_grad", backward=True)
def test_a_gradient_for_the_bias_alone(backend):
    hold_call(operands(), backend, wanted=("bias",), bias=randn(1, 2, 32, 32))


@on("sinks_grad", backward=True)
def test_a_gradient_for_the_sinks_alone(backend):
    hold_call(operands(), backend, wanted=("sinks",), sinks=randn(2, dtype=torch.float32) + 3)


# Empty rows and sequences


@on("mask")
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float32, 8), (torch.bfloat16, 64)])
def test_fully_masked_rows_give_zeros(dtype, dim, backend):
    q, k, v = (randn(1, 8, 1, dim, dtype=dtype).requires_grad_() for _ in QKV)
    mask = (torch.arange(8, device=DEVICE) < 4)[:, None].repeat(1, 1, 1, 8)
    with unless_it_declares_a_refusal(backend):
        out, lse = attnhub.attention(q, k, v, mask=mask, return_lse="detached", backend=backend)
    out.backward(torch.randn_like(out))
    assert not out[:, 4:].any() and not q.grad[:, 4:].any()
    assert (lse[..., 4:] == -math.inf).all()
    assert all(x.isfinite().all() and x.any() for x in (out, q.grad, k.grad, v.grad))


@on()
@pytest.mark.parametrize(("batch", "seq_q", "seq_k"), [(2, 5, 0), (2, 0, 5), (0, 5, 5)])
def test_zero_sizes(batch, seq_q, seq_k, backend):
    hold_call([randn(batch, length, 2, 64) for length in (seq_q, seq_k, seq_k)], backend)


@on("causal")
def test_parts_without_keys_merge_to_nothing(backend):
    q, k, v = operands(1, 8, 2)
    with unless_it_declares_a_refusal(backend):
        out, lse = attnhub.attention(q, k, v, causal=True, return_lse=True, backend=backend)
        no_out, no_lse = attnhub.attention(q, k[:, :0], v[:, :0], return_lse=True, backend=backend)
    assert not out[:, :6].any() and (lse[..., :6] == -math.inf).all()
    torch.testing.assert_close(attnhub.merge([no_out, out], [no_lse, lse]), (out, lse), rtol=0, atol=0)


@on("gqa", call="packed")
def test_keys_without_queries_get_zero_gradients(backend):
    queries, keys = ((0, 12, 8, 0), (3, 12, 8, 5)) if ON_CPU else ((0, 1208, 840, 0), (130, 1208, 840, 77))
    hold_case(Case("packed", queries, keys, heads=4, kv_heads=1, dim=256), backend)


@on(call="packed")
def test_empty_first_middle_and_last_sequences(backend):
    hold_case(Case("packed", (0, 9, 0, 7, 5, 0), (0, 4, 6, 0, 11, 0)), backend)


# Extreme scores


@on()
def test_one_huge_token_gives_its_value(backend):
    x = torch.full((1, 1, 1, 64), 133120.0, dtype=torch.bfloat16, device=DEVICE)
    with unless_it_declares_a_refusal(backend):
        out = attnhub.attention(x, x, x, backend=backend)
    # A documented limit: these overflow on scores near 2**30, which no adapter can see coming. They must give NaN.
    assert torch.equal(out, x) or (backend.startswith(("fa2", "fa3", "fa4")) and out.isnan().all())


@on()
@pytest.mark.parametrize("shift", [-100.0, -1e5, 1e5])
def test_shifted_scores(shift, backend):
    hold_case(Case(queries=(41 if ON_CPU else 141,), shift=shift), backend)


@on("mask")
@pytest.mark.parametrize("feature", [{"mask": "qk"}, {"bias": "qk", "learned": False}], ids=["mask", "bias"])
def test_very_low_scores_with_a_mask_tensor(feature, backend):
    hold_case(Case(queries=(64,), shift=-100.0, **feature), backend)


@on()
@pytest.mark.parametrize(("seq_q", "seq_k"), [(1, 128), (2, 2), (5, 1)])
def test_very_low_scores_with_very_few_tokens(seq_q, seq_k, backend):
    hold_case(Case(queries=(seq_q,), keys=(seq_k,), shift=-100.0), backend)


@pytest.mark.parametrize("backend", ["auto", *backends_with("bias_grad", "sinks", backward=True)])
@pytest.mark.parametrize(("dtype", "low"), [(torch.bfloat16, None), (torch.float32, None), (torch.bfloat16, -1e30)])
@pytest.mark.parametrize("causal", [False, True])
def test_rows_that_a_bias_hides_with_a_huge_number_have_true_gradients(causal, dtype, low, backend):
    """Left padding as an additive mask. The scores of those rows all round to one value, so they average v."""
    low, later = low or torch.finfo(dtype).min, ~visible(70, 70, causal=True).to(DEVICE)
    bias = torch.zeros(2, 1, 70, 70, dtype=dtype, device=DEVICE).masked_fill(later, low)
    bias[0, :, :, :9] = low
    leaves = [x.to(dtype).requires_grad_() for x in (*operands(2, 70), bias)]
    out, d_out = attnhub.attention(*leaves[:3], bias=leaves[3], causal=causal, backend=backend), randn(2, 70, 2, 64)
    truth = reference(*(x.double() for x in leaves[:3]), bias=leaves[3], causal=causal)[0]
    results = [(x, *torch.autograd.grad(x, leaves, d_out.to(x.dtype))) for x in (out, truth)]
    for got, wanted in zip(*results, strict=True):
        allowed = (ROUNDING_FLOOR[dtype] + 1) * torch.finfo(dtype).eps * wanted.abs().max().item()
        torch.testing.assert_close(got.double(), wanted.double(), rtol=0, atol=allowed)


@on("bias", "sinks_grad", backward=True)
@pytest.mark.parametrize("sink", [-torch.inf, 0.0, -(2.0**80)])
def test_a_sink_shares_a_row_that_a_bias_hides_with_a_huge_number(sink, backend):
    q, k, v = operands(seq=7)
    sinks, bias = torch.full((2,), sink, device=DEVICE, requires_grad=True), q.new_full((1, 1, 1, 7), -(2.0**80))
    out = attnhub.attention(q, k, v.fill_(1).requires_grad_(), bias=bias, sinks=sinks, backend=backend)
    dv, d_sinks = torch.autograd.grad(out.sum(), (v, sinks))
    of_keys = {-torch.inf: 1, 0: 0, -(2.0**80): 7 / 8}[sink]
    torch.testing.assert_close(dv, torch.full_like(dv, of_keys))
    torch.testing.assert_close(d_sinks, torch.full_like(sinks, -7 * 64 * of_keys * (1 - of_keys)))


# NaN


@on("causal")
@pytest.mark.parametrize("seq", [5, 40])
@pytest.mark.parametrize("name", QKV)
def test_nan_reaches_the_output_and_no_other_head(name, seq, backend):
    inputs = operands(1, seq)
    inputs[QKV.index(name)][0, 0, 1, 7] = math.nan
    out = attnhub.attention(*inputs, causal=True, backend=backend)
    assert out[0, : 1 if name == "q" else seq, 1, 7].isnan().all()
    assert out[:, :, 0].isfinite().all()


@on()
@pytest.mark.parametrize("name", ["bias", "sinks", "alibi_slopes", "softcap"])
def test_nan_passes_through_features(name, backend):
    q, k, v = operands()
    bias, per_head = randn(1, 2, 32, 32), torch.tensor([0.5, math.nan], device=DEVICE)
    bias[0, 1, 3, 9] = math.nan
    if name == "softcap":
        q[0, 3, 1, 7] = math.nan
    value = {"bias": bias, "softcap": 30.0}.get(name, per_head)
    with unless_it_declares_a_refusal(backend):
        out = attnhub.attention(q, k, v, **{name: value}, backend=backend)
    row = out[0, 3, 1].isnan()
    assert row.any() if (backend, name) == ("fa4", "sinks") else row.all()  # see its adapter
    assert out[:, :, 0].isfinite().all()


@on()
def test_nan_survives_a_merge(backend):
    """A kernel that gives such a row an LSE of -inf makes it look absent."""
    q, k, v = operands(1, 32, 64)
    k[0, 40, 1, 7] = math.nan
    halves = zip(k.split(32, 1), v.split(32, 1), strict=True)
    parts = [attnhub.attention(q, *half, return_lse=True, backend=backend) for half in halves]
    out, _ = attnhub.merge(*zip(*parts, strict=True))
    assert out[:, :, 1].isnan().all()
    assert out[:, :, 0].isfinite().all()


@on(call="cache")
def test_nan_in_a_used_slot_reaches_the_output_and_the_merge(backend):
    q, k, v = operands(2, 1, 64)
    k[1, 3, 0, 7] = math.nan
    out, lse = attnhub.kvcache_attention(q, k, v, cache_lengths=9, finite_cache=True, return_lse=True, backend=backend)
    for x in out, attnhub.merge([out], [lse])[0]:
        assert x.isnan().any(-1).nonzero().tolist() == [[1, 0, 0]]


# Memory outside the live range


@on(call="packed")
def test_tokens_past_the_last_offset_give_exact_zeros(backend):
    cu_seqlens = offsets([9, 14])

    def check(grad):
        inputs = [x[0].requires_grad_(grad) for x in operands(1, 40)]
        junk = [torch.full_like(inputs[0], math.nan) for _ in range(8)]
        del junk  # for the allocator to hand out again
        out, lse = attnhub.varlen_attention(*inputs, *[cu_seqlens] * 2, 14, 14, return_lse="detached", backend=backend)
        gradients = torch.autograd.grad(out, inputs, torch.randn_like(out)) if grad else ()
        assert all(x[:23].isfinite().all() and not x[23:].any() for x in (out, *gradients))
        assert (lse[:, 23:] == -math.inf).all()

    in_both_passes(check, backend)


@on("nonfinite_cache", call="cache")
def test_nan_in_unused_slots_has_no_effect(backend):
    q, k, v = operands(2, 1, 3)
    k[0, 1:] = v[0, 1:] = math.nan
    hold_call((q, k, v), backend, wanted=(), cache_lengths=ints(1, 3, device=DEVICE))


# Strides, dtypes and devices

LAYOUTS = {
    "heads-first": lambda: [randn(2, 2, 33, 64).transpose(1, 2) for _ in QKV],
    "seq-first": lambda: [randn(33, 2, 2, 64).transpose(0, 1) for _ in QKV],
    "fused": lambda: randn(2, 33, 3, 2, 64).unbind(2),
    "expanded-heads": lambda: [randn(2, 33, 2, 64), *(randn(2, 33, 1, 64).expand(-1, -1, 2, -1) for _ in "kv")],
    "expanded-batch": lambda: [randn(2, 33, 2, 64), *(randn(1, 33, 2, 64).expand(2, -1, -1, -1) for _ in "kv")],
    "offset-by-one": lambda: [randn(2 * 33 * 2 * 64 + 1)[1:].view(2, 33, 2, 64) for _ in QKV],
    "dim-first": lambda: [randn(2, 33, 64, 2).mT for _ in QKV],
}


@on("causal")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(layout, backend):
    """Every layout has one shape, so a plan cached by shape alone is also caught."""
    hold_call(LAYOUTS[layout](), backend, make_gradient=lambda _: LAYOUTS[layout]()[1], causal=True)


@on("causal")
def test_one_shape_in_another_dtype(backend):
    for dtype in torch.bfloat16, torch.float16:
        hold_call([x.to(dtype) for x in operands(1, 33)], backend, wanted=(), causal=True)


@on("mask")
@pytest.mark.parametrize("layout", ["fused", "expanded-heads"])
def test_strided_inputs_with_a_transposed_mask(layout, backend):
    hold_call(LAYOUTS[layout](), backend, mask=(randn(2, 1, 33, 33) > -0.5).mT)


@on("gqa", backward=True)
def test_the_gradient_of_a_plain_sum(backend):
    q, k, v = randn(1, 32, 4, 64), randn(1, 32, 1, 64), randn(1, 32, 1, 64)
    hold_call((q, k, v), backend, make_gradient=lambda like: like.new_ones(()).expand(like.shape))


@on("bias")
def test_a_float32_causal_bias_with_half_inputs(backend):
    hold_call(operands(), backend, bias=torch.full((32, 32), -math.inf, device=DEVICE).triu(1)[None, None])


@on()
def test_results_are_ordinary_tensors(backend):
    """A view would forbid this, on the backends that return one."""
    with torch.no_grad():
        results = attnhub.attention(*operands(), return_lse=True, backend=backend)
    for x in results:
        assert x.stride() == torch.empty(x.shape).stride()
        x += torch.ones((), device=DEVICE, requires_grad=True)
        assert x.requires_grad


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@on()
def test_tensors_on_a_gpu_that_is_not_current(backend):
    with torch.cuda.device(1):
        hold_call(operands(), backend)


# Randomness and repeatability


@on("dropout")
def test_dropout_is_fresh_and_follows_the_seed(backend):
    inputs, outs = operands(), []
    for seed in 1, None, 1, 2:
        if seed:
            torch.manual_seed(seed)
        outs.append(attnhub.attention(*inputs, dropout_p=0.25, backend=backend))
    assert [torch.equal(outs[0], out) for out in outs[1:]] == [False, True, False]


@on(backward=True)
@pytest.mark.parametrize("dropout_p", [0.0, 0.25])
def test_a_checkpoint_recomputed_after_use_backend_has_ended(dropout_p, backend):
    q, k, _ = operands()
    v, d_out = one_hot(32).requires_grad_(), one_hot(32)
    with unless_it_declares_a_refusal(backend), attnhub.use_backend(backend):
        attnhub.explain(q, k, v, dropout_p=dropout_p)  # torch 2.11 leaves a checkpoint's hooks on if it raises
        out = checkpoint(attnhub.attention, q, k, v, dropout_p=dropout_p, use_reentrant=False)
    out.backward(d_out)
    weights, backward_weights = side_by_side(out.detach(), 32), side_by_side(v.grad, 32).mT
    torch.testing.assert_close(backward_weights, weights, rtol=2**-5, atol=0)  # two roundings on either side


@on("deterministic", backward=True)
def test_a_deterministic_backward_pass_repeats_bit_for_bit(backend):
    hold_case(Case(queries=(40 if ON_CPU else 1500,), causal=True, deterministic=True), backend)


@on("causal")
def test_a_compiled_call_gives_what_an_eager_one_gives(backend):
    def attend(q, k, v):
        return attnhub.attention(q, k, v, causal=True, backend=backend)

    def check(grad):
        inputs = [x.requires_grad_(grad) for x in operands()]
        expected = attend(*inputs)
        out = torch.compile(attend, fullgraph=True, backend="aot_eager")(*inputs)
        assert torch.equal(out, expected) and out.stride() == expected.stride()
        if grad:
            torch.testing.assert_close(*(torch.autograd.grad(x, inputs, expected) for x in (out, expected)))

    torch.compiler.reset()
    in_both_passes(check, backend)


# Defects of one version


@on("gqa", call="packed")
@pytest.mark.parametrize(("queries", "kv_heads"), [((1, 1, 1), 4), ((1, 1, 1), 1), ((1, 0, 1), 1)])
def test_packed_sequences_of_one_query(queries, kv_heads, backend):
    hold_case(Case("packed", queries, (9, 3, 20) if ON_CPU else (512, 512, 300), heads=4, kv_heads=kv_heads), backend)


@on("gqa")
def test_one_causal_query_with_few_key_heads(backend):
    hold_case(Case(queries=(1,), keys=(33 if ON_CPU else 1000,), heads=4, kv_heads=1, causal=True), backend)
