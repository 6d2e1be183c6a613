"""A consumer's walk over blocks of keys, for the forward pass and cache calls.

Each block's scores and softmax run beside P @ V of the block before it. The caller's function
`SCORES(dots, F, context, block, MASK)` turns a block's dots into its scores. Without MASK, none is hidden.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..common.features import Features
from ..common.softmax import lowest_score
from .products import (
    FREE_BARRIER,
    any_in_warp,
    pack,
    pair_arrive,
    pair_sync,
    start_accumulate,
    start_product,
    unpack,
    zero_acc,
)
from .rings import acquire, first_step, peek, release, wait_until_full
from .softmax import LARGEST_SUM, partial_sums, raise_reference, reference_at, scale_rows, weights_of


class Operands(NamedTuple):
    q: Any  # a ring with a slot for each consumer
    k: Any
    v: Any


@gluon.jit
def _start_dots(rings: Operands, q_step: gl.tensor, k_step: gl.tensor) -> gl.tensor:
    dots = start_product(peek(rings.q, q_step), peek(rings.k, k_step).permute([1, 0]))
    for chunk in gl.static_range(1, rings.k.buffers.shape[0] // rings.k.full.shape[0]):
        k = peek(rings.k, k_step, chunk).permute([1, 0])
        dots = warpgroup_mma(peek(rings.q, q_step, chunk), k, dots, is_async=True)
    return dots


@gluon.jit
def _first_block(
    step: gl.tensor, rings: Operands, F: Features, SCORES: gl.constexpr, context: gl.tuple, block: gl.tensor,
    ME: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    """Returns the state of the walk: the output, the packed weights, their reference and sums, and the step."""
    wait_until_full(rings.k, step)
    dots = warpgroup_mma_wait(0, deps=[_start_dots(rings, first_step() + ME, step)])
    release(rings.k, step)
    scores = SCORES(dots, F, context, block, True)
    reference = reference_at(gl.maximum(gl.max(scores, axis=1), lowest_score(F.softmax_scale)), F.softmax_scale)
    weights = weights_of(scores, reference)
    out = zero_acc(rings.v.buffers.shape[4])
    return out, pack(weights, rings.v.buffers.dtype), reference, partial_sums(weights), step


@gluon.jit
def _next_block(
    state: gl.tuple, rings: Operands, F: Features, SCORES: gl.constexpr, context: gl.tuple, block: gl.tensor,
    ME: gl.constexpr, MASK: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    DTYPE: gl.constexpr = rings.v.buffers.dtype
    CONSUMERS: gl.constexpr = rings.q.full.shape[0]
    out, packed, reference, sums, step = state
    wait_until_full(rings.k, step + 1)
    if CONSUMERS > 1:
        pair_sync(FREE_BARRIER + ME)  # the consumers take turns on the tensor cores
    dots = _start_dots(rings, first_step() + ME, step + 1)
    out = start_accumulate(unpack(packed, DTYPE), acquire(rings.v, step), out)
    if CONSUMERS > 1:
        pair_arrive(FREE_BARRIER + (ME + 1) % CONSUMERS)

    dots = warpgroup_mma_wait(1, deps=[dots])
    release(rings.k, step + 1)
    scores = SCORES(dots, F, context, block, MASK)
    weights = weights_of(scores, reference)
    out = warpgroup_mma_wait(0, deps=[out])
    release(rings.v, step)
    packed, added = pack(weights, DTYPE), partial_sums(weights)
    if any_in_warp(added > LARGEST_SUM):
        reference, rescale = raise_reference(reference, scores, added, F.softmax_scale)
        weights = weights_of(scores, reference)
        packed, added = pack(weights, DTYPE), partial_sums(weights)
        out, sums = scale_rows(out, rescale), scale_rows(sums, rescale)
    return out, packed, reference, sums + added, step + 1


@gluon.jit
def walk_key_blocks(
    step: gl.tensor, rings: Operands, F: Features, SCORES: gl.constexpr, context: gl.tuple, blocks: gl.tuple,
    q_step: gl.tensor, ME: gl.constexpr, HAS_EDGES: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    """Returns the output, whose last product is still running, each row's reference and sum, and V's step to release.

    `blocks` are the first and the last, and the start and end of those that need no mask. With HAS_EDGES the others
    get loops of their own, which is 3% faster than a branch in SCORES.
    """
    HAS_LOW_EDGE: gl.constexpr = HAS_EDGES and (F.left is not None or F.key_start is not None)
    first, last, full_start, full_end = blocks
    wait_until_full(rings.q, q_step)
    state = _first_block(step, rings, F, SCORES, context, last, ME)
    low, high = first, last
    if HAS_EDGES and F.right is not None:
        high = gl.minimum(gl.maximum(full_end, first), last)
        for block in range(last - 1, high - 1, -1):
            state = _next_block(state, rings, F, SCORES, context, block, ME, True)
    if HAS_LOW_EDGE:
        low = gl.minimum(full_start, high)
    for block in range(high - 1, low - 1, -1):
        state = _next_block(state, rings, F, SCORES, context, block, ME, not HAS_EDGES)
    if HAS_LOW_EDGE:
        for block in range(low - 1, first - 1, -1):
            state = _next_block(state, rings, F, SCORES, context, block, ME, True)
    release(rings.q, q_step)

    out, packed, reference, sums, step = state
    out = start_accumulate(unpack(packed, rings.v.buffers.dtype), acquire(rings.v, step), out)
    return out, reference.row_max, gl.convert_layout(gl.sum(sums, axis=1), reference.row_max.type.layout), step
