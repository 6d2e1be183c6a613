"""Calling functions in other processes, so that one that crashes or hangs costs only itself.

The standard library's process pool cannot end one task, and fails them all when one process dies.
"""

import multiprocessing
import os
import pkgutil
import queue
import signal
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

from attnhub.call.errors import summarize

_Result = TypeVar("_Result")
_START_UP_SECONDS = 300.0  # importing torch from a network drive is slow, and no sign of a hang
_START_METHOD = "spawn"  # a forked process cannot use the GPU


class Failure(Exception):
    """A function raised, crashed its process, or hung."""


class Setup(NamedTuple):
    """What a new process does first."""

    function: str  # by name, since its imports may read the environment
    arguments: tuple[Any, ...] = ()
    environment: Mapping[str, str] = {}


class Worker:
    """A process that starts when it is first needed, and again after any failure: the GPU may be lost to it."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._is_closed, self._lock = setup, False, threading.Lock()
        self._process: Any = None

    def start(self) -> None:
        """Without waiting for it."""
        with self._lock:
            if self._is_closed:
                raise CancelledError
            if self._process is None:
                context: Any = multiprocessing.get_context(_START_METHOD)
                self._pipe, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(theirs, self._setup), daemon=True)
                process.start()
                theirs.close()
                self._process, self._is_ready = process, False

    def call(self, seconds: float, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Raises Failure, or CancelledError once this is closed. Only one thread may call at a time."""
        self.start()
        if not self._is_ready:
            try:
                self._exchange(None, _START_UP_SECONDS)
            except Failure as failure:  # not the function's fault, and no other would fare better
                raise ChildProcessError(f"a helper process did not start: {failure}") from None
            self._is_ready = True
        return self._exchange((function, arguments), seconds)

    def close(self) -> None:
        self._is_closed = True
        self._end()

    def _exchange(self, request: object, seconds: float) -> Any:
        try:
            if request:
                self._pipe.send(request)
            is_done, result = self._pipe.recv() if self._pipe.poll(seconds) else (False, f"hung for {seconds:g} s")
        except (EOFError, OSError):
            is_done, result = False, None
        if is_done:
            return result
        status = self._end(grace=0 if result else 5)
        if self._is_closed:
            raise CancelledError
        raise Failure(result or f"crashed with exit status {status}")

    def _end(self, grace: float = 0) -> int | None:
        with self._lock:
            process, self._process = self._process, None
        if process is None:
            return None
        process.join(grace)
        process.kill()
        process.join(30)  # a driver may hold on to it for ever
        return process.exitcode


class Pool:
    """Workers for any number of threads to share."""

    def __init__(self, size: int, setup: Setup) -> None:
        self._workers = [Worker(setup) for _ in range(size)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()  # so that a few tasks start only a few processes
        for worker in self._workers:
            self._idle.put(worker)

    def call(self, seconds: float, function: Callable[..., _Result], *arguments: Any) -> _Result:
        worker = self._idle.get()
        try:
            return worker.call(seconds, function, *arguments)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


def default_jobs() -> int:
    """Each process holds torch in memory, so a large host does not get one a core."""
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 16)


def _serve(pipe: Connection, setup: Setup) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then ends this process
    with open(os.devnull, "w") as nowhere:  # a compiler that fails prints all its input
        for stream in 1, 2:
            os.dup2(nowhere.fileno(), stream)
    os.environ.update(setup.environment)
    request: Any = lambda: pkgutil.resolve_name(setup.function)(*setup.arguments), ()
    while True:  # until the pipe raises, when the parent has gone
        try:
            reply = True, request[0](*request[1])
        except Exception as error:
            reply = False, summarize(error.__cause__ or error)
        pipe.send(reply)
        request = pipe.recv()
