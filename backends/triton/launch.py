"""Launching a kernel, on a GPU or in the interpreter."""

import functools
from typing import Any

import triton
import triton.language as tl

from .tiles import Tile

INTERPRETED: bool = triton.knobs.runtime.interpret

constant = functools.lru_cache(maxsize=None, typed=True)(tl.constexpr)  # reused objects speed up Triton's cache lookup


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, tile: Tile | None = None, **options: Any) -> None:
    options["enable_fp_fusion"] = True  # Triton 3.10 turns it off unless asked
    if tile:
        options["num_warps"], options["num_stages"] = tile.warps, tile.stages
        if tile.registers:
            options["maxnreg"] = tile.registers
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
