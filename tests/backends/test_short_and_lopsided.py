"""The portable kernels' split sums and small tiles: when they are chosen, and that they are right."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import attnhub
from attnhub.backends.common.launch import Launcher
from attnhub.backends.common.tiles import families
from attnhub.backends.triton import config
from attnhub.conformance.case import Case
from attnhub.conformance.suite import CASES
from attnhub.registry.workloads import Workload
from attnhub.routing.conversion import problem_of
from tests.support.helpers import HALF, PORTABLE
from tests.support.holding import hold_call, hold_case

pytestmark = pytest.mark.filterwarnings("error::attnhub.BackendFailureWarning")
on_portable = pytest.mark.parametrize("backend", PORTABLE[:1])
NUM_SMS = 132


def configs(family="hopper", **fields):
    call = problem_of(Workload(**{"heads": (8, 8), "dim": 64} | fields))
    chooser = config.Configs(call, families()[family], NUM_SMS)
    return chooser.forward(call)[0], *chooser.backward(call)[:2], chooser.bias_tile(call)


def test_only_the_long_axis_of_a_lopsided_call_is_split():
    assert [each.splits > 1 for each in configs(seq=64, seq_k=16384)[:3]] == [True, True, False]
    assert [each.splits > 1 for each in configs(seq=16384, seq_k=77)[:3]] == [False, False, True]
    assert [each.splits for each in configs(seq=64, seq_k=16384, window=(500, 0))[:3]] == [1, 1, 1]


def test_calls_that_fill_the_gpu_or_take_no_time_keep_the_usual_config():
    large = [{"batch": 32, "seq": 197}, {"batch": 2, "seq": 8192}, {"lengths": (6000, 20, 3000)}]
    small = [{"seq": seq, "seq_k": keys} for seq in (1, 20, 300) for keys in (9, 50, 2000)]
    for sizes in large + small:
        for kernel, found in zip(("forward", "dq", "dkv"), configs(**sizes), strict=False):
            assert found.splits == 1 and found.tile in [getattr(row, kernel) for row in families()["hopper"].tiles]


@pytest.mark.parametrize("family", families())
def test_a_small_tile_needs_no_more_than_the_usual_one(family):
    features = {}, {"bias": True}, {"dropout": 0.1}, {"dtype": "float32"}
    for seq, keys, dim, more in itertools.product((1, 17, 49, 5000), (1, 17, 49, 5000), (32, 128, 256), features):
        usual = configs(family, batch=1, heads=(1, 1), seq=seq, seq_k=keys, dim=dim, **more)
        small = configs(family, batch=4096, seq=seq, seq_k=keys, dim=dim, **more)
        tiles = [[each.tile for each in found[:3]] + [found[3]] for found in (small, usual)]
        for tile, most in zip(*tiles, strict=True):
            assert all(1 <= own <= limit for own, limit in zip(tile[:4], most[:4], strict=True))
        for _, dq, *others in tiles:
            assert all(tile.queries <= dq.queries for tile in others)  # dQ's kernel pads the statistics


@pytest.fixture
def launches(monkeypatch):
    """Makes small calls take the configs of large ones. Gives (kernel, grid, tile) of each launch."""
    for name, value in {"_MIN_SPLIT_LENGTH": 32, "_MANY_BLOCKS": 0, "_BUSY_WARPS": 1024}.items():
        monkeypatch.setattr(config, name, value)
    with mock.patch.object(Launcher, "launch", autospec=True, side_effect=Launcher.launch) as launch:
        yield lambda: {call.args[1].fn.__name__: (call.args[2], *call.args[6:]) for call in launch.call_args_list}


_FEW = Case(queries=(20, 20), keys=(140, 140), heads=2, kv_heads=1, dim=32)
SPLIT = {
    "everything": replace(CASES["everything"], queries=(70,), keys=(130,), heads=2, kv_heads=1),
    "empty-rows": replace(_FEW, queries=(100,), keys=(70,), causal=True, return_lse=False),
    "packed": replace(CASES["packed-sinks"], queries=(0, 70, 7), keys=(20, 50, 130), heads=2, kv_heads=1, lead=3),
    "key-bias": replace(_FEW, bias="k", dtype=torch.float16, key_range=True),
    "shared-bias": replace(_FEW, queries=(40,) * 3, keys=(70,) * 3, bias="qk", dtype=torch.float32),
    "wide": replace(_FEW, queries=(40,), keys=(70,), dim=256, dim_v=160),
}


@on_portable
@pytest.mark.parametrize("name", SPLIT)
def test_split_sums(name, backend, launches):
    hold_case(SPLIT[name], backend)
    grids = {kernel: found[0] for kernel, found in launches().items()}
    assert grids["forward_kernel"][2] > 1 and grids["dq_kernel"][1] > 1
    assert grids["dkv_kernel"][1] > 1 or name == "key-bias"
    assert name != "shared-bias" or grids["bias_gradient_kernel"][1] > 1


@on_portable
def test_splits_of_unequal_length_weigh_a_row_of_huge_scores_evenly(backend, launches):
    """The LSEs of such splits are all equal."""
    q, k, v = (torch.randn(1, length, 1, 32, **HALF) for length in (4, 70, 70))
    v[:, 64:] += 8
    hold_call((q, k, v), backend, bias=q.new_full((1, 1, 1, 70), torch.finfo(q.dtype).min))
    assert "merge_kernel" in launches()


@on_portable
def test_so_do_those_of_a_cache(backend):
    q, k = torch.full((1, 1, 1, 32), 2.0**14, **HALF), torch.full((1, 600, 1, 32), 2.0**14, **HALF)
    v = torch.arange(600, device=q.device)[None, :, None, None].expand_as(k).ge(512).to(q.dtype).contiguous()
    out = attnhub.kvcache_attention(q, k, v, cache_lengths=600, backend=backend)
    torch.testing.assert_close(out, torch.full_like(out, 88 / 600))


SHORT = {
    "frames": Case(queries=(13,) * 3, dim=72, causal=True, dropout_p=0.1),
    "windows": Case(queries=(25,) * 5, dim=32, bias="hqk", mask="bqk"),
    "few-keys": Case(queries=(70,), keys=(9,), kv_heads=1, dim=128),
    "few-queries": Case(queries=(3,), keys=(60,), dim=128, sinks=True, window=(40, 0)),
    "packed": Case("packed", (5, 0, 16, 1), dim=32, dtype=torch.float32, tail=3),
}


@on_portable
@pytest.mark.parametrize("name", SHORT)
def test_small_tiles(name, backend, launches):
    hold_case(SHORT[name], backend)
    assert all(min(launches()[kernel][1][:2]) <= 32 for kernel in ("forward_kernel", "dq_kernel", "dkv_kernel"))
