"""The one cache between a call and its launch.

A key holds all that the checks and the routing depend on, with lengths rounded up, so that lengths that never repeat
still hit. The shapes are checked against each other on every call. On a miss, everything else is.
"""

from collections import OrderedDict
from typing import TYPE_CHECKING, Any

from torch import Tensor

from attnhub.call.check_calls import Conversions, bounds_of, check_call, describe
from attnhub.call.errors import UnsupportedError
from attnhub.call.inputs import CallKind, CheckedCall, all_tensors
from attnhub.call.problem import Problem
from attnhub.call.sizes import SIZES_OF, Bounds, Sizes
from attnhub.call.torch_internals import ambient_modes, are_ordinary, in_backward_pass
from attnhub.routing import history

if TYPE_CHECKING:
    from attnhub.runtime.plan import Plan

MAX_KEYS = 2048

# A key has several plans only where a backend's limit or the edge of a window runs through its bucket.
_plans: OrderedDict[Any, list["Plan"]] = OrderedDict()
clear = _plans.clear


def plan_for(
    kind: CallKind, tensors: tuple[Any, ...], scalars: tuple[Any, ...], bounds: Bounds, choice: str,
    checked: CheckedCall | None = None,
) -> tuple["Plan", Problem] | None:  # fmt: skip
    """The plan and the problem of a call as a user made it. None if its tensors need the dispatcher."""
    try:
        sizes = exact, bucket = SIZES_OF[kind](tensors, bounds)
        facts = [kind, choice, bucket, scalars, history.generation, ambient_modes(tensors[0])]
        for x in scalars:
            if x is not None:
                facts.append(type(x))  # 1, 1.0 and True are equal, but not equally valid
        for at, x in enumerate(tensors):
            if x is not None:
                facts.append(
                    (at, type(x), x.dtype, x.device, x.requires_grad, x.is_contiguous() or x.layout, x.is_neg())
                    if isinstance(x, Tensor) else (at, int if type(x) is int else getattr(x, "plan_key", type(x)))
                )  # fmt: skip
        key = tuple(facts)
        plans = _plans.get(key, ())
    except Exception:  # the call is malformed, which the checks will say better, or has an unhashable scalar
        sizes, key, plans = None, None, ()
    for plan in plans:
        if problem := plan.problem_for(exact):
            return plan, problem
    if checked:
        return _new_plan(key, checked, sizes, None)
    if not are_ordinary(all_tensors(tensors)):
        return None
    checked, conversions = check_call(kind, tensors, scalars, bounds, choice)
    steps = [(at, convert) for at, convert in conversions.steps if checked.tensors[at] is not tensors[at]]
    return _new_plan(key, checked, sizes, conversions._replace(steps=steps) if steps else None)


def plan_for_checked(call: CheckedCall) -> tuple["Plan", Problem]:
    """The same for a call that has been checked, such as one that comes through a torch op."""
    options = tuple((call.options | {"max_seqlen_q": None, "max_seqlen_k": None}).items())
    found = plan_for(call.kind, call.tensors, (options,), bounds_of(call.options), "", call)
    assert found
    return found


def _new_plan(
    key: Any, call: CheckedCall, sizes: Sizes | None, conversions: Conversions | None
) -> tuple["Plan", Problem]:
    from attnhub.runtime.plan import Plan  # here, since routing needs pydantic, which would slow `import attnhub`

    problem, q = describe(call, sizes), call.tensors[0]
    try:
        plan = Plan(problem, q.device, call.options)
    except UnsupportedError as refusal:
        if not (problem.dropout_p and in_backward_pass()):
            raise
        # A recomputation follows the call that it repeats, whatever is selected by now.
        plan, key = Plan(problem, q.device, call.options | {"choice": ""}), None
        plan.refusal = refusal
    plan.conversions = conversions
    if key is not None:
        _plans[key] = [*_plans.get(key, ())[-7:], plan]
        if len(_plans) > MAX_KEYS:
            _plans.popitem(last=False)
    return plan, problem
