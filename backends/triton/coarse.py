"""Rows whose LSE is too large to hold the log of their sum, as when a bias of `finfo.min` covers all their keys.

Weights rebuilt from such an LSE would each be 1, and the gradients up to Sk times too large.
"""

import triton
import triton.language as tl

from ..support.additive import COARSE_LSE
from .access import Rows, Span, load_tile
from .band import Reach, hide_keys
from .scores import Features, Head, modify
from .softmax import LOWEST

_COARSE_LSE = tl.constexpr(COARSE_LSE)


@triton.jit
def split_lse(
    lse: tl.tensor, q: tl.tensor, K: Rows, keys: Span, kv_head: tl.tensor, F: Features, head: Head, reach: Reach,
    q0: tl.tensor, BK: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A coarse row's largest score and the base-2 log of its sum, which takes a pass over the keys. Otherwise (lse, 0).

    It is for calls with a bias, whose scores are in the natural unit.
    """
    is_coarse, log_sum = (tl.abs(lse) > _COARSE_LSE) & (tl.abs(lse) < float("inf")), tl.zeros_like(lse)
    if tl.max(is_coarse.to(tl.int32)) != 0:
        rows, columns = tl.arange(0, q.shape[0])[:, None], tl.arange(0, BK)[None, :]
        top, total = tl.full(lse.shape, LOWEST, tl.float32), tl.zeros_like(lse)
        if F.sinks is not None:
            top = tl.maximum(top, tl.load(F.sinks + head.index))
            total = tl.exp(tl.load(F.sinks + head.index) - top)
        for k0 in tl.range(reach.start // BK * BK, reach.end, BK, num_stages=1):
            k = load_tile(K, keys, kv_head, k0, BK, q.shape[1])
            scores, _ = modify(tl.dot(q, k.T, input_precision=F.precision), F, head, q0, k0, rows, columns)
            scores = hide_keys(scores, F, reach, k0, float("-inf"))
            # Not softmax_step, whose `top * factor` would round away the very bits that this pass is for.
            new_top = tl.maximum(top, tl.max(scores, 1))
            top, total = new_top, total * tl.exp(top - new_top) + tl.sum(tl.exp(scores - new_top[:, None]), 1)
        lse, log_sum = tl.where(is_coarse, top, lse), tl.where(is_coarse, tl.log2(tl.maximum(total, 1.0)), 0.0)
    return lse, log_sum
