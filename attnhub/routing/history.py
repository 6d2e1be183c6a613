"""What routing has learnt while the process runs: which kernels have failed, and which shapes have earned a plan.

cuDNN spends tens of milliseconds planning a shape that it has not seen, which its lead on one call never repays. So a
shape starts on the best backend that needs no such plan. It moves over once it has repeated, if its kind of call has
kept to a few shapes so far; otherwise only when the time lost by not moving has come to the cost of a plan.
"""

import traceback
from collections import Counter
from collections.abc import Hashable
from typing import TYPE_CHECKING

from attnhub.call.errors import summarize
from attnhub.call.problem import Problem, largest_in_bucket, without_sizes

if TYPE_CHECKING:  # it needs pydantic, which `import attnhub` does without
    from attnhub.registry.targets import Target

REPEATS = 3
FREE_PLANS = 2  # for each kind of call
_COMPILERS = "triton.compiler", "triton.runtime.build", "triton.runtime.errors", "cutlass"

Failures = dict[tuple[str, str], str]  # (backend, pass) -> what went wrong when it ran a call like this one

generation = 0  # rises whenever routes that were worked out earlier no longer hold
_failures: dict[tuple[Problem, "Target"], Failures] = {}
_planned: set[tuple[Problem, "Target", str]] = set()  # never evicted: the backend keeps these plans too
_plans_made: Counter[Problem] = Counter()
_told: set[Hashable] = set()


def failures(problem: Problem, target: "Target") -> Failures:
    scopes = (without_sizes(problem), largest_in_bucket(problem)) if not problem.dropout_p else (problem,)
    return {key: reason for scope in scopes for key, reason in _failures.get((scope, target), {}).items()}


def any_dropout_failed() -> bool:
    return any(problem.dropout_p for problem, _ in list(_failures))


def describe_failure(error: Exception) -> str:
    return f"failed to build or launch ({summarize(error)})"


def note_failure(problem: Problem, target: "Target", backend: str, pass_: str, error: Exception) -> None:
    """A kernel that does not build is avoided at all sizes, and one that fails to launch only at these.

    A dropout call that has run must keep its backend for its backward pass, whatever befalls other lengths.
    """
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules.append(type(error).__module__)
    is_build_error = isinstance(error, ImportError) or any(module.startswith(_COMPILERS) for module in modules)
    scope = problem if problem.dropout_p else without_sizes(problem) if is_build_error else largest_in_bucket(problem)
    _failures.setdefault((scope, target), {})[backend, pass_] = describe_failure(error)
    _start_generation()


def is_planned(problem: Problem, target: "Target", choice: str) -> bool:
    return bool(_planned) and (problem, target, choice) in _planned


def plan_if_due(problem: Problem, target: "Target", choice: str, has_broken_even: bool) -> bool:
    """Whether a shape that has repeated gets its plan now."""
    kind = without_sizes(problem)
    is_due = has_broken_even or _plans_made[kind] < FREE_PLANS
    if is_due:
        _planned.add((problem, target, choice))
        _plans_made[kind] += 1
    return is_due


def is_news(*subject: Hashable) -> bool:
    """True only the first time, for a warning that is given once."""
    was_told = subject in _told
    _told.add(subject)
    return not was_told


def forget() -> None:
    for memory in _failures, _planned, _plans_made, _told:
        memory.clear()
    _start_generation()


def _start_generation() -> None:
    global generation
    generation += 1
