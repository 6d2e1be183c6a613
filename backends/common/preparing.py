"""The base of our Triton backends, which do all their work through `prepare`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnhub.plugin import Backend, CacheTensors, Forward, Gradients, Problem, Tensors
from attnhub.registry.vocabulary import Pass

from .direct_launch import build_launcher
from .launch import INTERPRETED, Launch, listing
from .overlap import tracing_in_turn


class PreparingBackend(Backend):
    """Called directly, it prepares for that one call."""

    def prepare(self, problem: Problem) -> Backend:
        raise NotImplementedError

    def forward(self, problem: Problem, tensors: Tensors) -> Forward:
        return self.prepare(problem).forward(problem, tensors)

    def backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        return self.prepare(problem).backward(problem, tensors, saved, d_out, d_lse)

    def cache(self, problem: Problem, tensors: CacheTensors) -> Forward:
        return self.prepare(problem).cache(problem, tensors)

    def builds(self, problem: Problem, tensors: Tensors, pass_: Pass) -> Sequence[Callable[[], object]]:
        if INTERPRETED:
            return ()
        launches = {each.key: each for each in self.launches(problem, tensors)[pass_ == "backward"]}
        return [functools.partial(_build, each) for each in sorted(launches.values(), key=_is_small)]

    def launches(self, problem: Problem, tensors: Any) -> tuple[list[Launch], list[Launch]]:
        """Those of the forward pass or the cache call, and those of the backward pass, with a contiguous `d_out`.

        The passes run on meta tensors, and launch nothing.
        """
        tensors = tensors._make(_on_meta(x) if isinstance(x, Tensor) else x for x in tensors)
        with torch.no_grad(), listing() as launches:
            passes = self.prepare(problem)
            saved = (passes.cache if problem.call == "cache" else passes.forward)(problem, tensors)
            count = len(launches)
            if problem.grad:
                passes.backward(problem, tensors, saved, saved.out, saved.lse if problem.lse_grad else None)
        return launches[:count], launches[count:]


def _is_small(launch: Launch) -> bool:
    """Such a kernel is traced last in its pass, while the others compile."""
    return not (launch.tile or launch.kernel.is_gluon())


def _build(launch: Launch) -> None:
    with tracing_in_turn(launch.kernel):
        compiled = launch.build()
    build_launcher(compiled)


def _on_meta(x: Tensor) -> Tensor:
    """With the strides and the alignment of `x`, on which Triton specialises."""
    storage = torch.empty(x.untyped_storage().nbytes() // x.itemsize, dtype=x.dtype, device="meta")
    return storage.as_strided(x.shape, x.stride(), x.storage_offset())
