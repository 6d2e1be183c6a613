"""`attnhub warm`."""

import contextlib
import time
from pathlib import Path
from typing import Annotated

import torch
from typer import Exit, Option

from attnhub.api.explain import function_for
from attnhub.bench.compare import measuring_on
from attnhub.bench.tuner import distinct
from attnhub.call.errors import UnsupportedError, summarize
from attnhub.cli.output import JobsOption, progress_bar, say, unwinding_on_sigterm, user_path
from attnhub.registry.probing import installed
from attnhub.registry.targets import Target, resolve
from attnhub.registry.workloads import Workload
from attnhub.routing import stored
from attnhub.routing.backend_scope import choice_in_force
from attnhub.routing.conversion import problem_of
from attnhub.tuning.workers import default_jobs

_BUILD_SECONDS = 600


def warm(
    calls: Annotated[Path, Option(help="Calls saved by record(save=...).")],
    backward: Annotated[bool, Option(help="Build for training too.")] = True,
    backend: Annotated[str | None, Option(help="A backend selection. The default is ATTNHUB_BACKEND.")] = None,
    jobs: JobsOption = None,
) -> None:
    """Build the kernels that these calls need, so that no later process has to. Exits with 1 if a call failed."""
    began, target, choice = time.monotonic(), resolve(None), choice_in_force(backend)
    workloads = stored.load(user_path(calls), stored.SavedCalls).calls
    steps = [(each, grad) for each in workloads for grad in sorted({False, backward and not each.cache})]
    has_triton = any(not installed(name, target).reason for name in ("triton-cuda", "triton-rocm"))
    with unwinding_on_sigterm():
        if has_triton:
            failures, summary = _build_and_run(steps, target, choice, jobs or default_jobs())
        else:
            failures, summary = _run_all(steps, set(), target, choice), "Our Triton kernels do not run here"
    warmed = sum(workload not in failures for workload in workloads)
    print(f"{summary}. Warmed {warmed} of {len(workloads)} calls in {time.monotonic() - began:.1f} s")
    if failures:
        raise Exit(1)


def _build_and_run(
    steps: list[tuple[Workload, bool]], target: Target, choice: str, jobs: int
) -> tuple[set[Workload], str]:
    import triton

    from attnhub.tuning import compiling, warming

    tasks, ahead = warming.tasks_for(steps, target, choice), 0
    if tasks and jobs > 1 and not target.interprets:
        say(f"Looking up or building {len(tasks)} kernels in {min(jobs, len(tasks))} processes")
        builds = warming.build_all(tasks, target.gpu.architecture, jobs, _BUILD_SECONDS, say)
        with contextlib.closing(builds), progress_bar() as bar:
            ahead = sum(built.is_new for built in bar.track(builds, total=len(tasks), description="building"))
    with compiling.counting_builds() as rest:
        failures = _run_all(steps, {task.job.call for task in tasks}, target, choice)
    return failures, f"Built {ahead} kernels in parallel and {len(rest)} in turn, in {triton.knobs.cache.dir}"


def _run_all(steps: list[tuple[Workload, bool]], needed: set[object], target: Target, choice: str) -> set[Workload]:
    """A real run builds what no list of launches shows: guards, Triton's launchers, and other projects' kernels.

    Returns the calls that failed.
    """
    assert target.device is not None
    needed, failures = needed | set(distinct([workload for workload, _ in steps])), set()
    with progress_bar() as bar, measuring_on(target.device):
        for workload, grad in bar.track([step for step in steps if step[0] in needed], description="running"):
            try:
                _run(workload, grad, target.device, choice)
            except (UnsupportedError, torch.OutOfMemoryError, ValueError) as error:
                say(f"{problem_of(workload)}: skipped{' with gradients' * grad}: {summarize(error)}")
                failures.add(workload)
    return failures


def _run(workload: Workload, grad: bool, device: torch.device, choice: str) -> None:
    q, k, v, keywords = workload.make(device)
    leaves = [
        x.requires_grad_() for x in (q, k, v, keywords.get("bias"), keywords.get("sinks")) if grad and x is not None
    ]
    function, keywords = function_for(keywords), keywords | {"backend": choice}
    out = function(q, k, v, **keywords)
    if leaves:
        torch.autograd.grad(out, leaves, torch.ones_like(out))
    if workload.cache:  # saved calls do not say whether they append, or run in a graph
        tokens = min(q.shape[1], workload.cache)
        new = q.new_zeros(len(q), tokens, *k.shape[2:]), q.new_zeros(len(q), tokens, *v.shape[2:])
        lengths = (keywords["cache_lengths"] - tokens).clamp(min=0)
        with contextlib.suppress(UnsupportedError):
            function(q, k, v, **keywords | {"cache_lengths": lengths, "k_new": new[0], "v_new": new[1]})
        if q.is_cuda:
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                function(q, k, v, **keywords)
