"""Timing several functions against each other.

A GPU slows down as it warms to its power limit, so contenders take turns in short bursts and each keeps its median.
"""

import random
import statistics
import time
from collections.abc import Callable
from typing import TypeVar

import torch

from attnhub.call.torch_internals import idle_gpu

_Key = TypeVar("_Key")
Step = Callable[[], object]

_BURST_MS = 8.0
_GRAPH_CALLS = 10
_SLOW_US = 12_000
_CYCLES_PER_US = 2000


def race(steps: dict[_Key, Step], device: torch.device, rounds: int) -> dict[_Key, float]:
    """Milliseconds a call, host time included wherever the host cannot keep ahead. Each step must have run once."""
    rough = {key: _burst(step, device, 1) for key, step in steps.items()}
    calls = {key: max(1, min(100, round(_BURST_MS / ms))) for key, ms in rough.items()}
    # A contender that is far behind needs only one sample.
    turns = {key: 1 if ms > max(1, 3 * min(rough.values())) else rounds for key, ms in rough.items()}
    samples: dict[_Key, list[float]] = {key: [] for key in steps}
    for turn in range(rounds):
        for key in _in_turn(steps, turn):
            if turn < turns[key]:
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

    def replay(_owner: Step = step) -> None:  # a graph holds only the addresses of the tensors that the step owns
        graph.replay()

    return replay, _GRAPH_CALLS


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
    latest = {key: _apart(step, calls=1, host_us=0) for key, step in steps.items()}
    samples: dict[_Key, list[tuple[float, float]]] = {key: [] for key in steps}
    for turn in range(rounds if steps else 0):
        # A contender that is slow, or far behind, needs only one sample.
        limit = min(_SLOW_US, max(200, 1.7 * min(device_us for device_us, _ in latest.values())))
        for key in _in_turn(steps, turn):
            device_us, host_us = latest[key]
            if turn == 0 or device_us < limit:
                latest[key] = _apart(steps[key], max(1, min(5, round(1000 / device_us))), host_us)
                samples[key].append(latest[key])
    return {
        key: (statistics.median(time for time, _ in found), min(time for _, time in found))
        for key, found in samples.items()
    }


def _in_turn(steps: dict[_Key, Step], turn: int) -> list[_Key]:
    """Shuffled, since a contender inherits the heat and the cold caches that the one before it leaves."""
    return random.Random(turn).sample(list(steps), len(steps))


def _apart(step: Step, calls: int, host_us: float) -> tuple[float, float]:
    """The calls queue up while the GPU idles, so that neither side waits for the other."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    idle_gpu(round(_CYCLES_PER_US * min(300 + 1.5 * calls * host_us, 3000)))
    start.record()
    host = min(_host_seconds(step) for _ in range(calls))  # the first call after a wait finds the CPU's caches cold
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000 / calls, host * 1e6


def _host_seconds(step: Step) -> float:
    began = time.perf_counter()
    step()
    return time.perf_counter() - began
