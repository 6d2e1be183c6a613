"""Rings of shared-memory buffers between warp partitions. Both ends count their uses in an unsigned `step`."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from .compat import tma_load, tma_store
from .descriptors import Place, coordinates


class Ring(NamedTuple):
    buffers: Any  # a slot is several of them side by side where its width is no power of two
    full: Any
    empty: Any


@gluon.jit
def _new_barriers(SLOTS: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(barriers.index(slot), count=ARRIVALS)
    return barriers


@gluon.jit
def ring_of(
    buffers: gl.shared_memory_descriptor, SLOTS: gl.constexpr, READERS: gl.constexpr, WRITERS: gl.constexpr = 1
) -> Ring:
    """Both barriers must be used. Triton gives an unused one's memory to another buffer, and when the kernel is
    preempted, the GPU writes the barrier's state back over that buffer."""
    return Ring(buffers, _new_barriers(SLOTS, WRITERS), _new_barriers(SLOTS, READERS))


@gluon.jit
def new_blocks(desc: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(desc.dtype, [COUNT, 1, 1, desc.block_shape[2], desc.block_shape[3]], desc.layout)


@gluon.jit
def new_ring(desc: tma.tensor_descriptor, SLOTS: gl.constexpr, READERS: gl.constexpr, CHUNKS: gl.constexpr = 1) -> Ring:
    return ring_of(new_blocks(desc, SLOTS * CHUNKS), SLOTS, READERS)


@gluon.jit
def first_step() -> gl.tensor:
    return gl.to_tensor(0).to(gl.uint32)


@gluon.jit
def slot_of(ring: Ring, step: gl.tensor) -> gl.tensor:
    return (step % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def _phase_of(ring: Ring, step: gl.tensor) -> gl.tensor:
    return (step // ring.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def as_matrix(block: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return block.reshape([block.shape[2], block.shape[3]])


@gluon.jit
def wait_until_free(ring: Ring, step: gl.tensor) -> None:
    mbarrier.wait(ring.empty.index(slot_of(ring, step)), _phase_of(ring, step) ^ 1)


@gluon.jit
def wait_until_full(ring: Ring, step: gl.tensor, wait: gl.tensor = True) -> None:
    mbarrier.wait(ring.full.index(slot_of(ring, step)), _phase_of(ring, step), pred=wait)


@gluon.jit
def publish(ring: Ring, step: gl.tensor) -> None:
    mbarrier.arrive(ring.full.index(slot_of(ring, step)))


@gluon.jit
def release(ring: Ring, step: gl.tensor) -> None:
    mbarrier.arrive(ring.empty.index(slot_of(ring, step)))


@gluon.jit
def fill(
    ring: Ring, step: gl.tensor, desc: tma.tensor_descriptor, place: Place, head: gl.tensor, row: gl.tensor,
    EXTRA_BYTES: gl.constexpr = 0,
) -> None:  # fmt: skip
    """Wait for the slot to be free, and start loading it."""
    CHUNKS: gl.constexpr = ring.buffers.shape[0] // ring.full.shape[0]
    slot = slot_of(ring, step)
    wait_until_free(ring, step)
    mbarrier.expect(ring.full.index(slot), CHUNKS * desc.block_type.nbytes + EXTRA_BYTES)
    outer, inner, first_row = coordinates(desc, place, head, row)
    for chunk in gl.static_range(CHUNKS):
        at = [outer, inner, first_row, chunk * desc.block_shape[3]]
        tma_load(desc, at, ring.full.index(slot), ring.buffers.index(slot * CHUNKS + chunk))


@gluon.jit
def peek(ring: Ring, step: gl.tensor, chunk: gl.tensor = 0) -> gl.shared_memory_descriptor:
    return as_matrix(ring.buffers.index(slot_of(ring, step) * (ring.buffers.shape[0] // ring.full.shape[0]) + chunk))


@gluon.jit
def acquire(ring: Ring, step: gl.tensor, wait: gl.tensor = True) -> gl.shared_memory_descriptor:
    wait_until_full(ring, step, wait)
    return peek(ring, step)


@gluon.jit
def write_block(
    desc: tma.tensor_descriptor, staging: gl.shared_memory_descriptor, x: gl.tensor, place: Place, head: gl.tensor,
    row: gl.tensor, column: gl.tensor = 0,
) -> None:  # fmt: skip
    """Send `x` to global memory through `staging`, half after half if it is wider."""
    if x.shape[1] > staging.shape[3]:
        low, high = x.reshape([64, 2, x.shape[1] // 2]).permute([0, 2, 1]).split()
        write_block(desc, staging, low, place, head, row, column)
        write_block(desc, staging, high, place, head, row, column + x.shape[1] // 2)
    else:
        tma.store_wait(0)
        as_matrix(staging).store(x.to(desc.dtype))
        fence_async_shared()
        outer, inner, first_row = coordinates(desc, place, head, row)
        tma_store(desc, [outer, inner, first_row, column], staging)
