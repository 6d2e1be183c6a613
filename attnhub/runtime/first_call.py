"""Building the kernels of both passes side by side, before the first training call of its kind."""

import functools
import logging
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import torch

from attnhub.call.check_values import is_capturing
from attnhub.plugin import Backend, Forward, Problem, Tensors
from attnhub.registry.probing import installed
from attnhub.registry.targets import Target
from attnhub.registry.vocabulary import Pass, features_of
from attnhub.routing import history

_logger = logging.getLogger("attnhub")


class BuildingFirst(Backend):
    """The forward pass of `prepared`. `names` are the backends of the two passes."""

    def __init__(self, prepared: Backend, names: Sequence[str], target: Target) -> None:
        self._prepared, self._names, self._target = prepared, names, target

    def forward(self, problem: Problem, tensors: Tensors) -> Forward:
        self.forward = self._prepared.forward  # type: ignore[method-assign]  # so that later calls pay nothing
        device = tensors.q.device
        kind = problem.call, problem.dtype, problem.dim, problem.dim_v, problem.heads, problem.kv_heads
        if not is_capturing(device) and history.is_news(*self._names, self._target, *kind, *features_of(problem)):
            try:
                run_side_by_side(self._builds(problem, tensors), device)
            except Exception:  # each pass builds what it still lacks, and only a failure there may change a route
                _logger.debug("building ahead failed for %s", problem, exc_info=True)
        return self._prepared.forward(problem, tensors)

    def _builds(self, problem: Problem, tensors: Tensors) -> list[Callable[[], object]]:
        backends = [installed(name, self._target).backend for name in self._names]
        return [
            build
            for backend, pass_ in zip(backends, get_args(Pass), strict=True)
            for build in (backend.builds(problem, tensors, pass_) if backend else ())
        ]


def run_side_by_side(builds: list[Callable[[], object]], device: torch.device) -> None:
    """No thread outlives this, so none can meet a fork, a graph capture or the end of the process."""
    if len(builds) < 2:
        return
    # A new thread starts on GPU 0.
    use_device = functools.partial(torch.cuda.set_device, device) if device.type == "cuda" else None
    # Triton 3.6 saves and restores the process's warning filters as it compiles, which threads do out of order.
    with warnings.catch_warnings(), ThreadPoolExecutor(len(builds), "attnhub-build", use_device) as threads:
        running = [threads.submit(build) for build in builds]
    for each in running:
        each.result()
