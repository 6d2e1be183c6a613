"""ATTNHUB_CHECK=1: computing each pass again on the fallback, and comparing."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnhub.call.check_values import appended_slots
from attnhub.call.problem import Problem
from attnhub.plugin import Backend, Forward, Gradients, Tensors
from attnhub.registry.probing import backend_for
from attnhub.registry.specs import fallback, registry
from attnhub.registry.targets import Target

# Relative to the largest true value. Far above rounding, so that an alarm means a fault; `attnhub verify` is strict.
_TOLERANCE = {torch.bfloat16: 2**-4, torch.float16: 2**-5, torch.float32: 2**-10, torch.float64: 2**-30}
_INT8_TOLERANCE = 2**-2  # of the whole output's norm: single rows with large scores can be far off
_CANCELLED = 2**-6  # a sum that cancels keeps the rounding of its terms, so it counts as this share of them


def check_forward(name: str, target: Target, problem: Problem, tensors: Any, result: Forward) -> None:
    if not (reference := _reference(name, target, problem)):
        return
    compare, slots = partial(_compare, name, target, problem), problem.appends and appended_slots(problem, tensors)
    # The fallback writes these slots again. After rotary, FP8 may round either way, so there only the results count.
    is_compared = slots and not (problem.cache_dtype and problem.rotary)
    appended = [cache[slots].to(problem.dtype) for cache in tensors[1:3]] if is_compared else []
    truth = (reference.cache if problem.call == "cache" else reference.forward)(problem, tensors)
    for what, got, cache in zip(("appended keys", "appended values"), appended, tensors[1:3], strict=False):
        wanted = cache[slots].to(problem.dtype)
        compare(what, got, wanted, _largest(wanted))
    if registry().specs[name].int8:
        error, size = (_norm(x) for x in (result.out.double() - truth.out, truth.out))
        any_mean = 2 * _largest(tensors.v) / _TOLERANCE[problem.dtype]  # passes all but NaN and infinity
        compare("output", result.out, truth.out, any_mean if error <= _INT8_TOLERANCE * size else 0)
    elif _draws_the_same_mask(name, problem):
        terms = 0.0 if problem.call == "cache" else _largest(tensors.v)  # unused slots may hold anything
        compare("output", result.out, truth.out, max(_largest(truth.out), terms * _CANCELLED))
    if result.lse is not None and truth.lse is not None:  # row by row: one that a bias all but hides has a huge LSE
        compare("LSE", result.lse, truth.lse, truth.lse.nan_to_num(0, 0, 0).abs().clamp(min=1))


def check_backward(
    name: str | None, target: Target, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor,
    d_lse: Tensor | None, gradients: Gradients,
) -> None:  # fmt: skip
    if not (name and (reference := _reference(name, target, problem)) and _draws_the_same_mask(name, problem)):
        return
    truth = reference.backward(problem, tensors, saved, d_out, d_lse)
    q, k, v, incoming = map(_largest, (*tensors[:3], d_out))
    of_scores = incoming * v + (0 if d_lse is None else _largest(d_lse))
    of_q, of_k = (of_scores * max(1, abs(problem.scale) * other) for other in (k, q))
    terms = of_q, of_k, incoming, of_scores, of_scores
    # A kernel holds the scores' gradients in the input dtype, where a loss scale makes them overflow on purpose.
    may_overflow = of_scores * problem.dim_v > torch.finfo(problem.dtype).max
    compared: list[Any] = list(zip(Gradients._fields, gradients, truth, terms, strict=True))
    captured = zip(gradients.score_mod, truth.score_mod, strict=True)
    compared += [("a tensor that score_mod reads", *pair, of_scores) for pair in captured]
    for what, got, wanted, term in compared:
        if got is not None and wanted is not None:
            got = torch.where(got.isfinite(), got, wanted.to(got.dtype)) if may_overflow else got
            size = max(_largest(wanted), term * _CANCELLED)
            _compare(name, target, problem, f"gradient of {what}", got, wanted, size)


def _reference(name: str, target: Target, problem: Problem) -> Backend | None:
    """The fallback, unless it ran the call itself."""
    return None if name == fallback().name or problem.is_empty else backend_for(fallback().name, target, problem)


def _draws_the_same_mask(name: str, problem: Problem) -> bool:
    """attnhub's own kernels share one dropout mask. A plugin may make another from the same seed."""
    spec = registry().specs[name]
    return not problem.dropout_p or (spec.dropout == "seeded" and spec.adapter.startswith("attnhub.backends."))


def _largest(x: Tensor) -> float:
    return float(x.detach().nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0.0


def _norm(x: Tensor) -> float:
    return float(x.double().nan_to_num(0, 0, 0).norm())


def _compare(
    name: str, target: Target, problem: Problem, what: str, got: Tensor, truth: Tensor, size: float | Tensor
) -> None:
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
            f"{target.gpu}): {int(is_wrong.sum())} of {got.numel()} values differ by more than "
            f"rounding; at {at} it has {float(got[at]):.6g} for {float(truth[at]):.6g}. "
            f"ATTNHUB_BACKEND=-{name} avoids it. The whole call: {problem!r}"
        )
