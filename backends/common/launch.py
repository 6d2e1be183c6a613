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

from . import direct_launch
from .tiles import Tile

INTERPRETED: bool = triton.knobs.runtime.interpret

# Reused objects speed up Triton's cache lookup.
constant = functools.lru_cache(maxsize=4096, typed=True)(tl.constexpr)

_launchers: dict[Hashable, direct_launch.Launcher] = {}


class NullPointer:
    """In place of a tensor that a launch will not touch. None would need another build of the kernel."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def data_ptr(self) -> int:
        return 0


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
    x = (like.new_zeros if zeroed else like.new_empty)(size=shape, dtype=dtype)  # by keyword, it parses faster
    if _state.journal:
        _state.journal.allocations.append((x, zeroed))
    return x


def launch(
    kernel: Any, grid: tuple[int, ...], *arguments: Any, tile: Tile | None = None, warps: int = 4,
    variant: Hashable = None,
) -> None:  # fmt: skip
    """`variant` must determine all that the kernel is specialised on. A kernel that takes descriptors needs one."""
    grid = (*grid, 1, 1)[:3]
    if INTERPRETED:
        variant = None
    elif variant is None and direct_launch.IS_UNDERSTOOD:
        variant = direct_launch.variant_of(kernel.fn, arguments)
    key = variant is not None and (kernel.fn, device := direct_launch.current_device(), tile, warps, variant)
    if launcher := _launchers.get(key):
        launcher(grid, arguments, device)
    elif compiled := _build_and_launch(kernel, grid, arguments, tile, warps):
        launcher = direct_launch.launcher_of(compiled)
        if key:
            _launchers[key] = launcher
    if _state.journal:
        _state.journal.launches.append((launcher, grid, arguments))


def _build_and_launch(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], tile: Tile | None, warps: int
) -> Any:
    options = {"num_warps": warps, "enable_fp_fusion": True}  # Triton 3.10 turns fusion off unless asked
    if tile:
        options["num_warps"], options["num_stages"] = tile.warps, tile.stages
        if tile.registers:
            options["maxnreg"] = tile.registers
    if not INTERPRETED:
        return kernel[grid](*arguments, **options)
    from .interpreter import repaired

    with repaired():
        kernel[grid](*arguments, **options)
    return None


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)  # triton.cdiv costs microseconds on the host


def padded(size: int) -> int:
    """The width of a tile that holds `size` columns: a power of two, and no less than a matrix instruction takes."""
    return max(16, 1 << (size - 1).bit_length())
