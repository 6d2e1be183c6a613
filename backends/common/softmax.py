"""The online softmax, and its weights again from a saved LSE."""

import triton
import triton.language as tl

from .features import Features
from .scores import LOG2E

# The running maximum starts finite, so that a row without keys never computes inf - inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _power_of_two(softmax_scale: tl.tensor) -> tl.tensor:
    """The largest that is at most `softmax_scale * LOG2E`."""
    return (tl.cast(softmax_scale * LOG2E, tl.float32).to(tl.int32, bitcast=True) & 0x7F800000).to(
        tl.float32, bitcast=True
    )


@triton.jit
def lowest_score(softmax_scale: tl.tensor) -> tl.tensor:
    """Where the running maximum starts: as low as it can, while its product with the exponent's factor is finite."""
    return tl.where(softmax_scale * LOG2E < 2, LOWEST, LOWEST / 2 / _power_of_two(softmax_scale))


@triton.jit
def exponent_factor(row_max: tl.tensor, softmax_scale: tl.tensor) -> tl.tensor:
    """For each row, the factor with which a weight is exp2(score * factor - row_max * factor).

    The rounding of a huge `row_max * factor` would overflow the exponential. Scores that large have no bits left below
    1, so that only ties and clear winners mean anything: those rows take a power of two, which is exact.
    """
    factor = softmax_scale * LOG2E
    return tl.where(tl.abs(row_max) * factor < 2.0**24, factor, _power_of_two(softmax_scale))


@triton.jit
def softmax_step(
    scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, softmax_scale: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Fold a tile into the running maximum and sum. Returns its weights, and the factor for earlier ones."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    factor = exponent_factor(new_max, softmax_scale)
    weights = tl.exp2(tl.fma(scores, factor[:, None], -(new_max * factor)[:, None]))
    rescale = tl.exp2((row_max - new_max) * factor)
    return weights, rescale, new_max, row_sum * rescale + tl.sum(weights, 1)


@triton.jit
def softmax_totals(
    row_max: tl.tensor, row_sum: tl.tensor, softmax_scale: tl.tensor, sink: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The factor that normalises each row, its largest score, and its sum relative to that."""
    peak, share = tl.where(row_sum == 0, LOWEST, row_max * softmax_scale), 1.0
    if sink is not None:
        share = tl.where(peak >= sink, 1.0, tl.exp(peak - sink))
        row_sum = row_sum * share + tl.where(peak >= sink, tl.exp(sink - peak), 1.0)
        peak = tl.maximum(peak, sink)
    return share / tl.where(row_sum == 0, 1.0, row_sum), peak, row_sum


@triton.jit
def softmax_end(
    row_max: tl.tensor, row_sum: tl.tensor, softmax_scale: tl.tensor, sink: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The factor that normalises each row, and its LSE."""
    factor, peak, total = softmax_totals(row_max, row_sum, softmax_scale, sink)
    return factor, peak + tl.log(total)


@triton.jit
def exponent_offset(lse: tl.tensor) -> tl.tensor:
    """The LSE as `weights_from` takes it, in base 2. An empty row's becomes +inf, which makes all its weights 0."""
    return tl.where(lse == float("-inf"), float("inf"), lse * LOG2E)


@triton.jit
def weights_from(F: Features, scores: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return tl.exp2(scores * (F.softmax_scale * LOG2E) - offset)
