"""Launching a kernel, on a GPU or in the interpreter."""

import functools
from typing import Any

import triton
import triton.language as tl

INTERPRETED: bool = triton.knobs.runtime.interpret

constant = functools.lru_cache(maxsize=None, typed=True)(tl.constexpr)  # reused objects speed up Triton's cache lookup


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, warps: int = 4, stages: int = 1) -> None:
    # Triton 3.10 turns fused multiply-add off unless asked.
    options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
    if INTERPRETED:
        from .interpreter import repaired

        with repaired():
            kernel[grid](*arguments, **options)
    else:
        kernel[grid](*arguments, **options)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)  # triton.cdiv costs microseconds on the host


def padded(size: int) -> int:
    """The width of a tile that holds `size` columns: a power of two, and no less than a matrix instruction takes."""
    return max(16, 1 << (size - 1).bit_length())
