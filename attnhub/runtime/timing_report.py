"""What `record()` prints and saves when its block ends."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from attnhub.call.problem import Problem, largest_in_bucket
from attnhub.registry.vocabulary import features_of
from attnhub.routing import stored
from attnhub.routing.conversion import workload_of
from attnhub.routing.decision import Decision, what_would_be_faster

_BYTES_A_CALL = 100
_THINNED_ABOVE_BYTES = 32 * 2**20


class _Call(NamedTuple):
    problem: Problem
    forward: str
    backward: str | None


def _call_of(decision: Decision) -> _Call:
    return _Call(decision.problem, decision.forward, decision.backward)


def _ms_between(start: torch.cuda.Event, end: torch.cuda.Event) -> float:
    end.synchronize()
    return start.elapsed_time(end)


class Timings:
    """On a GPU, events bracket each pass and are read only at the end, so that timing never waits."""

    def __init__(self) -> None:
        self._readings: defaultdict[tuple[_Call, str], list[Callable[[], float]]] = defaultdict(list)

    @contextlib.contextmanager
    def measuring(self, decision: Decision, device: torch.device, pass_: str) -> Iterator[None]:
        readings = self._readings[_call_of(decision), pass_]
        if device.type != "cuda":
            began = time.perf_counter()
            yield
            ms = (time.perf_counter() - began) * 1000
            readings.append(lambda: ms)
        elif torch.cuda.is_current_stream_capturing():  # nothing runs yet
            yield
        else:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record(torch.cuda.current_stream(device))
            yield
            end.record(torch.cuda.current_stream(device))
            readings.append(partial(_ms_between, start, end))

    def report(self, decisions: list[Decision]) -> str:
        totals = {key: sum(read() for read in readings) for key, readings in self._readings.items() if readings}
        counts, examples = Counter(map(_call_of, decisions)), {_call_of(decision): decision for decision in decisions}
        lines = [f"attnhub: {len(decisions)} calls, {sum(totals.values()):.3f} ms"]
        for call in sorted(
            counts, key=lambda call: -totals.get((call, "forward"), 0) - totals.get((call, "backward"), 0)
        ):
            lines.append(", ".join([f"{counts[call]} x {call.problem}", *features_of(call.problem)]))
            for pass_, name in ("forward", call.forward), ("backward", call.backward):
                if name:
                    spent = f"{totals[call, pass_]:.3f} ms" if (call, pass_) in totals else "not timed"
                    lines.append(f"  {pass_}: {name}, {spent}")
            lines += [f"  in the way of a faster backend: {advice}" for advice in what_would_be_faster(examples[call])]
        return "\n".join(lines)


def save_calls(decisions: list[Decision], path: Path) -> None:
    seen = dict.fromkeys(decision.problem for decision in decisions)
    problems = [p for p in seen if not p.is_empty and p.dim and p.dim_v]
    # A packed call lists every length.
    size = sum(_BYTES_A_CALL + (p.batch * len(f"{p.seq_q},") if p.call == "packed" else 0) for p in problems)
    if size > _THINNED_ABOVE_BYTES:  # the tuner would measure only these
        problems = list({largest_in_bucket(p): p for p in problems}.values())
    stored.save(stored.SavedCalls(calls=list(dict.fromkeys(map(workload_of, problems)))), path)
