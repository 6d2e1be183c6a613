"""Whether a backend works on a target, found by importing and probing it on first need."""

import functools
import inspect
import pkgutil
import threading
from typing import NamedTuple

import torch

from attnhub.call.check_tensors import without_autocast
from attnhub.call.errors import summarize
from attnhub.call.problem import Problem
from attnhub.plugin import Backend
from attnhub.registry import files
from attnhub.registry.schema import BackendSpec, Defect, Limit, matches
from attnhub.registry.specs import registry
from attnhub.registry.targets import Target

_lock = threading.RLock()
_STAND_INS = "attnhub.flash_attn", "attnhub.xformers"


class Installation(NamedTuple):
    reason: str | None = None  # why the backend is unavailable
    backend: Backend | None = None
    version: str | None = None
    limits: tuple[Limit, ...] = ()  # declared, found by the probe, and known defects: those of this architecture


def runs_on(spec: BackendSpec, target: Target) -> bool:
    return matches(target.gpu.architecture, spec.architectures) or (spec.interpretable and target.interprets)


@functools.cache
def declared(name: str, target: Target) -> Installation:
    """What holds for the backend before any package is imported."""
    spec = registry().specs[name]
    if runs_on(spec, target):
        return Installation(limits=_limits(spec, target, None, ()))
    interpreter = " without TRITON_INTERPRET=1" if spec.interpretable and target.gpu.architecture == "cpu" else ""
    return Installation(f"runs on {', '.join(spec.architectures)}; not on {target.gpu}{interpreter}")


@functools.cache
def installed(name: str, target: Target) -> Installation:
    expected, spec = declared(name, target), registry().specs[name]
    if expected.reason or target.device is None:
        return expected
    try:
        with _lock, torch.no_grad(), without_autocast(target.device):
            adapter = pkgutil.resolve_name(spec.adapter)
            _refuse_stand_ins(adapter)
            backend = adapter()
            version, lacks = backend.probe(target.device)
        build_limits = files.validate(lacks, tuple[Limit, ...], f"the probe of {name}")
    except torch.OutOfMemoryError:
        raise  # says nothing about the backend, so it must not be remembered
    except (Exception, SystemExit) as error:
        state = "not installed" if isinstance(error, ModuleNotFoundError) else "unusable"
        return Installation(f"{state} ({summarize(error)}). {spec.install}".strip())
    limits = _limits(spec, target, version, build_limits)
    for limit in limits:
        if isinstance(limit, Defect) and limit.refuses_everything:
            defect = f"known defect, {limit.because} ({limit.source})"
            return Installation(f"version {version} has a {defect}. {spec.install}".strip(), version=version)
    return Installation(None, backend, version, limits)


def is_stand_in(module: object) -> bool:
    return inspect.ismodule(module) and "__attnhub_stand_in__" in vars(module)


def _refuse_stand_ins(adapter: object) -> None:
    """After `install()`, the package that an adapter imported may be attnhub under another name."""
    for imported in getattr(inspect.getmodule(adapter), "__dict__", {}).values():
        is_our_function = inspect.isfunction(imported) and str(imported.__module__).startswith(_STAND_INS)
        if is_our_function or is_stand_in(imported):
            raise ModuleNotFoundError(f"{imported.__name__} is attnhub's stand-in")


def backend_for(name: str, target: Target, problem: Problem) -> Backend:
    """The installed backend, prepared for calls like this one, and within the guards that they need."""
    backend = installed(name, target).backend
    assert backend is not None
    guard = pkgutil.resolve_name("attnhub.backends.guards.backend:guard")
    return guard(backend.prepare(problem), registry().specs[name], problem, target.device)


def _limits(spec: BackendSpec, target: Target, version: str | None, found: tuple[Limit, ...]) -> tuple[Limit, ...]:
    shared = [limit for limit in registry().shared_limits if spec.name in limit.backends and limit.affects(version)]
    everything = (*spec.limits, *found, *shared)
    return tuple(limit for limit in everything if matches(target.gpu.architecture, limit.architectures))
