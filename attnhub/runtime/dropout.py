"""Keeping a checkpoint's recomputation of a dropout call on the backend of the call that it repeats.

A checkpoint restores torch's generator before it recomputes, so the generator's position names the call. The
recomputation may run on another thread, or after `use_backend` has ended, where the usual choice could differ.
"""

import operator
import threading
from collections import OrderedDict
from typing import NamedTuple

import torch
from torch import Tensor

from attnhub.call.errors import UnsupportedError
from attnhub.call.problem import Problem
from attnhub.call.torch_internals import autograd_clock, has_saved_tensor_hooks, in_backward_pass

CALLS_REMEMBERED = 8192

_MAY_DIFFER = "grad", "bias_grad", "sinks_grad", "lse_grad", "traced", "strided"  # in a call's recomputation
_same_either_way = operator.itemgetter(*(at for at, name in enumerate(Problem._fields) if name not in _MAY_DIFFER))


class Call(NamedTuple):
    number: int  # shared by its recomputation. Grad mode is left out of it: a checkpoint may change that
    has_gradient: bool


class _Run(NamedTuple):
    """One run of a call, or several in a row that differ only in their time."""

    first: int  # on autograd's clock
    last: int
    thread: int  # each has a clock of its own
    had_gradient: bool
    choice: str
    backend: str


class _Thread(threading.local):
    def __init__(self) -> None:
        self.id = threading.get_native_id()  # a system call. The cheaper `get_ident` repeats once a thread has ended


_thread = _Thread()
_lock = threading.Lock()
_runs: OrderedDict[int, list[_Run]] = OrderedDict()  # several runs of one call, if the generator was reseeded
_forgotten: set[str] = set()  # the choices of the runs that no longer fit


def identify(problem: Problem, seed: Tensor) -> Call:
    position: object = None
    if seed.is_cpu:
        position = tuple(seed.tolist())
    elif seed.is_cuda and not torch.cuda.is_current_stream_capturing():
        generator = torch.cuda.default_generators[seed.get_device()]
        position = (seed.get_device(), generator.initial_seed(), generator.get_offset())
    return Call(hash((_same_either_way(problem), position)), problem.grad)


def remember(call: Call, choice: str, backend: str) -> None:
    if in_backward_pass():
        return
    now = autograd_clock()
    run = _Run(now, now, _thread.id, call.has_gradient, choice, backend)
    with _lock:
        runs = _runs[call.number] = _runs.pop(call.number, [])
        if runs and runs[-1][2:] == run[2:]:
            run = run._replace(first=runs.pop().first)
        runs[:] = [*runs[-63:], run]
        if len(_runs) > CALLS_REMEMBERED:
            _forgotten.update(run.choice for run in _runs.popitem(last=False)[1])


def backend_to_repeat(call: Call, problem: Problem, choice: str) -> str | None:
    """The backend that a recomputation must run on, or None if the usual choice is safe."""
    if not in_backward_pass():
        return None
    with _lock:
        runs, forgotten = list(_runs.get(call.number, ())), set(_forgotten)
    if not runs:
        if forgotten - {choice} and not problem.traced:
            raise UnsupportedError(
                f"this recomputed dropout call is more than {CALLS_REMEMBERED} calls old, and the backend choice has "
                "changed since, so its mask cannot be drawn again for certain. Keep one choice in force throughout"
            )
        return None
    return _original_backend(runs, problem)


def _original_backend(runs: list[_Run], problem: Problem) -> str:
    backends = {run.backend for run in runs}
    is_reentrant = not (has_saved_tensor_hooks() or problem.traced)
    may_be_nested = is_reentrant and not problem.grad  # to be repeated from a new node, which the clock cannot place
    if len(backends) > 1 and len({run.thread for run in runs}) == 1 and not may_be_nested:
        # A reentrant checkpoint recomputes from a node made before the call, and ran it without gradients. The other
        # kind recomputes from a node made after it, and in the same grad mode.
        now = autograd_clock()
        before, after = [run for run in runs if run.first <= now][-1:], [run for run in runs if run.last >= now][:1]
        possible = {run.backend for run in after if not run.had_gradient}
        possible |= {run.backend for run in before if run.had_gradient == problem.grad and not is_reentrant}
        backends = possible or backends
    if len(backends) > 1:
        raise UnsupportedError(
            f"equal dropout calls ran from the same seed on {' and '.join(sorted(backends))}, and it cannot be told "
            "which of them is being recomputed. Seed them differently"
        )
    return backends.pop()


def forget() -> None:
    _runs.clear()
    _forgotten.clear()
