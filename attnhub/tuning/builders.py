"""Building the kernels of many jobs side by side, each once, into Triton's disk cache."""

import threading
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor

from attnhub.backends.common.launch import Launch
from attnhub.tuning import compiling
from attnhub.tuning.compiling import Built
from attnhub.tuning.jobs import Job, launches_of
from attnhub.tuning.workers import Failure, Pool, Setup

_ENVIRONMENT = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}


class Builders:
    def __init__(self, architecture: str, processes: int, timeout: float) -> None:
        self._pool = Pool(processes, Setup(f"{compiling.__name__}:aim_at", (architecture,), _ENVIRONMENT))
        self._threads, self._timeout = ThreadPoolExecutor(processes), timeout
        self._builds: dict[Hashable, Future[Built]] = {}
        self._lock = threading.Lock()

    def submit(self, job: Job) -> list[tuple[Launch, Future[Built]]]:
        """For each launch of both passes. A build that its caller cancels is submitted again by the next to ask."""
        forward, backward = launches_of(job)
        return [(launch, self.submit_one(job, at, launch)) for at, launch in enumerate(forward + backward)]

    def submit_one(self, job: Job, at: int, launch: Launch) -> Future[Built]:
        key = launch.key, job.tf32
        with self._lock:
            if key not in self._builds or self._builds[key].cancelled():
                self._builds[key] = self._threads.submit(self._build, job, at)
            return self._builds[key]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._pool.close()
        self._threads.shutdown()

    def _build(self, job: Job, at: int) -> Built:
        try:
            return self._pool.call(self._timeout, compiling.build, job, at)
        except Failure as failure:
            return Built(error=f"the compiler {failure}")
