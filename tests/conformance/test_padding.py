"""What a whole sequence never sees may hold anything. The conformance cases poison it too; these are the rest."""

import math

import pytest
import torch

import attnhub
from attnhub.conformance.case import Case
from tests.support.helpers import DEVICE, ints, meta_qkv, offsets, on, operands, randn
from tests.support.holding import hold_call, hold_case, in_both_passes

pytestmark = pytest.mark.filterwarnings("error::attnhub.BackendFailureWarning")
POISONS = pytest.mark.parametrize("poison", [math.nan, math.inf])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_gradients(attend, inputs, d_out, grad):
    leaves = [x.detach().requires_grad_(grad) for x in inputs]
    out = attend(*leaves)
    return [out.detach(), *(torch.autograd.grad(out, leaves, d_out) if grad else ())]


@on("key_range")
@POISONS
def test_keys_outside_the_range_give_what_zeros_give(poison, backend):
    (q, k, v), d_out, (start, end) = operands(2, 40), randn(2, 40, 2, 64), ints([3, 0], [40, 21], device=DEVICE)
    keys = torch.arange(40, device=DEVICE)[:, None, None]
    is_padding = (keys < start.view(2, 1, 1, 1)) | (keys >= end.view(2, 1, 1, 1))

    def attend(*inputs):
        return attnhub.attention(*inputs, key_range=(start, end), backend=backend)

    def check(grad):
        found = [
            with_gradients(attend, (q, k.masked_fill(is_padding, x), v.masked_fill(is_padding, x)), d_out, grad)
            for x in (poison, 0)
        ]
        assert all(map(torch.equal, *found))

    in_both_passes(check, backend)


@on("mask", "gqa")
def test_a_key_that_a_mask_hides_from_one_group_of_heads(backend):
    q, (_, k, v), mask = randn(1, 16, 4, 64), operands(1, 16), randn(1, 4, 16, 16) > -1
    mask[0, :2, :, 5] = False
    k[0, 5, 0] = v[0, 5, 0] = math.nan
    hold_call((q, k, v), backend, mask=mask)


@on("bias", "causal")
@pytest.mark.parametrize("axes", [("qk", None), ("k", "qk")], ids=str)
def test_a_bias_where_it_is_hidden(axes, backend):
    hold_case(Case(queries=(24,), causal=True, bias=axes[0], mask=axes[1], learned=False), backend)


@on("window", "bias_grad", "key_range", backward=True)
def test_keys_behind_the_window_with_a_bias_and_a_range(backend):
    hold_case(Case(queries=(9, 9), keys=(70, 70), window=(30, 0), bias="hqk", mask="bk", key_range=True), backend)


@on("window")
@pytest.mark.parametrize("left", [0, 7])
def test_keys_behind_the_window_of_one_query(left, backend):
    hold_case(Case(queries=(1,), keys=(40,), window=(left, 0)), backend)


@on(call="packed")
@POISONS
@pytest.mark.parametrize("spoilt", range(4), ids=["q", "k", "v", "d_out"])
def test_a_packed_sequence_ignores_its_neighbours(spoilt, poison, backend):
    clean, given = [randn(100, 2, 64) for _ in range(4)], offsets([20, 30, 40]) + 4
    dirty = [x.clone() for x in clean]
    dirty[spoilt][:4] = dirty[spoilt][24:54] = dirty[spoilt][94:] = poison

    def attend(*inputs):
        return attnhub.varlen_attention(*inputs, given, given, 40, 40, backend=backend)

    def check(grad):
        got, wanted = (with_gradients(attend, tensors[:3], tensors[3], grad) for tensors in (dirty, clean))
        assert all(
            torch.equal(x[:24], y[:24]) and torch.equal(x[54:], y[54:]) for x, y in zip(got, wanted, strict=True)
        )
        assert not any(x[:4].any() or x[94:].any() for x in got)
        if grad or spoilt < 3:
            assert not got[int(grad)][24:54].isfinite().all()

    in_both_passes(check, backend)


@on("window", "nonfinite_cache", call="cache")
def test_a_cache_behind_its_window(backend):
    q, k, v = operands(2, 1, 64)
    k[0, :56] = v[0, :56] = k[1, :2] = v[1, 10:] = math.nan
    hold_call((q, k, v), backend, wanted=(), cache_lengths=ints(64, 10, device=DEVICE), window=(7, 0))


@on("window", "paged", call="cache")
def test_a_page_wholly_behind_the_window_may_be_any_number(backend):
    q, (_, k, v) = randn(1, 1, 2, 64), operands(2, 256)
    keywords = {"cache_lengths": ints(300, device=DEVICE), "window": (43, 0), "finite_cache": True}
    hold_call((q, k, v), backend, wanted=(), page_table=ints([-1, 1], device=DEVICE), **keywords)


def test_a_backend_that_reads_behind_the_window_of_a_paged_cache_gets_the_call_only_by_name():
    q, k, v = meta_qkv(seq=1, keys=256)
    table, lengths = (torch.empty(shape, dtype=torch.int32, device="meta") for shape in ((2, 4), 2))
    keywords = {"cache_lengths": lengths, "page_table": table, "window": (99, 0), "gpu": "a100"}
    assert "behind the window" in attnhub.explain(q, k, v, **keywords).rejected["fa2"][0]
    assert attnhub.explain(q, k, v, **keywords, finite_cache=True).forward == "fa2"
    assert attnhub.explain(q, k, v, **keywords, backend="fa2").forward == "fa2"


@pytest.mark.parametrize("finite_padding", [False, True])
def test_the_promise_of_finite_padding_saves_the_copies(finite_padding, stage, monkeypatch):
    backend, seen = stage.add_backend("fake", reads_neighbours=True), []
    forward = backend.forward
    monkeypatch.setattr(
        backend, "forward", lambda problem, tensors: seen.append(tensors.v) or forward(problem, tensors)
    )
    (q, k, v), given = torch.randn(3, 1, 8, 2, 16), torch.tensor([0, 8])
    attnhub.attention(q, k, v, key_range=(None, given[1:]), finite_padding=finite_padding)
    attnhub.attention(q, k, v, mask=torch.ones(1, 1, 1, 8, dtype=torch.bool), finite_padding=finite_padding)
    attnhub.varlen_attention(q[0], k[0], v[0], given, given, 8, 8, finite_padding=finite_padding)
    assert [x.data_ptr() == v.data_ptr() for x in seen] == [finite_padding] * 3


def test_a_sequence_whose_nan_was_kept_from_the_backend_still_gets_it(stage):
    stage.add_backend("fake", reads_neighbours=True)
    (q, k, v), given = torch.randn(3, 12, 2, 16), torch.tensor([0, 4, 8])
    v[5, 0, 0] = k[9] = math.nan
    out = attnhub.varlen_attention(q, k, v, given, given, 4, 4, backend="fake")
    torch.testing.assert_close(out[:4], attnhub.attention(q[None, :4], k[None, :4], v[None, :4])[0])
    assert out[4:8].isnan().all() and not out[8:].any()
