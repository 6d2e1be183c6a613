"""Products over a head dim that lies in chunks side by side, because Gluon has no width of 192.

An accumulator is a tuple with one tensor per chunk. Each chunk's product counts as one in `warpgroup_mma_wait`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from .descriptors import Place
from .products import fresh, start_accumulate, unpack, zero_acc
from .rings import Ring, first_step, peek, wait_until_full, write_block


@gluon.jit
def zero_chunks(ring: Ring) -> gl.tuple:
    """An accumulator as wide as a slot of `ring`."""
    sums: gl.tuple = ()
    for _ in gl.static_range(ring.buffers.shape[0] // ring.full.shape[0]):
        sums += (zero_acc(ring.buffers.shape[-1]),)
    return sums


@gluon.jit
def start_dots(kept: Ring, SLOT: gl.constexpr, visited: Ring, step: gl.tensor) -> gl.tensor:
    """Start kept[SLOT] @ visited[step].T, once the latter has arrived."""
    wait_until_full(visited, step)
    slot = fresh(first_step() + SLOT)  # hoisted out of the loop, its matrix descriptors would spill
    dots = zero_acc(visited.buffers.shape[-2])
    for chunk in gl.static_range(kept.buffers.shape[0] // kept.full.shape[0]):
        columns = peek(visited, step, chunk).permute([1, 0])
        dots = warpgroup_mma(peek(kept, slot, chunk), columns, dots, use_acc=chunk > 0, is_async=True)
    return dots


@gluon.jit
def start_sums(packed: gl.tensor, ring: Ring, step: gl.tensor, sums: gl.tuple) -> gl.tuple:
    """Start sums += packed @ ring[step]."""
    factors = unpack(packed, ring.buffers.dtype)
    started: gl.tuple = ()
    for chunk in gl.static_range(len(sums)):
        started += (start_accumulate(factors, peek(ring, step, chunk), sums[chunk]),)
    return started


@gluon.jit
def await_sums(sums: gl.tuple, LATER_PRODUCTS: gl.constexpr) -> gl.tuple:
    done = warpgroup_mma_wait(LATER_PRODUCTS, deps=sums)
    if len(sums) == 1:
        done = (done,)
    return done


@gluon.jit
def write_sums(
    desc: tma.tensor_descriptor, staging: gl.shared_memory_descriptor, sums: gl.tuple, scale: gl.tensor, place: Place,
    head: gl.tensor, row: gl.tensor,
) -> None:  # fmt: skip
    for chunk in gl.static_range(len(sums)):
        write_block(desc, staging, sums[chunk] * scale, place, head, row, chunk * sums[chunk].shape[1])
