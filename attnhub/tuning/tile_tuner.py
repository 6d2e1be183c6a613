"""Tuning the tiles of every kind of call in a list, and keeping each result as it comes."""

import copy
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import cast

import torch

from attnhub.backends.common import tuned
from attnhub.backends.common.tiles import Tile
from attnhub.backends.common.tuned import Entry, Kernel, Kind, TileTable
from attnhub.backends.triton.backend import TritonCuda
from attnhub.backends.triton.config import Configs
from attnhub.call.errors import UnsupportedError
from attnhub.plugin import Problem
from attnhub.registry.probing import installed
from attnhub.registry.targets import Target, target_of
from attnhub.registry.workloads import Workload
from attnhub.routing import destination, stored
from attnhub.routing.choice import exactly
from attnhub.routing.router import Router
from attnhub.tuning.candidates import kernels_of
from attnhub.tuning.jobs import Job, launches_of, problem_of
from attnhub.tuning.search import Rig, Search
from attnhub.tuning.trials import cases_of
from attnhub.tuning.workers import Failure

_BUILDERS_A_SEARCH = 5  # while one search has the GPU, the others keep the builders busy
_LARGE_GAIN = 1.25
_MARKER = Tile(16, 16, 1, 0)  # no family has it


class TileTuner:
    """Goes on from the file at `path`, and leaves the installed backend with the tiles that it has found."""

    def __init__(self, name: str, device: torch.device, path: Path, family: str | None, is_fresh: bool) -> None:
        self._name, self._device, self._path, self._target = name, device, path, target_of(device)
        self._backend, self._lock = cast(TritonCuda, installed(name, self._target).backend), threading.Lock()
        tuned.starting_family(family, self._backend.architecture)
        self._table = TileTable(gpu=self._target.gpu, versions=tuned.versions(), family=family, entries=[])
        exists = path.is_file() and path.stat().st_size > 0
        earlier = self._earlier() if exists and not is_fresh else None
        self._table, self._replaces = earlier or self._table, exists and not earlier
        self._work: list[tuple[Entry, list[Kernel]]] = []
        self._install()

    @staticmethod
    def default_path(target: Target) -> Path:
        return tuned.own_path(target.gpu)

    def plan(self, workloads: list[Workload]) -> None:
        """Finds what is left to search. The kinds with the most calls come first."""
        by_kind: dict[Kind, list[tuple[Workload, Problem]]] = defaultdict(list)
        for workload in workloads:
            if (problem := self._served(workload, grad=False)) and self._takes_tuned_tiles(workload, problem):
                by_kind[tuned.kind_of(problem)].append((workload, problem))
        earlier, backend = {entry.kind: entry for entry in self._table.entries}, self._backend
        for kind, calls in sorted(by_kind.items(), key=lambda pair: -len(pair[1])):
            checks = cases_of(kind, backend.num_sms)
            if any(tuned.kind_of(problem_of(case)) not in kind.at_every_length() for case in checks):
                continue  # it has a feature that the checks would leave out
            calls.sort(key=lambda pair: pair[1].tokens_q * pair[1].seq_k * pair[1].heads)
            sample = tuple(dict.fromkeys(calls[at][0] for at in (0, len(calls) // 2, -1)))
            tiles = Configs(calls[0][1], backend.family, backend.num_sms, backend.tuned).tiles(calls[0][1])
            entry = earlier.get(kind)
            if entry is None or entry.calls != sample:
                entry = Entry(kind=kind, tiles=tiles, calls=sample)
            kernels = kernels_of(kind, not kind.cache and all(self._served(call, grad=True) for call in sample))
            self._work.append((entry, kernels))

    @property
    def progress(self) -> tuple[int, int]:
        """The searches that have ended, earlier runs' too, and all of them."""
        done = sum(kernel in entry.searched for entry, kernels in self._work for kernel in kernels)
        return done, sum(len(kernels) for _, kernels in self._work)

    def run(
        self, seconds: float, processes: int, timeout: float, say: Callable[[str], None], tick: Callable[[str], None]
    ) -> None:
        """`say` gets a line for each search that ends, and `tick` the counts of candidates a few times a second."""
        done, total = self.progress
        if done == total:
            return
        if self._replaces:  # the first result overwrites it, and this run may never reach the rest
            say(f"The earlier tiles are kept in {shutil.copyfile(self._path, f'{self._path}.old')}")
        rig = Rig(self._name, self._device, self._backend, seconds, processes, timeout)
        threads = ThreadPoolExecutor(max(2, processes // _BUILDERS_A_SEARCH))
        try:
            running = {threads.submit(self._tune, at, rig, say) for at in range(len(self._work))}
            while running:
                ended, running = wait(running, 0.25, FIRST_EXCEPTION)
                for each in ended:
                    each.result()
                tick(", ".join(f"{count} {outcome}" for outcome, count in dict(rig.outcomes).items()))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            rig.close()
            threads.shutdown()
            self._install()
            if destination.is_stream(self._path):
                stored.save(self._table, self._path)

    def _tune(self, at: int, rig: Rig, say: Callable[[str], None]) -> None:
        entry, kernels = self._work[at]
        while not rig.is_late and (kernel := next((each for each in kernels if each not in entry.searched), None)):
            try:
                before, entry = entry, Search(rig, entry, kernel).run()
            except Failure as failure:
                say(f"{entry.kind}: skipped, since its {kernel} tile {entry.tiles[kernel]} fails: {failure}")
                return
            gain = entry.speedups.get(kernel, 1) / before.speedups.get(kernel, 1)
            if kernel == "dkv" and gain > _LARGE_GAIN:  # the pass is timed whole, so a slow dkv hid what dq could gain
                entry = entry.model_copy(update={"searched": tuple(each for each in entry.searched if each != "dq")})
            self._work[at] = entry, kernels
            if entry != before:
                self._keep(entry)
            for fault in entry.faults[len(before.faults) :]:
                say(f"{entry.kind}: left out {fault}")
            if entry.tiles != before.tiles:
                say(f"{entry.kind}: {kernel} {entry.tiles[kernel]}, {gain:.2f}x as fast as {before.tiles[kernel]}")
            elif kernel in entry.searched and kernel in entry.tiles:
                say(f"{entry.kind}: {kernel} stays {entry.tiles[kernel]}")

    def _keep(self, entry: Entry) -> None:
        """At once, since a kill gives no notice."""
        with self._lock:
            entries = {each.kind: each for each in (*self._table.entries, entry)}
            self._table = self._table.model_copy(update={"entries": list(entries.values())})
            if not destination.is_stream(self._path):
                stored.save(self._table, self._path)

    def _earlier(self) -> TileTable | None:
        """None if it is stale. Any other file that does not apply is replaced only on request."""
        try:
            table = tuned.load(self._path, self._target.gpu, self._backend.architecture)
        except tuned.Stale:
            return None
        except ValueError as error:
            raise ValueError(f"{error}. Add --fresh to replace the file") from None
        if table.family != self._table.family:
            start = f"--start-from {table.family}" if table.family else "no --start-from"
            raise ValueError(f"{self._path} was made with {start}. Do the same, or add --fresh to replace it")
        return table

    def _install(self) -> None:
        backend = self._backend
        backend.family, backend.tuned = tuned.tiles_for(self._target.gpu, backend.architecture, self._table)

    def _served(self, workload: Workload, grad: bool) -> Problem | None:
        try:
            problem = problem_of(workload, grad)
            Router(problem, self._target, exactly(self._name), {}).route()
        except (UnsupportedError, ValueError):
            return None
        return problem

    def _takes_tuned_tiles(self, workload: Workload, problem: Problem) -> bool:
        """Very short sequences, prefill and some batch sizes of decoding take tiles that derive from the family's."""
        marked = copy.copy(self._backend)
        marked.tuned = {tuned.kind_of(problem): {"forward": _MARKER, "decode": _MARKER}}
        return any(launch.tile == _MARKER for launch in launches_of(Job(marked, workload, grad=False))[0])
