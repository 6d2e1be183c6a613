"""Whether a backend works on a target, found by importing and probing it on first need."""

import functools
import pkgutil
import threading
from typing import NamedTuple

import torch

from attnhub.call.check_tensors import without_autocast
from attnhub.call.errors import summarize
from attnhub.call.problem import Problem
from attnhub.plugin import Backend
from attnhub.registry import files
from attnhub.registry.records import registry
from attnhub.registry.schema import Defect, Limit, Record, matches
from attnhub.registry.targets import Target

_lock = threading.RLock()


class Installation(NamedTuple):
    reason: str | None = None  # why the backend is unavailable
    backend: Backend | None = None
    version: str | None = None
    limits: tuple[Limit, ...] = ()  # declared, found by the probe, and known defects: those of this architecture


def runs_on(record: Record, target: Target) -> bool:
    return matches(target.gpu.architecture, record.architectures) or (record.interpretable and target.interprets)


@functools.cache
def declared(name: str, target: Target) -> Installation:
    """What holds for the backend before any package is imported."""
    record = registry().records[name]
    if runs_on(record, target):
        return Installation(limits=_limits(record, target, None, ()))
    interpreter = " without TRITON_INTERPRET=1" if record.interpretable and target.gpu.architecture == "cpu" else ""
    return Installation(f"runs on {', '.join(record.architectures)}; not on {target.gpu}{interpreter}")


@functools.cache
def installed(name: str, target: Target) -> Installation:
    expected, record = declared(name, target), registry().records[name]
    if expected.reason or target.device is None:
        return expected
    try:
        with _lock, torch.no_grad(), without_autocast(target.device):
            backend = pkgutil.resolve_name(record.adapter)()
            version, lacks = backend.probe(target.device)
        build_limits = files.validate(lacks, tuple[Limit, ...], f"the probe of {name}")
    except torch.OutOfMemoryError:
        raise  # says nothing about the backend, so it must not be remembered
    except (Exception, SystemExit) as error:
        state = "not installed" if isinstance(error, ModuleNotFoundError) else "unusable"
        return Installation(f"{state} ({summarize(error)}). {record.install}".strip())
    limits = _limits(record, target, version, build_limits)
    for limit in limits:
        if isinstance(limit, Defect) and limit.refuses_everything:
            defect = f"known defect, {limit.because} ({limit.source})"
            return Installation(f"version {version} has a {defect}. {record.install}".strip(), version=version)
    return Installation(None, backend, version, limits)


def backend_for(name: str, target: Target, problem: Problem) -> Backend:
    """The installed backend, prepared for calls like this one, and within the guards that they need."""
    backend = installed(name, target).backend
    assert backend is not None
    guard = pkgutil.resolve_name("attnhub.backends.guards.backend:guard")
    return guard(backend.prepare(problem), registry().records[name], problem, target.device)


def _limits(record: Record, target: Target, version: str | None, found: tuple[Limit, ...]) -> tuple[Limit, ...]:
    shared = [limit for limit in registry().shared_limits if record.name in limit.backends and limit.affects(version)]
    everything = (*record.limits, *found, *shared)
    return tuple(limit for limit in everything if matches(target.gpu.architecture, limit.architectures))
