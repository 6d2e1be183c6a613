"""Watching a backend's worker process, so that a crash or a hang is a finding too."""

import json
import os
import queue
import subprocess
import sys
import threading
from collections import Counter, deque
from typing import IO

import torch

from attnhub.conformance.worker import MARKER
from attnhub.registry.schema import Data


class Finding(Data):
    case: str
    kind: str  # wrong, failed, crashed, hung or unchecked
    detail: str


class Verdict(Data):
    backend: str
    counts: dict[str, int]
    findings: list[Finding]


def verify_backend(backend: str, device: torch.device, seconds: float, patience: float) -> Verdict:
    """`seconds` is as the worker takes it. A worker that is silent for `patience` seconds has hung."""
    command = [sys.executable, "-m", "attnhub.conformance.worker", backend, str(device), str(seconds)]
    environment = {"OMP_NUM_THREADS": "1"} | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(sys.path)}
    counts: Counter[str] = Counter()
    findings, case, noise = [], "start-up", deque[str](maxlen=3)
    lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace", env=environment
    ) as worker:
        threading.Thread(target=_forward_lines, args=(worker.stdout, lines), daemon=True).start()
        try:
            while (line := lines.get(timeout=patience)) is not None:
                if not line.startswith(MARKER):
                    noise.extend(filter(None, [line.strip()]))
                    continue
                case, outcome, detail = json.loads(line.removeprefix(MARKER))
                counts[outcome] += 1
                if outcome in ("wrong", "failed"):
                    findings.append(Finding(case=case, kind=outcome, detail=detail))
            if status := worker.wait(patience):
                findings.append(Finding(case=case, kind="crashed", detail=" ".join([f"exit status {status}.", *noise])))
        except (queue.Empty, subprocess.TimeoutExpired):
            findings.append(Finding(case=case, kind="hung", detail=f"no progress for {patience:g} s"))
        finally:
            worker.kill()
    if not findings and not counts["passed"]:
        findings.append(Finding(case="all", kind="unchecked", detail="it refused every case"))
    del counts["started"]
    return Verdict(backend=backend, counts=counts, findings=findings)


def _forward_lines(stream: IO[str], lines: queue.SimpleQueue[str | None]) -> None:
    for line in stream:
        lines.put(line)
    lines.put(None)
