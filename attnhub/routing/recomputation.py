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
        if not runs or runs[-1][1:] != (choice, backend):
            runs.append(_Run(autograd_clock(), choice, backend))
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

    now = autograd_clock()
    latest = max((run.clock for run in runs if run.clock <= now), default=runs[0].clock)
    candidates = [run for run in runs if run.clock == latest]
    original = next((run for run in candidates if run.choice == choice), candidates[-1])
    try:
        return selector.select(problem, device, exactly(original.backend))
    except UnsupportedError as error:
        raise UnsupportedError(
            f"this dropout call first ran on {original.backend}, and no other backend can draw its mask again: {error}"
        ) from None
