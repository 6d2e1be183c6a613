"""The online softmax, and its weights again from a saved LSE."""

import triton
import triton.language as tl

from .scores import LOG2E

# The running maximum starts finite, so that a row without keys never computes inf - inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def softmax_step(scores, top, total, unit):
    """Fold a tile into the running maximum and sum. Returns its weights, and the decay of the earlier ones."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    # Subtract first: fused into one multiply-add, the rounding of a huge maximum would overflow the exponential.
    weights = tl.exp2((scores - new_top[:, None]) * (unit * LOG2E))
    decay = tl.exp2((top - new_top) * (unit * LOG2E))
    return weights, decay, new_top, total * decay + tl.sum(weights, 1)


@triton.jit
def softmax_end(top, total, unit, sink):
    """The factor that normalises each row, and its LSE."""
    peak, share = tl.where(total == 0, LOWEST, top * unit), 1.0
    if sink is not None:
        share = tl.where(peak >= sink, 1.0, tl.exp(peak - sink))
        total = total * share + tl.where(peak >= sink, tl.exp(sink - peak), 1.0)
        peak = tl.maximum(peak, sink)
    return share / tl.where(total == 0, 1.0, total), peak + tl.log(total)


@triton.jit
def exponent_offset(F, lse):
    """The LSE as `weights_from` takes it. An empty row's becomes +inf, which makes all its weights 0."""
    lse = tl.where(lse == float("-inf"), float("inf"), lse)
    if F.bias is None:
        lse *= LOG2E
    return lse


@triton.jit
def weights_from(F, scores, offset):
    if F.bias is None:
        weights = tl.exp2(scores * (F.unit * LOG2E) - offset)
    else:  # a bias near the lowest float32 would overflow in base 2
        weights = tl.exp2((scores - offset) * LOG2E)
    return weights
