"""The tangent kernel is as accurate as the gradients must be, and builds for GPUs that are not here."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.func import jvp

pytest.importorskip("triton")

import attnhub
from attnhub.backends.chunked import derivatives as in_plain_torch
from attnhub.backends.common.direct_launch import DIRECT_LAUNCH_SUPPORTED
from attnhub.backends.triton import tangent as kernel
from attnhub.conformance.case import Case
from attnhub.runtime import derivative_passes
from tests.support import tangent_kernel
from tests.support.compile_ahead import SHARED_MEMORY, VARIANTS
from tests.support.derivatives import Differentiated, assert_as_accurate, doubled, without_nan
from tests.support.helpers import ON_CPU, PORTABLE, exhaustive_unless

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
on_the_kernel = pytest.mark.skipif(not PORTABLE, reason="needs a portable Triton backend")

PLAIN = Case(queries=(70,), keys=(150,)) if ON_CPU else Case(queries=(600, 600), keys=(700, 700))
FEATURES = {"causal": True, "window": (40, 0), "softcap": 5.0, "alibi": "h", "sinks": True, "kv_heads": 1}
CASES = {
    "plain": PLAIN,
    "wide": replace(PLAIN, dim=128, causal=True, dtype=torch.float16, strides="bhsd"),
    "featured": replace(PLAIN, **FEATURES, bias="hqk", mask="qk", key_range=True, dropout_p=0.2),
    "packed": replace(PLAIN, **FEATURES, call="packed", queries=(70, 0, 9), keys=(90, 3, 4), lead=1, tail=2, dim=128),
    "float32": replace(PLAIN, dim=40, dim_v=24, dtype=torch.float32, scale=-0.2),
    "widest": replace(PLAIN, dim=256, causal=True),
    "shifted": replace(PLAIN, dim=32, dtype=torch.float32, shift=1e4, sinks=True),
}


def assert_accurate_on_the_kernel(call, moving):
    def tangents(function, primals, direction):
        def of_moving(*own):
            return function(*(own[moving.index(at)] if at in moving else x for at, x in enumerate(primals)))

        return jvp(of_moving, *(tuple(each[at] for at in moving) for each in (primals, direction)))[1]

    arguments = call.primals, call.directions()
    with mock.patch.object(in_plain_torch, "tangent", side_effect=AssertionError("the kernel did not run")):
        found = tangents(call.ours, *arguments)
        if not ON_CPU:  # the second launch skips Triton's Python
            torch.testing.assert_close(tangents(call.ours, *arguments), found, atol=0, rtol=0)
    finite = [without_nan(each) for each in arguments]
    assert_as_accurate(found, tangents(call.oracle, *finite), tangents(call.oracle, *map(doubled, finite)), 3)


@on_the_kernel
@pytest.mark.parametrize("name", [exhaustive_unless(name not in ("wide", "widest"), name) for name in CASES])
def test_tangents_are_accurate_with_nan_in_the_padding(name):
    call = Differentiated(CASES[name], PORTABLE[0])
    assert_accurate_on_the_kernel(call, range(len(call.primals)))


@on_the_kernel
@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sinks"])
def test_a_tangent_may_be_the_only_one(name):
    call = Differentiated(Case(queries=(20,), dim=16, bias="k", sinks=True), PORTABLE[0])
    assert_accurate_on_the_kernel(call, [["q", "k", "v", *call.names].index(name)])


@on_the_kernel
def test_a_kernel_that_fails_warns_once_and_plain_torch_takes_over(monkeypatch):
    call, failing = Differentiated(Case(queries=(20,), dim=16, bias="k", sinks=True), PORTABLE[0]), mock.Mock()
    failing.side_effect = RuntimeError("out of resources")
    monkeypatch.setattr(kernel, "tangent", failing)
    monkeypatch.setattr(derivative_passes, "_failed", set())
    arguments = call.primals, call.directions()
    with pytest.warns(attnhub.BackendFailureWarning, match="out of resources") as warnings:
        found = [jvp(call.ours, *arguments)[1] for _ in range(2)][-1]
    assert failing.call_count == sum(each.category is attnhub.BackendFailureWarning for each in warnings) == 1
    assert_as_accurate(found, jvp(call.oracle, *arguments)[1], jvp(call.oracle, *map(doubled, arguments))[1], 3)


BARE, FEATURED = VARIANTS["bare"][0], VARIANTS["featured"][0]


@pytest.mark.parametrize(
    ("architecture", "case"),
    [
        ("sm_90", replace(BARE, bias="hqk", dim=128)),
        *(
            exhaustive_unless(False, name, case)
            for name in ("sm_90", "gfx942")
            for case in (BARE, replace(BARE, dim=128))
        ),
        exhaustive_unless(False, "gfx942", FEATURED),
    ],
)
def test_it_compiles_without_spills(compiler, architecture, case):
    built = compiler(tangent_kernel.build, architecture, case)
    assert built["matrix"] and not built["spill"] and not built["serialised"]
    assert built["shared"] <= SHARED_MEMORY[architecture] * 1024


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", ["sm_90", "sm_86", "sm_75", "gfx942", "gfx1100"])
def test_it_fits_in_shared_memory(compiler, architecture):
    sizes = [*((torch.half, dim) for dim in (64, 128, 256)), *((torch.float32, dim) for dim in (64, 128))]
    cases = [replace(case, dtype=dtype, dim=dim) for dtype, dim in sizes for case in (BARE, FEATURED)]
    needs = {case: compiler(tangent_kernel.shared_memory, architecture, case) for case in cases}
    assert {case: need for case, need in needs.items() if need > SHARED_MEMORY[architecture] * 1024} == {}


def test_launches_of_one_variant_share_a_build(compiler):
    assert set(compiler(tangent_kernel.builds_of_each_variant, replace(FEATURED, dim=72), 15, 8)) == {1}
    assert set(compiler(tangent_kernel.builds_of_each_variant, CASES["packed"], 15, 8)) == {1}


@pytest.mark.exhaustive
@pytest.mark.skipif(not DIRECT_LAUNCH_SUPPORTED, reason="direct launches are off with this Triton")
def test_the_driver_gets_the_same_launches(compiler):
    (theirs, by_triton), (ours, again) = compiler(tangent_kernel.first_and_second_launches, replace(FEATURED, dim=16))
    assert by_triton and not again and ours == theirs
