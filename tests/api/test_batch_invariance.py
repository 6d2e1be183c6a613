"""With `batch_invariant=True`, a token's bits depend only on its query, its keys and its values."""

import itertools
import random

import pytest
import torch

import attnhub
from attnhub.flash_attn import flash_attn_with_kvcache
from tests.support.helpers import DEVICE, HALF, ON_CPU

LENGTH, TRIALS = (150, 1) if ON_CPU else (2500, 125)  # each trial makes four calls, under each set of features
HEADS, KV_HEADS = (2, 1) if ON_CPU else (8, 2)
FEATURES = {
    "plain": (128, {}),
    "featured": (64, {
        "window": (LENGTH // 2, 0), "softcap": 5.0, "sinks": torch.linspace(-1, 3, HEADS, device=DEVICE),
        "alibi_slopes": torch.linspace(0.001, 0.01, HEADS, device=DEVICE),
    }),
}  # fmt: skip


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32, device=DEVICE)


class Sequence:
    """Runs some tokens of one sequence among random others. Each way returns their outputs and LSEs, tokens first."""

    def __init__(self, dim, keywords, seed=0):
        torch.manual_seed(seed)
        self.draw, self.dim = random.Random(seed), dim
        self.keywords = keywords | {"causal": True, "return_lse": True, "batch_invariant": True}
        self.q, self.k, self.v = self.random(LENGTH)

    def random(self, *shape):
        return [torch.randn(*shape, heads, self.dim, **HALF) for heads in (HEADS, KV_HEADS, KV_HEADS)]

    def in_training(self):
        out, lse = attnhub.attention(self.q[None].requires_grad_(), self.k[None], self.v[None], **self.keywords)
        return out[0], lse[0].T

    def lengths_with(self, length):
        """Those of a batch, and this sequence's place in it."""
        lengths = [self.draw.randint(1, length) for _ in range(self.draw.randint(0, 1 if ON_CPU else 20))]
        lengths.insert(at := self.draw.randint(0, len(lengths)), length)
        return lengths, at

    def left_padded(self, start, end):
        (lengths, at), total = self.lengths_with(end), end + self.draw.randint(1, 70)
        q, k, v = self.random(len(lengths), total)
        q[at, start - end :], k[at, -end:], v[at, -end:] = self.q[start:end], self.k[:end], self.v[:end]
        out, lse = attnhub.attention(
            q[:, start - end :], k, v, key_range=(total - ints(lengths), None), **self.keywords
        )
        return out[at], lse[at].T

    def packed(self, start, end):
        lengths, at = self.lengths_with(end)
        offsets, (q, k, v) = [0, *itertools.accumulate(lengths)], self.random(sum(lengths))
        own = slice(offsets[at], offsets[at + 1])
        q[own], k[own], v[own] = self.q[:end], self.k[:end], self.v[:end]
        out, lse = attnhub.varlen_attention(q, k, v, ints(offsets), ints(offsets), end, end, **self.keywords)
        return out[own][start:], lse.T[own][start:]

    def decoded(self, start, end):
        (lengths, at), lead = self.lengths_with(end), self.draw.randint(0, 70)
        q, k, v = self.random(len(lengths), lead + end + self.draw.randint(0, 600))
        q, starts = q[:, : end - start].clone(), ints([lead] * len(lengths))
        q[at], k[at, lead : lead + end], v[at, lead : lead + end] = self.q[start:end], self.k[:end], self.v[:end]
        out, lse = attnhub.kvcache_attention(
            q, k, v, cache_lengths=starts + ints(lengths), cache_starts=starts, **self.keywords
        )
        return out[at], lse[at].T

    def in_a_mixed_batch(self, start, end):
        (counts, at), size = self.lengths_with(end - start), self.draw.choice((16, 48))
        each, offsets = end // size + self.draw.randint(1, 9), [0, *itertools.accumulate(counts)]
        table = torch.randperm(len(counts) * each, device=DEVICE).view(-1, each)
        (_, k, v), (q, k_new, v_new) = self.random(table.numel(), size), self.random(offsets[-1])
        own, old = slice(offsets[at], offsets[at + 1]), torch.arange(start, device=DEVICE)
        q[own], k_new[own], v_new[own] = self.q[start:end], self.k[start:end], self.v[start:end]
        slots = table[at, old // size], old % size
        k[slots], v[slots] = self.k[:start], self.v[:start]
        held = [start if row == at else self.draw.randint(0, start) for row in range(len(counts))]
        out, lse = attnhub.kvcache_attention(
            q, k, v, cache_lengths=ints(held), page_table=table, k_new=k_new, v_new=v_new, cu_seqlens_q=ints(offsets),
            max_seqlen_q=end - start, **self.keywords,
        )  # fmt: skip
        return out[own], lse.T[own]


@pytest.mark.parametrize("way", ["left_padded", "packed", "decoded", "in_a_mixed_batch"])
@pytest.mark.parametrize("features", FEATURES)
def test_a_token_has_the_bits_that_it_has_in_training(features, way):
    sequence = Sequence(*FEATURES[features])
    whole = sequence.in_training()
    for _ in range(TRIALS):
        start = sequence.draw.randrange(LENGTH // 2, LENGTH)
        end = min(LENGTH, start + sequence.draw.choice((1, 1, 5, 30, LENGTH)))
        for got, expected in zip(getattr(sequence, way)(start, end), whole, strict=True):
            assert torch.equal(got, expected[start:end]), (start, end)


def test_a_bias_and_a_mask_keep_a_tokens_bits_at_any_length():
    sequence, length = Sequence(64, {}), LENGTH // 16 * 16
    bias = torch.randn(1, HEADS, length, length, **HALF)

    def first(count):
        q, k, v = (x[None, :count] for x in (sequence.q, sequence.k, sequence.v))
        own = bias[..., :count, :count].contiguous()
        out, lse = attnhub.attention(q, k, v, bias=own, mask=own > -1, **sequence.keywords)
        return out[:, : length - 7], lse[..., : length - 7]

    assert all(map(torch.equal, first(length), first(length - 7)))


@pytest.mark.parametrize("dtype", [torch.half, torch.float32])
@pytest.mark.parametrize("dim", [64, 128, 192, 256, 512])
def test_a_learned_score_function_keeps_the_shape_of_the_forward_tile(dim, dtype):
    """Its gradient may move a call to another row of tiles. A tile's stages change no bit."""
    from attnhub.api.explain import checked_call
    from attnhub.backends.common.tiles import families
    from attnhub.backends.triton.prepared import Prepared

    def shapes(learns):
        q = torch.empty(1, 1024, 4, dim, dtype=dtype, device="meta", requires_grad=learns)
        table = torch.empty(1024, device="meta", requires_grad=learns)
        keywords = {"score_mod": lambda score, b, h, i, j: score + table[j - i], "batch_invariant": True}
        problem = checked_call(q, q, q, keywords)[0]
        assert problem.score_mod_grad == learns
        return [Prepared(problem, each, 100, {}).configs.forward(problem)[0].tile[:3] for each in families().values()]

    assert shapes(learns=True) == shapes(learns=False)


def test_dropout_is_refused():
    with pytest.raises(ValueError, match="depends on the batch"):
        attnhub.attention(*torch.ones(3, 1, 4, 2, 16), dropout_p=0.1, batch_invariant=True)


@pytest.mark.parametrize(
    ("gpu", "backend"), [("h100", "triton-cuda"), ("a100", "triton-cuda"), ("mi300x", "triton-rocm")]
)
def test_every_call_goes_to_the_portable_kernels(gpu, backend):
    q = torch.empty(2, 4096, 8, 128, dtype=torch.bfloat16, device="meta")
    for keywords in {}, {"cache_lengths": 4096, "finite_cache": True}:
        assert attnhub.explain(q, q, q, batch_invariant=True, gpu=gpu, **keywords).forward == backend


def test_one_split_asks_for_it_on_a_gpu():
    q, k, v = torch.randn(3, 1, 4, 2, 64, **HALF)
    with attnhub.record() as decisions:
        for splits in 0, 1, 2:
            flash_attn_with_kvcache(q, k, v, num_splits=splits)
    assert [each.problem.batch_invariant for each in decisions] == [False, not ON_CPU, False]
