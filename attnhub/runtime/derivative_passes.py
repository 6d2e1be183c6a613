"""Running a tangent or a second derivative. These need nothing of the backend that ran the forward pass."""

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from attnhub.call.check_tensors import without_autocast
from attnhub.call.errors import BackendFailureWarning, summarize, warn
from attnhub.call.problem import Problem, dtype_name, without_sizes
from attnhub.call.tangents import Tangents, refuse_foreign_dropout
from attnhub.plugin import Forward, Gradients, Tensors
from attnhub.registry import probing
from attnhub.registry.specs import fallback, registry
from attnhub.registry.targets import target_of
from attnhub.routing.choice import parse
from attnhub.runtime.plan import Plan

_PORTABLE = "triton-cuda", "triton-rocm"
_failed: set[tuple[Problem, torch.device]] = set()


def tangents(
    plan: Plan, problem: Problem, tensors: Tensors, saved: Forward, directions: Sequence[Tangents]
) -> tuple[Tensor, Tensor]:
    """The derivatives of the output and the LSE along one direction, or along two in turn."""
    with _guarded(plan, problem, tensors, directions) as guarded:
        found = _on_the_kernel(plan, problem, guarded, saved) if len(directions) == 1 else None
        if found is None:
            blocks = _load("chunked.derivatives")
            run = blocks.tangent if len(directions) == 1 else blocks.second_tangent
            found = run(problem, guarded.tensors, *guarded.directions)
        return guarded.tangents(*found)


def backward_tangent(
    plan: Plan, problem: Problem, tensors: Tensors, direction: Tangents, d_out: Tensor, d_lse: Tensor | None
) -> Gradients:
    with _guarded(plan, problem, tensors, [direction]) as guarded:
        run = _load("chunked.derivatives").backward_tangent
        return guarded.gradients(run(problem, guarded.tensors, *guarded.directions, d_out, d_lse))


def _load(module: str) -> Any:
    return importlib.import_module(f"attnhub.backends.{module}")


@contextlib.contextmanager
def _guarded(plan: Plan, problem: Problem, tensors: Tensors, directions: Sequence[Tangents]) -> Iterator[Any]:
    if problem.dropout_p and plan.route.forward not in (*_PORTABLE, fallback().name):
        refuse_foreign_dropout(plan.route.forward)
    device = plan.device
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext(), without_autocast(device):
        yield _load("guards.derivatives").Guarded(problem, tensors, directions)


def _portable_backend(plan: Plan, problem: Problem) -> Any:
    """The one whose tangent kernel may serve this call: on a GPU, unless the selection asks for plain PyTorch."""
    forward, target = plan.route.forward, target_of(plan.device)
    if problem.is_empty or forward == fallback().name or (plan.device.type != "cuda" and forward not in _PORTABLE):
        return None
    not_left_out = parse(f"{plan.options['choice']},auto")[-1].names
    for name in sorted(_PORTABLE, key=forward.__ne__):
        takes_dtype = name in not_left_out and dtype_name(problem.dtype) in registry().specs[name].dtypes
        if takes_dtype and (backend := probing.installed(name, target).backend):
            return backend
    return None


def _on_the_kernel(plan: Plan, problem: Problem, guarded: Any, saved: Forward) -> tuple[Tensor, Tensor] | None:
    backend, kind = _portable_backend(plan, problem), (without_sizes(problem), plan.device)
    if backend is None or kind in _failed or not (kernel := _load("triton.tangent")).fits(problem):
        return None
    try:
        return kernel.tangent(backend.family, problem, guarded.tensors, saved, *guarded.directions)
    except (torch.OutOfMemoryError, torch.AcceleratorError, MemoryError):
        raise
    except Exception as error:
        if "illegal memory access" in str(error):
            raise
        warn(f"the tangent kernel failed ({summarize(error)}); plain PyTorch runs it instead", BackendFailureWarning)
        _failed.add(kind)
        return None
