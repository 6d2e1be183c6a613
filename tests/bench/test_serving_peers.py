"""The serving rows and their peers. vLLM is a stand-in that has its signatures and computes with the oracle."""

import sys
from types import SimpleNamespace

import pytest
import torch

import attnhub
from attnhub.api.explain import checked_call
from attnhub.bench import layers, timing, work
from attnhub.bench.compare import INVARIANT, compare
from attnhub.bench.suite import BenchWorkload
from attnhub.conformance.oracle import reference
from attnhub.registry.workloads import load_suite

CPU = torch.device("cpu")
SUITE = load_suite(None, torch.device("cuda"), [], BenchWorkload)


def small(name, **fields):
    row = SUITE[name]
    sizes = {"batch": 2, "cache": 128, "heads": (2, 1), "chunk": row.chunk and (9, 150)}
    return row.model_copy(update=sizes | fields).make(CPU)


def scaled(x, scale):
    return x.float() * (1 if scale is None else scale.flatten()[0])


def get_scheduler_metadata(
    batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, cache_seqlens, qkv_dtype, headdim_v,
    cu_seqlens_q, page_size, causal, window_size, has_softcap, num_splits,
):  # fmt: skip
    return num_splits, headdim, qkv_dtype


def flash_attn_varlen_func(
    q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, seqused_k, softmax_scale, causal, window_size, softcap,
    block_table, scheduler_metadata, num_splits, fa_version, s_aux, q_v=None, q_descale=None, k_descale=None,
    v_descale=None,
):  # fmt: skip
    assert scheduler_metadata == (num_splits, k.shape[-1], k.dtype)
    q, k = (q, k) if q_v is None else (torch.cat([q_v, q], -1), torch.cat([v, k], -1))
    return reference(
        scaled(q, q_descale), scaled(k, k_descale), scaled(v, v_descale), cache_lengths=seqused_k, scale=softmax_scale,
        page_table=block_table, cu_seqlens_q=cu_seqlens_q, causal=causal, window=window_size,
    )[0]  # fmt: skip


def flash_mla_with_kvcache(q, k, table, lengths, dim_v, schedule, softmax_scale, causal):
    keywords = {"cache_lengths": lengths, "page_table": table, "scale": softmax_scale, "causal": causal}
    return reference(q.float(), k.float(), k[..., :dim_v].float(), **keywords)


def fwd_kvcache_mla_fp8(q, k, dim_v, lengths, table, scale, causal, schedule, splits, descale_q, descale_k):
    assert q.dtype == k.dtype
    return flash_mla_with_kvcache(scaled(q, descale_q), scaled(k, descale_k), table, lengths, dim_v, 0, scale, causal)


@pytest.fixture
def vllm(monkeypatch):
    both = SimpleNamespace(
        get_scheduler_metadata=get_scheduler_metadata, flash_attn_varlen_func=flash_attn_varlen_func,
        get_mla_metadata=lambda: (0, None), flash_mla_with_kvcache=flash_mla_with_kvcache,
        get_mla_decoding_metadata_dense_fp8=lambda lengths, rows, heads: [0, 0],
        fwd_kvcache_mla_fp8=fwd_kvcache_mla_fp8,
    )  # fmt: skip
    for name in "vllm_flash_attn", "third_party.flashmla.flash_mla_interface", "_flashmla_extension_C":
        monkeypatch.setitem(sys.modules, f"vllm.{name}", both)
    monkeypatch.setattr(torch.ops, "_flashmla_extension_C", both, raising=False)


@pytest.mark.parametrize(
    ("row", "peer"),
    [
        *((row, "vllm-fa3") for row in ("decode-small", "speculative", "mixed", "mla-h16-q2", "fp8-batch")),
        *((row, "flashmla") for row in ("mla-h16-q2", "mla-h16-q2-fp8")),
    ],
)
def test_a_peer_gets_the_same_call(row, peer, vllm):
    ours, theirs = compare(small(row), ["sdpa-chunked", peer], "forward", rounds=1)
    assert theirs.skipped is None and theirs.ms > 0
    assert ours.error < 2**-7
    assert 2**-7 < theirs.error < 0.1 if "fp8" in row else theirs.error < 1e-5


def test_a_peer_counts_at_its_fastest_setting(vllm, monkeypatch):
    monkeypatch.setattr(timing, "race", lambda steps, *_: dict(zip(steps, (3.0, 1.0, 2.0), strict=True)))
    (found,) = compare(small("decode-small"), ["vllm-fa3"], "forward", rounds=1)
    assert (found.route, found.ms) == ("num_splits=1", 1.0)


def test_a_missing_package_is_a_skip(monkeypatch):
    for name in "vllm", "flash_attn":
        monkeypatch.setitem(sys.modules, name, None)
    found = compare(small("mla-h16-q1"), ["vllm-fa3", "flashmla", "torch-flex-fa4"], "forward", rounds=1)
    assert [each.skipped.split(":")[0] for each in found] == ["ModuleNotFoundError"] * 3


def test_the_invariant_contender_asks_for_invariance(monkeypatch):
    asked = []

    def attend(q, k, v, backend, batch_invariant=False, **keywords):
        asked.append((backend, batch_invariant))
        return attnhub.kvcache_attention(q, k, v, backend="sdpa-chunked", **keywords)

    monkeypatch.setattr("attnhub.bench.compare.function_for", lambda keywords: attend)
    compare(small("decode-small"), ["auto", INVARIANT], "forward", rounds=1)
    assert set(asked) == {("auto", False), ("auto", True)}


def test_a_mixed_row_packs_its_chunk_behind_the_steps():
    keywords = small("mixed").keywords
    assert keywords["cu_seqlens_q"].tolist() == [0, 1, 2, 11]
    assert sorted(keywords["cache_lengths"].tolist()) == [8, 128, 150]
    with pytest.raises(ValueError, match="chunk goes with cache"):
        BenchWorkload(seq=8, heads=(1, 1), dim=16, chunk=(2, 4))


def test_a_small_cache_is_timed_over_copies(monkeypatch):
    call = small("mla-h16-q1-fp8")
    problem = checked_call(*call)[0]
    monkeypatch.setattr(layers, "l2_bytes", lambda device: work.cache_bytes(problem, call))
    found = layers.in_layers(problem, call)
    assert len({each.k.data_ptr() for each in found}) == 4
    assert all(checked_call(*each)[0] == problem and each.k.float().equal(call.k.float()) for each in found)

    monkeypatch.setattr(timing, "race", lambda steps, *_: dict.fromkeys(steps, 8.0))
    assert compare(call, ["sdpa-chunked"], "forward", rounds=1)[0].ms == 2.0
