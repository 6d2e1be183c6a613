"""The host's choices for the Hopper kernels are valid, whatever their speed. These tests need no GPU."""

import itertools
import random

import pytest

pytest.importorskip("triton")

from attnhub.backends.hopper.backward import heads_per_tile
from attnhub.backends.hopper.shapes import order_for, shape_for, shapes_for
from attnhub.registry.workloads import Workload
from attnhub.routing.conversion import problem_of
from tests.support import compile_ahead
from tests.support.long_cases import LONG_CASES

PROCESSORS = 132


@pytest.fixture(scope="module")
def problems():
    draw, found = random.Random(0), []
    for _ in range(300):
        seq, kv_heads = draw.randint(1, draw.choice([300, 5000, 70000])), draw.choice([1, 3, 8])
        fields = {
            "heads": (kv_heads * draw.choice([1, 2, 6, 7, 8]), kv_heads), "dim": draw.randrange(8, 257, 8),
            "dim_v": draw.choice([None, draw.randrange(8, 257, 8)]), "causal": draw.random() < 0.5,
            "window": draw.choice([None, None, (255, 0)]), "deterministic": draw.random() < 0.3,
        }  # fmt: skip
        dense = {"batch": draw.choice([1, 32]), "seq": seq, "seq_k": draw.choice([seq, 77, 16384])}
        found.append(problem_of(Workload(**fields, **draw.choice([dense, dense, {"lengths": (seq, 1, 100)}]))))
    return found


def test_every_forward_tile_holds_its_heads():
    for dim, dim_v in itertools.product(range(8, 257, 8), repeat=2):
        assert shapes_for(dim, dim_v)
        for shape in shapes_for(dim, dim_v):
            assert shape.chunks * shape.chunk_width >= dim and shape.value_width >= dim_v
            assert shape.value_width % shape.staging_width == 0
            widths = shape.keys, shape.chunk_width, shape.value_width, shape.staging_width
            assert all(width.bit_count() == 1 and 16 <= width <= 256 for width in widths)  # as wgmma and TMA take


def test_every_call_gets_a_tile_and_an_order_that_the_kernel_can_run(problems):
    for problem in problems:
        shape = shape_for(problem, PROCESSORS)
        is_dealt, mixed_tiles = order_for(problem, shape, PROCESSORS)
        assert shape in shapes_for(problem.dim, problem.dim_v), problem
        assert 0 < mixed_tiles < 2**31, problem
        assert problem.call == "dense" or not is_dealt, problem  # the host does not know a packed call's tiles


def test_a_long_call_draws_its_tiles():
    """A dealt tile waits for its own program, which a kernel on another stream may hold up."""
    for causal in False, True:
        problem = problem_of(Workload(batch=32, seq=32768, heads=(16, 16), dim=64, causal=causal))
        assert not order_for(problem, shape_for(problem, PROCESSORS), PROCESSORS)[0]


@pytest.mark.parametrize("width", [64, 128, 256])
def test_backward_tiles_share_out_a_group_of_heads_evenly(problems, width):
    for problem in problems:
        members = heads_per_tile(problem, width, PROCESSORS)
        assert members > 0 and problem.heads // problem.kv_heads % members == 0, problem


def test_the_long_cases_run_every_tile_and_order():
    problems = [compile_ahead.problem_of(case) for case in LONG_CASES.values() if case.call != "cache"]
    shapes = [shape_for(each, PROCESSORS) for each in problems]
    assert {shape for dim in (64, 96, 128, 256) for shape in shapes_for(dim, dim)} <= set(shapes)
    orders = {(p.call, p.right, order_for(p, shape, PROCESSORS)[0]) for p, shape in zip(problems, shapes, strict=True)}
    assert {("dense", right, is_dealt) for right in (0, None) for is_dealt in (False, True)} <= orders
