"""ATTNHUB_CHECK=1: computing each pass again on the fallback, and comparing."""

import torch
from torch import Tensor

from attnhub.call.check_values import new_slots
from attnhub.call.inputs import CacheTensors, Tensors
from attnhub.plugin import Backend, Forward, Gradients
from attnhub.registry.probing import backend_for
from attnhub.registry.records import fallback, registry
from attnhub.routing.decision import Decision

# Relative to the largest true value. Far above rounding, so that an alarm means a fault; `attnhub verify` is strict.
_TOLERANCE = {torch.bfloat16: 2**-4, torch.float16: 2**-5, torch.float32: 2**-10, torch.float64: 2**-30}
_CANCELLED = 2**-6  # a sum that cancels keeps the rounding of its terms, so it counts as this share of them


def check_forward(decision: Decision, method: str, tensors: Tensors | CacheTensors, result: Forward) -> None:
    name = decision.forward
    if not (reference := _reference(decision, name)):
        return
    slots = _new_slots(tensors) if isinstance(tensors, CacheTensors) else None
    appended = [cache[slots] for cache in tensors[1:3]] if slots else []  # the fallback writes these slots again
    truth = getattr(reference, method)(decision._route.problem, tensors)
    for what, got, cache in zip(("appended keys", "appended values"), appended, tensors[1:3], strict=False):
        _compare(decision, name, what, got, cache[slots], _largest(cache[slots]))
    if _draws_the_same_mask(decision, name):
        terms = _largest(tensors.v) if isinstance(tensors, Tensors) else 0.0  # unused slots may hold anything
        _compare(decision, name, "output", result.out, truth.out, max(_largest(truth.out), terms * _CANCELLED))
    if result.lse is not None:  # row by row: one that a bias all but hides has a huge LSE
        _compare(decision, name, "LSE", result.lse, truth.lse, truth.lse.nan_to_num(0, 0, 0).abs().clamp(min=1))


def check_backward(
    decision: Decision, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None, gradients: Gradients
) -> None:
    name, problem = decision.backward, decision._route.problem
    if not (name and (reference := _reference(decision, name)) and _draws_the_same_mask(decision, name)):
        return
    truth = reference.backward(problem, tensors, saved, d_out, d_lse)
    q, k, v, incoming = map(_largest, (*tensors[:3], d_out))
    of_scores = incoming * v + (0 if d_lse is None else _largest(d_lse))
    of_q, of_k = (of_scores * max(1, abs(problem.scale) * other) for other in (k, q))
    terms = of_q, of_k, incoming, of_scores, of_scores
    # A kernel holds the scores' gradients in the input dtype, where a loss scale makes them overflow on purpose.
    may_overflow = of_scores * problem.dim_v > torch.finfo(problem.dtype).max
    for what, got, wanted, term in zip(Gradients._fields, gradients, truth, terms, strict=True):
        if got is not None and wanted is not None:
            got = torch.where(got.isfinite(), got, wanted.to(got.dtype)) if may_overflow else got
            _compare(decision, name, f"gradient of {what}", got, wanted, max(_largest(wanted), term * _CANCELLED))


def _reference(decision: Decision, name: str) -> Backend | None:
    """The fallback, unless it ran the call itself."""
    route = decision._route
    if name == fallback().name or route.problem.is_empty:
        return None
    return backend_for(fallback().name, route.target, route.problem)


def _draws_the_same_mask(decision: Decision, name: str) -> bool:
    """attnhub's own kernels share one dropout mask. A plugin may make another from the same seed."""
    record = registry().records[name]
    is_ours = record.dropout == "seeded" and record.adapter.startswith("attnhub.backends.")
    return is_ours or not decision._route.problem.dropout_p


def _new_slots(tensors: CacheTensors) -> tuple[Tensor, Tensor] | None:
    """The page and slot of each appended token."""
    if tensors.k_new is None:
        return None
    _, page, slot, is_written = new_slots(tensors)
    return page[is_written], slot[is_written]


def _largest(x: Tensor) -> float:
    return float(x.detach().nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0.0


def _compare(decision: Decision, name: str, what: str, got: Tensor, truth: Tensor, size: float | Tensor) -> None:
    problem = decision._route.problem
    may_use_tf32 = got.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    dtype = torch.float16 if problem.dtype == torch.float32 and may_use_tf32 else problem.dtype
    # The gradient of a bias or of sinks may be narrower than q.
    allowed = max(_TOLERANCE[dtype], 2 * torch.finfo(got.dtype).eps) * size + torch.finfo(got.dtype).tiny
    truth = truth.to(got.dtype)
    is_wrong = (got != truth) & ~((got - truth).abs() <= allowed)
    # How far NaN or infinity in the inputs spreads depends on a kernel's tiles. If both have some, the rest counts.
    lost_here, lost_there = (~x.isfinite() & ((x != -torch.inf) | (what != "LSE")) for x in (got, truth))
    if lost_here.any() and lost_there.any():
        is_wrong &= ~(lost_here | lost_there)
    if is_wrong.any():
        at = tuple(is_wrong.nonzero()[0].tolist())
        raise RuntimeError(
            f"ATTNHUB_CHECK: {name} disagrees with {fallback().name} on the {what} of this call ({problem}, on "
            f"{decision._route.target.gpu}): {int(is_wrong.sum())} of {got.numel()} values differ by more than "
            f"rounding; at {at} it has {float(got[at]):.6g} for {float(truth[at]):.6g}. "
            f"ATTNHUB_BACKEND=-{name} avoids it. The whole call: {problem!r}"
        )
