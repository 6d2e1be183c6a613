"""A direct launch does what Triton's own would. These fail when Triton's private names move."""

from dataclasses import replace

import pytest

pytest.importorskip("triton")

from attnhub.backends.common.direct_launch import DIRECT_LAUNCH_SUPPORTED
from tests.support import stub_launches
from tests.support.compile_ahead import VARIANTS

pytestmark = pytest.mark.skipif(not DIRECT_LAUNCH_SUPPORTED, reason="direct launches are off with this Triton")

BARE, STEP = (replace(case, dim=128) for case in VARIANTS["bare"])
CASES = {"training": BARE, "inference": replace(BARE, grad=False), "decoding": STEP}
CASES["functions"] = replace(BARE, dim=16, block_mask="documents", score_mod="table", grad=False)


@pytest.mark.parametrize(
    ("backend", "case"),
    [("triton-hopper", "training"), ("triton-hopper", "inference"), ("triton-cuda", "training"),
     ("triton-cuda", "decoding"), pytest.param("triton-cuda", "functions", marks=pytest.mark.exhaustive)],
)  # fmt: skip
def test_the_driver_gets_the_same_launches(compiler, backend, case):
    (theirs, by_triton), (ours, again) = compiler(stub_launches.first_and_second_launches, backend, CASES[case])
    assert by_triton and not again
    assert ours == theirs and all(stub_launches.STREAM in launch for launch in ours)


@pytest.mark.parametrize(
    ("backend", "kernels"),
    [("triton-hopper", "backward forward postprocess preprocess sum_splits"),
     ("triton-cuda", "dkv dq forward sum_splits")],
)  # fmt: skip
def test_what_is_built_side_by_side_is_what_the_passes_launch(compiler, backend, kernels):
    expected = [f"{name}_kernel" for name in kernels.split()]
    assert compiler(stub_launches.builds_of_a_first_call, backend) == (expected, [])


def test_listing_runs_nothing_though_the_call_has_run_before(compiler):
    assert compiler(stub_launches.listed_and_launched) == (2, 0)


def test_a_profilers_hook_sees_every_launch(compiler):
    assert compiler(stub_launches.hooks_seen_by_c) == [False, True]


def test_arguments_of_one_variant_share_a_build(compiler):
    builds = compiler(stub_launches.builds_by_variant)
    assert len(builds) > 20 and {len(each) for each in builds} == {1}


def test_hopper_builds_nothing_again_for_another_row_stride(compiler):
    assert compiler(stub_launches.hopper_builds_for_all_strides) == 4
