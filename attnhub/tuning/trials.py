"""What runs in the one process that has the GPU: checking a candidate against the oracle, and timing it."""

import functools
from dataclasses import replace

import torch

from attnhub.backends.common.tuned import Kind
from attnhub.bench import timing
from attnhub.bench.tuner import Trial
from attnhub.conformance.case import Case
from attnhub.conformance.verdict import check_case
from attnhub.registry.probing import installed
from attnhub.registry.targets import target_of
from attnhub.registry.workloads import Workload
from attnhub.routing.choice import exactly
from attnhub.runtime import plan_cache
from attnhub.tuning.jobs import Job, precision_of


def open_device(name: str, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if reason := installed(name, target_of(device)).reason:
        raise RuntimeError(reason)


def race(name: str, device: torch.device, jobs: list[Job], rounds: int) -> list[float]:
    """Microseconds on the GPU for the last pass of each job. All have one call. Raises if any is wrong."""
    trial, steps = _trial(jobs[0].call, jobs[0].grad, device), {}
    with torch.no_grad():
        for at, job in enumerate(jobs):
            _take_tiles(name, device, job)
            steps[at] = trial.checked_steps(name)["backward" if job.grad else "forward"]
        times = timing.device_and_host(steps, device, rounds)
    return [times[at][0] for at in steps]


def check(name: str, device: torch.device, job: Job) -> None:
    """Raises if any result is wrong."""
    _take_tiles(name, device, job)
    if isinstance(job.call, Case):
        check_case(replace(job.call, grad=job.grad), exactly(name), device)
    else:
        with torch.no_grad(), precision_of(job):
            _trial(job.call, job.grad, device).checked_steps(name, is_tf32=job.tf32)


def cases_of(kind: Kind, num_sms: int) -> list[Case]:
    """Calls of a kind that differ in all that it leaves open: dtypes, lengths, groups, splits, packing and pages.

    The second one loads the most, so a tile that fits it fits any.
    """
    has = set(kind.features)
    dtype, other_dtype = (torch.float32,) * 2 if kind.bits == 32 else (torch.bfloat16, torch.float16)

    def window(left: int) -> tuple[int, int] | None:
        return (left, 0 if "causal" in has or kind.cache else 70) if "window" in has else None

    case = Case(
        queries=(333, 333), keys=(459, 459), heads=4, kv_heads=2, dim=kind.dim, dim_v=kind.dim_v, dtype=dtype,
        causal="causal" in has or kind.cache, window=window(150), dropout_p=0.1 * ("dropout" in has),
        softcap=5.0 if "softcap" in has else None, alibi="h" if "alibi" in has else None, sinks="sinks" in has,
        bias="hqk" if "bias" in has else None, mask="bqk" if "mask" in has else None, key_range="key_range" in has,
        return_lse="detached" if kind.cache else True,
    )  # fmt: skip
    split = replace(case, keys=(2304,), heads=2, kv_heads=1, dtype=other_dtype, window=window(2080), return_lse=False)
    if kind.cache:
        pages, odd_pages = (16, 24) if "paged" in has else (None, None)
        step = replace(case, call="cache", queries=(3,), keys=(200,), page_size=odd_pages, cache_starts=True)
        heads = num_sms // 2  # more programs than SMs, so that the longest sequence starts first
        batch = replace(step, queries=(1,) * 3, keys=(700, 0, 200), heads=heads, kv_heads=heads, page_size=pages)
        return [step, replace(split, call="cache", queries=(1,), heads=8, page_size=pages), batch]
    split = replace(split, queries=(1104,), bias_dtype=torch.float32 if case.bias else None)
    if has & {"bias", "mask", "key_range"}:
        return [case, split, replace(case, queries=(272,), keys=(400,), kv_heads=4, bias_dtype=split.bias_dtype)]
    return [case, split, replace(case, call="packed", queries=(0, 290, 7, 129), keys=None, kv_heads=4, tail=3)]


@functools.lru_cache(maxsize=1)
def _trial(call: Workload, grad: bool, device: torch.device) -> Trial:
    return Trial(call, device, grad)


def _take_tiles(name: str, device: torch.device, job: Job) -> None:
    vars(installed(name, target_of(device)).backend).update(vars(job.backend))
    plan_cache.clear()  # a plan keeps the tiles that it was prepared with
