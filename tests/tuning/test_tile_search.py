"""`attnhub tune` searching for tiles. A model stands in for the compiler and the GPU."""

import json
import math
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from attnhub.backends.common import tuned
from attnhub.backends.common.tiles import Tile, families
from attnhub.backends.triton.backend import TritonCuda
from attnhub.cli import main, tune
from attnhub.registry.probing import installed
from attnhub.registry.workloads import Workload
from attnhub.routing import stored
from attnhub.tuning import compiling, search, trials
from attnhub.tuning.compiling import Built
from attnhub.tuning.jobs import Job, launches_of
from attnhub.tuning.workers import Failure, Worker
from tests.support.fakes import forget_routing

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the command measures the GPU if there is one")

CPU = torch.device("cpu")
CALL = Workload(batch=2, seq=1024, heads=(2, 2), dim=128, causal=True)
GENERIC = {"forward": Tile(128, 32, 8, 3), "dq": Tile(64, 32, 4, 2), "dkv": Tile(32, 64, 8, 2)}
BEST = {"forward": Tile(128, 64, 8, 2, 128), "dq": Tile(128, 64, 8, 3), "dkv": Tile(64, 128, 8, 3)}


def tiles_of(job):
    return next(iter(job.backend.tuned.values()))


class Model:
    """A kernel is slower the further its tile is from BEST. `troubles` says what befalls the best forward tile."""

    def __init__(self):
        self.troubles, self.timed, self.checked, self.built = {}, [], [], []

    def call(self, seconds, function, *arguments):
        if function is compiling.build:
            job, _ = arguments
            self.built.append(job)
            step = "build" if isinstance(job.call, Workload) else "build for a check"
            return self._trouble(step, job) or Built(shared=1024)
        if function is trials.check:
            self.checked.append(arguments[2])
            return self._trouble("check", arguments[2])
        jobs = arguments[2]
        self.timed += jobs
        for job in jobs:
            self._trouble("race" if len(jobs) > 1 else "time", job)
        return [self._time(tiles_of(job), job.grad) for job in jobs]

    def _trouble(self, step, job):
        trouble = self.troubles.get(step) if tiles_of(job).get("forward") == BEST["forward"] else None
        if isinstance(trouble, BaseException):
            raise trouble
        return trouble

    @staticmethod
    def _time(tiles, grad):
        total = 10.0
        for name in tiles.keys() & ({"dq", "dkv"} if grad else {"forward"}):
            shape = sum(abs(math.log2(own / best)) for own, best in zip(tiles[name][:3], BEST[name], strict=False))
            total += 4 * shape + abs(tiles[name].stages - BEST[name].stages) + (tiles[name][4] != BEST[name][4])
        return total


@pytest.fixture
def model(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tune, "available_backends", lambda device: ["triton-cuda", "sdpa-cpu"])
    start = families()["nvidia"]
    rows = tuple(row.model_copy(update=GENERIC) if (row.dim, row.when) == (128, set()) else row for row in start.tiles)
    monkeypatch.setitem(families(), "nvidia", start.model_copy(update={"tiles": rows}))
    monkeypatch.setattr(Worker, "start", lambda self: None)
    monkeypatch.setattr(Worker, "call", (model := Model()).call)
    stored.save(stored.SavedCalls(calls=[CALL]), Path("calls.json"))
    yield model
    forget_routing()


@pytest.fixture
def forward_only(monkeypatch):
    monkeypatch.setattr("attnhub.tuning.tile_tuner.kernels_of", lambda *_: ["forward"])


@pytest.fixture
def command(model, monkeypatch, capsys):
    def run(*options, routes="--no-routes"):
        forget_routing()
        line = ["attnhub", "tune", "--calls", "calls.json", "--start-from", "nvidia", "--jobs", "1", routes, *options]
        monkeypatch.setattr(sys, "argv", line)
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code or 0, capsys.readouterr().err

    return run


def entry():
    [found] = tuned.TileTable(**json.loads(Path("attnhub/tiles-cpu.json").read_text())).entries
    return found


def tiles_in_a_new_process():
    backend = TritonCuda()
    backend.probe(CPU)
    forward, backward = launches_of(Job(backend, CALL, grad=True))
    return {each.kernel.fn.__name__.removesuffix("_kernel"): each.tile for each in forward + backward if each.tile}


def test_the_search_finds_the_best_tiles_and_a_stopped_one_resumes(command, model):
    keep = search.Search.run

    def stop_at_dkv(self):
        if self._kernel == "dkv":
            raise KeyboardInterrupt
        return keep(self)

    with mock.patch.object(search.Search, "run", stop_at_dkv):
        status, said = command()
    assert status == 130 and "Finished 2 of 3" in said
    assert "16-bit D128, causal: forward [128, 64, 8, 2, 128], 1.60x as fast as [128, 32, 8, 3]" in said
    assert tiles_in_a_new_process() == BEST | {"dkv": GENERIC["dkv"]}

    model.timed.clear()
    assert command()[0] == 0
    assert {tiles_of(job)["forward"] for job in model.timed} == {BEST["forward"]}
    # dQ's tile is searched again, but only beside a dkv tile that no longer hides its gains.
    assert {tiles["dkv"] for tiles in map(tiles_of, model.timed) if tiles["dq"] != BEST["dq"]} == {BEST["dkv"]}
    assert tiles_in_a_new_process() == BEST
    checked = [job.call for job in model.checked if job.grad and tiles_of(job) == entry().tiles]
    assert checked == trials.cases_of(entry().kind, num_sms=4)

    model.timed.clear()
    assert "already" in command()[1] and not model.timed


