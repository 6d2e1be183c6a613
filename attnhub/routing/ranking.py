"""The order in which backends are offered each pass of a call."""

import functools
import math
from typing import NamedTuple

from attnhub.call.inputs import CallKind
from attnhub.call.problem import Problem, has_long_mask, largest_in_bucket
from attnhub.registry.probing import runs_on
from attnhub.registry.schema import BackendSpec, matches
from attnhub.registry.specs import fallback, registry
from attnhub.registry.targets import Target
from attnhub.registry.vocabulary import Pass
from attnhub.routing.estimate import Estimate, Estimator
from attnhub.routing.tables import measurements_for

_HUB_US = 12.0  # host time that any call spends outside its backend, which the tables leave out
_AUTOGRAD_US = 100.0  # host time that a training step spends outside the two passes
_COPY_BYTES_PER_US = 1.2e6
_NEW_SHAPE_SHARE = 1 / 2  # of calls: the worst loss is then the same whether shapes always repeat or never do
_TIE = 1.01  # estimates this close go to our own kernels, which is right more often on calls left out of the table
_MASK_DENSITY = 1 / 2  # the share of a mask tensor's tiles that is taken to be live, since reading it would wait


class Ranking(NamedTuple):
    order: dict[Pass, tuple[str, ...]]
    costs: dict[tuple[str, Pass], float]  # microseconds; empty if nothing was measured


def rank(problem: Problem, target: Target, is_captured: bool = False) -> Ranking:
    """The replays of a call that `is_captured` in a CUDA graph take no host time."""
    estimators = measurements_for(target).estimators
    is_work = not problem.is_empty and problem.dim and problem.dim_v
    ranking = _measured(largest_in_bucket(problem), target, estimators, is_captured) if estimators and is_work else None
    if ranking is None:
        order = default_order(target, problem.call)
        ranking = Ranking({"forward": order, "backward": order}, {})
    if problem.allow_int8 and is_work:  # no table times such a backend: its limits say where it does not pay
        specs = registry().specs
        ranking.order["forward"] = tuple(sorted(ranking.order["forward"], key=lambda name: not specs[name].int8))
    return ranking


def _measured(problem: Problem, target: Target, estimators: tuple[Estimator, ...], is_captured: bool) -> Ranking | None:
    for estimator in estimators:
        if estimates := estimator.estimate(problem):
            break
    else:
        return None
    names = default_order(target, problem.call)
    timed = [name for name in names if name in estimator.backends]
    estimates = {key: estimate for key, estimate in estimates.items() if key[0] in names}
    leads = {
        "forward": math.inf if is_captured else _host_lead(estimates, "backward", problem),
        "backward": _host_lead(estimates, "forward", problem),
    }
    costs = {(name, pass_): _cost(name, pass_, own, leads[pass_], problem) for (name, pass_), own in estimates.items()}
    if problem.dropout_p:  # one backend runs both passes, and must be the same one with or without gradients
        both = {
            name: costs[name, "forward"] + costs[name, "backward"]
            for name in names
            if {(name, "forward"), (name, "backward")} <= costs.keys()
        }
        order = _ordered(both, timed, target, names)
        return Ranking({"forward": order, "backward": order}, costs)
    passes: tuple[Pass, ...] = ("forward", "backward")
    by_pass = {pass_: {name: cost for (name, own), cost in costs.items() if own == pass_} for pass_ in passes}
    return Ranking({pass_: _ordered(own, timed, target, names) for pass_, own in by_pass.items()}, costs)


def _host_lead(estimates: dict[tuple[str, Pass], Estimate], pass_: Pass, problem: Problem) -> float:
    """How far the host gets ahead of the GPU during this pass of a training step. The other pass can spend that."""
    rivals = [estimate for (_, own), estimate in estimates.items() if own == pass_]
    if not rivals or not (problem.grad or problem.dropout_p or problem.deterministic):
        return 0.0
    device, host = min(rivals, key=max)
    return device - host - _AUTOGRAD_US


def _cost(name: str, pass_: Pass, estimate: Estimate, host_lead: float, problem: Problem) -> float:
    """The host and the GPU work side by side, so the slower one sets the pace. The other breaks ties."""
    (device, host), spec = estimate, registry().specs[name]
    if pass_ == "forward":
        host += _NEW_SHAPE_SHARE * spec.new_shape_us
    if spec.skips_tiles and has_long_mask(problem):  # the tables' masks are random, and so have no empty tile
        device *= _MASK_DENSITY
    if problem.strided and spec.copies_strided:
        device += problem.tokens_q * problem.heads * problem.dim * problem.dtype.itemsize / _COPY_BYTES_PER_US
    copies = _padding_copies(spec, pass_, problem)
    device, host = device + copies.device_us, host + copies.host_us + _HUB_US
    host = max(host - host_lead, 0)
    return max(device, host) + 0.02 * min(device, host)


def _padding_copies(spec: BackendSpec, pass_: Pass, problem: Problem) -> Estimate:
    """What it costs to keep NaN in padding from this backend, where others need nothing. Tables leave that out."""
    widths = problem.dtype.itemsize * (problem.dim + problem.dim_v) / _COPY_BYTES_PER_US
    keys_us, queries_us = problem.tokens_k * problem.kv_heads * widths, problem.tokens_q * problem.heads * widths
    if problem.finite_padding:
        return Estimate(0, 0)
    if problem.call == "packed" and spec.reads_neighbours:  # one pass finds NaN, one copies
        return Estimate(1.5 * keys_us, 150) if pass_ == "forward" else Estimate(1.5 * (keys_us + queries_us), 300)
    if problem.key_range and not problem.mask_shape and "nonfinite_key_range" not in spec.tolerates:
        return Estimate(keys_us, 80)
    return Estimate(0, 0)


def _ordered(costs: dict[str, float], timed: list[str], target: Target, names: tuple[str, ...]) -> tuple[str, ...]:
    """Those that were timed, but never on such a call, follow those that have a cost."""
    by_cost = sorted(costs, key=lambda name: costs[name] * (1 if name.startswith("triton-") else _TIE))
    ranked = dict.fromkeys([*by_cost, *timed, fallback().name])
    return _with_the_rest(list(ranked), names, target)


@functools.cache
def default_order(target: Target, call: CallKind) -> tuple[str, ...]:
    """The backends that run on the target, best first."""
    rule = next(
        order
        for order in registry().orders
        if matches(target.gpu.architecture, order.architectures) and (not order.calls or call in order.calls)
    )
    specs = registry().specs
    ranked = _with_the_rest(list(rule.backends), tuple(specs), target)
    return tuple(name for name in ranked if runs_on(specs[name], target))


def _with_the_rest(ranked: list[str], names: tuple[str, ...], target: Target) -> tuple[str, ...]:
    """Unranked backends go before those that their spec says they outrank, or else before the fallback."""
    specs = registry().specs
    for spec in (specs[name] for name in names if name not in ranked):
        rivals = [ranked.index(name) for name in (*spec.outranks, fallback().name) if name in ranked]
        # Interpreted kernels are for testing: they rank below even the fallback.
        ranked.insert(len(ranked) if spec.interpretable and target.interprets else min(rivals), spec.name)
    return tuple(ranked)
