"""The host's choice of a tile and of splits for a cache call. It needs no GPU."""

import itertools

import pytest

pytest.importorskip("triton")

from attnhub.backends.common.tiles import families
from attnhub.backends.triton.config import MAX_SPLITS, MIN_SPLIT_KEYS, Configs
from attnhub.registry.workloads import Workload
from attnhub.routing.conversion import problem_of

NUM_SMS = 132


def problem(**fields):
    return problem_of(Workload(**{"heads": (32, 8), "dim": 128} | fields))


def config_of(call, family):
    return Configs(call, families()[family], NUM_SMS).decode(call)[0]


@pytest.mark.parametrize("family", families())
def test_splits_fit_the_merge_and_are_never_tiny(family):
    for batch, cache, page, seq, window in itertools.product(
        (1, 2, 17, 60, 500), (64, 1000, 2**20), (None, 16), (1, 40), (None, (600, 0))
    ):
        call = problem(batch=batch, cache=cache, page=page, seq=seq, window=window, heads=(4, 1))
        splits = config_of(call, family).splits
        visible = min(call.seq_k, window[0] + seq) if window else call.seq_k
        assert 1 <= splits <= min(MAX_SPLITS, max(1, visible // MIN_SPLIT_KEYS))


def test_one_long_sequence_fills_the_gpu_in_one_round():
    call = problem(batch=1, cache=32768)
    splits = config_of(call, "hopper").splits
    assert NUM_SMS - call.kv_heads < splits * call.kv_heads <= NUM_SMS


@pytest.mark.parametrize(
    ("batch", "cache", "tile"),
    [(1, 8192, "paged"), (2, 8192, "paged_few"), (40, 8192, "paged_few"), (40, 512, "paged"), (64, 8192, "paged")],
)
def test_only_a_few_paged_sequences_take_an_sm_each(batch, cache, tile):
    call, hopper = problem(batch=batch, cache=cache, page=16), families()["hopper"]
    assert config_of(call, "hopper").tile == getattr(hopper.tiles_for(call), tile)


MLA = {"dim": 576, "dim_v": 512, "latent": True}


@pytest.mark.parametrize(
    ("fields", "queries"),
    [
        ({"seq": 4}, 16), ({"seq": 5}, 64), ({"seq": 16}, 64), ({"seq": 17}, 128),
        (MLA | {"heads": (16, 1)}, 16), (MLA | {"heads": (16, 1), "seq": 2}, 32), (MLA | {"heads": (128, 1)}, 64),
    ],
)  # fmt: skip
def test_the_rows_of_a_key_head_share_a_tile_while_one_holds_them(fields, queries):
    assert config_of(problem(batch=32, cache=4096, page=16, **fields), "hopper").tile.queries == queries
