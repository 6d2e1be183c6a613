"""When an LSE is too large to hold the log of its row's sum, as with huge scores or a bias of `finfo.min`.

Weights rebuilt from such an LSE do not sum to 1, and the gradients can be off by any factor. So a backward pass sums
those rows again, and keeps the LSE in two parts: the row's largest score, and the rest.
"""

import functools

import torch
from torch import Tensor

from attnhub.plugin import Problem


def large_lse_bound(problem: Problem) -> float | None:
    """Where the LSE's rounding starts to show in the gradients.

    None if a softcap keeps the scores below that, or if the call lacks some of the keys that its rows sum over.
    """
    bound = _bound(problem.dtype)
    may_grow = problem.bias_shape is not None or problem.score_mod is not None  # after the softcap
    is_capped = problem.softcap is not None and problem.softcap <= bound and not may_grow
    return None if is_capped or problem.partial_keys else bound


@functools.cache
def _bound(dtype: torch.dtype) -> float:
    return max(2**22 * torch.finfo(dtype).eps, 2.0**10)


def large_rows(lse: Tensor, bound: float) -> Tensor:
    return (lse.abs() > bound) & lse.isfinite()
