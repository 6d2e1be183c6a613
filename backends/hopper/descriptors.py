"""TMA descriptors that end where a sequence ends: loads past it give zeros, and stores past it are dropped.

So do columns past the head dim, which is how a dim of 72 or 96 runs in a 128-wide kernel without a copy.

A packed sequence is described as the last rows of a virtual tensor of VIRTUAL_ROWS rows that ends where the sequence
does, so that the hardware's bound on rows is the sequence's own. That tensor starts far before the real one. The
descriptor's base cannot, since TMA faults on an unmapped base even when nothing there is read. So one more axis steps
back by VIRTUAL_ROWS rows, through a stride that wraps round 2**64.
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from .compat import Descriptor

VIRTUAL_ROWS = gl.constexpr(2**30)
STEP = gl.constexpr(8)  # elements: every stride is a multiple of it

_WIDE_LAYOUT, _NARROW_LAYOUT = (gl.NVMMASharedLayout(swizzle, 16, rank=4) for swizzle in (128, 64))


class Place(NamedTuple):
    """A sequence of a dense batch."""

    batch: Any
    length: Any


class PackedPlace(NamedTuple):
    batch: Any
    length: Any
    end: Any  # the token after its last


def describe(x: Tensor, rows: int, columns: int) -> Descriptor:
    block, layout, strides = [1, 1, rows, columns], _NARROW_LAYOUT if columns == 32 else _WIDE_LAYOUT, x.stride()
    if len(strides) == 4:
        (batch, seq, heads, dim), (per_batch, per_row, per_head, _) = x.shape, strides
        return Descriptor(x, [batch, heads, seq, dim], [per_batch, per_head, per_row, 1], block, layout)
    (_, heads, dim), (per_row, per_head, _) = x.shape, strides
    # The first axis only needs to be longer than VIRTUAL_ROWS. By how much tells `coordinates` the stride of a head.
    shape = [VIRTUAL_ROWS.value + 1 + (per_head // STEP.value if heads > 1 else 0), 2**31 - 1, VIRTUAL_ROWS.value, dim]
    return Descriptor(x, shape, [2**34 - per_row, STEP.value, per_row, 1], block, layout)


@gluon.jit
def place_of(Offsets: gl.tensor, batch: gl.tensor, max_seqlen: gl.tensor) -> Place:
    if Offsets is None:
        place = Place(batch, max_seqlen)
    else:
        end = gl.load(Offsets + batch + 1)
        length = gl.minimum(end - gl.load(Offsets + batch), max_seqlen)
        place = PackedPlace(batch, length, end)  # type: ignore[assignment]
    return place


@gluon.jit
def coordinates(desc: tma.tensor_descriptor, place: Place, head: gl.tensor, row: gl.tensor) -> tuple[gl.tensor, ...]:
    """All but the column, for a row of a sequence."""
    if len(place) == 2:
        at = (place.batch, head, row)
    else:
        steps = place[2] * (desc.strides[2] // STEP).to(gl.int32) + head * (desc.shape[0] - VIRTUAL_ROWS - 1)
        at = (gl.to_tensor(VIRTUAL_ROWS), steps, VIRTUAL_ROWS - place.length + row)
    return at
