"""Everything that differs between Triton versions, and every private Triton name that these kernels use.

Gluon is experimental, so the backend runs only on the versions in TESTED.
"""

import atexit
import math
from typing import Any

import triton
from packaging.version import Version
from triton._C.libtriton import ir
from triton.experimental.gluon.language import _semantic as gluon_semantic
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

TESTED = ">=3.6,<3.10"

# From 3.9 on, each product gets its own copy of an operand in registers, even where several share it.
COPIES_OPERANDS = Version(triton.__version__).release >= (3, 9)

tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
publish_copies = async_copy.mbarrier_arrive


@builtin
def _tma_add(desc: Any, coordinates: Any, source: Any, _semantic: Any = None) -> None:
    """Triton 3.6 and 3.7 can compile a TMA reduction, but have no Python function for it."""
    coordinates = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, desc.handle, coordinates, source.handle)


tma_add = getattr(tma, "async_atomic_add", _tma_add)


@builtin
def view_as_block(buffer: Any, desc: Any, _semantic: Any = None) -> Any:
    """The first bytes of `buffer`, seen as one block of `desc`. Triton 3.8 reinterprets only all of a buffer."""
    reinterpret = getattr(buffer, "reinterpret", None) or buffer._reinterpret
    count = math.prod(buffer.shape) * buffer.dtype.primitive_bitwidth // 8 // desc.block_type.nbytes
    if count == 1:
        return reinterpret(desc.dtype, desc.block_shape, desc.layout, _semantic=_semantic)
    blocks = reinterpret(desc.dtype, [count, *desc.block_shape], desc.layout, _semantic=_semantic)
    return blocks.index(0, _semantic=_semantic)


class Descriptor(TensorDescriptor):
    """Skips the base class's checks, which take longer than a short kernel. `aligned` has made them."""

    def __init__(self, base: Any, shape: Any, strides: Any, block_shape: list[int], layout: Any) -> None:
        self.base, self.shape, self.strides = base, shape, strides
        self.block_shape, self.layout = block_shape, layout


@atexit.register
def _release_builder() -> None:
    """After a compile, Triton 3.9 keeps this module alive past exit, and nanobind then prints a page about a leak."""
    vars(gluon_semantic).pop("GluonOpBuilder", None)
    for holder in gluon_semantic.GluonSemantic, gluon_semantic.GluonSemantic.__init__:
        getattr(holder, "__annotations__", {}).pop("builder", None)
