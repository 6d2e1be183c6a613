"""The host's choices for the Hopper kernels are valid, whatever their speed. These tests need no GPU."""

import itertools
import random

import pytest

pytest.importorskip("triton")

from attnhub.backends.hopper.cache_config import CachePrepared
from attnhub.backends.hopper.config import Configs, forward_tiles
from attnhub.registry.workloads import Workload
from attnhub.routing.conversion import problem_of
from tests.support import compile_ahead
from tests.support.long_cases import LONG_CASES

NUM_SMS = 132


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


def forward_config(problem):
    return Configs(problem, NUM_SMS).forward(problem)


def test_every_forward_tile_holds_its_heads():
    for dim, dim_v in itertools.product(range(8, 257, 8), repeat=2):
        assert forward_tiles(dim, dim_v)
        for tile in forward_tiles(dim, dim_v):
            assert tile.chunks * tile.chunk_width >= dim and tile.value_width >= dim_v
            assert tile.value_width % tile.staging_width == 0
            widths = tile.keys, tile.chunk_width, tile.value_width, tile.staging_width
            assert all(width.bit_count() == 1 and 16 <= width <= 256 for width in widths)  # as wgmma and TMA take


def test_every_call_gets_a_tile_and_an_order_that_the_kernel_can_run(problems):
    for problem in problems:
        config = forward_config(problem)
        assert config.tile in forward_tiles(problem.dim, problem.dim_v), problem
        assert 0 < config.longest_first < 2**31, problem
        assert problem.call == "dense" or not config.static_schedule, problem  # only the GPU knows packed tiles


def test_a_long_call_takes_a_dynamic_schedule():
    """A statically assigned tile waits for its own program, which a kernel on another stream may hold up."""
    for causal in False, True:
        problem = problem_of(Workload(batch=32, seq=32768, heads=(16, 16), dim=64, causal=causal))
        assert not forward_config(problem).static_schedule


def test_backward_tiles_hold_their_heads_and_split_a_group_evenly(problems):
    for problem in problems:
        tile, splits, _, _ = Configs(problem, NUM_SMS).backward(problem)
        assert tile.chunks * tile.chunk_width >= problem.dim and tile.value_width >= problem.dim_v, problem
        assert splits > 0 and problem.heads // problem.kv_heads % splits == 0, problem


def test_the_long_cases_run_every_tile_and_order():
    problems = [compile_ahead.problem_of(case) for case in LONG_CASES.values() if case.call != "cache"]
    tiles = {forward_config(problem).tile for problem in problems}
    assert {tile for dim in (64, 96, 128, 256) for tile in forward_tiles(dim, dim)} <= tiles
    orders = {(problem.call, problem.right, forward_config(problem).static_schedule) for problem in problems}
    assert {("dense", right, is_static) for right in (0, None) for is_static in (False, True)} <= orders


@pytest.mark.parametrize("num_sms", [78, 114, 132])
def test_a_cache_call_idles_few_sms_and_its_tile_holds_its_heads(num_sms):
    for kv_heads, seq, dim, fp8 in itertools.product([1, 3, 8, 12], [1, 5, 700], range(8, 257, 24), [False, True]):
        problem = problem_of(Workload(batch=3, seq=seq, cache=9000, heads=(4 * kv_heads, kv_heads), dim=dim, fp8=fp8))
        tile, team, _ = CachePrepared(problem, num_sms).config(problem)
        assert tile.chunks * tile.chunk_width >= dim and tile.value_width >= dim and tile.slots >= 2, problem
        assert num_sms // team * team >= 0.96 * num_sms, problem


def test_the_long_cases_run_every_kind_of_cache_kernel():
    problems = [compile_ahead.problem_of(case) for case in LONG_CASES.values() if case.call == "cache"]
    tiles, teams, merges = zip(*(CachePrepared(each, NUM_SMS).config(each) for each in problems), strict=True)
    assert {(tile.rows, tile.is_shared) for tile in tiles} == {(64, False), (128, False), (64, True)}
    assert set(teams) == {1, 2, 4, 8, 12} and len(set(merges)) == 2
