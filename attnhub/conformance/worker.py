"""One backend's share of `attnhub verify`, in a process of its own. It reports each case as a line of JSON."""

import json
import sys
import time
from dataclasses import replace

import torch

from attnhub.call.errors import UnsupportedError, summarize
from attnhub.conformance.case import Case
from attnhub.conformance.suite import INT8_CASES, cases_for
from attnhub.conformance.verdict import Mismatch, check_case, has_float64
from attnhub.registry.probing import installed
from attnhub.registry.specs import registry
from attnhub.registry.targets import target_of
from attnhub.routing.choice import exactly

MARKER = "attnhub-verify:"  # kernels may print too

# Most telling first, since a backend that compiles slowly may not get through them all.
QUICK_CASES = (
    "gqa", "plain", "packed-causal", "append", "sliding-window", "float16", "more-queries", "everything",
    "cache-everything", "dim-128", "deterministic", "packed-uneven", "softcap", "causal-alibi", "sinks", "dropout",
    "mask", "shared-bias", "lse-gradient", "pages-of-256", "decode-nan", "float32", "dim-256", "value-dim",
    "low-scores", "sliced", "large-group", "key-range", "decode-window-nan",
)  # fmt: skip


def outcome_of(case: Case, backend: str, device: torch.device) -> tuple[str, str]:
    if case.dtype == torch.float64 and not has_float64(device):
        return "refused", ""
    try:
        check_case(case, exactly(backend), device)
    except Mismatch as mismatch:
        return "wrong", str(mismatch)
    except UnsupportedError as refusal:
        if refusal.__cause__ is not None:
            return "failed", summarize(refusal.__cause__)
        if case.grad:
            return outcome_of(replace(case, grad=False), backend, device)
        return outcome_of(replace(case, return_lse=False), backend, device) if case.return_lse else ("refused", "")
    except Exception as error:
        return "failed", summarize(error)
    return "passed", ""


def main(backend: str, device: str, seconds: str) -> None:
    """With `seconds` 0 every case runs. Otherwise the quick ones do, until the time is up."""
    found = installed(backend, target_of(torch.device(device)))  # here, because an import can crash too
    _report("start-up", "unavailable" if found.reason else "available", found.reason or found.version or "")
    cases, began, budget = cases_for(registry().specs[backend]), time.monotonic(), float(seconds)
    quick = [name for name in (*INT8_CASES, *QUICK_CASES) if name in cases]
    for name in () if found.reason else quick if budget else cases:
        if budget and time.monotonic() - began > budget:
            _report(name, "not reached")
        else:
            _report(name, "started")
            _report(name, *outcome_of(cases[name], backend, torch.device(device)))
    _report("shut-down", "finished")


def _report(case: str, outcome: str, detail: str = "") -> None:
    print(f"\n{MARKER}{json.dumps([case, outcome, detail])}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
