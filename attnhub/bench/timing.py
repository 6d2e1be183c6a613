"""Timing several functions against each other.

A GPU slows down as it warms to its power limit, so contenders take turns in short bursts and each keeps its median.
"""

import statistics
import time
from collections.abc import Callable
from typing import TypeVar

import torch

from attnhub._internals import idle_gpu

_Key = TypeVar("_Key")
Step = Callable[[], object]

_BURST_MS = 12.0
_GRAPH_CALLS = 10
_IDLE_CYCLES = 4_000_000  # about 2 ms


def race(steps: dict[_Key, Step], device: torch.device, rounds: int) -> dict[_Key, float]:
    """Milliseconds a call, host time included wherever the host cannot keep ahead. Each step must have run once."""
    calls = {key: max(1, min(100, round(_BURST_MS / _burst(step, device, 1)))) for key, step in steps.items()}
    samples: dict[_Key, list[float]] = {key: [] for key in steps}
    keys = list(steps)
    for turn in range(rounds):
        for key in keys[turn % len(keys) :] + keys[: turn % len(keys)] if keys else ():
            if calls[key] > 1 or turn < 3:  # a slow contender needs few samples
                samples[key].append(_burst(steps[key], device, calls[key]))
    return {key: statistics.median(times) for key, times in samples.items()}


def _burst(step: Step, device: torch.device, calls: int) -> float:
    if device.type != "cuda":
        synchronize = getattr(torch.get_device_module(device), "synchronize", lambda: None)
        began = time.perf_counter()
        for _ in range(calls):
            step()
        synchronize()
        return (time.perf_counter() - began) * 1000 / calls
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    time.sleep(_BURST_MS / 1000)
    step()  # so that the timed calls queue up behind a busy GPU, as they do in a model
    start.record()
    for _ in range(calls):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls


def graphed(step: Step, device: torch.device) -> tuple[Step, int]:
    """A step that replays several calls from a CUDA graph, as a decoding loop would, and their number."""
    if device.type != "cuda":
        return step, 1
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_GRAPH_CALLS):
            step()
    return graph.replay, _GRAPH_CALLS


def peak_bytes(step: Step, device: torch.device) -> int | None:
    """The most memory that one call holds beyond its inputs. Only a GPU's allocator tells."""
    if device.type != "cuda":
        return None
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    step()
    return torch.cuda.max_memory_allocated(device) - before


def device_and_host(steps: dict[_Key, Step], device: torch.device, rounds: int) -> dict[_Key, tuple[float, float]]:
    """Microseconds a call, on the device and on the host, apart. On a CPU they are one and the same."""
    if device.type != "cuda":
        return {key: (1000 * ms, 1000 * ms) for key, ms in race(steps, device, rounds).items()}
    samples: dict[_Key, list[tuple[float, float]]] = {key: [] for key in steps}
    for turn in range(rounds + 1):
        for key, step in steps.items():
            earlier = samples[key][-1] if turn else (_BURST_MS * 1000, 0.0)
            if turn < 2 or earlier[0] < _BURST_MS * 1000:  # a slow contender needs few samples
                samples[key].append(_apart(step, max(1, min(5, round(2000 / earlier[0])))))
    return {
        key: (statistics.median(time for time, _ in found[1:]), min(time for _, time in found[1:]))
        for key, found in samples.items()
    }


def _apart(step: Step, calls: int) -> tuple[float, float]:
    """The calls queue up while the GPU idles, so that neither side waits for the other."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    idle_gpu(_IDLE_CYCLES)
    start.record()
    began = time.perf_counter()
    for _ in range(calls):
        step()
    host = time.perf_counter() - began
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000 / calls, host * 1e6 / calls
