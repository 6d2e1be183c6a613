"""Building the kernels of both passes side by side, before the first training call of its kind."""

import functools
import logging
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import torch

from attnhub.call.check_values import is_capturing
from attnhub.plugin import Problem, Tensors
from attnhub.registry.probing import installed
from attnhub.registry.targets import Target
from attnhub.registry.vocabulary import Pass, features_of
from attnhub.routing import history

_logger = logging.getLogger("attnhub")


def build_passes(names: Sequence[str], target: Target, problem: Problem, tensors: Tensors) -> None:
    """`names` are the backends of the two passes."""
    device = tensors.q.device
    kind = problem.call, problem.dtype, problem.dim, problem.dim_v, problem.heads, problem.kv_heads
    if is_capturing(device) or not history.is_news(*names, target, *kind, *features_of(problem)):
        return
    try:
        passes = zip((installed(name, target).backend for name in names), get_args(Pass), strict=True)
        builds = [build for backend, pass_ in passes if backend for build in backend.builds(problem, tensors, pass_)]
        run_side_by_side(builds, device)
    except Exception:  # each pass builds what it still lacks, and only a failure there may change a route
        _logger.debug("building ahead failed for %s", problem, exc_info=True)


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
