"""The cases that every backend faces. It must match the oracle on those its spec admits, and refuse the others."""

from dataclasses import replace
from typing import get_args

import torch

from attnhub.conformance import extremes
from attnhub.conformance.case import Case
from attnhub.registry.schema import BackendSpec

_GROUPED = Case(heads=6, kv_heads=2, causal=True)
_PACKED = Case("packed", (70, 0, 133, 1, 40, 0), lead=5, tail=9)
_UNEVEN = Case("packed", (0, 90, 7, 33, 140), (20, 50, 0, 161, 140), heads=4, kv_heads=2, tail=3)
_STEP = Case("cache", (1, 1, 1, 1), (200, 1, 0, 77), heads=8, kv_heads=2, causal=True, finite_cache=True)
_APPEND = replace(_STEP, queries=(5, 5, 5, 5), keys=(200, -1, 0, 77), append=True)
_MIXED = replace(_APPEND, queries=(1, 3, 70, 0), packed_queries=True, lead=3, tail=2, page_size=16)
_LATENT = replace(
    _APPEND, queries=(1, 1), keys=(100, 0), heads=16, kv_heads=1, dim=576, dim_v=512, latent=True, page_size=64,
    finite_cache=False,
)  # fmt: skip

CASES: dict[str, Case] = {
    "plain": Case(),
    "no-lse": Case(causal=True, return_lse=False, grad=False),
    "causal": Case(queries=(300,), causal=True),
    "one-token": Case(queries=(1, 1), causal=True),
    "one-query": Case(queries=(1, 1), keys=(193, 193), heads=4, kv_heads=1, causal=True),
    "cross": Case(queries=(70,), keys=(203,)),
    "long-queries": Case(queries=(3000,), keys=(20,), kv_heads=1, dim=32),  # these two make long sums for dk and dv
    "large-group": Case(queries=(40,), keys=(20,), heads=48, kv_heads=1, dim=32),
    "gqa": _GROUPED,
    "fewer-queries": replace(_GROUPED, queries=(70,), keys=(203,)),
    "more-queries": replace(_GROUPED, queries=(203,), keys=(70,)),
    "value-dim": Case(queries=(150,), dim=192, dim_v=128, causal=True),
    "narrow-values": Case(queries=(90,), dim=64, dim_v=32),
    "wide-values": Case(queries=(90,), dim=32, dim_v=128, causal=True),
    "sliding-window": replace(_GROUPED, queries=(330,), window=(100, 0)),
    "diagonal-window": Case(queries=(70,), window=(0, 0)),
    "two-sided-window": Case(queries=(140,), keys=(260,), window=(37, 70)),
    "left-window": Case(queries=(200,), keys=(60,), window=(20, None)),
    "behind-the-window": replace(_GROUPED, queries=(20,), keys=(150,), window=(37, 0)),
    "right-window": Case(window=(-1, 5)),
    "key-range": Case(queries=(140,) * 4, key_range=True),
    "causal-key-range": Case(queries=(100,) * 4, keys=(200,) * 4, kv_heads=1, causal=True, key_range=True),
    "finite-padding": Case(queries=(70, 70), key_range=True, finite_padding=True),
    "dropout": Case(queries=(128, 128), dropout_p=0.25),
    "causal-dropout": replace(_GROUPED, queries=(150,), dropout_p=0.1),
    "softcap": replace(_GROUPED, queries=(150,), softcap=2.0, scale=0.4),
    "wide-softcap": Case(queries=(200,), dim=256, causal=True, window=(90, 0), softcap=50.0),
    "alibi": Case(queries=(90, 90), keys=(150, 150), alibi="bh"),
    "causal-alibi": replace(_GROUPED, queries=(100,), keys=(170,), alibi="h"),
    "sinks": Case(queries=(140,), keys=(100,), heads=8, kv_heads=2, causal=True, window=(31, 0), sinks=True),
    "bias": Case(bias="bhqk"),
    "fixed-bias": Case(queries=(136, 136), bias="hqk", learned=False, causal=True),
    "shared-bias": replace(_GROUPED, queries=(80, 80), bias="hqk"),
    "key-bias": Case(queries=(90, 90), keys=(70, 70), bias="bk"),
    "query-bias": Case(queries=(90, 90), bias="q", return_lse=True),
    "float32-bias": Case(queries=(90, 90), bias="qk", bias_dtype=torch.float32, dtype=torch.float16),
    "mask": Case(mask="bqk"),
    "padding-mask": replace(_GROUPED, queries=(90, 90), mask="bk"),
    "bias-and-mask": Case(queries=(70, 70), keys=(90, 90), bias="hqk", mask="bk"),
    "lse-gradient": replace(_GROUPED, queries=(150,), keys=(120,), return_lse=True),
    "negative-scale": Case(queries=(90,), causal=True, scale=-0.2),
    "zero-scale": Case(queries=(90,), causal=True, scale=0.0),
    "deterministic": replace(_GROUPED, queries=(400,), deterministic=True),
    "deterministic-plain": Case(queries=(300,), dim=128, deterministic=True),
    "low-scores": Case(queries=(192,), shift=-100.0),
    "low-scores-ragged": Case(queries=(75,), shift=-100.0),
    "low-scores-causal": Case(queries=(75,), shift=-100.0, causal=True),
    "high-scores": Case(queries=(75,), shift=1e3),
    "peaked-scores": Case(queries=(70,), keys=(400,), heads=1, scale=1.0),  # a row's maximum leaps between blocks
    "everything": Case(
        queries=(100,) * 2, keys=(130,) * 2, heads=4, kv_heads=2, dim=40, dim_v=24, window=(70, 9), dropout_p=0.2,
        softcap=3.0, alibi="bh", sinks=True, bias="hqk", mask="bqk", key_range=True, deterministic=True,
        return_lse=True,
    ),
    "every-windowed-feature": Case(
        queries=(200,) * 2, keys=(330,) * 2, heads=8, kv_heads=2, dim=128, window=(150, 9), softcap=3.0, alibi="bh",
        sinks=True, key_range=True, return_lse=True,
    ),
    "block-mask": Case(queries=(330, 330), heads=1, dim=32, block_mask="documents"),
    "block-mask-cross": Case(queries=(200,), keys=(450,), kv_heads=1, dim=128, block_mask="neighbours"),
    "block-mask-by-head": Case(queries=(300,), heads=4, kv_heads=2, dim=32, block_mask="tiles"),
    "block-mask-holes": Case(queries=(200,), heads=1, causal=True, block_mask="holes", dtype=torch.float32),
    "block-mask-long-keys": Case(queries=(40,), keys=(2100,), heads=1, dim=16, block_mask="tiles"),  # split sums
    "block-mask-long-queries": Case(queries=(2100,), keys=(40,), heads=1, dim=16, block_mask="tiles"),
    "block-mask-short": Case(queries=(20,) * 2, heads=4, kv_heads=1, dim=16, block_mask="documents"),
    "block-mask-no-keys": Case(queries=(9,), keys=(0,), block_mask="holes", score_mod="table"),
    "score-table": replace(_GROUPED, queries=(100,), heads=2, kv_heads=1, score_mod="table"),
    "score-gated": Case(queries=(70, 70), keys=(90, 90), score_mod="gated", dtype=torch.float32),
    "score-hiding": Case(queries=(150,), causal=True, score_mod="hiding"),
    "score-huge": Case(queries=(70,), softcap=3.0, score_mod="huge", block_mask="holes"),
    "score-deterministic": Case(queries=(90,), score_mod="table", deterministic=True),
    "every-function": Case(
        queries=(70,), keys=(100,), heads=2, kv_heads=1, dim=40, dim_v=24, window=(20, 9), dropout_p=0.2,
        softcap=3.0, alibi="bh", sinks=True, bias="hqk", block_mask="holes", score_mod="gated", key_range=True,
        return_lse=True,
    ),
    "layout-bhsd": replace(_GROUPED, queries=(90, 90), strides="bhsd"),
    "sliced": Case(queries=(90, 90), causal=True, strides="sliced"),
    "expanded": Case(queries=(97, 97), causal=True, strides="expanded"),
    "unaligned": Case(queries=(90, 90), causal=True, strides="odd"),
    "no-sequences": Case(queries=()),
    "no-queries": Case(queries=(0, 0), keys=(9, 9), causal=True),
    "no-keys": Case(queries=(9, 9), keys=(0, 0)),
    "no-keys-sinks": Case(queries=(9, 9), keys=(0, 0), sinks=True, return_lse=True),
    "no-heads": Case(queries=(9,), heads=0),
    "packed": _PACKED,
    "packed-causal": replace(_PACKED, heads=6, kv_heads=2, causal=True),
    "packed-finite": replace(_PACKED, finite_padding=True),
    "packed-uneven": _UNEVEN,
    "packed-uneven-causal": replace(_UNEVEN, causal=True, dim=128),
    "packed-window": replace(_UNEVEN, causal=True, window=(40, 0)),
    "packed-alibi": replace(_UNEVEN, causal=True, alibi="bh", softcap=5.0),
    "packed-sinks": replace(_UNEVEN, heads=8, causal=True, sinks=True, return_lse=True),
    "packed-dropout": replace(_PACKED, causal=True, dropout_p=0.25),
    "packed-deterministic": replace(_PACKED, causal=True, deterministic=True),
    "packed-wide": replace(_UNEVEN, dim=256, causal=True),
    "packed-sliced": replace(_PACKED, causal=True, strides="sliced"),
    "packed-score": Case("packed", (70, 0, 5), (90, 3, 40), causal=True, score_mod="gated"),
    "packed-no-keys": Case("packed", (5, 3), (0, 0)),
    "decode": _STEP,
    "decode-nan": replace(_STEP, finite_cache=False),
    "decode-long": replace(_STEP, queries=(1,), keys=(1500,), heads=4, dim=128),
    "decode-long-sinks": replace(_STEP, queries=(1, 1), keys=(900, 0), heads=4, kv_heads=1, sinks=True, page_size=32),
    "decode-many": replace(_STEP, queries=(1,) * 70, keys=(30, -1, 0, 5, 30, 12, 3) * 10, heads=2, page_size=16),
    "decode-window": replace(_STEP, window=(50, 0), softcap=4.0),
    "decode-window-nan": replace(_APPEND, window=(50, 0), finite_cache=False),
    "pages-behind-the-window": replace(_STEP, keys=(600, 1, 0, 77), window=(50, 0), page_size=256),
    "decode-alibi": replace(_APPEND, alibi="bh"),
    "decode-value-dim": replace(_STEP, dim=192, dim_v=128),
    "decode-starts": replace(_APPEND, cache_starts=True),
    "decode-bidirectional": replace(_APPEND, causal=False, append=False),
    "decode-sliced": replace(_APPEND, strides="sliced"),
    "decode-unaligned": replace(_APPEND, strides="odd", finite_cache=False),
    "decode-score": replace(_APPEND, score_mod="table"),
    "mixed-prefill-score": replace(_MIXED, score_mod="gated"),
    "append": _APPEND,
    "append-nan": replace(_APPEND, finite_cache=False),
    "rotary": replace(_APPEND, rotary="halves"),
    "rotary-interleaved": replace(_APPEND, rotary="interleaved", causal=False),
    "pages-of-1": replace(_STEP, page_size=1),
    "pages-of-24": replace(_APPEND, page_size=24, rotary="halves"),
    "pages-alone": replace(_STEP, queries=(1,), keys=(700,), page_size=16),
    "pages-of-256": replace(_APPEND, keys=(254, -1, 0, 300), page_size=256),
    "pages-nan": replace(_APPEND, page_size=256, finite_cache=False),
    "mixed-prefill": _MIXED,
    "fp8": replace(_STEP, keys=(600, 1, 0, 77), dim=128, cache_dtype=torch.float8_e4m3fn, finite_cache=False),
    "fp8-mixed-prefill": replace(_MIXED, cache_dtype=torch.float8_e4m3fn, softcap=3.0, finite_cache=False),
    "fp8-e5m2": replace(_APPEND, dtype=torch.float16, dim=40, dim_v=24, cache_dtype=torch.float8_e5m2, sinks=True),
    "fp8-fnuz": replace(_APPEND, cache_dtype=torch.float8_e4m3fnuz, strides="odd", finite_cache=False),
    "latent": _LATENT,
    "latent-long": replace(_LATENT, queries=(1,), keys=(560,), append=False, page_size=None),
    "latent-many-heads": replace(_LATENT, queries=(2,), keys=(70,), heads=40, cache_dtype=torch.float8_e4m3fn),
    "latent-narrow": replace(_MIXED, dim=72, dim_v=24, latent=True),
    "drafts": replace(_APPEND, keys=(600, -1, 0, 77), dim=128, page_size=16, finite_cache=False),
    "paged-prefill": replace(_MIXED, dim=128, finite_cache=False),
    "tree": replace(_APPEND, keys=(125, -1, 0, 77), tree=True, page_size=16),
    "tree-written": replace(_STEP, queries=(20, 20), keys=(600, 7), causal=False, tree=True, cache_starts=True),
    "invariant": replace(
        _GROUPED, queries=(70, 70), keys=(150, 150), heads=2, window=(50, 0), key_range=True, batch_invariant=True
    ),
    "invariant-cache": replace(_MIXED, cache_starts=True, finite_cache=False, batch_invariant=True),
    "cache-everything": replace(
        _MIXED, keys=(600, -1, 0, 77), dim=40, dim_v=24, window=(400, 0), softcap=3.0, alibi="h", sinks=True,
        rotary="interleaved", cache_starts=True, finite_cache=False,
    ),
}  # fmt: skip

