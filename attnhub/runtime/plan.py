"""A plan: the checked options and the prepared backends that all calls of one bucket of sizes share, and running it."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from attnhub.call.check_calls import Conversions
from attnhub.call.check_values import check_cache, check_packed, checking_requested, is_capturing, is_checking_on
from attnhub.call.errors import BackendFailureWarning, SlowPathWarning, UnsupportedError, warn
from attnhub.call.faults import warn_of_faults
from attnhub.call.inputs import Options, Tensors
from attnhub.call.problem import Problem, open_if_wide, with_sizes, without_sizes
from attnhub.call.torch_internals import current_cuda_device, is_view
from attnhub.plugin import Backend, Forward, Gradients
from attnhub.registry import targets
from attnhub.registry.probing import backend_for
from attnhub.registry.specs import fallback
from attnhub.routing import history
from attnhub.routing.choice import exactly
from attnhub.routing.decision import Decision
from attnhub.routing.reasons import list_reasons
from attnhub.routing.router import Router
from attnhub.runtime import crosscheck, dropout
from attnhub.runtime.first_call import build_passes
from attnhub.runtime.recording import is_watched, watching

# The output, the LSE, the state of the generator, and the plan that ran, which the backward pass must use.
Results = tuple[Tensor, Tensor | None, tuple[Tensor, ...], "Plan"]

_VALUE_CHECKS: dict[str, Any] = {"packed": check_packed, "cache": check_cache}
_COUNTED_SHAPES = 64  # of one plan, while it waits for a shape to repeat


class Plan:
    conversions: Conversions | None = None
    refusal: UnsupportedError | None = None  # raised unless the call turns out to repeat an earlier dropout call

    def __init__(
        self,
        problem: Problem,
        device: torch.device,
        options: Options,
        may_plan: bool = False,
        is_captured: bool = False,
    ) -> None:
        self.device, self.options = device, options
        self._gpu = device.index if device.type == "cuda" else None
        self._has_window = options["left"] is not None or bool(options["right"])  # causal is the same in a bucket
        self._check_values = _VALUE_CHECKS.get(problem.call)
        self._latest: tuple[Any, Problem] = None, problem
        target = targets.target_of(device)
        failures = history.failures(problem, target)
        self._router = router = Router(problem, target, options["choice"], failures, may_plan, is_captured)
        self.route = route = router.route()
        # An empty call needs no kernel, and many kernels crash on one: the fallback writes its zeros.
        names = (fallback().name,) * 2 if problem.is_empty else (route.forward, route.backward or route.forward)
        prepared = {name: _prepared(name, target, problem) for name in set(names)}
        self._forward: Backend = prepared[names[0]]
        self._backward: Backend = prepared[names[1]]
        self._unbuilt = names if problem.grad else None
        # The faster plan that a shape moves to once it has repeated, and the calls that it takes to repay that.
        self._break_even = router.calls_to_repay_planning(route)
        self._better = Plan(problem, device, options, may_plan=True) if self._break_even else None
        self._calls: dict[Problem, int] = {}
        self._size_checks = router.size_checks()
        # Decoding often runs in a CUDA graph, where host time is free. That plan is made now, since a capture must not
        # record a backend's probe.
        self._in_graph: Plan | None = None
        if problem.call == "cache" and router.ranking.costs and not is_captured:
            in_graph = Plan(problem, device, options, may_plan, is_captured=True)
            self._size_checks = self._size_checks + in_graph._size_checks
            self._in_graph = in_graph if in_graph.route != route else None
        if route.is_slow_path and history.is_news("slow path", without_sizes(problem)):
            reasons = list_reasons(router.rejected())
            warn(
                f"no fused kernel serves this call ({problem}), so it runs in plain PyTorch:\n{reasons}",
                SlowPathWarning,
            )

    def problem_for(self, sizes: tuple[Any, ...]) -> Problem | None:
        """The problem of a call in this bucket. None if its exact sizes may need another route or another window."""
        latest, problem = self._latest
        if sizes == latest:
            return problem
        problem = with_sizes(problem, sizes)
        if self._has_window and not self._has_same_window(problem, sizes[-1]):
            return None
        for holds in self._size_checks:
            if not holds(problem):
                return None
        self._latest = sizes, problem
        return problem

    def _has_same_window(self, problem: Problem, keys: int) -> bool:
        """A side is open in a problem whose lengths it covers."""
        sides = open_if_wide(self.options["left"], keys), open_if_wide(self.options["right"], problem.seq_q)
        return sides == (problem.left, problem.right)

    def decision(self, problem: Problem) -> Decision:
        return Decision(*self.route[:3], problem, self._router)

    def forward(self, problem: Problem, tensors: Any, is_routed: bool = False) -> Results:
        """Runs a forward pass or a cache call. `is_routed` is for another plan that hands its call to this one."""
        is_checking = is_checking_on() and checking_requested(self.device)
        if not is_routed:
            warn_of_faults()
            if self._check_values and (is_checking or self._gpu is None):
                self._check_values(problem, tensors)
            if problem.dropout_p:
                return self._forward_with_dropout(problem, tensors)
            if self._in_graph and is_capturing(self.device):
                return self._in_graph.forward(problem, tensors, is_routed=True)
            if self._better and self._count_call(problem):
                return self._better.forward(problem, tensors, is_routed=True)
        if names := self._unbuilt:
            self._unbuilt = None
            with self._on_its_device():
                build_passes(names, self._router.target, problem, tensors)
        run = self._forward.cache if problem.call == "cache" else self._forward.forward
        try:
            if is_watched() or (self._gpu is not None and self._gpu != current_cuda_device()):
                with self._surroundings(problem, "forward"):
                    out, lse, rng_state = run(problem, tensors)
            else:
                out, lse, rng_state = run(problem, tensors)
        except Exception as error:
            return self._after_failure(problem, "forward", error).forward(problem, tensors, is_routed=True)
        out, lse = _canonical(out), _canonical(lse) if lse is not None and problem.needs_lse else None
        if problem.appends:
            torch.autograd.graph.increment_version((tensors.k_cache, tensors.v_cache))
        if is_checking:
            crosscheck.check_forward(self.route.forward, self._router.target, problem, tensors, Forward(out, lse))
        return out, lse, rng_state, self

    def backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        arguments = problem, tensors, saved, d_out, None if d_lse is None else d_lse.contiguous()
        try:
            if is_watched() or (self._gpu is not None and self._gpu != current_cuda_device()):
                with self._surroundings(problem, "backward"):
                    gradients = self._backward.backward(*arguments)
            else:
                gradients = self._backward.backward(*arguments)
        except Exception as error:
            if problem.dropout_p:  # no other backend can draw the same mask
                raise
            return self._after_failure(problem, "backward", error).backward(*arguments)
        if checking_requested(self.device):
            crosscheck.check_backward(self.route.backward, self._router.target, *arguments, gradients)
        return gradients

    def current(self, problem: Problem) -> "Plan":
        """The plan that this shape has moved to, or else this one."""
        key = problem, self._router.target, self.options["choice"]
        return self._better if self._better and history.is_planned(*key) else self

    @contextlib.contextmanager
    def _surroundings(self, problem: Problem, pass_: str) -> Iterator[None]:
        with self._on_its_device(), watching(self.decision(problem), self.device, pass_):
            yield

    def _on_its_device(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._gpu is None else torch.cuda.device(self._gpu)

    def _count_call(self, problem: Problem) -> bool:
        """Whether this call takes the better plan. history.py says when a backend's planning is worth its time."""
        key = problem, self._router.target, self.options["choice"]
        if history.is_planned(*key):
            return True
        if len(self._calls) >= _COUNTED_SHAPES and problem not in self._calls:
            self._calls.clear()
        calls = self._calls[problem] = self._calls.get(problem, 0) + 1
        if calls < history.REPEATS or is_capturing(self.device):
            return False
        return history.plan_if_due(*key, has_broken_even=calls >= self._break_even)

    def _forward_with_dropout(self, problem: Problem, tensors: Tensors) -> Results:
        assert tensors.seed is not None
        call, choice, plan = dropout.identify(problem, tensors.seed), self.options["choice"], self
        original = dropout.backend_to_repeat(call, problem, choice)
        if self.refusal and not original:
            raise self.refusal
        if original and original != self.route.forward:
            try:
                plan = Plan(problem, self.device, self.options | {"choice": exactly(original)})
            except UnsupportedError as error:
                raise UnsupportedError(
                    f"this dropout call first ran on {original}, and no other backend can draw its mask again: {error}"
                ) from None
        results = plan.forward(problem, tensors, is_routed=True)
        if original and original != results[3].route.forward:
            raise UnsupportedError(f"this dropout call first ran on {original}, which has now failed")
        dropout.remember(call, choice, results[3].route.forward)
        return results

    def _after_failure(self, problem: Problem, pass_: str, error: Exception) -> "Plan":
        """The next plan after a kernel raised `error`. Raises if no other backend would help."""
        name, target = getattr(self.route, pass_), self._router.target
        is_device_error = isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError | MemoryError)
        if is_device_error or "illegal memory access" in str(error) or name == fallback().name or problem.is_empty:
            raise error
        reason = history.describe_failure(error)
        failures = history.failures(problem, target) | {(name, pass_): reason}
        try:
            successor = getattr(Router(problem, target, self.options["choice"], failures).route(), pass_)
        except UnsupportedError as unsupported:
            if pass_ == "backward":
                raise error from None
            raise unsupported from error
        history.note_failure(problem, target, name, pass_, error)
        if history.is_news(name, pass_, without_sizes(problem), target):
            warn(f"{name} {reason}; {successor} runs this {pass_} pass instead", BackendFailureWarning)
        return Plan(problem, self.device, self.options)


def _prepared(name: str, target: targets.Target, problem: Problem) -> Backend:
    try:
        return backend_for(name, target, problem)
    except torch.OutOfMemoryError:
        raise  # the next call may have room
    except Exception as error:
        return _Unprepared(error)


class _Unprepared(Backend):
    """Raises what `prepare` raised once a pass runs, where a failure moves the call on to the next backend."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def forward(self, *_: Any) -> NoReturn:
        raise self._error

    backward = cache = forward  # type: ignore[assignment]


def _canonical(x: Tensor) -> Tensor:
    """Contiguous, with the usual strides on axes of size 1 too, and no view: autograd restricts writes to those."""
    shape = x.shape
    row = shape[-1] or 1
    plane = (shape[-2] or 1) * row
    usual = ((shape[1] or 1) * plane, plane, row, 1) if len(shape) == 4 else (plane, row, 1)[-len(shape) :]
    if x.stride() != usual:
        return x.contiguous().as_strided(shape, usual).detach()
    return x.detach() if is_view(x) else x
