"""The search for one kernel's tile, for one kind of call."""

import contextlib
import copy
import math
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

import torch

from attnhub.backends.common.launch import Launch
from attnhub.backends.common.tiles import family_of
from attnhub.backends.common.tuned import Entry, Kernel, TileSet
from attnhub.backends.triton.backend import TritonCuda
from attnhub.conformance.case import Case
from attnhub.registry.workloads import Workload
from attnhub.tuning import candidates, trials
from attnhub.tuning.builders import Builders
from attnhub.tuning.compiling import Built
from attnhub.tuning.jobs import Job
from attnhub.tuning.workers import Failure, Setup, Worker

_REFINED_SHAPES, _FINALISTS = 4, 3
_LEAST_GAIN = 1.015  # less is noise
_SPARE_SPILL = 192  # bytes a thread, beyond those of the tile in use. A few spills can buy a second program an SM
_TENSOR_MEMORY_COLUMNS = 512
_SCREENING_ROUNDS, _FINAL_ROUNDS = 2, 7

_Builds = list[tuple[Launch, Future[Built]]]


class Rig:
    """What all searches share: the processes that build, the one that has the GPU, and the clock."""

    def __init__(
        self, name: str, device: torch.device, backend: TritonCuda, seconds: float, processes: int, timeout: float
    ) -> None:
        self.backend, self._deadline = backend, time.monotonic() + seconds
        self.shared_bytes = 1024 * family_of(backend.architecture).shared_kib
        self.builders = Builders(backend.architecture, processes, timeout)
        self.gpu = threading.RLock()  # held for a series of runs on one call, whose inputs are then made only once
        self.outcomes: Counter[str] = Counter()  # of the candidates
        self._where, self._timeout = (name, device), timeout
        self._runner = Worker(Setup(f"{trials.__name__}:open_device", self._where))
        self._runner.start()  # beside the first builds

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self.gpu:
            return self._runner.call(self._timeout, function, *self._where, *arguments)

    def close(self) -> None:
        self._runner.close()
        self.builders.close()

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self._deadline


