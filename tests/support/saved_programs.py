"""The modules whose exports are in tests/data/0.1/. Changing what one computes would orphan its file.

Each argument has a value of its own, so that one read from the wrong place changes the result.
"""

from pathlib import Path

import torch

import attnhub

FOLDER = Path(__file__).parents[1] / "data" / "0.1"
DROPOUT = 0.25


def _random(*shapes, grad=False):
    return [torch.randn(shape, requires_grad=grad) for shape in shapes]


def _ints(*values):
    return torch.tensor(values, dtype=torch.int32)


class Dense(torch.nn.Module):
    def example(self):
        learned = _random((2, 6, 4, 8), (2, 9, 2, 8), (2, 9, 2, 8), (1, 4, 6, 9), (4,), grad=True)
        return *learned, torch.rand(4), torch.rand(2, 1, 6, 9) > 0.2, _ints(1, 0), _ints(9, 7)

    def forward(self, q, k, v, bias, sinks, slopes, mask, start, end):
        return attnhub.attention(
            q, k, v, scale=0.3, window=(4, 1), softcap=2.0, bias=bias, sinks=sinks, alibi_slopes=slopes, mask=mask,
            key_range=(start, end), deterministic=True, return_lse=True,
        )  # fmt: skip


class Packed(torch.nn.Module):
    def example(self):
        return *_random((10, 4, 8), (13, 2, 8), (13, 2, 8), grad=True), _ints(0, 3, 3, 10), _ints(0, 4, 5, 13)

    def forward(self, q, k, v, offsets_q, offsets_k):
        return (attnhub.varlen_attention(q, k, v, offsets_q, offsets_k, 7, 8, causal=True, backend="sdpa-chunked"),)


class ReadCache(torch.nn.Module):
    def example(self):
        return *_random((2, 2, 4, 8), (6, 4, 2, 8), (6, 4, 2, 8)), _ints(11, 6), _ints([4, 0, 2], [5, 1, 3])

    def forward(self, q, k_cache, v_cache, lengths, pages):
        return attnhub.kvcache_attention(
            q, k_cache, v_cache, cache_lengths=lengths, page_table=pages, window=(6, 0), softcap=3.0,
            finite_cache=True, return_lse=True,
        )  # fmt: skip


class AppendToCache(torch.nn.Module):
    def example(self):
        tokens = _random((2, 3, 4, 8), (2, 3, 2, 8), (2, 3, 2, 8))
        angles = torch.randn(12, 4)
        return *tokens, *_random((2, 12, 2, 8), (2, 12, 2, 8)), _ints(7, 2), _ints(1, 0), angles.cos(), angles.sin()

    def forward(self, q, k, v, k_cache, v_cache, lengths, starts, cos, sin):
        out = attnhub.kvcache_attention(
            q, k_cache, v_cache, cache_lengths=lengths, cache_starts=starts, k_new=k, v_new=v, rotary_cos=cos,
            rotary_sin=sin, rotary_interleaved=True, scale=0.2,
        )  # fmt: skip
        return (out,)


class Dropout(torch.nn.Module):
    def example(self):
        """With one-hot values, the output is the weights."""
        return *_random((1, 16, 4, 16), (1, 16, 4, 16), grad=True), torch.eye(16)[None, :, None].repeat(1, 1, 4, 1)

    def forward(self, q, k, v):
        return (attnhub.attention(q, k, v, dropout_p=DROPOUT),)


PROGRAMS = {
    "dense": Dense(), "packed": Packed(), "read-cache": ReadCache(), "append-to-cache": AppendToCache(),
    "dropout": Dropout(),
}  # fmt: skip