@pytest.mark.usefixtures("forward_only")
class TestOneKernel:
    @pytest.mark.parametrize(
        ("step", "trouble", "fault"),
        [
            ("build", Built(shared=228 * 1024), None),
            ("build", Built(tensor_memory=1024), None),
            ("build", Built(spill=400), None),
            ("build for a check", Built(shared=228 * 1024), None),
            ("build", Failure("hung for 90 s"), "the compiler hung for 90 s"),
            ("time", Failure("crashed with exit status -11"), "crashed with exit status -11"),
            ("race", Failure("hung for 90 s"), "hung for 90 s"),
            ("check", Failure("Mismatch: out is off by 1"), "Mismatch: out is off by 1"),
        ],
    )
    def test_a_bad_candidate_costs_only_itself(self, command, model, step, trouble, fault):
        model.troubles[step] = trouble
        status, said = command()
        assert status == 0 and entry().speedups == {"forward": pytest.approx(16 / 11, abs=1e-3)}  # the second best
        assert entry().faults == ((f"forward [128, 64, 8, 2, 128]: {fault}",) if fault else ())
        assert (fault or "") in said
        assert step != "build" or BEST["forward"] not in [tiles_of(job)["forward"] for job in model.timed]

    def test_a_gain_within_the_noise_changes_nothing(self, command, model, monkeypatch):
        monkeypatch.setattr(model, "_time", lambda tiles, grad: 100.0 + (tiles["forward"] == GENERIC["forward"]))
        assert "forward stays [128, 32, 8, 3]" in command()[1]
        assert tiles_in_a_new_process() == GENERIC

    def test_when_time_is_up_the_best_so_far_is_checked_and_kept(self, command, model):
        with mock.patch.object(search.Rig, "is_late", property(lambda self: bool(model.timed))):
            assert "Finished 0 of 1" in command()[1]
        assert (entry().tiles["forward"], entry().searched) == (Tile(128, 64, 8, 2), ()) and model.checked
        command()
        assert (entry().tiles["forward"], entry().searched) == (BEST["forward"], ("forward",))
        assert entry().speedups["forward"] == pytest.approx(1.6, abs=2e-3)

    def test_no_time_builds_nothing(self, command, model):
        assert command("--minutes", "0")[0] == 0
        assert not model.built and not Path("attnhub/tiles-cpu.json").exists()

    def test_float32_must_fit_with_tf32_too(self, command, model):
        stored.save(stored.SavedCalls(calls=[CALL.model_copy(update={"dtype": "float32"})]), Path("calls.json"))
        command()
        assert {job.call for job in model.built if job.tf32} >= set(trials.cases_of(entry().kind, num_sms=4)[:2])
        assert [job.tf32 for job in model.checked] == [False, False, False, True]

    def test_routes_are_timed_with_the_new_tiles(self, command, monkeypatch):
        def measure(workload, names, device):
            backend = installed("triton-cuda", tune.resolve(None)).backend
            seen.append(launches_of(Job(backend, workload, grad=False))[0][0].tile)
            raise KeyboardInterrupt

        seen = []
        monkeypatch.setattr(tune, "measure", measure)
        command(routes="--routes")
        assert seen == [BEST["forward"]]

    def test_a_file_that_may_be_of_use_is_replaced_only_on_request(self, command):
        Path("other.json").write_text("notes")
        status, said = command("--tiles-output", "other.json")
        assert (status, Path("other.json").read_text()) == (2, "notes") and "Add --fresh" in said
        assert command("--tiles-output", "other.json", "--fresh")[0] == 0
        assert Path("other.json.old").read_text() == "notes"
        assert "made with --start-from nvidia" in command("--tiles-output", "other.json", "--start-from", "hopper")[1]
        Path("other.json").write_text(Path("other.json").read_text().replace('"triton": "', '"triton": "0'))
        assert "Finished 1 of 1" in command("--tiles-output", "other.json")[1]  # a stale one is not
        assert '"triton": "0' in Path("other.json.old").read_text()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--start-from", "nvida"], "Did you mean 'nvidia'"),
        (["--start-from", "cdna"], "no family of tiles for sm_90"),
        (["--tiles-output", "calls.json", "--fresh"], "would overwrite the calls"),
        (["--routes", "--output", "same.json", "--tiles-output", "same.json"], "would overwrite the routes"),
        (["--backend", "sdpa-cpu"], "no tiles to tune"),
    ],
)
def test_bad_options_get_one_line(command, model, options, words):
    status, said = command(*options)
    assert (status, said.count("\n"), model.built) == (2, 1, []) and words in said


@pytest.mark.parametrize("sizes", [{"batch": 4096, "seq": 49}, {"cache": 4096, "seq": 512}])
def test_calls_that_no_tuned_tile_would_reach_are_not_tuned(command, sizes):
    stored.save(stored.SavedCalls(calls=[Workload(heads=(8, 8), dim=64, **sizes)]), Path("calls.json"))
    assert "None of these calls" in command()[1]
