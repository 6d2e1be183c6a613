"""Cases with more tiles than a GPU has processors, which the interpreter would take too long over."""

from dataclasses import replace

import torch

from attnhub.conformance.case import Case

_CAUSAL = Case(queries=(1100,) * 3, heads=16, kv_heads=4, dim=128, causal=True)
_PACKED = replace(_CAUSAL, call="packed", queries=(1300, 0, 77, 640, 1, 2050, 128), tail=300)
_UNEVEN = replace(_PACKED, keys=(900, 200, 0, 2000, 700, 2050, 129))
_IMAGES = Case(queries=(257,) * 12, heads=16, kv_heads=8)
_DECODE = Case("cache", (1,) * 5, (9000, 0, 3, -1, 4100), heads=16, kv_heads=2, dim=128, causal=True, finite_cache=True)
_RAGGED = replace(_DECODE, queries=(1,) * 12, keys=(3000, 64, -1, 1411, 0, 777) * 2, page_size=16, finite_cache=False)
_MIXED = replace(_RAGGED, queries=(1, 700, 1, 0, 5, 150) * 2, heads=12, kv_heads=3, packed_queries=True, append=True)
_LATENT = replace(_RAGGED, heads=128, kv_heads=1, dim=576, dim_v=512, latent=True, page_size=64)

LONG_CASES = {
    "causal": _CAUSAL,
    "narrow": replace(_CAUSAL, dim=64),
    "full": replace(_CAUSAL, kv_heads=16, causal=False, dim=64),
    "narrow-long": replace(_CAUSAL, queries=(2400,), dim=64),
    "many-rounds": replace(_CAUSAL, queries=(600,) * 14, dim=80),
    "images": _IMAGES,
    "images-80": replace(_IMAGES, dim=80, dtype=torch.float16),
    "images-128": replace(_IMAGES, dim=128),
    "images-padded": replace(_IMAGES, dim=96, dim_v=64, key_range=True, sinks=True),
    "images-wide-values": replace(_IMAGES, dim=32, dim_v=128),
    "packed-full": replace(_UNEVEN, causal=False, dim=72),
    "packed-full-narrow": replace(_UNEVEN, causal=False, dim=64),
    "deterministic": replace(_CAUSAL, deterministic=True),
    "deterministic-window": replace(_CAUSAL, keys=(1900,) * 3, dim=64, window=(300, 0), deterministic=True),
    "deterministic-many": replace(_CAUSAL, queries=(2100,) * 2, kv_heads=16, deterministic=True),
    "float32": replace(_CAUSAL, queries=(3000,), heads=2, kv_heads=1, dim=64, dtype=torch.float32),
    "packed": _PACKED,
    "packed-deterministic": replace(_UNEVEN, deterministic=True),
    "value-dim": replace(_CAUSAL, dim=192, dim_v=128, deterministic=True),
    "packed-wide": replace(_UNEVEN, dim=256, deterministic=True),
    "few-queries": Case(queries=(40, 40), keys=(9000, 9000), heads=4, kv_heads=2, causal=True, key_range=True),
    "few-keys": Case(queries=(9000,), keys=(77,), heads=4, dim=128),
    "windows": Case(queries=(49,) * 400, heads=6, dim=32, bias="hqk"),
    "frames": Case(queries=(16,) * 300, heads=8),
    "decode": _DECODE,
    "decode-paged": replace(_DECODE, page_size=256, append=True),
    "decode-paged-many": replace(_DECODE, queries=(1,) * 80, keys=(1100, 0, 3, -1, 640) * 16, page_size=16),
    "decode-paged-narrow": replace(_DECODE, queries=(1,) * 80, keys=(1100, 129) * 40, dim=64, page_size=16),
    "decode-hundreds": replace(_RAGGED, queries=(1,) * 300, keys=(700, 0, 3, -1, 130, 260) * 50, kv_heads=1),
    "decode-alone": replace(_RAGGED, queries=(1,), keys=(40000,), kv_heads=1, sinks=True),
    "decode-fp8": replace(_RAGGED, cache_dtype=torch.float8_e4m3fn),
    "decode-fp8-wide": replace(_RAGGED, cache_dtype=torch.float8_e4m3fn, dim=256, dtype=torch.float16),
    "drafts": replace(_RAGGED, queries=(5,) * 12, append=True, alibi="h", page_size=1),
    "prompt": replace(_RAGGED, queries=(1500,) * 2, keys=(0, 900), append=True),
    "chunks": replace(_RAGGED, queries=(380,) * 2, keys=(7000, 2500), heads=16, kv_heads=4),
    "decode-heads": replace(_RAGGED, kv_heads=8),
    "prompt-wide": replace(_RAGGED, queries=(300,) * 2, keys=(0, 2900), append=True, dim=256, page_size=None),
    "mixed": _MIXED,
    "mixed-window": replace(_MIXED, dim=64, window=(900, 0), cache_starts=True, sinks=True, softcap=9.0, page_size=12),
    "latent": _LATENT,
    "latent-drafts": replace(_LATENT, queries=(3,) * 12, heads=16, dim=320, dim_v=256, append=True, sinks=True),
    "documents": replace(_CAUSAL, queries=(2100,) * 2, causal=False, block_mask="documents"),
    "documents-wide": replace(_CAUSAL, dim=256, block_mask="documents", key_range=True),
    "tiles-by-head": replace(_CAUSAL, dim=64, causal=False, block_mask="tiles"),
    "neighbours": replace(_CAUSAL, keys=(1900,) * 3, dim=192, dim_v=128, window=(700, 90), block_mask="neighbours"),
    "mask-tensor": replace(_CAUSAL, mask="bqk"),
    "score-gated": replace(_CAUSAL, score_mod="gated", learned=False),
    "score-table": replace(_PACKED, dim=64, score_mod="table", learned=False, alibi="h", deterministic=True),
    "score-huge": replace(_CAUSAL, queries=(600,), softcap=3.0, score_mod="huge", block_mask="holes", dim=256),
}
