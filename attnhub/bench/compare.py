"""Measuring one call on several contenders: backend selections, and the baselines."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Literal

import torch
from torch import Tensor

from attnhub.api.explain import checked_call, function_for
from attnhub.api.masks import block_mask
from attnhub.bench import timing, work
from attnhub.bench.accuracy import sample_truth
from attnhub.bench.baselines import BASELINES
from attnhub.bench.layers import graphed_walk, in_layers
from attnhub.bench.peers import Attend, Settings
from attnhub.call.errors import UnsupportedError, summarize
from attnhub.call.problem import Problem
from attnhub.registry.probing import installed
from attnhub.registry.schema import Data
from attnhub.registry.specs import fallback, registry
from attnhub.registry.targets import target_of
from attnhub.registry.workloads import Call
from attnhub.routing.choice import exactly
from attnhub.routing.decision import Decision
from attnhub.routing.history import REPEATS
from attnhub.runtime.recording import record

Mode = Literal["forward", "training"]
INVARIANT = "auto-invariant"  # `auto` with batch_invariant=True, to show what that costs


class Measurement(Data):
    backend: str
    mode: Mode  # training is forward plus backward
    route: str | None = None  # the backends that ran, where `backend` leaves a choice, or a peer's fastest setting
    ms: float | None = None
    tflops: float | None = None
    gbps: float | None = None
    peak_mib: float | None = None
    error: float | None = None
    skipped: str | None = None  # why there is no time


def available_backends(device: torch.device) -> list[str]:
    """Those worth timing: an interpreted kernel is not."""
    target = target_of(device)
    specs = [each for each in registry().specs.values() if not (each.interpretable and target.interprets)]
    return [each.name for each in specs if not installed(each.name, target).reason]


def worth_timing(names: list[str], device: torch.device) -> list[str]:
    """On a GPU the fallback always comes last, and takes minutes to show it."""
    return [name for name in names if device.type != "cuda" or name != fallback().name]


def compare(call: Call, contenders: Iterable[str], mode: Mode, rounds: int) -> list[Measurement]:
    """The call's mask may be a function, which each contender prepares before it is timed."""
    unprepared, leaves = _with_own_leaves(call, mode)
    call = _with_prepared_mask(unprepared)
    device, problem = call.q.device, checked_call(*call)[0]
    d_out = torch.randn((*call.q.shape[:-1], problem.dim_v), dtype=problem.dtype, device=device) if leaves else None
    truth = sample_truth(problem, call, d_out)
    flops = work.forward_flops(problem, call) * (work.TRAINING_FACTOR if leaves else 1)
    layers = in_layers(problem, unprepared)
    found: dict[tuple[str, str], Measurement] = {}  # by contender and setting
    steps: dict[tuple[str, str], timing.Step] = {}
    calls_per_step = 1
    for name in dict.fromkeys(contenders):
        leaves_a_choice = name not in BASELINES and name not in registry().specs
        try:
            made = [_settings_of(name, problem, each) for each in layers]
            for setting in made[0]:

                def step(attend: Attend = made[0][setting]) -> tuple[Tensor, tuple[Tensor, ...]]:
                    out = attend()
                    return out, torch.autograd.grad(out, leaves, d_out)[:3] if leaves else ()

                for _ in range(REPEATS - 1 if leaves_a_choice else 0):  # lets the route settle
                    step()
                with record() as decisions:
                    results = step()
                error = None if truth is None else truth.error(*results)
                del results
                peak = timing.peak_bytes(step, device)
                with record() as captured:
                    steps[name, setting], calls_per_step = (
                        graphed_walk([each[setting] for each in made], device) if problem.call == "cache" else (step, 1)
                    )
                route = _route_of((captured or decisions)[-1]) if leaves_a_choice else setting or None
                found[name, setting] = Measurement(
                    backend=name, mode=mode, route=route, error=error, peak_mib=peak and peak / 2**20
                )
        except Exception as failure:
            if isinstance(failure, torch.AcceleratorError):  # the GPU is lost to this process
                raise
            reason = (
                str(failure).splitlines()[-1].strip() if isinstance(failure, UnsupportedError) else summarize(failure)
            )
            found[name, ""] = Measurement(backend=name, mode=mode, skipped=reason)
    for key, total in timing.race(steps, device, rounds).items():
        ms = total / calls_per_step
        speed = (
            {"gbps": work.cache_bytes(problem, call) / ms / 1e6}
            if problem.call == "cache"
            else {"tflops": flops / ms / 1e9}
        )
        found[key] = found[key].model_copy(update={"ms": ms, **speed})
    return [
        min(settings, key=lambda each: each.ms or math.inf)
        for _, settings in itertools.groupby(found.values(), lambda each: each.backend)
    ]


@contextlib.contextmanager
def measuring_on(device: torch.device) -> Iterator[None]:
    """Makes the device current and gradients possible, and leaves the caller's random numbers as they were."""
    is_cuda = device.type == "cuda"
    with (
        torch.cuda.device(device) if is_cuda else contextlib.nullcontext(),
        torch.random.fork_rng([device] if is_cuda else []),
        torch.inference_mode(False),
        torch.enable_grad(),
        # A model hands over to autograd's thread once for all its layers. Here it would be once a call.
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


def _with_prepared_mask(call: Call) -> Call:
    q, k, _, keywords = call
    if not callable(keywords.get("mask")):
        return call
    mask = block_mask(keywords["mask"], (len(q), q.shape[2], q.shape[1], k.shape[1]), device=q.device)
    return call._replace(keywords=keywords | {"mask": mask})


def _settings_of(name: str, problem: Problem, call: Call) -> Settings:
    made = BASELINES[name](problem, call) if name in BASELINES else _through_hub(name, _with_prepared_mask(call))
    return made if isinstance(made, dict) else {"": made}


def _through_hub(name: str, call: Call) -> Attend:
    q, k, v, keywords = call
    if name == INVARIANT:
        name, keywords = "auto", keywords | {"batch_invariant": True}
    function = function_for(keywords)
    keywords = keywords | {"backend": exactly(name) if name in registry().specs else name}

    def attend() -> Tensor:
        result = function(q, k, v, **keywords)
        return result[0] if isinstance(result, tuple) else result

    return attend


def _route_of(decision: Decision) -> str:
    return " + ".join(dict.fromkeys(filter(None, (decision.forward, decision.backward))))


def _with_own_leaves(call: Call, mode: Mode) -> tuple[Call, list[Tensor]]:
    """The call cut loose from any graph, and the tensors to differentiate, q, k and v first."""
    leaves: list[Tensor] = []

    def own(name: str, x: object) -> object:
        if not isinstance(x, Tensor):
            return x
        x = x.clone() if x.is_inference() and mode == "training" else x
        is_leaf = mode == "training" and (name in "qkv" or (name in ("bias", "sinks") and x.requires_grad))
        if is_leaf:
            leaves.append(x.detach().requires_grad_())
        return leaves[-1] if is_leaf else x.detach() if x.requires_grad else x

    q, k, v = (own(name, x) for name, x in zip("qkv", call, strict=False))
    return Call(q, k, v, {name: own(name, x) for name, x in call.keywords.items()}), leaves  # type: ignore[arg-type]