class Search:
    """Candidates are screened on one call. The best race the tile in use on all, and the winner faces the oracle."""

    def __init__(self, rig: Rig, entry: Entry, kernel: Kernel) -> None:
        self._rig, self._entry, self._kernel = rig, entry, kernel
        self._grad = kernel not in ("forward", "decode")
        self._call = entry.calls[len(entry.calls) // 2]
        self._times: list[tuple[float, TileSet]] = []
        self._tried: list[TileSet] = [entry.tiles]
        self._faults: list[str] = []
        self._is_complete, self._most_spill = True, 0

    def run(self) -> Entry:
        """Raises Failure if the tiles in use do not work. Once time is up, it settles for the best so far."""
        entry, kernel, family = self._entry, self._kernel, self._rig.backend.family
        if kernel in entry.tiles:  # dV may have no launch of its own
            self._screen(candidates.shapes(entry.kind, kernel, entry.tiles, family), is_first=True)
            is_amd = self._rig.backend.architecture.startswith("gfx")
            best = {(tiles[kernel][:3], "dv" in tiles): tiles for tiles in self._ranked()}
            self._screen([
                each for tiles in list(best.values())[:_REFINED_SHAPES]
                for each in candidates.pipelines(entry.kind, kernel, tiles, family, is_amd)
            ])  # fmt: skip
        update: dict[str, Any] = {"searched": (*entry.searched, kernel) if self._is_complete else entry.searched}
        for speedup, tiles in self._final():
            if speedup >= _LEAST_GAIN and self._passes_every_check(tiles):
                total = round(speedup * entry.speedups.get(kernel, 1), 3)
                update |= {"tiles": tiles, "speedups": entry.speedups | {kernel: total}}
                break
        return entry.model_copy(update=update | {"faults": tuple(dict.fromkeys([*entry.faults, *self._faults]))})

    def _screen(self, found: list[TileSet], is_first: bool = False) -> None:
        rig, own = self._rig, self._entry.tiles
        found = [tiles for at, tiles in enumerate(found) if tiles not in self._tried + found[:at]]
        self._tried += found
        if rig.is_late:
            self._is_complete = False
            return
        in_use, *builds = [rig.builders.submit(self._job(tiles, self._call)) for tiles in (own, *found)]
        self._wait_in_time([in_use, *builds])
        if not _is_built(in_use):
            return
        self._most_spill = _SPARE_SPILL + max(
            build.result().spill for launch, build in in_use if launch.tile == own[self._kernel]
        )
        with rig.gpu:
            if is_first:
                self._times.append((rig.run(trials.race, [self._job(own, self._call)], _SCREENING_ROUNDS)[0], own))
            for tiles, its_builds in zip(found, builds, strict=True):
                if _is_built(its_builds) and self._fits(tiles, its_builds, self._most_spill):
                    self._time(tiles)

    def _time(self, tiles: TileSet) -> None:
        with self._noting_faults(tiles):
            [us] = self._rig.run(trials.race, [self._job(tiles, self._call)], _SCREENING_ROUNDS)
            self._times.append((us, tiles))
            self._rig.outcomes["timed"] += 1

    def _wait_in_time(self, builds: list[_Builds]) -> None:
        futures = {build for each in builds for _, build in each}
        while not self._rig.is_late and not all(build.done() for build in futures):
            wait(futures, timeout=0.2)
        if not all(_is_built(each) for each in builds):
            self._is_complete = False
            for build in futures:
                build.cancel()

    def _ranked(self) -> list[TileSet]:
        return [tiles for _, tiles in sorted(self._times, key=lambda timed: timed[0])]

    def _final(self) -> list[tuple[float, TileSet]]:
        """The best candidates with their speed-ups, best first. Taking turns cancels the GPU's drift."""
        own = self._entry.tiles
        limit = min((1.03 * us for us, tiles in self._times if tiles == own), default=0)
        finalists = [tiles for us, tiles in sorted(self._times, key=lambda t: t[0]) if tiles != own and us < limit]
        finalists = [tiles for tiles in finalists[:_FINALISTS] if self._all_fit(tiles, self._jobs(tiles))]
        try:
            speedups = self._race(finalists)
        except Failure:  # one by one, to find whose it is
            speedups = [0.0] * len(finalists)
            for at, tiles in enumerate(finalists):
                with self._noting_faults(tiles):
                    [speedups[at]] = self._race([tiles])
        return sorted(zip(speedups, finalists, strict=True), key=lambda pair: -pair[0])

    def _race(self, rivals: list[TileSet]) -> list[float]:
        by_call = [
            self._rig.run(
                trials.race, [self._job(tiles, call) for tiles in (self._entry.tiles, *rivals)], _FINAL_ROUNDS
            )
            for call in (self._entry.calls if rivals else ())
        ]
        return [statistics.geometric_mean([us[0] / us[at + 1] for us in by_call]) for at in range(len(rivals))]

    def _passes_every_check(self, tiles: TileSet) -> bool:
        checks = [self._job(tiles, case) for case in trials.cases_of(self._entry.kind, self._rig.backend.num_sms)]
        only_built = []
        if self._entry.kind.bits == 32:  # the user may switch TF32 on, which makes other binaries
            only_built = [job._replace(tf32=True) for job in checks]
            checks.append(self._job(tiles, self._call)._replace(tf32=True))
        if self._all_fit(tiles, checks + only_built):
            with self._noting_faults(tiles):
                for job in checks:
                    self._rig.run(trials.check, job)
                return True
        return False

    def _all_fit(self, tiles: TileSet, jobs: list[Job]) -> bool:
        while True:  # a search that runs out of time may cancel a build that this one shares
            builds = [build for job in jobs for build in self._rig.builders.submit(job)]
            while not all(build.done() for _, build in builds):
                wait([build for _, build in builds], timeout=0.2)
            if _is_built(builds):
                return self._fits(tiles, builds)

    def _fits(self, tiles: TileSet, builds: _Builds, most_spill: float = math.inf) -> bool:
        for launch, build in builds:
            built = build.result()
            if built.error:
                self._note_fault(tiles, built.error)
                return False
            is_large = built.shared > self._rig.shared_bytes or built.tensor_memory > _TENSOR_MEMORY_COLUMNS
            if is_large or (built.spill > most_spill and launch.tile == tiles[self._kernel]):
                self._rig.outcomes["too large" if is_large else "spilling"] += 1
                return False
        return True

    @contextlib.contextmanager
    def _noting_faults(self, tiles: TileSet) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self._note_fault(tiles, str(failure))

    def _note_fault(self, tiles: TileSet, words: str) -> None:
        self._faults.append(f"{self._kernel} {tiles[self._kernel]}: {words}")
        self._rig.outcomes["faulty"] += 1

    def _jobs(self, tiles: TileSet) -> list[Job]:
        return [self._job(tiles, call) for call in self._entry.calls]

    def _job(self, tiles: TileSet, call: Workload | Case) -> Job:
        backend = copy.copy(self._rig.backend)
        backend.tuned = dict.fromkeys(self._entry.kind.at_every_length(), tiles)
        return Job(backend, call, self._grad)


def _is_built(builds: _Builds) -> bool:
    return all(build.done() and not build.cancelled() for _, build in builds)
