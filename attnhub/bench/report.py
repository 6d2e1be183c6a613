"""Measurements as text."""

from attnhub.bench.compare import Measurement
from attnhub.registry.schema import Data

HEADINGS = ("backend", "pass", "ms", "speed", "peak MiB", "error", "")


class Benchmark(Data):
    """What `attnhub.benchmark` returns."""

    call: str
    gpu: str
    measurements: list[Measurement]

    def __str__(self) -> str:
        rows = [HEADINGS, *table_rows(self.measurements)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            [f"{self.call} on {self.gpu}", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
        )

    __repr__ = __str__


def table_rows(measurements: list[Measurement]) -> list[tuple[str, ...]]:
    """The timed contenders of each pass, fastest first."""
    timed = sorted((m for m in measurements if m.ms is not None), key=lambda m: (m.mode, m.ms))
    return [
        (
            m.backend, m.mode, f"{m.ms:.4g}", f"{m.gbps:.4g} GB/s" if m.tflops is None else f"{m.tflops:.3g} TFLOP/s",
            "-" if m.peak_mib is None else f"{m.peak_mib:.0f}", "-" if m.error is None else f"{m.error:.1e}", m.route or "",
        )
        for m in timed
    ]  # fmt: skip
