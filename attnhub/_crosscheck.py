"""ATTNHUB_CHECK=1: computing each pass again on the fallback, and comparing."""

import torch
from torch import Tensor

from attnhub._inputs import CacheTensors, Tensors
from attnhub.plugin import Backend, Forward, Gradients
from attnhub.registry.probing import installed
from attnhub.registry.records import fallback, registry
from attnhub.routing.decision import Decision

# Relative to the largest true value. Far above rounding, so that an alarm means a fault; `attnhub verify` is strict.
_TOLERANCE = {torch.bfloat16: 2**-4, torch.float16: 2**-5, torch.float32: 2**-10, torch.float64: 2**-30}


def check_forward(decision: Decision, method: str, tensors: Tensors | CacheTensors, result: Forward) -> None:
    if reference := _reference(decision, decision.forward):
        truth = getattr(reference, method)(decision._route.problem, tensors)
        _compare(decision, decision.forward, "output", result.out, truth.out)
        if result.lse is not None:
            _compare(decision, decision.forward, "LSE", result.lse, truth.lse, noise=1.0)


def check_backward(
    decision: Decision, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None, gradients: Gradients
) -> None:
    if decision.backward and (reference := _reference(decision, decision.backward)):
        problem = decision._route.problem
        truth = reference.backward(problem, tensors, saved, d_out, d_lse)
        # A gradient can cancel to 0, which leaves only the rounding of its terms.
        terms = _largest(d_out) * _largest(tensors.v) * max(1, abs(problem.scale) * max(map(_largest, tensors[:2])))
        for name, got, wanted in zip(Gradients._fields, gradients, truth, strict=True):
            if got is not None and wanted is not None:
                _compare(decision, decision.backward, f"gradient of {name}", got, wanted, noise=terms / 64)


def _reference(decision: Decision, name: str) -> Backend | None:
    """The fallback, unless it ran the call itself or cannot draw the same dropout mask."""
    route = decision._route
    has_own_mask = route.problem.dropout_p and registry().records[name].dropout != "seeded"
    if name == fallback().name or route.problem.is_empty or has_own_mask:
        return None
    return installed(fallback().name, route.target).backend


def _largest(x: Tensor) -> float:
    return float(x.nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0.0


def _compare(decision: Decision, name: str, what: str, got: Tensor, truth: Tensor, noise: float = 0.0) -> None:
    problem = decision._route.problem
    may_use_tf32 = got.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    tolerance = _TOLERANCE[torch.float16 if problem.dtype == torch.float32 and may_use_tf32 else problem.dtype]
    allowed = tolerance * max(_largest(truth), noise) + torch.finfo(got.dtype).tiny
    # Where NaN in the inputs spreads depends on a kernel's tiles, so with NaN in both only the finite values count.
    spreads = bool(truth.isnan().any()) and bool(got.isnan().any())
    is_wrong = ~torch.isclose(got, truth.to(got.dtype), rtol=0, atol=allowed)
    if spreads:
        is_wrong &= ~(got.isnan() | truth.isnan())
    if is_wrong.any():
        at = tuple(is_wrong.nonzero()[0].tolist())
        raise RuntimeError(
            f"ATTNHUB_CHECK: {name} disagrees with {fallback().name} on the {what} of this call ({problem}, on "
            f"{decision._route.target.gpu}): {int(is_wrong.sum())} of {got.numel()} values differ by more than "
            f"{allowed:.3g}; at {at} it has {float(got[at]):.6g} for {float(truth[at]):.6g}. "
            f"ATTNHUB_BACKEND=-{name} avoids it. The whole call: {problem!r}"
        )
