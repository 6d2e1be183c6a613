"""Launching a kernel, on a GPU or in the interpreter."""

import functools
from collections.abc import Hashable
from typing import Any

import torch
import triton
import triton.language as tl

from torch import Tensor

from attnhub.plugin import Problem

from .tiles import Tile

INTERPRETED: bool = triton.knobs.runtime.interpret

constant = functools.lru_cache(maxsize=None, typed=True)(tl.constexpr)  # reused objects speed up Triton's cache lookup


_MAX_VARIANTS = 4096
_compiled: dict[tuple[Any, Hashable], Any] = {}


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    *arguments: Any,
    tile: Tile | None = None,
    variant: Hashable = None,
    **options: Any,
) -> None:
    """`variant`, if given, must determine the device and all that the kernel is specialised on. Launches of a variant
    seen before skip Triton's inspection of the arguments, which takes longer than the launch itself."""
    if variant is not None and (compiled := _compiled.get((kernel.fn, variant))):
        compiled[(*grid, 1, 1)](*arguments)
        return
    options["enable_fp_fusion"] = True  # Triton 3.10 turns it off unless asked
    if tile:
        options["num_warps"], options["num_stages"] = tile.warps, tile.stages
        if tile.registers:
            options["maxnreg"] = tile.registers
    if INTERPRETED:
        from .interpreter import repaired

        with repaired():
            kernel[grid](*arguments, **options)
        return
    compiled = kernel[grid](*arguments, **options)
    if variant is not None:
        if len(_compiled) >= _MAX_VARIANTS:
            _compiled.clear()
        _compiled[kernel.fn, variant] = compiled


def variant_of(problem: Problem, *tensors: Tensor | None, also: Hashable = None) -> Hashable:
    """A `variant` for kernels whose arguments all follow from these, and from new contiguous tensors."""
    if torch.version.hip:  # there Triton also specialises on the size of each storage
        return None
    return problem, also, *[x if x is None else (x.get_device(), x.stride(), x.data_ptr() % 16) for x in tensors]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)  # triton.cdiv costs microseconds on the host


def padded(size: int) -> int:
    """The width of a tile that holds `size` columns: a power of two, and no less than a matrix instruction takes."""
    return max(16, 1 << (size - 1).bit_length())
