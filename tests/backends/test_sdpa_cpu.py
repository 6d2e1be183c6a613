"""Packed and cache calls on PyTorch's CPU kernel, cut into blocks so small that every sequence takes several."""

import itertools
from dataclasses import replace

import pytest
import torch

import attnhub
from attnhub.backends.adapters import blocks
from attnhub.conformance.case import Case
from attnhub.conformance.verdict import check_case
from tests.support.helpers import ints, qkv

CPU = torch.device("cpu")
_UNEVEN = Case("packed", (23, 0, 1, 17, 6, 11, 4), (23, 5, 9, 4, 30, 12, 0), heads=4, kv_heads=2, dtype=torch.float32)
CALLS = {
    "packed": _UNEVEN,
    "cache": replace(_UNEVEN, call="cache", queries=(11,) * 5, keys=(40, 0, 3, -1, 11)),
    "paged": replace(_UNEVEN, call="cache", queries=(6,) * 5, keys=(40, 0, 3, -1, 16), page_size=4),
}


@pytest.mark.parametrize("window", list(itertools.product((None, 0, 3, 22), (None, 0, 2))), ids=str)
@pytest.mark.parametrize("call", CALLS)
def test_each_block_sees_exactly_its_keys(call, window, monkeypatch):
    monkeypatch.setattr(blocks, "_MASKED_ROWS", 5)
    check_case(replace(CALLS[call], window=window, causal=False), "sdpa-cpu", CPU)


def test_a_row_of_nan_scores_in_a_cache_call_is_nan_and_appends_once():
    (q, k, v), caches = qkv(seq=1), torch.zeros(2, 2, 9, 4, 32)
    q[1] = torch.nan
    out = attnhub.kvcache_attention(q, *caches, cache_lengths=ints(0, 3), k_new=k, v_new=v, backend="sdpa-cpu")
    assert torch.equal(out[0], v[0]) and out[1].isnan().all()
    assert caches[0].any(-1).any(-1).nonzero().tolist() == [[0, 0], [1, 3]]
