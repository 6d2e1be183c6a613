"""Timing a cache call as a model runs it, where the other layers push each cache out of the GPU's L2."""

import copy
import math
from collections.abc import Sequence

import torch

from attnhub.bench import timing, work
from attnhub.call.problem import Problem
from attnhub.registry.workloads import Call

_TIMES_L2 = 4  # what is read between two reads of a key
_MOST_LAYERS = 16
_MOST_BYTES = 2**30  # in the copies


def in_layers(problem: Problem, call: Call) -> list[Call]:
    """The call, and then the same over copies of its cache if that is small."""
    if problem.call != "cache":
        return [call]
    wanted = math.ceil(_TIMES_L2 * l2_bytes(call.q.device) / max(work.cache_bytes(problem, call), 1))
    held = sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in call[1:3]}.values())
    count = min(wanted, _MOST_LAYERS, 1 + _MOST_BYTES // max(held, 1))
    copies = (copy.deepcopy((call.k, call.v)) for _ in range(count - 1))  # which keeps strides and views
    return [call, *(call._replace(k=k, v=v) for k, v in copies)]


def l2_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 0


def graphed_walk(layers: Sequence[timing.Step], device: torch.device) -> tuple[timing.Step, int]:
    """A step that replays the layers in turn from a CUDA graph, and the number of calls in it."""

    def walk() -> None:
        for layer in layers:
            layer()

    if len(layers) > 1:  # a first call may make a schedule, which must not be captured
        walk()
    step, walks = timing.graphed(walk, device)
    return step, walks * len(layers)