# For a backend that rounds to 8 bits: the inputs on which such kernels give NaN or noise.
_INFERENCE = Case(queries=(256,), heads=2, kv_heads=1, dim=128, grad=False, return_lse=False)
INT8_CASES: dict[str, Case] = {
    "int8": replace(_INFERENCE, queries=(70, 70), keys=(192, 192), heads=4, kv_heads=2),
    **{name: replace(_INFERENCE, extreme=name) for name in get_args(extremes.Name)},
    **{
        f"{name}-float16": replace(_INFERENCE, extreme=name, dtype=torch.float16, queries=(150,), causal=True)
        for name in ("zero-blocks", "huge-values", "largest-values", "huge-scores", "huge-keys", "key-offset")
    },
    "hidden-huge-scores": replace(_INFERENCE, extreme="hidden-huge-scores", queries=(150,), causal=True),
    "tiny-scale": replace(_INFERENCE, queries=(150,), causal=True, scale=1e-9),
    "peaked-whole-tiles": replace(_INFERENCE, scale=0.5),
    "ragged-keys": replace(_INFERENCE, queries=(70,), keys=(4097,), heads=1, scale=0.01),
    "longest-keys": replace(_INFERENCE, queries=(128,), keys=(2**17,), heads=1),
}


def cases_for(spec: BackendSpec) -> dict[str, Case]:
    """The common cases, and those at the edges of this spec: each dtype, and head dims in and out of range."""
    cases, span = dict(CASES), spec.head_dim
    for dtype in torch.float16, torch.float32, torch.float64:
        name = str(dtype).removeprefix("torch.")
        cases[name] = replace(_GROUPED, queries=(150,), dtype=dtype)
        cases[f"packed-{name}"] = replace(_PACKED, dtype=dtype)
        cases[f"append-{name}"] = replace(_APPEND, dtype=dtype, rotary="halves")
    cases["everything-float32"] = replace(CASES["everything"], dtype=torch.float32)
    cases["narrow-values-float32"] = replace(CASES["narrow-values"], dtype=torch.float32)
    cases["unequal-dims-float32"] = replace(CASES["value-dim"], queries=(70,), dim_v=32, dtype=torch.float32)
    largest = min(span.max or 520, 520)
    for dim in sorted({max(span.min or 1, 1), 20, 72, 96, 128, 160, 256, largest, largest + 8}):
        cases[f"dim-{dim}"] = Case(queries=(140,), heads=2, kv_heads=1, dim=dim, causal=True)
    cases["widest-float32"] = replace(cases[f"dim-{largest}"], queries=(50,), dtype=torch.float32)
    cases["decode-widest"] = replace(_STEP, dim=largest)
    if spec.int8:
        cases = {name: replace(case, allow_int8=case.call == "dense") for name, case in (cases | INT8_CASES).items()}
    return {name: _within(spec, case) for name, case in cases.items()}


def _within(spec: BackendSpec, case: Case) -> Case:
    """The case with the usual dtype and head dim swapped for the spec's own, if it would refuse those."""
    if case.dtype == Case.dtype and "bfloat16" not in spec.dtypes:
        case = replace(case, dtype=getattr(torch, spec.dtypes[0]))
    if case.dim == Case.dim and case.dim not in spec.head_dim:
        case = replace(case, dim=min((dim for dim in range(1, 1025) if dim in spec.head_dim), default=case.dim))
    return case
