"""What the forward and backward kernels know of a call. An unused feature is None, and costs nothing."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnhub.plugin import Problem, Tensors

from ..common.scores import tanh
from .products import distances


class Features(NamedTuple):
    offsets_q: Any
    offsets_k: Any
    longest_q: Any
    longest_k: Any
    group: Any
    unit: Any  # a score of 1 in the kernel is this much in the softmax
    left: Any
    right: Any
    key_start: Any
    key_end: Any
    cap_input: Any  # scale / softcap
    slopes: Any
    slopes_stride: Any


# Kernels take the fields one by one, because Triton always specialises on the integers and pointers inside a tuple.
UNSPECIALISED = [*Features._fields, "batches", "heads", "blocks", "mixed_tiles"]


def features_of(problem: Problem, tensors: Tensors) -> Features:
    softcap, slopes = problem.softcap, tensors.alibi_slopes
    return Features(
        tensors.cu_seqlens_q, tensors.cu_seqlens_k, problem.seq_q, problem.seq_k, problem.heads // problem.kv_heads,
        softcap or problem.scale, problem.left, problem.right, tensors.key_start, tensors.key_end,
        None if softcap is None else problem.scale / softcap,
        slopes, problem.heads if slopes is not None and slopes.ndim == 2 else 0,
    )  # fmt: skip


def unused(features: Features) -> tuple[bool, ...]:
    return tuple([value is None for value in features])


@gluon.jit
def slope_of(F: Features, batch: gl.tensor, head: gl.tensor) -> gl.tensor:
    slope = 0.0
    if F.slopes is not None:
        slope = gl.load(F.slopes + batch * F.slopes_stride + head)
    return slope


@gluon.jit
def capped(dots: gl.tensor, F: Features) -> gl.tensor:
    if F.cap_input is not None:
        dots = tanh(dots * F.cap_input, True)
    return dots


class Peaks(NamedTuple):
    """See triton/large_lse.py. `pointer` is None if no row can have one."""

    pointer: Any
    exist: Any


@gluon.jit
def any_peaks(HasPeaks: gl.tensor) -> gl.tensor:
    return gl.to_tensor(False) if HasPeaks is None else gl.load(HasPeaks) != 0


@gluon.jit
def below_peaks(dots: gl.tensor, peaks: gl.tensor, F: Features, slope: gl.tensor, corner: gl.tensor) -> gl.tensor:
    """A peak includes ALiBi, so that is applied here as it was when the peak was found, and not again."""
    if F.slopes is not None:
        dots -= slope / F.unit * distances(dots, corner)
    return dots - peaks
