"""A score function's generated code, alone in a kernel."""

import torch
import triton
import triton.language as tl

from attnhub.backends.common.launch import Launcher
from attnhub.backends.functions.codegen import score_function, values_of


@triton.jit
def apply_kernel(Scores, New, Slopes, values, FUNCTION: tl.constexpr, SIZE: tl.constexpr):
    i, j, zero = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :], tl.program_id(0)
    new, slope = FUNCTION(tl.load(Scores + i * SIZE + j), zero, zero, i, j, values)
    tl.store(New + i * SIZE + j, new)
    tl.store(Slopes + i * SIZE + j, slope)


def apply_in_triton(function, scores):
    """The new values of a square of float32 scores, and their derivatives."""
    results = torch.empty_like(scores), torch.empty_like(scores)
    arguments = scores, *results, values_of(function), score_function(function.text), len(scores)
    Launcher().launch(apply_kernel, (1, 1, 1), arguments, scores.get_device(), None)
    return results
