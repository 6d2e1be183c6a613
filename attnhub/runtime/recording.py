"""Watching calls: `record()`, ranges in torch.profiler, and ATTNHUB_LOG."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

import torch

from attnhub.call.reminder import Reminder
from attnhub.call.torch_internals import in_backward_pass, is_profiling, switch_reader

if TYPE_CHECKING:
    from attnhub.routing.decision import Decision
    from attnhub.runtime.timing_report import Timings

_is_logging = switch_reader("ATTNHUB_LOG")
_logger = logging.getLogger("attnhub")
_MAX_LOGGED = 4096
_logged: set[object] = set()


class _Block(NamedTuple):
    thread: int
    decisions: list["Decision"]
    timings: "Timings | None"


_open: dict[object, _Block] = {}
# The keys of this thread's or task's own blocks. A task may outlive the block that it was started in.
_own_keys: ContextVar[tuple[object, ...]] = ContextVar("attnhub.record", default=())


def record(
    *, timed: bool = False, save: str | os.PathLike[str] | None = None
) -> contextlib.AbstractContextManager[list["Decision"]]:
    """Collect the Decision of every call that this thread or asyncio task runs in the block, recomputations included.

    Args:
        timed: At the end, print each distinct call's count, backends and times, and what would make it faster.
        save: At the end, even by an exception, write the distinct calls to this file, for `attnhub tune --calls`. A
            path that cannot be written raises OSError before the block runs.
    """
    return _recording(timed, save, Reminder("attnhub.record()"))


@contextlib.contextmanager
def _recording(timed: bool, save: str | os.PathLike[str] | None, reminder: Reminder) -> Iterator[list["Decision"]]:
    from attnhub.routing import destination
    from attnhub.runtime.timing_report import Timings, save_calls

    reminder.cancel()
    path = None if save is None else destination.checked(save)
    key, block = object(), _Block(threading.get_ident(), [], Timings() if timed else None)
    _open[key] = block
    _own_keys.set((*_own_keys.get(), key))
    is_finished = False
    try:
        yield block.decisions
        is_finished = True
    finally:
        del _open[key]
        _own_keys.set(tuple(own for own in _own_keys.get() if own in _open))
        if is_finished or block.decisions:  # a run that fails at once must not empty an earlier file
            if path:
                save_calls(block.decisions, path)
            if block.timings:
                # If the block lost the GPU, its own error says so, and the times cannot be read.
                with contextlib.nullcontext() if is_finished else contextlib.suppress(RuntimeError):
                    print(block.timings.report(block.decisions))


def is_watched() -> bool:
    return bool(_open) or is_profiling() or _is_logging()


@contextlib.contextmanager
def watching(decision: "Decision", device: torch.device, pass_: str) -> Iterator[None]:
    """Surrounds one pass of a call."""
    own = [block for key in _own_keys.get() if (block := _open.get(key))]
    if not own and in_backward_pass():  # autograd runs a GPU's backward passes and recomputations on its own threads
        own = [block for block in list(_open.values()) if block.thread != threading.get_ident()]
    with contextlib.ExitStack() as stack:
        if is_profiling():
            stack.enter_context(torch.profiler.record_function(f"attnhub {getattr(decision, pass_)} {pass_}"))
        for block in own:
            if block.timings:
                stack.enter_context(block.timings.measuring(decision, device, pass_))
        yield
    if pass_ == "forward":
        for block in own:
            block.decisions.append(decision)
        if _is_logging():
            _log_once(decision, device)


def _log_once(decision: "Decision", device: torch.device) -> None:
    key = decision.problem, device, decision.forward, decision.backward
    if key in _logged:
        return
    if len(_logged) >= _MAX_LOGGED:
        _logged.clear()
    _logged.add(key)
    if _logger.level == logging.NOTSET:
        _logger.setLevel(logging.INFO)
    if not _logger.hasHandlers():
        _logger.addHandler(logging.StreamHandler())
    _logger.info("%s", decision)
