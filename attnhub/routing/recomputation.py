"""Keeping a checkpoint's recomputation of a dropout call on the backend of the call that it repeats.

A checkpoint restores torch's generator before it recomputes, so the generator's position names the call. The
recomputation may run on another thread, or after `use_backend` has ended, where the usual choice could differ.
"""

import threading
from collections import OrderedDict
from typing import NamedTuple

import torch
from torch import Tensor

from attnhub._errors import UnsupportedError
from attnhub._internals import autograd_clock, in_backward_pass
from attnhub._problem import Problem
from attnhub.routing import selector
from attnhub.routing.decision import Decision

CALLS_REMEMBERED = 8192


class _Run(NamedTuple):
    clock: int
    thread: int  # each has a clock of its own
    choice: str
    backend: str


_lock = threading.Lock()
_runs: OrderedDict[int, list[_Run]] = OrderedDict()  # several runs of one call, if the generator was reseeded
_forgotten: set[str] = set()  # the choices of the runs that no longer fit


def identify(problem: Problem, seed: Tensor) -> int:
    """A number for this call that its recomputation shares. Grad mode is left out: a checkpoint may change it."""
    position: object = None
    if seed.is_cpu:
        position = tuple(seed.tolist())
    elif seed.is_cuda and not torch.cuda.is_current_stream_capturing():
        generator = torch.cuda.default_generators[seed.get_device()]
        position = (seed.get_device(), generator.initial_seed(), generator.get_offset())
    same_either_way = problem._replace(grad=False, bias_grad=False, sinks_grad=False, lse_grad=False, traced=False)
    return hash((same_either_way, position))


def remember(call: int, choice: str, backend: str) -> None:
    if in_backward_pass():
        return
    with _lock:
        runs = _runs[call] = _runs.pop(call, [])
        run = _Run(autograd_clock(), threading.get_native_id(), choice, backend)
        if not runs or runs[-1][1:] != run[1:]:
            runs.append(run)
            del runs[:-64]
        if len(_runs) > CALLS_REMEMBERED:
            _forgotten.update(run.choice for run in _runs.popitem(last=False)[1])


def decision_to_repeat(call: int, problem: Problem, device: torch.device, choice: str) -> Decision | None:
    """The decision that a recomputation must follow, or None if the usual choice is safe."""
    if not in_backward_pass():
        return None
    with _lock:
        runs, forgotten = list(_runs.get(call, ())), set(_forgotten)
    if not runs:
        if forgotten - {choice} and not problem.traced:
            raise UnsupportedError(
                f"this recomputed dropout call is more than {CALLS_REMEMBERED} calls old, and the backend choice has "
                "changed since, so its mask cannot be drawn again for certain. Keep one choice in force throughout"
            )
        return None
    from attnhub.routing.choice import exactly

    original = _original(runs, choice, problem.grad)
    try:
        return selector.select(problem, device, exactly(original.backend))
    except UnsupportedError as error:
        raise UnsupportedError(
            f"this dropout call first ran on {original.backend}, and no other backend can draw its mask again: {error}"
        ) from None


def _original(runs: list[_Run], choice: str, needs_gradient: bool) -> _Run:
    """The run that is being recomputed: the last one before the running autograd node was made."""
    now = autograd_clock()
    latest = max((run.clock for run in runs if run.clock <= now), default=runs[0].clock)
    candidates = [run for run in runs if run.clock == latest]
    original = next((run for run in candidates if run.choice == choice), candidates[-1])
    backends = {run.backend for run in runs}
    # A recomputation without gradients may lie in a nested checkpoint, whose own new node would point at the last run.
    is_misleading = not needs_gradient and original.backend != runs[-1].backend
    if is_misleading or (len(backends) > 1 and len({run.thread for run in runs}) > 1):
        raise UnsupportedError(
            f"equal dropout calls ran from the same seed on {' and '.join(sorted(backends))}, and it cannot be told "
            "which of them is being recomputed. Seed them differently"
        )
    return original
