"""An online softmax that updates its row maximum lazily.

A row's weights are relative to one of its earlier scores, its reference, and may pass 1. The row sums are needed
anyway, and show when a weight has grown too large. Only then is the maximum found, the block redone and the output
rescaled. That leaves out over a third of the instructions between the products.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.softmax import exponent_factor

LARGEST_SUM = gl.constexpr(1024.0)  # of one thread's weights in a block, so that each fits in float16


class Reference(NamedTuple):
    """For each row, weight = exp2(score * factor - offset), which is 1 at the score `row_max`."""

    row_max: Any
    factor: Any
    offset: Any


@gluon.jit
def reference_at(row_max: gl.tensor, softmax_scale: gl.tensor) -> Reference:
    factor = exponent_factor(row_max, softmax_scale)
    return Reference(row_max, factor, row_max * factor)


@gluon.jit
def weights_of(scores: gl.tensor, reference: Reference) -> gl.tensor:
    return gl.exp2(scores * reference.factor[:, None] - reference.offset[:, None])


@gluon.jit
def raise_reference(
    reference: Reference, scores: gl.tensor, sums: gl.tensor, softmax_scale: gl.tensor
) -> tuple[gl.tensor, ...]:
    """The new reference, and the factor for earlier weights. Other rows keep theirs, so rows stay independent."""
    has_grown = gl.convert_layout(gl.max(sums, axis=1), reference.row_max.type.layout) > LARGEST_SUM
    raised = reference_at(gl.where(has_grown, gl.max(scores, axis=1), reference.row_max), softmax_scale)
    return raised, gl.exp2((reference.row_max - raised.row_max) * raised.factor)


@gluon.jit
def partial_sums(weights: gl.tensor) -> gl.tensor:
    """Row sums as [64, 4]: the four threads that share a row add up only once, at the end of the tile."""
    return gl.sum(gl.sum(weights.reshape([64, weights.shape[1] // 8, 4, 2]), axis=3), axis=1)


@gluon.jit
def scale_rows(x: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return x * gl.convert_layout(factor[:, None], x.type.layout, assert_trivial=True)
