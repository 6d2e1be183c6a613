"""Running a checked call: select, launch on the right device, and move on from a kernel that fails."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from attnhub.call import check_values as values
from attnhub.call.faults import warn_of_faults
from attnhub.call.inputs import CacheTensors, Options, Tensors
from attnhub.call.problem import Problem, describe_cache
from attnhub.call.torch_internals import current_cuda_device, is_view
from attnhub.plugin import Forward, Gradients
from attnhub.routing import selector
from attnhub.routing.decision import Decision, moved
from attnhub.runtime import dropout as recomputation
from attnhub.runtime import recording

_Result = TypeVar("_Result")


def forward(problem: Problem, tensors: Tensors, options: Options) -> tuple[Forward, Decision]:
    device, choice = tensors.q.device, options.choice
    warn_of_faults()
    if problem.call == "packed" and (not tensors.q.is_cuda or values.checking_requested(device)):
        values.check_packed(tensors, options)
    if tensors.seed is None:
        return _serve(selector.select(problem, device, choice), "forward", tensors)
    call = recomputation.identify(problem, tensors.seed)
    repeated = recomputation.decision_to_repeat(call, problem, device, choice)
    if repeated is not None:
        return _serve(repeated, "forward", tensors)
    result, decision = _serve(selector.select(problem, device, choice), "forward", tensors)
    recomputation.remember(call, choice, decision.forward)
    return result, decision


def forward_on(decision: Decision, problem: Problem, tensors: Tensors) -> tuple[Tensor, Tensor | None] | None:
    """A dense call without gradients or dropout, on the route of a call like it. None if it takes more than a launch.

    A length may never come again, and to make and keep its own Decision takes as long as a short kernel.
    """
    route = decision._route
    device = route.device
    if route.is_slow_path or recording.is_watched() or values.checking_requested(device):
        return None
    if tensors.q.is_cuda and device.index != current_cuda_device():
        return None
    warn_of_faults()
    if route.promotion and route.promotion.count_call(problem, device):
        decision = route.promotion.better
    try:
        out, lse, _ = decision._route.forward_backend.forward(problem, tensors)
    except Exception as error:
        decision = selector.after_failure(moved(decision, problem), "forward", error)
        return _serve(decision, "forward", tensors)[0][:2]
    return _canonical(out), _canonical(lse) if lse is not None and problem.returns_lse else None


def cache(tensors: CacheTensors, options: Options) -> Forward:
    device = tensors.q.device
    warn_of_faults()
    if not tensors.q.is_cuda or values.checking_requested(device):
        values.check_cache(tensors, options)
    result, _ = _serve(selector.select(describe_cache(tensors, options), device, options.choice), "cache", tensors)
    if tensors.k_new is not None:
        torch.autograd.graph.increment_version((tensors.k_cache, tensors.v_cache))
    return result


def backward(decision: Decision, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
    route = decision._route
    d_lse = None if d_lse is None else d_lse.contiguous()
    try:
        run = route.backward_backend.backward
        gradients = _run(decision, "backward", run, route.problem, tensors, saved, d_out, d_lse)
    except Exception as error:
        if route.problem.dropout_p:  # no other backend can draw the same mask
            raise
        return backward(selector.after_failure(decision, "backward", error), tensors, saved, d_out, d_lse)
    if values.checking_requested(route.device):
        from attnhub.runtime.crosscheck import check_backward

        check_backward(decision, tensors, saved, d_out, d_lse, gradients)
    return gradients


def _serve(decision: Decision, method: str, tensors: Tensors | CacheTensors) -> tuple[Forward, Decision]:
    route = decision._route
    if route.is_slow_path:
        selector.warn_of_slow_path(decision)
    try:
        out, lse, rng_state = _run(decision, "forward", getattr(route.forward_backend, method), route.problem, tensors)
    except Exception as error:
        return _serve(selector.after_failure(decision, "forward", error), method, tensors)
    result = Forward(_canonical(out), _canonical(lse) if route.problem.needs_lse else None, rng_state)
    if values.checking_requested(route.device):
        from attnhub.runtime.crosscheck import check_forward

        check_forward(decision, method, tensors, result)
    return result, decision


def _canonical(x: Tensor) -> Tensor:
    """Contiguous, with the usual strides on axes of size 1 too, and no view: autograd restricts writes to those."""
    shape, step = x.shape, 1
    usual: list[int] = []
    for size in reversed(shape):
        usual.insert(0, step)
        step *= size or 1
    if x.stride() != tuple(usual):
        return x.contiguous().as_strided(shape, usual).detach()
    return x.detach() if is_view(x) else x


def _run(decision: Decision, pass_: str, run: Callable[..., _Result], *arguments: Any) -> _Result:
    device = decision._route.device
    if device.type == "cuda" and device.index != current_cuda_device():
        with torch.cuda.device(device):
            return _run(decision, pass_, run, *arguments)
    if not recording.is_watched():
        return run(*arguments)
    with recording.watching(decision, pass_):
        return run(*arguments)
