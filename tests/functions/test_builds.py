"""The kernels with functions compiled in build for GPUs that are not here, and fit them."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from tests.support import compile_ahead, variants
from tests.support.compile_ahead import SHARED_MEMORY, VARIANTS, portable_backend
from tests.support.helpers import exhaustive_unless

[MASKED], [SCORED, STEP], [EVERYTHING] = VARIANTS["masked"], VARIANTS["scored"], VARIANTS["functions"]
BOTH = replace(SCORED, block_mask="holes")  # each reads a tensor for every score


@pytest.mark.parametrize("architecture", ["sm_90", *(exhaustive_unless(False, name) for name in ("sm_86", "gfx942"))])
def test_training_and_preparing_compile(compiler, architecture):
    kernels = compiler(compile_ahead.build, portable_backend(architecture), architecture, replace(BOTH, dim=32))
    assert {k["kernel"] for k in kernels if k["matrix"]} == {"forward_kernel", "dq_kernel", "dkv_kernel"}
    kernels += compiler(compile_ahead.build_summary, architecture, BOTH)
    assert {k["kernel"] for k in kernels} >= {"list_tiles_kernel", "summarize_kernel"}
    assert [k for k in kernels if k["spill"]] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", ["sm_90", "sm_86", "gfx942"])
def test_a_long_mask_tensor_compiles(compiler, architecture):
    kernels = compiler(compile_ahead.build, portable_backend(architecture), architecture, *VARIANTS["long_mask"])
    assert {k["kernel"] for k in kernels} >= {"pack_kernel", "list_tiles_kernel", "forward_kernel", "dkv_kernel"}
    assert [k for k in kernels if k["shared"] > SHARED_MEMORY[architecture] * 1024] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize(("case", "dim"), [(MASKED, 128), (SCORED, 64)])
def test_a_function_leaves_one_softmax_and_overlapping_products(compiler, case, dim):
    assert compiler(compile_ahead.forward_flaws, replace(case, dim=dim)) == (False, 2)  # a maximum and a sum


@pytest.mark.exhaustive
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float32, 128), *((torch.half, dim) for dim in (64, 128, 256))])
@pytest.mark.parametrize("architecture", ["sm_90", "sm_86", "gfx942"])
def test_functions_fit_in_shared_memory(compiler, architecture, dtype, dim):
    cases = [replace(case, dtype=dtype, dim=dim) for case in (BOTH, STEP, EVERYTHING)]
    needs = [need for case in cases for need in compiler(compile_ahead.allocate, architecture, case)]
    assert {kernel for kernel, _ in needs} >= {"forward_kernel", "dq_kernel", "dkv_kernel", "decode_kernel"}
    assert [need for need in needs if need[1] > SHARED_MEMORY[architecture] * 1024] == []


@pytest.mark.parametrize("curve", ["sin", *(exhaustive_unless(False, name) for name in ("cos", "erf", "log1p"))])
def test_no_curve_loops_over_an_array_for_each_score(compiler, curve):
    """CUDA's sine does, for huge angles. Such code takes minutes to compile in Hopper's kernels."""
    assert not compiler(compile_ahead.has_local_array, curve)


def test_new_lengths_numbers_and_tensors_build_nothing(compiler):
    builds = compiler(variants.builds_of_closures, [1001, 1024, 1300, 1536])
    assert builds == {"pack_kernel": 2, "list_tiles_kernel": 3, "forward_kernel": 1, "dq_kernel": 1, "dkv_kernel": 1}
