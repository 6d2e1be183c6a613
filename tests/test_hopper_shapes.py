"""The host's choices for the Hopper kernels. They need no GPU."""

import pytest

pytest.importorskip("triton")

from attnhub.backends.hopper.backward import heads_per_tile
from attnhub.backends.hopper.shapes import order_for, shape_for, shapes_for
from attnhub.bench.conversion import problem_of
from attnhub.bench.workloads import Workload
from tests import compile_ahead
from tests.test_long_sequences import LONG_CASES

PROCESSORS = 132


def problem(**fields):
    return problem_of(Workload(**{"batch": 32, "heads": (16, 16), "dim": 64} | fields))


@pytest.mark.parametrize(
    ("fields", "rows", "keys"),
    [
        ({"seq": 197}, 128, 128),
        ({"seq": 257}, 192, 64),
        ({"seq": 1500}, 192, 128),
        ({"seq": 4096, "seq_k": 226}, 192, 64),
        ({"seq": 700, "batch": 1}, 128, 128),  # one round of either tile
        ({"seq": 900, "dim": 128}, 192, 64),
        ({"seq": 1024, "dim": 128}, 128, 128),
        ({"seq": 1024, "causal": True}, 128, 128),
        ({"seq": 4096, "causal": True}, 192, 128),
        ({"seq": 4096, "causal": True, "window": (255, 0)}, 128, 128),
        ({"seq": 257, "dim": 256}, 128, 64),
    ],
)
def test_the_forward_tile_fits_the_lengths(fields, rows, keys):
    shape = shape_for(problem(**fields), PROCESSORS)
    assert (shape.rows, shape.keys) == (rows, keys)


def test_only_short_calls_of_known_lengths_deal_their_tiles():
    def is_dealt(**fields):
        return order_for(problem(**fields), shape_for(problem(**fields), PROCESSORS), PROCESSORS)[0]

    assert is_dealt(seq=256) and is_dealt(seq=128, causal=True)
    assert not (is_dealt(seq=8192) or is_dealt(seq=1024, causal=True) or is_dealt(seq=256, key_range=True))
    assert not is_dealt(batch=1, lengths=(256, 100))


def test_a_chunk_of_queries_interleaves_no_more_keys_than_a_whole_sequence():
    def interleaved_heads(**fields):
        call = problem(dim=128, causal=True, **fields)
        return order_for(call, shape_for(call, PROCESSORS), PROCESSORS)[1] / (call.seq_q / 128)

    assert interleaved_heads(seq=512, seq_k=4096) == pytest.approx(interleaved_heads(seq=4096), rel=0.02)


def test_the_long_cases_run_every_tile_and_order():
    problems = [compile_ahead.problem_of(case) for case in LONG_CASES.values() if case.call != "cache"]
    shapes = [shape_for(each, PROCESSORS) for each in problems]
    assert {shape for dim in (64, 96, 128, 256) for shape in shapes_for(dim, dim)} <= set(shapes)
    orders = {(p.call, p.right, order_for(p, shape, PROCESSORS)[0]) for p, shape in zip(problems, shapes, strict=True)}
    assert {("dense", right, is_dealt) for right in (0, None) for is_dealt in (False, True)} <= orders


@pytest.mark.parametrize(
    ("fields", "members"),
    [
        ({"causal": True}, 2),
        ({"causal": True, "seq_k": 16384}, 8),
        ({"causal": True, "heads": (56, 8)}, 1),
        ({"causal": True, "heads": (56, 8), "deterministic": True}, 7),
        ({}, 8),
    ],
)
def test_a_backward_tile_visits_few_heads_on_a_causal_triangle(fields, members):
    call = problem(**{"batch": 16, "seq": 1024, "heads": (64, 8), "dim": 128} | fields)
    assert heads_per_tile(call, 128, PROCESSORS) == members
