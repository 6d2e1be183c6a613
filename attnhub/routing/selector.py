"""The selector as calls see it: one cache lookup, and a memory of the kernels that failed."""

import functools
from typing import TYPE_CHECKING, Any

import torch

from attnhub.call.errors import BackendFailureWarning, SlowPathWarning, UnsupportedError, summarize, warn
from attnhub.call.problem import Problem, coarsened, kind_of
from attnhub.routing.decision import Decision, moved

if TYPE_CHECKING:
    from attnhub.registry.targets import Target
    from attnhub.routing.planning import Promotion
    from attnhub.routing.precedent import Precedent
    from attnhub.routing.router import Contest

_failures: dict[tuple[Problem, "Target"], dict[tuple[str, str], str]] = {}
_warned_of_slow_path: set[Problem] = set()

shortcuts: dict[Any, Any] = {}  # what callers keep of its decisions, which a failure voids


def select(problem: Problem, device: torch.device, choice: str) -> Decision:
    """The decision for a call that is about to run."""
    decision = _first_decision(problem, device, choice)
    promotion = decision._route.promotion
    return _promoted(promotion, problem) if promotion and promotion.count_call(problem, device) else decision


@functools.lru_cache(1024)
def _promoted(promotion: "Promotion", problem: Problem) -> Decision:
    return moved(promotion.better, problem)


def precedent_for(problem: Problem, device: torch.device, choice: str) -> "Precedent | None":
    """The precedent that `select` has followed for this call."""
    return next((each for each in _precedents(coarsened(problem), device, choice) if each.covers(problem)), None)


def preview(problem: Problem, target: "Target", choice: str) -> Decision:
    """The decision as things stand, which asking does not change."""
    decision = decide(problem, target, choice)
    promotion = decision._route.promotion
    return promotion.better if promotion and target.device and promotion.is_made(problem, target.device) else decision


@functools.lru_cache(1024)
def _first_decision(problem: Problem, device: torch.device, choice: str) -> Decision:
    # The failure of a dropout call holds for its own lengths alone, which a precedent would blur.
    precedents = [] if _failures and problem.dropout_p else _precedents(coarsened(problem), device, choice)
    for precedent in precedents:
        if decision := precedent.decision_for(problem):
            return decision
    from attnhub.registry.targets import target_of
    from attnhub.routing.precedent import Precedent

    precedent = Precedent(_contest(problem, target_of(device), choice))
    precedents.append(precedent)
    return precedent.decision


@functools.lru_cache(1024)
def _precedents(coarse: Problem, device: torch.device, choice: str) -> list["Precedent"]:
    return []


def decide(problem: Problem, target: "Target", choice: str) -> Decision:
    return _contest(problem, target, choice).decide()


def _contest(problem: Problem, target: "Target", choice: str) -> "Contest":
    from attnhub.routing.router import Contest

    failures = _failures.get((_failure_scope(problem), target), {}) if _failures else {}
    return Contest(problem, target, choice, failures)


def after_failure(decision: Decision, pass_: str, error: Exception) -> Decision:
    """The next decision after a kernel raised `error`. Raises if no other backend would help."""
    from attnhub.registry.records import fallback
    from attnhub.routing.router import Contest

    name, route = getattr(decision, pass_), decision._route
    is_device_error = isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError | MemoryError)
    if is_device_error or "illegal memory access" in str(error) or name == fallback().name or route.problem.is_empty:
        raise error
    key = (_failure_scope(route.problem), route.target)
    failures = _failures.get(key, {}) | {(name, pass_): f"failed to build or launch ({summarize(error)})"}
    try:
        replacement = Contest(route.problem, route.target, route.choice, failures).decide()
    except UnsupportedError as unsupported:
        if pass_ == "backward":
            raise error from None
        raise unsupported from error
    is_news = (name, pass_) not in _failures.get(key, {})
    _failures[key] = failures
    _precedents.cache_clear()
    _first_decision.cache_clear()
    shortcuts.clear()
    if is_news:
        message = f"{name} {failures[name, pass_]}; {getattr(replacement, pass_)} runs this {pass_} pass instead"
        warn(message, BackendFailureWarning)
    return replacement


def warn_of_slow_path(decision: Decision) -> None:
    problem = decision._route.problem
    if kind_of(problem) not in _warned_of_slow_path:
        from attnhub.routing.explanation import grouped_reasons

        _warned_of_slow_path.add(kind_of(problem))
        message = f"no fused kernel serves this call ({problem}), so it runs in plain PyTorch:\n"
        warn(message + grouped_reasons(decision.rejected, decision._route.target), SlowPathWarning)


def _failure_scope(problem: Problem) -> Problem:
    # A dropout call that has run must keep its backend for its backward pass, whatever befalls other lengths.
    return problem if problem.dropout_p else kind_of(problem)
