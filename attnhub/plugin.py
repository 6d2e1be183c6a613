"""The interface of a backend. The built-in ones and those of other packages use the same one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from attnhub.call.inputs import CacheTensors, Tensors
from attnhub.call.problem import Problem

__all__ = ["Backend", "CacheTensors", "Forward", "Found", "Gradients", "Problem", "Tensors"]


class Forward(NamedTuple):
    """What a forward pass gives. Another backend's backward pass may receive it."""

    out: Tensor  # shaped as q, but for Dv; 0 in rows that see no key
    lse: Tensor | None  # (B, H, Sq) or (H, tokens), natural log, -inf without a key; needed if `problem.needs_lse`
    rng_state: tuple[Tensor, ...] = ()  # whatever the same backend needs to draw its dropout mask again


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None  # needed if `problem.bias_grad`
    sinks: Tensor | None = None  # needed if `problem.sinks_grad`

    @property
    def score_mod(self) -> tuple[Tensor | None, ...]:
        """Needed if `problem.score_mod_grad`: one for each of `score_mod.tensors`, or None where it needs none."""
        return ()

    def with_score_mod(self, gradients: tuple[Tensor | None, ...]) -> "Gradients":
        extended = _WithScoreMod(*self)
        extended.score_mod = gradients
        return extended


class _WithScoreMod(Gradients):
    score_mod: tuple[Tensor | None, ...] = ()  # no field, so that backends still unpack five gradients


class Found(NamedTuple):
    """What a probe learnt about the installed build."""

    version: str | None = None
    limits: Sequence[Mapping[str, Any]] = ()  # what this build lacks, written as the `limits` of a capability file


class Backend:
    """Raw kernels behind attnhub's meanings. attnhub owns the checks, autograd and the torch ops.

    A method is called only with problems that the backend's capability file admits, never with an empty one, and
    with the tensors' device current. Any exception from importing the module or from `probe` becomes the reason why
    the backend is unavailable.
    """

    def probe(self, device: torch.device) -> Found:
        """Check that the backend works on `device`, without drawing random numbers or waiting for the GPU."""
        return Found()

    def prepare(self, problem: Problem) -> "Backend":
        """Returns what runs calls like this one: by default, this backend.

        Override it to do once whatever does not depend on exact sizes. The result's methods get problems that differ
        from this one only in batch, lengths, tokens and the shapes of bias and mask, and tensors with any strides.
        """
        return self

    def builds(
        self, problem: Problem, tensors: Tensors, pass_: Literal["forward", "backward"]
    ) -> Sequence[Callable[[], object]]:
        """Returns functions that compile what this pass will launch: by default, none.

        Before the first training call of a kind, those of both passes run on a thread each. Their errors are ignored,
        so a pass must still compile whatever it lacks.
        """
        return ()

    def forward(self, problem: Problem, tensors: Tensors) -> Forward:
        raise NotImplementedError

    def backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        """`saved.out`, `saved.lse` and `d_lse` are contiguous. `d_out` may have any strides."""
        raise NotImplementedError

    def cache(self, problem: Problem, tensors: CacheTensors) -> Forward:
        """Append the new tokens, if any, and attend to the cache."""
        raise NotImplementedError
