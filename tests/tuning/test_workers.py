"""A function that raises, crashes or hangs in a worker costs only itself."""

import os
import signal
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing

import pytest

from attnhub.tuning import workers
from attnhub.tuning.workers import Failure, Pool, Setup, Worker

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
IDLE = Setup("os:getpid", environment={"A_WORKERS_OWN": "1"})


@pytest.fixture(autouse=True)
def forking(monkeypatch):
    """A spawned process imports torch again, which takes seconds. test_warm.py spawns them."""
    monkeypatch.setattr(workers, "_START_METHOD", "fork")


@pytest.mark.parametrize(
    ("seconds", "call", "words"),
    [
        (60, (int, "many"), "ValueError: invalid literal"),
        (60, (signal.raise_signal, signal.SIGKILL), "crashed with exit status -9"),
        (60, (os._exit, 0), "crashed with exit status 0"),
        (0.1, (time.sleep, 600), "hung for 0.1 s"),
    ],
)
def test_the_next_call_gets_a_new_process(seconds, call, words):
    with closing(Worker(IDLE)) as worker:
        first = worker.call(60, os.getpid)
        assert worker.call(60, os.getpid) == first != os.getpid()
        with pytest.raises(Failure, match=words):
            worker.call(seconds, *call)
        with pytest.raises(ProcessLookupError):
            os.kill(first, 0)
        assert worker.call(60, os.getenv, "A_WORKERS_OWN") == "1"


def test_a_process_that_cannot_start_is_not_the_functions_fault():
    with closing(Worker(Setup("os:listdir", ("/absent",)))) as worker, pytest.raises(ChildProcessError, match="absent"):
        worker.call(60, os.getpid)


def test_neither_is_one_that_is_closed():
    worker = Worker(IDLE)
    worker.call(60, os.getpid)
    threading.Timer(0.1, worker.close).start()
    for _ in range(2):
        with pytest.raises(CancelledError):
            worker.call(60, time.sleep, 600)


def test_a_pool_goes_on_beside_a_hung_call():
    with ThreadPoolExecutor(1) as threads, closing(Pool(2, IDLE)) as pool:
        for worker in pool._workers:  # in turn, or one fork could inherit the pipe that tells of the other's end
            worker.start()
        hung = threads.submit(pool.call, 600, time.sleep, 600)
        assert [pool.call(60, abs, -x) for x in range(5)] == [0, 1, 2, 3, 4]
        assert not hung.done()
