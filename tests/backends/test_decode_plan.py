"""The host's choice of a tile and of splits for a cache call. It needs no GPU."""

import itertools

import pytest

pytest.importorskip("triton")

from attnhub.backends.common.tiles import families
from attnhub.backends.triton.decode import FEWEST_KEYS, plan
from attnhub.registry.workloads import Workload
from attnhub.routing.conversion import problem_of

PROCESSORS = 132


def problem(**fields):
    return problem_of(Workload(**{"heads": (32, 8), "dim": 128} | fields))


@pytest.mark.parametrize("family", families())
def test_splits_fit_the_merge_and_are_never_tiny(family):
    for batch, cache, page, seq, window in itertools.product(
        (1, 2, 17, 60, 500), (64, 1000, 2**20), (None, 16), (1, 40), (None, (600, 0))
    ):
        call = problem(batch=batch, cache=cache, page=page, seq=seq, window=window, heads=(4, 1))
        _, splits, _ = plan(call, families()[family], PROCESSORS)
        visible = min(call.seq_k, window[0] + seq) if window else call.seq_k
        assert 1 <= splits <= min(128, max(1, visible // FEWEST_KEYS.value))


def test_one_long_sequence_fills_the_gpu_in_one_round():
    call = problem(batch=1, cache=32768)
    _, splits, _ = plan(call, families()["hopper"], PROCESSORS)
    assert PROCESSORS - call.kv_heads < splits * call.kv_heads <= PROCESSORS


@pytest.mark.parametrize(
    ("batch", "cache", "tile"),
    [(1, 8192, "paged"), (2, 8192, "paged_few"), (40, 8192, "paged_few"), (40, 512, "paged"), (64, 8192, "paged")],
)
def test_only_a_few_paged_sequences_take_an_sm_each(batch, cache, tile):
    call, hopper = problem(batch=batch, cache=cache, page=16), families()["hopper"]
    assert plan(call, hopper, PROCESSORS)[0] == getattr(hopper.tiles_for(call), tile)
