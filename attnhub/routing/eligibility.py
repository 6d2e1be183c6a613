"""Why a backend cannot serve a pass of a call: a pure function of the call and the backend's data."""

import math
from collections.abc import Iterator
from typing import Any

from attnhub.call.problem import Problem, dtype_name
from attnhub.registry.schema import BackendSpec, Defect, Limit, Range
from attnhub.registry.vocabulary import GRADIENT_FEATURES, SIZES, Pass, Size, circumstances_of, features_of


class Requirements:
    """A problem in the words of the capability files."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.dtype = dtype_name(problem.dtype)
        self.features = features_of(problem)
        self.traits: dict[Any, str] = {**self.features, **circumstances_of(problem)}
        self.comparisons: list[tuple[Size, Range, bool]] = []  # those made so far, for `Router.size_checks`

    def is_within(self, size: Size, span: Range) -> bool:
        outcome = SIZES[size](self.problem) in span
        self.comparisons.append((size, span, outcome))
        return outcome


def unsupported_reasons(
    spec: BackendSpec, limits: tuple[Limit, ...], needs: Requirements, pass_: Pass, forced: bool
) -> Iterator[str]:
    problem = needs.problem
    if spec.int8 and not problem.allow_int8:
        yield "rounds to 8 bits, which needs allow_int8=True"
    if pass_ == "backward" and not spec.backward:
        yield "has no backward pass"
    if problem.call not in spec.calls:
        yield f"does not support {problem.call} calls"
    if needs.dtype not in spec.dtypes:
        yield f"does not support {needs.dtype} (only {', '.join(spec.dtypes)})"
    dims = dims_v = spec.head_dim
    if problem.latent and spec.latent_dims:
        dims, dims_v = (spec.head_dim.model_copy(update={"max": most}) for most in spec.latent_dims)
    if problem.dim not in dims:
        yield f"does not support head dim {problem.dim} (only {dims})"
    if problem.dim_v not in dims_v and (problem.dim_v != problem.dim or problem.dim in dims):
        yield f"does not support value dim {problem.dim_v} (only {dims_v})"
    for feature, words in needs.features.items():
        if feature not in spec.features and (pass_ == "backward" or feature not in GRADIENT_FEATURES):
            yield f"does not support {words}"
    if problem.dropout_p and spec.dropout:
        yield from _dropout_reasons(spec.dropout, problem)
    for limit in limits:
        if pass_ in limit.passes and not (forced and limit.unless_forced) and _applies(limit, needs):
            yield _wording(limit, needs)


def _applies(limit: Limit, needs: Requirements) -> bool:
    problem, traits = needs.problem, needs.traits
    for trait in limit.has:
        if trait not in traits:
            return False
    for size, span in limit.sizes.items():
        # No kernel runs for an empty call, so its lengths break no limit.
        if not needs.is_within(size, span) or (problem.is_empty and not size.endswith("_dim")):
            return False
    return (
        (not limit.calls or problem.call in limit.calls)
        and (not limit.dtypes or needs.dtype in limit.dtypes)
        and traits.keys().isdisjoint(limit.lacks)
    )


def _wording(limit: Limit, needs: Requirements) -> str:
    quoted = [needs.traits[trait] for trait in limit.has]
    quoted += [f"{size.replace('_', ' ')} {SIZES[size](needs.problem)}" for size in limit.sizes]
    quoted += [needs.dtype] if limit.dtypes else []
    quoted += [f"a {needs.problem.call} call"] if limit.calls else []
    because = f"known defect, {limit.because} ({limit.source})" if isinstance(limit, Defect) else limit.because
    return f"{', '.join(quoted)}: {because}" if quoted else because


def _dropout_reasons(kind: str, problem: Problem) -> Iterator[str]:
    asked = problem.dropout_p
    if problem.traced and kind != "seeded":
        yield f"dropout_p={asked} under torch.compile: it draws its own seed, which a recomputation would not repeat"
    if kind == "sixteenths" and (asked * 16) % 1:
        yield f"dropout_p={asked}: it applies only multiples of 1/16"
    if kind == "8-bit":
        applied = 1 - (math.floor(255 * (1 - asked)) + 1) / 256
        if abs(applied - asked) > min(0.005, 0.1 * asked):
            yield f"dropout_p={asked}: it would apply {applied:.4f}"
