"""What a backend prepares serves every size and layout, and no launch finds a binary that was built for another."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from attnhub.conformance.case import Case
from tests.support import variants

GQA = Case(heads=8, kv_heads=2, dim=72, causal=True, return_lse=True)
FEATURED = replace(GQA, window=(40, 0), alibi="h", sinks=True, key_range=True)
PACKED = replace(GQA, call="packed", dim=128, deterministic=True)
STEP = Case("cache", heads=8, kv_heads=2, dim=128, causal=True, append=True)
PAGED = replace(STEP, page_size=16, rotary="halves", cache_starts=True, alibi="h", sinks=True)

TRAINING = {"forward_kernel", "merge_kernel", "dq_kernel", "dkv_kernel", "sum_splits_kernel"}
PACKING = {"pack_kernel", "list_tiles_kernel"}
READING = PACKING | {"summarize_tensor_kernel"}
SERVING = {"append_kernel", "cache_kernel", "merge_pieces_kernel"}
DECODING = {"append_kernel", "decode_kernel", "merge_kernel"}
NARROW = {"forward_kernel", "preprocess_kernel", "backward_kernel", "postprocess_kernel"}
WIDE = {"forward_kernel", "preprocess_kernel", "wide_queries_kernel", "wide_keys_kernel"}

CASES = {
    "plain": ("triton-cuda", Case(heads=1, dim=32, dim_v=24, scale=0.3), TRAINING),
    "float32": ("triton-cuda", replace(GQA, dtype=torch.float32), TRAINING),
    "featured": ("triton-cuda", replace(FEATURED, dropout_p=0.1), TRAINING - {"merge_kernel"}),
    "bias": ("triton-cuda", replace(GQA, bias="hqk", mask="qk"), TRAINING | READING | {"bias_gradient_kernel"}),
    "functions": ("triton-cuda", replace(GQA, block_mask="tiles", score_mod="gated"), TRAINING | PACKING),
    "packed-wide": ("triton-cuda", replace(PACKED, dim=256), TRAINING),
    "step": ("triton-cuda", STEP, DECODING),
    "paged": ("triton-cuda", PAGED, DECODING),
    "mixed-prefill": ("triton-cuda", replace(PAGED, packed_queries=True), DECODING),
    "hopper-plain": ("triton-hopper", Case(heads=12), NARROW),
    "hopper-featured": ("triton-hopper", FEATURED, NARROW | {"sum_splits_kernel"}),
    "hopper-packed": ("triton-hopper", PACKED, NARROW | {"sum_splits_kernel", "tile_map_kernel"}),
    "hopper-wide": ("triton-hopper", replace(FEATURED, dim=256, dim_v=128), WIDE | {"sum_splits_kernel"}),
    "hopper-functions": ("triton-hopper", Case(heads=12, block_mask="tiles", score_mod="hiding"), NARROW | PACKING),
    "hopper-mask": ("triton-hopper", Case(heads=12, mask="qk"), NARROW | READING),
    "hopper-paged": ("triton-hopper", PAGED, SERVING),
    "hopper-mixed": ("triton-hopper", replace(STEP, packed_queries=True, cache_dtype=torch.float8_e5m2), SERVING),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_launches_of_one_variant_share_a_build(compiler, name):
    backend, case, kernels = CASES[name]
    builds = compiler(variants.builds_of_each_variant, backend, case, 25, 8)
    assert builds.keys() == kernels
    assert [kernel for kernel, counts in builds.items() if max(counts) > 1] == []


def test_the_guards_launches_of_one_variant_share_a_build(compiler):
    builds = compiler(variants.builds_of_each_variant_of_the_guards, 200)
    most = {kernel: max(counts) for kernel, counts in builds.items()}
    assert most == {"offsets_kernel": 1, "mark_kernel": 1, "cache_kernel": 1}


@pytest.mark.parametrize("name", CASES)
def test_launches_do_not_depend_on_the_size_that_prepared_them(compiler, name):
    afresh, once, kinds = compiler(variants.launches_prepared_afresh_and_once, *CASES[name][:2], 20)
    assert kinds < 15 and len(once) >= 20
    assert once == afresh
