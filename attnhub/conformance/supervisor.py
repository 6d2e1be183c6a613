"""Watching a backend's worker process, so that a crash or a hang is a finding too."""

import contextlib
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

_START_UP_SECONDS = 120.0  # importing torch from a network drive is slow, and no sign of a hang


class Finding(Data):
    case: str
    kind: str  # wrong, failed, crashed, hung or unchecked
    detail: str


class Verdict(Data):
    backend: str
    version: str | None
    unavailable: str | None  # why
    counts: dict[str, int]
    findings: list[Finding]


def verify_backend(backend: str, device: torch.device, seconds: float, patience: float) -> Verdict:
    """`seconds` is as the worker takes it. A worker that reports nothing for `patience` seconds has hung."""
    command = [sys.executable, "-P", "-m", "attnhub.conformance.worker", backend, str(device), str(seconds)]
    environment = {"OMP_NUM_THREADS": "1"} | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(sys.path)}
    counts: Counter[str] = Counter()
    details: dict[str, str] = {}
    findings, case, noise, allowed = [], "start-up", deque[str](maxlen=3), max(patience, _START_UP_SECONDS)
    worker = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace", env=environment
    )
    reports: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    threading.Thread(target=_forward_reports, args=(worker.stdout, reports, noise), daemon=True).start()
    try:
        with contextlib.suppress(queue.Empty, subprocess.TimeoutExpired):
            while (report := reports.get(timeout=allowed)) is not None:
                (case, outcome, detail), allowed = json.loads(report), patience
                counts[outcome] += 1
                details[outcome] = detail
                if outcome in ("wrong", "failed"):
                    findings.append(Finding(case=case, kind=outcome, detail=detail))
            worker.wait(patience)
        status = worker.poll()
    finally:
        worker.kill()
        worker.wait()
    if status is None:
        findings.append(Finding(case=case, kind="hung", detail=f"no progress for {allowed:g} s"))
    elif status or not counts["finished"]:  # a library may call exit(0) in mid-case
        findings.append(Finding(case=case, kind="crashed", detail=" ".join([f"exit status {status}.", *noise.copy()])))
    if not findings and not counts["passed"] and not counts["unavailable"]:
        findings.append(Finding(case="all", kind="unchecked", detail="it refused every case"))
    del counts["started"], counts["finished"], counts["available"], counts["unavailable"]
    version, unavailable = details.get("available") or None, details.get("unavailable")
    return Verdict(backend=backend, version=version, unavailable=unavailable, counts=counts, findings=findings)


def _forward_reports(stream: IO[str], reports: queue.SimpleQueue[str | None], noise: deque[str]) -> None:
    # This thread closes the stream. A compiler that the worker started may hold it open, and would block any other.
    with stream:
        for line in stream:
            if line.startswith(MARKER):
                reports.put(line.removeprefix(MARKER))
            elif line.strip():
                noise.append(line.strip()[:300])
    reports.put(None)
