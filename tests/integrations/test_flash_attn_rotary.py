"""attnhub.flash_attn's rotary embedding, against multiplication by complex numbers."""

import pytest
import torch
from torch.testing import assert_close

import attnhub
from attnhub.flash_attn.layers import rotary
from attnhub.flash_attn.ops.triton.rotary import apply_rotary
from tests.support.helpers import ints

ANGLES = torch.arange(12.0).double()[:, None] * 100 ** -(torch.arange(3).double() / 3)
TABLES = ANGLES.cos(), ANGLES.sin()


def doubles(*shape):
    torch.manual_seed(0)
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def turned(x, first=0, interleaved=False):
    """For one sequence, or a batch that starts at one position."""
    real, imaginary = (slice(0, 6, 2), slice(1, 6, 2)) if interleaved else (slice(0, 3), slice(3, 6))
    z = torch.complex(x[..., real], x[..., imaginary]) * (1j * ANGLES[first : first + x.shape[-3], None]).exp()
    out = x.clone()
    out[..., real], out[..., imaginary] = z.real, z.imag
    return out


def assert_same(got, expected, x):
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(out.sin().sum(), x) for out in (got, expected)))


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_batch_with_each_kind_of_offset(interleaved):
    x = doubles(2, 5, 3, 8)
    assert_same(rotary.apply_rotary_emb(x, *TABLES, interleaved, False, 7), turned(x, 7, interleaved), x)
    expected = torch.stack([turned(x[0], 4, interleaved), turned(x[1], 0, interleaved)])
    assert_same(rotary.apply_rotary_emb(x, *TABLES, interleaved, seqlen_offsets=torch.tensor([4, 0])), expected, x)
    assert_same(rotary.apply_rotary_emb_torch(x, *(t[:5] for t in TABLES), interleaved), turned(x, 0, interleaved), x)


@pytest.mark.parametrize("firsts", [2, ints(1, 9, 3)])
def test_packed_sequences_each_count_from_their_own_start(firsts):
    x, (first, _, last) = doubles(9, 3, 8), [2] * 3 if isinstance(firsts, int) else firsts.tolist()
    out = rotary.apply_rotary_emb(x, *TABLES, seqlen_offsets=firsts, cu_seqlens=ints(0, 4, 4, 9), max_seqlen=5)
    assert_same(out, torch.cat([turned(x[:4], first), turned(x[4:], last)]), x)


def test_the_conjugate_turns_back():
    x = doubles(2, 5, 3, 8)
    assert_close(apply_rotary(apply_rotary(x, *TABLES, 3), *TABLES, 3, conjugate=True), x)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_views_of_a_split_are_turned_in_place(compiled):
    def model(x):
        q, _ = (x * 1).unbind(2)
        return rotary.apply_rotary_emb(q, *TABLES, inplace=True), q.detach()

    x = doubles(2, 5, 2, 3, 8)
    out, q = torch.compile(model, fullgraph=True, backend="aot_eager", disable=not compiled)(x)
    assert_same(out, turned(x[:, :, 0]), x)
    assert_close(q, out)


def test_learned_tables_get_their_gradient_in_place_too():
    x, cos = doubles(2, 5, 3, 8).detach(), TABLES[0].clone().requires_grad_()
    assert_same(*(rotary.apply_rotary_emb(x.clone(), cos, TABLES[1], inplace=flag) for flag in (True, False)), cos)


@pytest.mark.parametrize("grad", [False, True])
def test_the_module_turns_q_and_k_and_leaves_v(grad):
    module, x = rotary.RotaryEmbedding(6, base=100).bfloat16(), doubles(2, 5, 3, 2, 8).requires_grad_(grad)
    expected = torch.stack([turned(x[:, :, 0], 2), turned(x[:, :, 1], 2), x[:, :, 2]], 2)
    module(x[:, :1] * 1)  # the tables must grow after this
    q, kv = module(x[:, :, 0] * 1, x[:, :, 1:] * 1, seqlen_offset=2)
    outs = [
        module(x * 1, seqlen_offset=2),
        module(x.flatten(2, 3) * 1, seqlen_offset=ints(2, 2), max_seqlen=7, num_heads_q=2).view(x.shape),
        torch.cat([q[:, :, None], kv], 2),
    ]
    close = {"atol": 1e-5, "rtol": 0}  # its angles are float32
    assert_close(outs, [expected] * 3, **close)
    if grad:
        assert_close(*(torch.autograd.grad(out.sin().sum(), x) for out in (sum(outs), 3 * expected)), **close)


def test_a_position_beyond_the_tables_is_never_passed_off_as_turned():
    x = doubles(2, 5, 3, 8)
    with pytest.raises(ValueError, match="13 positions"):
        rotary.apply_rotary_emb(x, *TABLES, seqlen_offsets=8)
    out = rotary.apply_rotary_emb(x, *TABLES, seqlen_offsets=ints(8, 0))
    assert out.isnan().any((2, 3)).nonzero().tolist() == [[0, 4]]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="at most 2 columns"):
        rotary.apply_rotary_emb(doubles(2, 5, 3, 4), *TABLES)
    with pytest.raises(attnhub.UnsupportedError, match="scale_base"):
        rotary.RotaryEmbedding(8, scale_base=512)
