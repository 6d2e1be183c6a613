"""Launching a built kernel without Triton's Python, which takes longer than a short kernel.

This relies on what Triton specialises on, and on how it calls its launcher. tests/backends/test_launch.py checks both.

Triton specialises a pointer on its dtype and its alignment to 16, and an integer on its width, its divisibility by 16
and on whether it is 1. For a stride, which is never negative, `stride & 15` and `stride.bit_length()` tell all three.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from packaging.version import Version

# For AMD, Triton also specialises on the size of each storage.
DIRECT_LAUNCH_SUPPORTED = Version(triton.__version__).release < (3, 10) and not torch.version.hip

_RUNTIME = triton.knobs.runtime

Binary = Callable[[tuple[int, ...], Sequence[Any], Any], None]  # takes the grid, the arguments and the current device


def traits(values: Sequence[Any]) -> tuple[Any, ...]:
    """What Triton specialises these values on."""
    # One expression, since a call for each of sixty values would take as long as Triton does.
    return tuple([
        None if x is None
        else (x == 1, x & 15 == 0, x >> 31) if (kind := type(x)) is int
        else x.value if kind is tl.constexpr
        else kind if kind is float or kind is bool
        else traits(x) if isinstance(x, tuple)
        else (x.dtype, x.data_ptr() & 15 == 0)
        for x in values
    ])  # fmt: skip


def build_key(kernel: Any, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Equal for the launches of a kernel that share a binary on NVIDIA. Too slow for a call: it is to plan builds."""
    key: list[Any] = [kernel.fn]
    for parameter, x in zip(inspect.signature(kernel.fn).parameters.values(), arguments, strict=True):
        if parameter.annotation is tl.constexpr:
            key.append(repr(x))
        elif hasattr(x, "block_shape"):  # a TMA descriptor
            key.append(repr((x.base.dtype, x.block_shape, x.layout)))
        elif type(x) is int and parameter.name in getattr(kernel, "do_not_specialize", ()):
            key.append(x >> 31)
        else:
            key.append(repr(traits([x])))
    return tuple(key)


def is_jitted(x: object) -> bool:
    """Whether `x` is a Triton or Gluon function, or one that Triton runs as it compiles."""
    return isinstance(x, triton.runtime.jit.JITCallable)


def build_launcher(compiled: Any) -> None:
    """Triton 3.6 compiles a C launcher for each kernel. This puts it in the disk cache, and touches no GPU."""
    triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


def binary_of(compiled: Any) -> Binary:
    """A function that does `compiled[grid](*arguments)`. Any descriptors must be the kernel's first arguments."""

    def through_triton(grid: tuple[int, ...], arguments: Sequence[Any], device: Any) -> None:
        compiled[grid](*arguments)

    run = compiled.run
    if run.global_scratch_size or run.profile_scratch_size or getattr(run, "gsan_enabled", False):
        return through_triton

    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    driver, takes_a_list = triton.runtime.driver.active, hasattr(run, "arg_annotations")  # from Triton 3.7 on
    stream_of = driver.get_current_stream
    encode = driver.utils.fill_tma_descriptor_tiled if takes_a_list else driver.utils.fill_tma_descriptor
    formats = [
        (each["swizzle"], each["elem_size"], TMA_DTYPE_DEVICE_TO_HOST[each["elem_type"]], each["block_size"])
        for each in compiled.metadata.tensordesc_meta or ()
    ]
    launch_in_c = inspect.getclosurevars(run.launch).nonlocals["launcher"] if formats else run.launch
    fixed: tuple[Any, ...] = (compiled.function, run.launch_cooperative_grid, run.launch_pdl)
    if takes_a_list:
        fixed += (compiled.packed_metadata, *[None] * 5, run.arg_annotations, run.kernel_signature)
    else:
        fixed += (None, None, compiled.packed_metadata, None, None, None)

    def directly(grid: tuple[int, ...], arguments: Sequence[Any], device: Any) -> None:
        enter, leave = _RUNTIME.launch_enter_hook, _RUNTIME.launch_exit_hook
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):  # a profiler is watching
            return through_triton(grid, arguments, device)
        if formats:
            flat: list[Any] = []
            for (swizzle, size, dtype, block), each in zip(formats, arguments):  # noqa: B905, since a keyword is slower
                shape, strides = each.shape, each.strides
                flat.append(encode(each.base.data_ptr(), swizzle, size, dtype, block, shape, strides, 0))
                flat += shape
                flat += strides
            flat += arguments[len(formats) :]
            arguments = flat
        if takes_a_list:
            launch_in_c(*grid, stream_of(device), *fixed, arguments)
        else:
            launch_in_c(*grid, stream_of(device), *fixed, *arguments)

    return directly
