"""The fallback with tiny blocks, so that every call takes many, and with the length bounds that it uses on a GPU."""

import math
from dataclasses import replace

import pytest
import torch

import attnhub
from attnhub.backends.chunked import blocks, sequences
from attnhub.conformance.suite import CASES
from attnhub.conformance.verdict import check_case
from tests.support.helpers import ints, qkv

CPU = torch.device("cpu")


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Steps that divide no length, and differ along each axis."""
    start = blocks.Blocks.__init__

    def start_small(self, *arguments):
        start(self, *arguments)
        self.batch_step, self.query_step, self.key_step = 3, 37, 53

    monkeypatch.setattr(blocks.Blocks, "__init__", start_small)


@pytest.fixture
def unseen_lengths(monkeypatch):
    monkeypatch.setattr(sequences.Ragged, "length_bounds", lambda self, batch: (0, self.longest))


@pytest.fixture
def visited(monkeypatch):
    found, scores = [], blocks.Blocks.scores

    def noting(self, block, *operands, **keywords):
        found.append(block)
        return scores(self, block, *operands, **keywords)

    monkeypatch.setattr(blocks.Blocks, "scores", noting)
    return found


def check_exactly(name):
    """In float32 the tolerance is too tight to hide one key more or less."""
    check_case(replace(CASES[name], dtype=torch.float32, batch_invariant=False), "sdpa-chunked", CPU)


@pytest.mark.parametrize("name", CASES)
def test_with_tiny_blocks(name, tiny_blocks):
    check_exactly(name)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.call != "dense"])
def test_with_lengths_that_the_host_cannot_see(name, tiny_blocks, unseen_lengths):
    check_exactly(name)


@pytest.mark.parametrize("name", ["everything", "packed-dropout", "cache-everything"])
def test_with_the_smallest_budget(name, monkeypatch, visited):
    monkeypatch.setattr(blocks, "_CPU_BLOCK", 1)
    check_exactly(name)
    assert all(block.batch.stop - block.batch.start == 1 for block in visited)
    assert all(len({getattr(block, axis).start for block in visited}) > 1 for axis in blocks.Block._fields[:3])


def test_the_dropout_mask_does_not_depend_on_the_blocks(request):
    inputs = qkv(4, 100, dtype=torch.float64)
    torch.manual_seed(0)
    whole = attnhub.attention(*inputs, dropout_p=0.5, backend="chunked")
    request.getfixturevalue("tiny_blocks")
    torch.manual_seed(0)
    torch.testing.assert_close(attnhub.attention(*inputs, dropout_p=0.5, backend="chunked"), whole)


def test_a_window_skips_the_blocks_that_it_hides(tiny_blocks, visited):
    attnhub.attention(*qkv(1, 370, 1), window=(10, 0), backend="chunked")
    assert len(visited) == 10


@pytest.mark.parametrize(("batch", "seq", "heads", "dim"), [(1, 3000, 1, 8), (3000, 4, 2, 64), (1, 300, 64, 8)])
def test_blocks_stay_within_the_budget(batch, seq, heads, dim, visited):
    attnhub.attention(*qkv(batch, seq, heads, dim), backend="chunked")
    for block in visited:
        sequences_, queries, keys = (span.stop - span.start for span in block[:3])
        assert sequences_ * heads * max(queries * keys, queries * dim, keys * dim) <= blocks._CPU_BLOCK
    assert len(visited) > 1


@pytest.mark.parametrize("lengths", [[8] * 200 + [128] * 8, ([8] * 25 + [128]) * 8], ids=["sorted", "mixed"])
def test_short_sequences_are_not_padded_to_long_neighbours(lengths, visited):
    offsets = ints(0, *lengths).cumsum(0).int()
    attnhub.varlen_attention(*(x[0] for x in qkv(1, sum(lengths))), offsets, offsets, 128, 128, backend="chunked")
    computed = sum(math.prod(span.stop - span.start for span in block[:3]) for block in visited)
    assert computed < 2 * sum(length**2 for length in lengths)


def test_nan_in_one_packed_sequence_stays_there(tiny_blocks, unseen_lengths):
    inputs = [x[0] for x in qkv(1, 130)]
    for x in inputs:
        x[60:65] = x[120:] = torch.nan
        x.requires_grad_()
    offsets = ints(0, 60, 65, 120)
    out = attnhub.varlen_attention(*inputs, offsets, offsets, 60, 60, backend="chunked")
    for x in out, *torch.autograd.grad(out.sum(), inputs):
        assert x.isnan().any(-1).any(-1).nonzero().flatten().tolist() == list(range(60, 65))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("backend", ["sdpa-cpu", "sdpa-chunked"])
def test_rows_that_a_bias_hides_with_the_lowest_number_have_true_gradients(backend, dtype, tiny_blocks):
    """Left padding as an additive mask. The scores of those rows all round to one value, so they average v."""
    q, k, v = qkv(2, 70, kv_heads=2, dtype=dtype, grad=True)
    bias = torch.full((2, 1, 70, 70), torch.finfo(dtype).min, dtype=dtype).triu(1)
    bias[0, :, :, :9] = torch.finfo(dtype).min
    keywords = {"bias": bias}
    if backend == "sdpa-chunked":
        keywords = {"bias": bias.requires_grad_(), "return_lse": True}
    leaves, d_out = [x for x in (q, k, v, bias) if x.requires_grad], torch.randn_like(q)

    def gradients(out, lse=None):
        return torch.autograd.grad((out * d_out).sum() + (0 if lse is None else lse[..., ::2].sum()), leaves)

    got = attnhub.attention(q, k, v, backend=backend, **keywords)
    queries, keys, values = (x.double().repeat_interleave(4 // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
    scores = queries @ keys.mT * 32**-0.5 + bias
    out = (scores.softmax(-1) @ values).transpose(1, 2)
    # Not logsumexp, whose own gradient has this very fault.
    truth = gradients(out, (scores.softmax(-1).detach() * scores).sum(-1) if isinstance(got, tuple) else None)
    for actual, expected in zip(gradients(*got) if isinstance(got, tuple) else gradients(got), truth, strict=True):
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=16 * torch.finfo(dtype).eps * expected.abs().max().item()
        )
