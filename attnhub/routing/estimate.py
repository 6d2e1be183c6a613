"""A call's time on each backend, from the measured calls most like it.

What carries over from one call to another is a backend's time relative to a rough model of the work. The logs of those
ratios are interpolated by a Gaussian process. Unlike an average of neighbours, it follows trends and adds up the
effects of features that were measured apart.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from attnhub.call.problem import Problem, largest_in_bucket
from attnhub.registry.vocabulary import Pass, features_of
from attnhub.routing.conversion import problem_of
from attnhub.routing.stored import RouteTable

# The measured calls in one fit. From 100 on, OpenBLAS starts its threads, and those of several processes spin for
# seconds on a solve that takes one thread under a millisecond. For the same reason a fit multiplies with einsum.
_NEIGHBOURS = 96
_NOISE = 1e-4
# Each takes other code in a kernel, or another build of it, so a time without it says nothing of a time with it.
_FEATURES_WITH_OWN_CODE = frozenset({
    "value_dim", "window", "key_range", "dropout", "softcap", "alibi", "sinks", "bias", "mask", "block_mask",
    "score_mod", "deterministic", "paged", "fp8_cache", "latent_cache", "tree_mask", "batch_invariant",
})  # fmt: skip


class Estimate(NamedTuple):
    device_us: float
    host_us: float


def _typical_lengths(p: Problem) -> tuple[float, float]:
    """Queries a sequence, and keys that a query may see. In a packed batch, long sequences hold most of the work."""
    share = math.sqrt(p.tokens_q / (p.batch * p.seq_q)) if p.call == "packed" else 1.0
    window = p.seq_k if p.left is None else p.left + 1 + (p.seq_k if p.right is None else p.right)
    return p.seq_q * share, min(p.seq_k * share, window)


def coordinates(p: Problem) -> list[float]:
    """A distance of 1 is about what a doubling of the length does to the ranking."""
    queries, keys = _typical_lengths(p)
    padding = math.ceil(queries / 128) * 128 / queries if queries > 32 else 1.0
    return [
        math.log2(queries), math.log2(keys), 0.6 * math.log2(work_us(p)), 0.4 * math.log2(p.heads / p.kv_heads),
        5 * math.log2(p.dim), 2 * math.log2(p.dim_v), 2 * math.log2(padding),
        6 * (p.call == "cache"), 1.5 * (p.call == "packed"), 6 * (p.dtype.itemsize > 2), 0.3 * (p.dtype == torch.half),
        1.2 * (p.right is not None), 1.5 * (p.left is not None), 3 * bool(p.dropout_p), 2 * bool(p.softcap),
        2 * p.alibi, 0.5 * p.sinks, 3 * bool(p.bias_shape), 3 * bool(p.mask_shape), 0.5 * p.key_range,
        1.5 * p.deterministic, 1.5 * bool(p.page_size), 3 * bool(p.cache_dtype), 3 * p.latent, 3 * p.batch_invariant,
    ]  # fmt: skip


def _traits(p: Problem) -> set[str]:
    """What a backend must have been measured with, on any call, to have an estimate for this one."""
    return {p.call, f"{p.dtype.itemsize} bytes", *(_FEATURES_WITH_OWN_CODE & features_of(p).keys())}


def work_us(p: Problem) -> float:
    """A roofline for the forward pass, on a fast GPU. Only its shape matters."""
    _, keys = _typical_lengths(p)
    if p.right is not None and p.left is None:
        keys *= 1 - min(p.seq_q / p.seq_k, 1) / 2
    width = p.dim + p.dim_v
    flops, elements = 2 * p.tokens_q * p.heads * keys * width, (p.tokens_q * p.heads + p.tokens_k * p.kv_heads) * width
    return 5 + flops / 650e6 + 2 * elements / 3e6


def _covariance(distances: np.ndarray) -> np.ndarray:
    """A constant, a smooth trend, and a little that is each call's own, so that a measured call keeps its times."""
    return 10 + (1 + distances / 6) * np.exp(-distances / 6) + 0.003 * np.exp(-2 * distances)


class _Fit(NamedTuple):
    """For each column: the mean logs of its device and host times, and what each measured call adds to them."""

    means: np.ndarray  # (columns, 2)
    points: np.ndarray  # those with any weight
    weights: np.ndarray  # (columns, 2, points)


class Estimator:
    def __init__(self, table: RouteTable, reach: float) -> None:
        problems = [problem_of(point.call) for point in table.points]
        self._reach, self._coordinates = (
            reach,
            np.array([coordinates(largest_in_bucket(problem)) for problem in problems]),
        )
        self._columns = sorted(
            {(name, pass_) for point in table.points for name, own in point.times.items() for pass_ in own}
        )
        self.backends = {name for name, _ in self._columns}
        self._measured_with: list[set[str]] = [set() for _ in self._columns]
        self._logs = np.full((len(self._columns), len(problems), 2), np.nan)
        for at, (point, problem) in enumerate(zip(table.points, problems, strict=True)):
            traits = _traits(problem)
            for column, (name, pass_) in enumerate(self._columns):
                if times := point.times.get(name, {}).get(pass_):
                    self._logs[column, at] = math.log(times[0] / work_us(problem)), math.log(times[1])
                    self._measured_with[column] |= traits
        self._fits: dict[int, _Fit] = {}

    def estimate(self, problem: Problem) -> dict[tuple[str, Pass], Estimate] | None:
        """By (backend, pass), for all measured with the call's features, eligible or not. None if no call is near."""
        squares = np.square(self._coordinates - coordinates(largest_in_bucket(problem))).sum(1)
        nearest = int(squares.argmin())
        if squares[nearest] > self._reach:
            return None
        if nearest not in self._fits:
            self._fits[nearest] = self._fit_round(nearest)
        means, points, weights = self._fits[nearest]
        device, host = np.exp(means + weights @ _covariance(np.sqrt(squares[points]))).T
        estimates, traits = map(Estimate, (device * work_us(problem)).tolist(), host.tolist()), _traits(problem)
        columns = zip(self._columns, estimates, self._measured_with, strict=True)
        return {column: estimate for column, estimate, measured_with in columns if traits <= measured_with}

    def _fit_round(self, centre: int) -> _Fit:
        by_distance = np.square(self._coordinates - self._coordinates[centre]).sum(1).argsort(kind="stable")
        neighbours = [by_distance[~np.isnan(logs[by_distance, 0])][:_NEIGHBOURS] for logs in self._logs]
        points = np.unique(np.concatenate(neighbours))
        places = self._coordinates[points]
        lengths = np.square(places).sum(1)
        distances = np.sqrt(np.maximum(lengths[:, None] + lengths - 2 * np.einsum("ic,jc->ij", places, places), 0))
        covariance = _covariance(distances) + _NOISE * np.eye(len(points))
        fit = _Fit(np.zeros((len(neighbours), 2)), points, np.zeros((len(neighbours), 2, len(points))))
        for column, own in enumerate(neighbours):
            logs, at = self._logs[column, own], np.searchsorted(points, own)
            fit.means[column] = logs.mean(0)
            fit.weights[column][:, at] = np.linalg.solve(covariance[np.ix_(at, at)], logs - fit.means[column]).T
        return fit
