"""Launching a kernel, on a GPU or in the interpreter."""

import contextlib
import functools
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import Tile

INTERPRETED: bool = triton.knobs.runtime.interpret

# Reused objects speed up Triton's cache lookup.
constant = functools.lru_cache(maxsize=4096, typed=True)(tl.constexpr)

_compiled: dict[tuple[Any, Hashable], Any] = {}


class Journal(NamedTuple):
    allocations: list[tuple[Tensor, bool]]
    launches: list[tuple[Any, tuple[int, ...], tuple[Any, ...]]]


class _ThreadState(threading.local):
    journal: Journal | None = None


_state = _ThreadState()


@contextlib.contextmanager
def journaling() -> Iterator[Journal]:
    """Note this thread's allocations and launches, for replay.py."""
    _state.journal = Journal([], [])
    try:
        yield _state.journal
    finally:
        _state.journal = None


def allocate(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None, zeroed: bool = False) -> Tensor:
    x = (like.new_zeros if zeroed else like.new_empty)(shape, dtype=dtype)
    if _state.journal:
        _state.journal.allocations.append((x, zeroed))
    return x


def launch(
    kernel: Any, grid: tuple[int, ...], *arguments: Any, tile: Tile | None = None, variant: Hashable = None,
    **options: Any,
) -> None:  # fmt: skip
    """`variant`, if given, must determine the device and all that the kernel is specialised on. Launches of a variant
    seen before skip Triton's inspection of the arguments, which is slow for TMA descriptors."""
    grid = (*grid, 1, 1)[:3]
    if variant is not None and (compiled := _compiled.get((kernel.fn, variant))):
        compiled[grid](*arguments)
    else:
        compiled = _build_and_launch(kernel, grid, arguments, tile, options)
        if variant is not None:
            _compiled[kernel.fn, variant] = compiled
    if _state.journal:
        _state.journal.launches.append((compiled, grid, arguments))


def _build_and_launch(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], tile: Tile | None, options: dict[str, Any]
) -> Any:
    options["enable_fp_fusion"] = True  # Triton 3.10 turns it off unless asked
    if tile:
        options["num_warps"], options["num_stages"] = tile.warps, tile.stages
        if tile.registers:
            options["maxnreg"] = tile.registers
    if not INTERPRETED:
        return kernel[grid](*arguments, **options)
    from .interpreter import repaired

    with repaired():
        return kernel[grid](*arguments, **options)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)  # triton.cdiv costs microseconds on the host


def padded(size: int) -> int:
    """The width of a tile that holds `size` columns: a power of two, and no less than a matrix instruction takes."""
    return max(16, 1 << (size - 1).bit_length())
