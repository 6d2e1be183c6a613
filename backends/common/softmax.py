"""The online softmax, and its weights again from a saved LSE."""

import triton
import triton.language as tl

from .scores import LOG2E, Features

# The running maximum starts finite, so that a row without keys never computes inf - inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _power_of_two(unit: tl.tensor) -> tl.tensor:
    """The largest that is at most `unit * LOG2E`."""
    return (tl.cast(unit * LOG2E, tl.float32).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def lowest_score(unit: tl.tensor) -> tl.tensor:
    """Where the running maximum starts: as low as it can, while its product with the exponent's factor is finite."""
    return tl.where(unit * LOG2E < 2, LOWEST, LOWEST / 2 / _power_of_two(unit))


@triton.jit
def exponent_factor(top: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """For each row, the factor with which exp((score - top) * unit) is exp2(score * factor - top * factor).

    The rounding of a huge `top * factor` would overflow the exponential. Scores that large have no bits left below 1,
    so that only ties and clear winners mean anything: those rows take a power of two, which is exact.
    """
    return tl.where(tl.abs(top) * (unit * LOG2E) < 2.0**24, unit * LOG2E, _power_of_two(unit))


@triton.jit
def softmax_step(scores: tl.tensor, top: tl.tensor, total: tl.tensor, unit: tl.tensor) -> tuple[tl.tensor, ...]:
    """Fold a tile into the running maximum and sum. Returns its weights, and the decay of the earlier ones."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    factor = exponent_factor(new_top, unit)
    weights = tl.exp2(tl.fma(scores, factor[:, None], -(new_top * factor)[:, None]))
    decay = tl.exp2((top - new_top) * factor)
    return weights, decay, new_top, total * decay + tl.sum(weights, 1)


@triton.jit
def softmax_end(top: tl.tensor, total: tl.tensor, unit: tl.tensor, sink: tl.tensor) -> tuple[tl.tensor, ...]:
    """The factor that normalises each row, and its LSE."""
    peak, share = tl.where(total == 0, LOWEST, top * unit), 1.0
    if sink is not None:
        share = tl.where(peak >= sink, 1.0, tl.exp(peak - sink))
        total = total * share + tl.where(peak >= sink, tl.exp(sink - peak), 1.0)
        peak = tl.maximum(peak, sink)
    return share / tl.where(total == 0, 1.0, total), peak + tl.log(total)


@triton.jit
def exponent_offset(lse: tl.tensor) -> tl.tensor:
    """The LSE as `weights_from` takes it, in base 2. An empty row's becomes +inf, which makes all its weights 0."""
    return tl.where(lse == float("-inf"), float("inf"), lse * LOG2E)


@triton.jit
def weights_from(F: Features, scores: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return tl.exp2(scores * (F.unit * LOG2E) - offset)
