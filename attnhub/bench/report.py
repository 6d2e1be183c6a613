"""Measurements as text, and `attnhub.benchmark`."""

from typing import Any, get_args

from torch import Tensor

from attnhub.api.explain import checked_call
from attnhub.bench.compare import Measurement, Mode, available_backends, compare, measuring_on
from attnhub.registry.schema import Data
from attnhub.registry.targets import target_of
from attnhub.registry.workloads import Call
from attnhub.routing.choice import parse

HEADINGS = ("backend", "pass", "ms", "speed", "peak MiB", "error", "")


class Benchmark(Data):
    """What `attnhub.benchmark` returns."""

    call: str
    gpu: str
    measurements: list[Measurement]

    def __str__(self) -> str:
        rows = [HEADINGS, *table_rows(self.measurements)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if len(rows) == 1:  # an empty table would not say why. `auto` only repeats one of these reasons
            skipped = [m for m in self.measurements if m.backend != "auto"]
            lines = ["Nothing was timed:", *dict.fromkeys(f"  {m.skipped}" for m in skipped)]
        return "\n".join([f"{self.call} on {self.gpu}", *lines])

    __repr__ = __str__


def benchmark(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Benchmark:
    """Time this very call on every eligible backend and on `auto`: forward, and forward plus backward.

    The keywords are those of any of the three calls; `backend` narrows the field. The result prints as a table.
    """
    problem, tensors, _ = checked_call(q, k, v, keywords)
    if q.is_meta:
        raise ValueError("q is a meta tensor, but benchmark() runs the call: pass real tensors, or use explain()")
    text = keywords.get("backend") or "auto"
    names = [name for name in available_backends(q.device) if any(name in entry.names for entry in parse(text))]
    # The checked tensors are in the usual layout and in autocast's dtype, with their strides as they were.
    call = Call(
        tensors[0], tensors[1], tensors[2], {name: value for name, value in keywords.items() if name != "layout"}
    )
    modes: tuple[Mode, ...] = ("forward",) if problem.call == "cache" else get_args(Mode)
    with measuring_on(q.device):
        found = [each for mode in modes for each in compare(call, dict.fromkeys([text, *names]), mode, rounds=5)]
    return Benchmark(call=str(problem), gpu=str(target_of(q.device).gpu), measurements=found)


def table_rows(measurements: list[Measurement]) -> list[tuple[str, ...]]:
    """The timed contenders of each pass, fastest first."""
    timed = sorted((m for m in measurements if m.ms is not None), key=lambda m: (m.mode, m.ms))
    return [_row(measurement) for measurement in timed]


def _row(m: Measurement) -> tuple[str, ...]:
    speed = f"{m.gbps:.4g} GB/s" if m.tflops is None else f"{m.tflops:.3g} TFLOP/s"
    peak, error = "-" if m.peak_mib is None else f"{m.peak_mib:.0f}", "-" if m.error is None else f"{m.error:.1e}"
    return m.backend, m.mode, f"{m.ms:.4g}", speed, peak, error, m.route or ""
