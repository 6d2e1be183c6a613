"""Launching a kernel, on a GPU or in the interpreter.

A launch's variant is a cheap key that is equal for two launches only if Triton would run the same binary for both.
The first launch of a variant goes through Triton, and later ones go straight to its binary.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnhub.plugin import Problem

from . import direct_launch
from .building import building
from .tiles import Tile

INTERPRETED: bool = triton.knobs.runtime.interpret
_IS_DIRECT = direct_launch.DIRECT_LAUNCH_SUPPORTED and not INTERPRETED

# Reused objects speed up Triton's cache lookup.
constant = functools.lru_cache(maxsize=4096, typed=True)(tl.constexpr)

# `new_tuple(Rows, fields)` takes half the time of `Rows(*fields)`.
new_tuple = tuple.__new__


class Pointer:
    """In place of a tensor, on a GPU: a part of an allocation, which is much cheaper than a view.

    Address 0 serves for a tensor that a launch will not touch, where None would need another build of the kernel.
    """

    __slots__ = "_address", "dtype"

    def __init__(self, dtype: torch.dtype, address: int = 0) -> None:
        self.dtype, self._address = dtype, address

    def data_ptr(self) -> int:
        return self._address


class Launch(NamedTuple):
    """One that was listed, and not made."""

    kernel: Any
    arguments: tuple[Any, ...]
    tile: Tile | None
    options: dict[str, int]  # Triton's

    @property
    def key(self) -> Hashable:
        """Equal for the launches that share a binary."""
        return direct_launch.build_key(self.kernel, self.arguments), self.tile, *self.options.values()

    def build(self) -> Any:
        """Returns the compiled kernel, which Triton's disk cache now holds."""
        with building(self.kernel):
            return self.kernel.warmup(*self.arguments, grid=(1,), **self.options)


_listed: ContextVar[list[Launch] | None] = ContextVar("listed", default=None)


@contextlib.contextmanager
def listing() -> Iterator[list[Launch]]:
    """Yields a list that receives the block's launches, of which none is built or run.

    A launcher from before the block may be used only with meta tensors, for whose device it has no binary.
    """
    launches: list[Launch] = []
    token = _listed.set(launches)
    try:
        yield launches
    finally:
        _listed.reset(token)


class Launcher:
    """Launches kernels and keeps their binaries, by variant."""

    def __init__(self) -> None:
        self._binaries: dict[Hashable, direct_launch.Binary] = {}

    def launch(
        self, kernel: Any, grid: tuple[int, int, int], arguments: tuple[Any, ...], device: int, variant: Hashable,
        tile: Tile | None = None, warps: int = 4, overlaps: bool = False,
    ) -> None:  # fmt: skip
        """`variant` must cover what Triton specialises on, except for what is the same in all of this launcher's
        launches of the kernel. tests/backends/test_variants.py checks that for every caller.

        A launch that `overlaps` may start before the kernel ahead of it has ended, and waits for that by itself.
        """
        key = kernel.fn, device, tile, variant
        if binary := self._binaries.get(key):
            return binary(grid, arguments, device)
        options = _options(tile, warps) | ({"launch_pdl": True} if overlaps else {})
        if (listed := _listed.get()) is not None:
            listed.append(Launch(kernel, arguments, tile, options))
        elif compiled := _launch_through_triton(kernel, grid, arguments, options):
            self._binaries[key] = direct_launch.binary_of(compiled) if _IS_DIRECT else _indirect(kernel, options)


def launcher_for(problem: Problem, fixed: Hashable = None) -> Launcher:
    """The launcher that serves all problems that differ from this one only in their sizes and scale.

    `fixed` is whatever else the caller's variants leave out.
    """
    if _listed.get() is not None:
        return Launcher()  # a shared one would run the binaries that it has
    kind = problem._replace(
        batch=0, seq_q=0, seq_k=0, tokens_q=0, tokens_k=0, scale=0.0, equal_lengths=False,
        bias_shape=problem.bias_shape and (), mask_shape=problem.mask_shape and (),
    )  # fmt: skip
    return _shared_launcher((kind, fixed))


@functools.lru_cache(maxsize=1024)
def _shared_launcher(kind: Hashable) -> Launcher:
    return Launcher()


def _launch_through_triton(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], options: dict[str, int]
) -> Any:
    """Returns the compiled kernel, or None in the interpreter."""
    if not INTERPRETED:
        with building(kernel):
            return kernel[grid](*arguments, **options)
    from .interpreter import repaired

    with repaired():
        kernel[grid](*arguments, **options)
    return None


def _indirect(kernel: Any, options: dict[str, int]) -> direct_launch.Binary:
    """For where every launch must go through Triton."""
    return lambda grid, arguments, device: kernel[grid](*arguments, **options)


def _options(tile: Tile | None, warps: int) -> dict[str, int]:
    options = {"num_warps": warps, "enable_fp_fusion": True}  # Triton 3.10 turns fusion off unless asked
    if tile:
        options["num_warps"], options["num_stages"] = tile.warps, tile.stages
        if (tile.registers or tile.waves) and not INTERPRETED:  # each vendor's compiler refuses the other's option
            is_amd = triton.runtime.driver.active.get_current_target().backend == "hip"
            name, value = ("waves_per_eu", tile.waves) if is_amd else ("maxnreg", tile.registers)
            options |= {name: value} if value else {}
    return options


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)  # triton.cdiv costs microseconds on the host


def padded(size: int) -> int:
    """The width of a tile that holds `size` columns: a power of two, and no less than a matrix instruction takes."""
    return max(16, 1 << (size - 1).bit_length())
