"""Watching calls: `record()`, ranges in torch.profiler, and ATTNHUB_LOG."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from attnhub._internals import in_backward_pass, is_profiling, switch_reader
from attnhub.routing.decision import Decision

if TYPE_CHECKING:
    from attnhub.routing.timings import Timings

_is_logging = switch_reader("ATTNHUB_LOG")
_logger = logging.getLogger("attnhub")
_MAX_LOGGED = 4096
_logged: set[object] = set()


class _Block(NamedTuple):
    thread: int
    decisions: list[Decision]
    timings: "Timings | None"


_open: dict[object, _Block] = {}


@contextlib.contextmanager
def record(*, timed: bool = False, save: str | os.PathLike[str] | None = None) -> Iterator[list[Decision]]:
    """Collect the Decision of every call that this thread runs in the block, recomputations included.

    Args:
        timed: At the end, print each distinct call's count, backends and times, and what would make it faster.
        save: At the end, write the distinct calls to this file, for `attnhub tune --calls`.
    """
    from attnhub.routing.timings import Timings, save_calls

    key, block = object(), _Block(threading.get_ident(), [], Timings() if timed else None)
    _open[key] = block
    try:
        yield block.decisions
    finally:
        del _open[key]
    if block.timings:
        print(block.timings.report(block.decisions))
    if save is not None:
        save_calls(block.decisions, Path(save))


def is_watched() -> bool:
    return bool(_open) or is_profiling() or _is_logging()


@contextlib.contextmanager
def watching(decision: Decision, pass_: str) -> Iterator[None]:
    """Surrounds one pass of a call, when `is_watched()`."""
    blocks, thread = list(_open.values()), threading.get_ident()
    own = [block for block in blocks if block.thread == thread]
    if not own and in_backward_pass():  # autograd runs a GPU's backward passes and recomputations on its own threads
        own = blocks
    with contextlib.ExitStack() as stack:
        if is_profiling():
            stack.enter_context(torch.profiler.record_function(f"attnhub {getattr(decision, pass_)} {pass_}"))
        for block in own:
            if block.timings:
                stack.enter_context(block.timings.measuring(decision, pass_))
        yield
    if pass_ == "forward":
        for block in own:
            block.decisions.append(decision)
        if _is_logging():
            _log_once(decision)


def _log_once(decision: Decision) -> None:
    key = decision._route.problem, decision._route.device, decision.forward, decision.backward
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
