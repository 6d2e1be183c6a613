"""Values that exact attention takes in its stride, and that break a kernel which rounds to 8 bits."""

from typing import Literal

import torch
from torch import Tensor

Name = Literal[
    "zero-blocks", "zero-channels", "all-zeros", "huge-values", "largest-values", "tiny-values", "huge-queries",
    "huge-keys", "huge-scores", "hidden-huge-scores", "key-offset",
]  # fmt: skip


def apply(name: Name, q: Tensor, k: Tensor, v: Tensor) -> None:
    """Changes Gaussian (B, S, H, D) operands in place. They have one length, and one key/value head."""
    largest = torch.finfo(q.dtype).max
    huge = min(largest / 8, 1e30)
    match name:
        case "zero-blocks":  # the later keys cancel, so that the first are still 0 once centred
            q[:, :128] = k[:, :128] = v[:, :128] = 0
            k[:, 129::2] = -k[:, 128::2]
        case "zero-channels":
            q[..., ::5] = k[..., ::3] = v[..., ::2] = 0
        case "all-zeros":
            q[:] = k[:] = v[:] = 0
        case "huge-values":  # of one sign, so that their sums are larger still
            v.abs_().mul_(huge)
        case "largest-values":
            v.fill_(largest if q.dtype == torch.float16 else largest / 2)
        case "tiny-values":
            v.div_(huge)
        case "huge-queries":
            q.mul_(huge), k.div_(huge)
        case "huge-keys":
            q.div_(huge), k.mul_(huge)
        case "huge-scores":  # each query has one clear best key: rounding would decide a near tie
            q.copy_(k.mul_(min(huge, 1e12)))
        case "hidden-huge-scores":  # under a causal mask, each query's best key is the next, and then its own
            q.copy_(k.mul_(1e6) + 2 * k.roll(-1, 1))
        case "key-offset":
            k.add_(60 * k[:, :1].sign())
            k[..., 0] = min(huge, 1e6)  # any more, and even float64 would lose the scores
