"""Building one kernel for a GPU that this process never opens, and reading off what it needs."""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from attnhub.call.errors import summarize
from attnhub.tuning.jobs import Job, launches_of, precision_of


class Built(NamedTuple):
    shared: int = 0  # bytes
    tensor_memory: int = 0  # columns, on Blackwell
    spill: int = 0  # bytes a thread
    is_new: bool = False  # it was not in Triton's disk cache
    error: str | None = None  # if there is no binary


class StubDriver:
    """All that Triton asks of a driver in order to compile. A real one would take GPU memory in every process."""

    def __init__(self, architecture: str) -> None:
        if architecture.startswith("sm_"):
            self.target = GPUTarget("cuda", int(architecture[3:]), 32)
        else:
            self.target = GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> GPUTarget:
        return self.target  # only a cache key

    def get_current_stream(self, device: object) -> int:
        return 0


def aim_at(architecture: str) -> None:
    triton.runtime.driver.set_active(StubDriver(architecture))


def build(job: Job, at: int) -> Built:
    """The job's launch of that index, counted over both passes."""
    try:
        with precision_of(job), counting_builds() as new:
            forward, backward = launches_of(job)
            kernel = (forward + backward)[at].build()
    except Exception as error:  # a compiler's error leaves the process fit for the next job
        return Built(error=summarize(error))
    tensor_memory = getattr(kernel.metadata, "tmem_size", None) or 0
    return Built(kernel.metadata.shared, tensor_memory, spill_of(kernel), bool(new))


@contextlib.contextmanager
def counting_builds() -> Iterator[list[str]]:
    """Yields a list that receives the name of each kernel that Triton does not find in its disk cache."""
    names: list[str] = []

    def listen(*, src: Any, cache_hit: bool, **_: Any) -> None:
        if not cache_hit:
            names.append(src.name)

    before, triton.knobs.compilation.listener = triton.knobs.compilation.listener, listen
    try:
        yield names
    finally:
        triton.knobs.compilation.listener = before


def spill_of(kernel: Any) -> int:
    """0 where the tools do not say, which only lets a slow candidate be timed."""
    report = kernel.asm.get("amdgcn", "")
    if "cubin" in kernel.asm:
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(OSError, RuntimeError):
            (file := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file]
            report = subprocess.run(command, capture_output=True, text=True).stdout
    found = re.search(r"(?:STACK:|\.private_segment_fixed_size:\s+)(\d+)", report)
    return int(found[1]) if found else 0
