"""attnhub.xformers against xformers' documented meanings."""

import pytest
import torch
from torch.testing import assert_close

import attnhub
from attnhub.xformers import ops
from attnhub.xformers.ops import memory_efficient_attention
from attnhub.xformers.ops.fmha import attn_bias
from tests.support.xformers_cases import BIASES


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def operands(queries=5, keys=7):
    return doubles(1, queries, 2, 8), doubles(1, keys, 2, 8), doubles(1, keys, 2, 4)


def additive(rows, keys=7):
    return torch.tensor([[str(key) in row for key in range(keys)] for row in rows.split()]).double().log()


def plain(q, k, v, bias=0.0, scale=8**-0.5):
    """For any number of head axes."""
    scores = torch.einsum("bq...d,bk...d->b...qk", q, k) * scale + bias
    return torch.einsum("b...qk,bk...d->bq...d", scores.softmax(-1), v)


def assert_same(got, expected, leaves):
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(out.sin().sum(), leaves, retain_graph=True) for out in (got, expected)))


@pytest.mark.parametrize("case", BIASES)
def test_each_bias_hides_what_it_says_and_builds_no_mask(case):
    (make, rows), inputs = BIASES[case], operands()
    bias = make(attn_bias).to("cpu")
    with attnhub.record() as decisions:
        assert_same(memory_efficient_attention(*inputs, bias, scale=0.3), plain(*inputs, additive(rows), 0.3), inputs)
    assert_close(bias.materialize((1, 2, 5, 7), torch.float64), additive(rows).expand(1, 2, 5, 7))
    assert not any(decision.problem.mask_shape or decision.problem.bias_shape for decision in decisions)


@pytest.mark.parametrize(
    ("bias", "rows"),
    [
        (attn_bias.LowerTriangularMask(), "0 01 012 012 012"),
        (attn_bias.BlockDiagonalMask.from_seqlens([2, 3], [1, 2]).make_causal(), "0 0 1 12 12"),
        (attn_bias.BlockDiagonalMask.from_seqlens([2, 3], [1, 2]).make_local_attention(2), "0 0 1 12 2"),
    ],
)
def test_top_left_with_more_queries_than_keys(bias, rows):
    inputs = operands(5, 3)
    assert_same(memory_efficient_attention(*inputs, bias), plain(*inputs, additive(rows, 3)), inputs)


@pytest.mark.parametrize("heads", [(), (2,), (2, 3)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_tensor_bias_in_each_layout(heads, is_causal):
    inputs, bias = [doubles(2, length, *heads, 8) for length in (5, 7, 7)], doubles(2, *heads, 5, 7)
    given = ops.LowerTriangularMask().add_bias(bias) if is_causal else bias
    expected = plain(*inputs, bias + additive(BIASES["top left"][1]) if is_causal else bias)
    assert_same(memory_efficient_attention(*inputs, given), expected, [*inputs, bias])


def test_expanded_groups_run_as_gqa():
    q, k, v = doubles(2, 5, 2, 3, 8), doubles(2, 7, 2, 1, 8), doubles(2, 7, 2, 1, 8)
    expanded = [x.expand(-1, -1, -1, 3, -1) for x in (k, v)]
    with attnhub.record() as decisions:
        assert_same(memory_efficient_attention(q, *expanded), plain(q, *expanded), (q, k, v))
    assert (decisions[0].problem.heads, decisions[0].problem.kv_heads) == (6, 2)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_list_of_batches_is_one_packed_call(compiled):
    batches = [doubles(2, 3, 2, 8), doubles(1, 5, 2, 8)]
    bias, x = ops.fmha.BlockDiagonalMask.from_tensor_list(batches)
    attend = torch.compile(
        lambda x, bias: memory_efficient_attention(x, x, x, bias), fullgraph=True, backend="eager", disable=not compiled
    )
    with attnhub.record() as decisions:
        outs = bias.split(attend(x, bias.make_causal()))
    causal = [torch.ones(n, n).tril().log() for n in (3, 5)]
    assert_close(outs, [plain(x, x, x, mask) for x, mask in zip(batches, causal, strict=True)])
    assert [(decision.problem.call, decision.problem.equal_lengths) for decision in decisions] == [("packed", True)]


def test_lists_of_queries_and_keys():
    qs, ks = [doubles(2, 3, 2, 8), doubles(1, 5, 2, 8)], [doubles(2, 4, 2, 8), doubles(1, 2, 2, 8)]
    bias, q, k, v = attn_bias.BlockDiagonalMask.from_tensor_lists_qkv(qs, ks, ks)
    assert_close(bias.split_queries(memory_efficient_attention(q, k, v, bias)), list(map(plain, qs, ks, ks)))
    assert_close(bias.split_kv(k), ks)


@pytest.mark.parametrize(
    ("kind", "rows"),
    [("BlockDiagonalPaddedKeysMask", "01 456 456"), ("BlockDiagonalCausalWithOffsetPaddedKeysMask", "01 45 456")],
)
def test_a_padded_cache(kind, rows):
    inputs, bias = operands(3, 8), getattr(attn_bias, kind).from_seqlens([1, 2], 4, [2, 3])
    assert_close(memory_efficient_attention(*inputs, bias), plain(*inputs, additive(rows, 8)))
    assert_close(bias.materialize((3, 8), torch.float64), additive(rows, 8))


def test_dropout_and_hints_and_autocast():
    q = torch.randn(1, 64, 1, 64)
    with torch.autocast("cpu"):
        weights = 64 * memory_efficient_attention(
            q * 0, q, torch.eye(64)[None, :, None], p=0.25, op=ops.MemoryEfficientAttentionFlashAttentionOp
        )
    assert weights.dtype == torch.float32 and 0.22 < (weights == 0).double().mean() < 0.28


class Custom(attn_bias.LowerTriangularMask):
    pass


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"attn_bias": Custom()}, attnhub.UnsupportedError, "is a Custom"),
        ({"output_dtype": torch.float32}, attnhub.UnsupportedError, "output_dtype"),
        ({"attn_bias": torch.zeros(5, 7)}, ValueError, r"must have shape \(1, 2, 5, 7\)"),
        ({"attn_bias": torch.ones(1, 2, 5, 7, dtype=torch.bool)}, TypeError, "attn_bias must be float"),
        ({"key": torch.zeros(1, 7, 8)}, ValueError, "must all be"),
        ({"attn_bias": attn_bias.BlockDiagonalMask.from_seqlens([9], [7], device="cpu")}, ValueError, "cu_seqlens_q"),
        ({"attn_bias": attn_bias.BlockDiagonalCausalMask.from_seqlens([9], [7])}, ValueError, r"tensors \(1, 9"),
    ],
)
def test_what_cannot_be_honoured_raises(change, error, message):
    with pytest.raises(error, match=message):
        memory_efficient_attention(**dict(zip(("query", "key", "value"), operands(), strict=True)) | change)


def test_bad_biases_are_refused_as_they_are_made():
    with pytest.raises(ValueError, match="equally many"):
        attn_bias.BlockDiagonalMask.from_seqlens([1, 2], [3])
    with pytest.raises(ValueError, match="window_size must be at least 1"):
        attn_bias.BlockDiagonalMask.from_seqlens([1, 2]).make_local_attention(0)
    with pytest.raises(ValueError, match="kv_padding is only 4"):
        attn_bias.BlockDiagonalPaddedKeysMask.from_seqlens([1], 4, [5])
