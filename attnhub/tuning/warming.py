"""Building ahead, in parallel, the Triton kernels that some calls will launch."""

import contextlib
import hashlib
from collections.abc import Callable, Generator, Hashable, Iterator
from concurrent.futures import as_completed
from pathlib import Path
from typing import NamedTuple

import filelock
import triton

from attnhub.backends.common.launch import Launch
from attnhub.backends.common.preparing import PreparingBackend
from attnhub.call.errors import UnsupportedError
from attnhub.registry.probing import installed
from attnhub.registry.targets import Target
from attnhub.registry.workloads import Workload
from attnhub.routing.router import Router
from attnhub.tuning.builders import Builders
from attnhub.tuning.compiling import Built
from attnhub.tuning.jobs import Job, launches_of, problem_of


class Task(NamedTuple):
    """One binary, and the first call that needs it."""

    job: Job
    at: int
    launch: Launch


def tasks_for(calls: list[tuple[Workload, bool]], target: Target, choice: str) -> list[Task]:
    """`calls` says of each workload whether it has gradients. Each pass is built for the backend that will run it."""
    tasks: dict[Hashable, Task] = {}
    for workload, grad in calls:
        for name, pass_ in _routes(workload, grad, target, choice):
            backend = installed(name, target).backend
            if isinstance(backend, PreparingBackend):
                job = Job(backend, workload, grad and pass_ == "backward")
                forward, backward = launches_of(job)
                for at, launch in enumerate(backward, len(forward)) if job.grad else enumerate(forward):
                    tasks.setdefault(launch.key, Task(job, at, launch))
    return list(tasks.values())


def _routes(workload: Workload, grad: bool, target: Target, choice: str) -> list[tuple[str, str]]:
    try:
        problem = problem_of(workload, grad)
        # A cache call may take another backend in a CUDA graph.
        routes = [
            Router(problem, target, choice, {}, is_captured=each).route() for each in {False, bool(workload.cache)}
        ]
    except (UnsupportedError, ValueError):  # running the call will say why
        return []
    return [(name, pass_) for route in routes for pass_ in ("forward", "backward") if (name := getattr(route, pass_))]


def build_all(
    tasks: list[Task], architecture: str, processes: int, timeout: float, say: Callable[[str], None]
) -> Generator[Built, None, None]:
    """Yields the builds as they end. If another process is at the same tasks, this waits for it and yields none."""
    with _first_to_come(tasks, architecture, say) as is_first:
        if is_first:
            with contextlib.closing(Builders(architecture, min(processes, len(tasks)), timeout)) as builders:
                for build in as_completed([builders.submit_one(*task) for task in tasks]):
                    yield build.result()


@contextlib.contextmanager
def _first_to_come(tasks: list[Task], architecture: str, say: Callable[[str], None]) -> Iterator[bool]:
    """Triton writes its cache atomically, so the lock only saves work. The system frees it if its holder dies."""
    work = repr([architecture, *((task.job.call, task.job.grad, task.at) for task in tasks)])
    path = Path(triton.knobs.cache.dir, f"attnhub-warm-{hashlib.sha256(work.encode()).hexdigest()[:16]}.lock")
    lock, is_first = filelock.FileLock(path), True
    try:
        with contextlib.suppress(OSError, NotImplementedError):  # a cache that is read-only, or has no locks
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                say(f"Another process is building the same kernels in {path.parent}. Waiting for it")
                lock.acquire()
                is_first = False
        yield is_first
    finally:
        lock.release()
