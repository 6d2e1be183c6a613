"""Measuring each pass of a workload on each backend, for a table of routes. Only right results are timed."""

from collections.abc import Callable
from typing import NamedTuple, get_args

import torch

from attnhub.api.explain import checked_call
from attnhub.bench import timing
from attnhub.bench.accuracy import Sample, sample_truth
from attnhub.call.errors import UnsupportedError, summarize
from attnhub.call.problem import Problem, largest_in_bucket
from attnhub.plugin import Forward, Gradients
from attnhub.registry.vocabulary import Pass
from attnhub.registry.workloads import Workload
from attnhub.routing.choice import exactly
from attnhub.routing.conversion import problem_of
from attnhub.routing.stored import Point
from attnhub.runtime.plan import Plan

# Relative to the largest true value: far above rounding, and far below a wrong mask or scale.
_TOLERANCE = {torch.bfloat16: 2**-5, torch.float16: 2**-8, torch.float32: 2**-8, torch.float64: 2**-30}
_TF32_TOLERANCE = 2**-6  # float16's bits, but of operands that are truncated, and that the oracle has whole
_ROUNDS = 3


class WrongResult(RuntimeError):
    pass


class Fault(NamedTuple):
    backend: str
    kind: type[BaseException]  # the exception itself would keep the call's tensors alive
    words: str


class Measured(NamedTuple):
    point: Point
    faults: list[Fault]  # of the backends that were wrong or failed, and so have no time


def distinct(workloads: list[Workload]) -> list[Workload]:
    """One of each set that routing cannot tell apart. A recorded decoding loop has a new length at every step."""
    return list({largest_in_bucket(problem_of(workload)): workload for workload in workloads}.values())


def measure(workload: Workload, backends: list[str], device: torch.device) -> Measured:
    trial, faults = Trial(workload, device, grad=not workload.cache), []
    steps: dict[str, dict[Pass, timing.Step]] = {}
    with torch.no_grad():
        for name in backends:
            try:
                steps[name] = trial.checked_steps(name)
            except torch.AcceleratorError:  # the GPU is lost to this process
                raise
            except Exception as error:
                faults.append(Fault(name, type(error.__cause__ or error), summarize(error.__cause__ or error)))
        return Measured(Point(call=workload, times=_times(steps, device)), faults)


def _times(
    steps: dict[str, dict[Pass, timing.Step]], device: torch.device
) -> dict[str, dict[Pass, tuple[float, float]]]:
    times: dict[str, dict[Pass, tuple[float, float]]] = {}
    for pass_ in get_args(Pass):
        rivals = {name: own[pass_] for name, own in steps.items() if pass_ in own}
        for name, (device_us, host_us) in timing.device_and_host(rivals, device, _ROUNDS).items():
            times.setdefault(name, {})[pass_] = float(f"{device_us:.4g}"), float(f"{host_us:.3g}")
    return times


class Trial:
    """One call, whose passes each backend runs directly, without autograd between them."""

    def __init__(self, workload: Workload, device: torch.device, grad: bool) -> None:
        call = workload.make(device)
        if not workload.cache:
            call.keywords["finite_padding"] = True  # ranking adds the copies that other calls need
        for x in call.q, call.keywords.get("bias"), call.keywords.get("sinks"):
            if grad and x is not None:
                x.requires_grad_()
        self.problem, self.tensors, self.options = checked_call(*call)
        self.d_out = torch.randn((*call.q.shape[:-1], self.problem.dim_v), dtype=call.q.dtype, device=call.q.device)
        # With a mean, dv grows with every query, and a sum that is kept in 16 bits stalls. It must still fit float16.
        terms = self.problem.seq_q * self.problem.heads // self.problem.kv_heads
        self.d_out += min(1, torch.finfo(call.q.dtype).max / (8 * terms))
        # The oracle cannot know a dropout mask, so such a call is checked with dropout off.
        self.plain = self.problem._replace(dropout_p=0.0)
        self.truth: Sample | None = sample_truth(self.plain, call, self.d_out if self.problem.grad else None)

    def checked_steps(self, name: str, is_tf32: bool = False) -> dict[Pass, timing.Step]:
        """The passes that the backend serves. Raises if it is wrong."""
        without_gradients = self.problem._replace(grad=False, bias_grad=False, sinks_grad=False)
        problem = next((p for p in (self.problem, without_gradients) if self._serves(name, p)), None)
        if problem is None:
            return {}
        forward, backward = self._passes(name, problem._replace(dropout_p=0.0))
        saved = forward()
        gradients = backward(saved) if problem.grad else None
        errors = self.truth.errors(saved.out, gradients[:3] if gradients else ()) if self.truth else {}
        for part, error in errors.items():
            if not error <= (_TF32_TOLERANCE if is_tf32 else _TOLERANCE[problem.dtype]):
                raise WrongResult(f"the relative error of {part} is {error:.2g}")
        if not all(x is None or x.isfinite().all() for x in (saved.out, *(gradients or ()))):
            raise WrongResult("the output or a gradient is not finite")
        if problem.dropout_p:
            forward, backward = self._passes(name, problem)
            saved = forward()
            if problem.grad:
                backward(saved)
        return {"forward": forward, "backward": lambda: backward(saved)} if problem.grad else {"forward": forward}

    def _serves(self, name: str, problem: Problem) -> bool:
        try:
            self._plan(name, problem)
        except UnsupportedError:
            return False
        return True

    def _plan(self, name: str, problem: Problem) -> Plan:
        return Plan(problem, self.d_out.device, self.options | {"choice": exactly(name)})

    def _passes(self, name: str, problem: Problem) -> tuple[Callable[[], Forward], Callable[[Forward], Gradients]]:
        plan, tensors = self._plan(name, problem), self.tensors
        if problem.dropout_p:
            tensors = tensors._replace(seed=torch.ones(2, dtype=torch.int32, device=plan.device))
        return (
            lambda: Forward(*plan.forward(problem, tensors)[:3]),
            lambda saved: plan.backward(problem, tensors, saved, self.d_out, None),
        )
