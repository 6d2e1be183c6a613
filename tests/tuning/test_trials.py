"""The candidates for a tile, and the checks that they face."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from attnhub.backends.common import launch, tuned
from attnhub.backends.common.tiles import Tile, families
from attnhub.backends.triton.backend import TritonCuda
from attnhub.backends.triton.config import Configs
from attnhub.bench.tuner import WrongResult
from attnhub.conformance.case import Case
from attnhub.registry.workloads import Workload
from attnhub.tuning import candidates, trials
from attnhub.tuning.jobs import Job, launches_of, problem_of
from tests.support.fakes import forget_routing

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter stands in for the GPU")

CPU = torch.device("cpu")

FEATURES = [
    {"seq": 600}, {"seq": 600, "window": (99, 99), "softcap": 9.0, "alibi": True, "sinks": True, "dropout": 0.1},
    {"seq": 600, "causal": True, "window": (99, 0), "bias": True, "mask": True, "key_range": True, "dtype": "float32"},
    {"cache": 600}, {"cache": 600, "page": 16, "window": (99, 0), "sinks": True},
]  # fmt: skip


@pytest.mark.parametrize("fields", FEATURES)
def test_every_check_launches_the_tiles_that_it_is_for(fields):
    problem = problem_of(Workload(heads=(4, 4), dim=96, dim_v=64, **fields))
    kind, backend = tuned.kind_of(problem), TritonCuda()
    backend.aim_at("sm_90", num_sms=132)
    tiles = {
        name: tile._replace(stages=9) for name, tile in Configs(problem, backend.family, 132).tiles(problem).items()
    }
    backend.tuned = dict.fromkeys(kind.at_every_length(), tiles)
    passes = [launches_of(Job(backend, case, not kind.cache)) for case in trials.cases_of(kind, 132)]
    found = [forward + backward for forward, backward in passes]
    assert [{each.tile.stages for each in launches if each.tile} for launches in found] == [{9}] * 3
    assert ["merge_kernel" in [each.kernel.fn.__name__ for each in launches] for launches in found[:2]] == [False, True]


@pytest.mark.parametrize("name", families())
def test_every_start_and_every_candidate_is_safe(name):
    family, count = families()[name], 0
    for dim, dtype, seq, bias in itertools.product((64, 256), ("bfloat16", "float32"), (99, 999), (False, True)):
        problem = problem_of(Workload(heads=(1, 1), seq=seq, seq_k=1098 - seq, dim=dim, dtype=dtype, bias=bias))
        kind, tiles = tuned.kind_of(problem), Configs(problem, family, 132).tiles(problem)
        for kernel in tiles:
            for each in [tiles, *candidates.shapes(kind, kernel, tiles, family)]:
                count += 1
                assert max(each[key].queries for key in each if key != "forward") == each["dq"].queries
                assert dim < 256 or dtype != "float32" or max(max(tile[:2]) for tile in each.values()) < 64
    assert count > 300


class TestInTheInterpreter:
    CALL = Workload(seq=70, heads=(1, 1), dim=16)

    @pytest.fixture
    def job(self):
        backend, tile = TritonCuda(), Tile(128, 128, 4, 7)
        backend.probe(CPU)
        kind = tuned.kind_of(problem_of(self.CALL))
        backend.tuned = dict.fromkeys(kind.at_every_length(), dict.fromkeys(["forward", "dq", "dkv", "bias"], tile))
        yield Job(backend, self.CALL, grad=True)
        forget_routing()

    def test_the_candidate_is_what_runs(self, job):
        with mock.patch.object(launch, "_options", wraps=launch._options) as launched:
            [us] = trials.race("triton-cuda", CPU, [job._replace(grad=False)], 1)
            trials.check("triton-cuda", CPU, job._replace(call=Case(queries=(70,), heads=1, dim=16)))
        assert us > 0 and {call.args[0] for call in launched.call_args_list} == {Tile(128, 128, 4, 7)}

    def test_a_wrong_candidate_gets_no_time_and_passes_no_check(self, job, monkeypatch):
        def miscompiled(kernel, grid, *rest, right=launch._launch_through_triton):
            right(kernel, grid, *rest)
            rest[0][3].pointer.mul_(1.1)  # the output

        monkeypatch.setattr(launch, "_launch_through_triton", miscompiled)
        job, case = job._replace(grad=False), Case(queries=(70,), heads=1, dim=16)
        with pytest.raises(WrongResult, match="the output"):
            trials.race("triton-cuda", CPU, [job], 1)
        with pytest.raises(AssertionError, match="out is off"):
            trials.check("triton-cuda", CPU, job._replace(call=replace(case, grad=False)))
