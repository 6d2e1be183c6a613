"""Keeping what the tuner has measured so far, without harm to the table that was there before."""

import contextlib
from pathlib import Path

import attnhub
from attnhub.bench.tuner import Measured, WrongResult
from attnhub.registry.targets import Target
from attnhub.registry.workloads import Workload
from attnhub.routing import destination, stored
from attnhub.routing.conversion import problem_of
from attnhub.routing.stored import Point, RouteTable, Unfinished
from attnhub.routing.tables import own_table, package_versions


class Progress:
    """Written after every call, since a kill gives no notice.

    Until the run is complete, its points are added to those of the earlier table. They go to a file beside one that
    does not apply to this machine, since it may still apply to another.
    """

    def __init__(self, path: Path, target: Target, backends: list[str]) -> None:
        self.points: list[Point] = []
        self.wrong: dict[str, str] = {}
        self._path, self._is_stream = path, destination.is_stream(path)
        versions = {"attnhub": attnhub.__version__} | package_versions()
        self._blank = self._earlier = RouteTable(gpu=target.gpu, versions=versions, points=[])
        self._interim_path, self._backends = path, backends
        if path.is_file() and path.stat().st_size:
            try:
                self._earlier = own_table(path, target)
            except ValueError:
                self._interim_path = destination.checked(path.with_name(f"{path.name}.partial"))
                with contextlib.suppress(ValueError):
                    self._earlier = own_table(self._interim_path, target)

    def resumable(self, workloads: list[Workload]) -> list[Point]:
        """What a stopped run measured of these calls, if it had the same backends."""
        stopped, wanted = self._earlier.unfinished, set(workloads)
        is_same_run = stopped and stopped.backends == self._backends
        return [point for point in stopped.points if point.call in wanted] if stopped and is_same_run else []

    def resume(self, workloads: list[Workload]) -> None:
        if self._earlier.unfinished and (points := self.resumable(workloads)):
            self.points, self.wrong = points, dict(self._earlier.unfinished.wrong)

    def add(self, measured: Measured) -> None:
        for name, kind, words in measured.faults:
            if kind is WrongResult:
                self.wrong.setdefault(name, f"on {problem_of(measured.point.call)}, {words.partition(': ')[2]}")
        self.points = _without([*self.points, measured.point], self.wrong)
        if not self._is_stream:
            self.save_interim()

    def save_interim(self) -> Path | None:
        """Where the points went, if there are any."""
        if not (self.points or self.wrong):
            return None
        times = {point.call: point.times for point in self._earlier.points}
        times |= {point.call: times.get(point.call, {}) | point.times for point in self.points}
        points = [Point(call=call, times=own) for call, own in times.items()]
        unfinished = Unfinished(backends=self._backends, wrong=self.wrong, points=self.points)
        self._save(_without(points, self.wrong), self._earlier.wrong | self.wrong, self._interim_path, unfinished)
        return self._interim_path

    def save_complete(self) -> None:
        """Replaces the earlier table. Only a backend that was checked again is cleared of having been wrong."""
        checked = {name for point in self.points for name in point.times}
        uncleared = {name: finding for name, finding in self._earlier.wrong.items() if name not in checked}
        self._save(self.points, uncleared | self.wrong, self._path)
        if self._interim_path != self._path:
            self._interim_path.unlink(missing_ok=True)

    def _save(
        self, points: list[Point], wrong: dict[str, str], path: Path, unfinished: Unfinished | None = None
    ) -> None:
        stored.save(self._blank.model_copy(update={"points": points, "wrong": wrong, "unfinished": unfinished}), path)


def _without(points: list[Point], backends: dict[str, str]) -> list[Point]:
    """A wrong backend's times on other calls would be carried over to the very call on which it is wrong."""
    kept = ({name: own for name, own in point.times.items() if name not in backends} for point in points)
    return [point.model_copy(update={"times": times}) for point, times in zip(points, kept, strict=True) if times]
