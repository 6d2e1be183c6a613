"""The gradient of a bias. Each program owns a tile of it and sums over the axes that broadcast, in a fixed order.

That repeats two of the backward pass's products, but needs no atomics and no tensor the size of the scores. A small
bias that thousands of windows share has too few tiles to fill the GPU, so there the sum is split, and torch ends it.
"""

from collections.abc import Hashable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnhub.plugin import Problem

from ..common.access import Rows, load_tile, span_of
from ..common.features import Features
from ..common.large_lse import subtract_peaks
from ..common.launch import ceil_div
from ..common.scores import head_of, load_bias, modify_scores, score_mod_gradient
from ..common.softmax import weights_from
from ..common.split_kv import share_of
from ..common.visibility import hide_keys, hide_masked, key_bounds, live_span, load_keys, visible_keys
from .gradient_steps import Statistics, load_peaks, load_statistics, score_gradients
from .prepared import Prepared


@triton.jit
def _take(number: tl.tensor, size: tl.tensor, otherwise: tl.tensor, TAKES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """An axis's index from the lowest digit of a number, and the digits that are left."""
    if TAKES:
        index, rest = number % size, number // size
    else:
        index, rest = otherwise, number
    return index, rest


@triton.jit(do_not_specialize=["seq_q", "heads", "group", "steps"])
def bias_gradient_kernel(
    Q: Rows, K: Rows, V: Rows, DOut: Rows, S: Statistics, F: Features, DBias: tl.tensor, seq_q: tl.tensor,
    seq_k: tl.tensor, heads: tl.tensor, group: tl.tensor, steps: tl.tensor, SUM_BATCH: tl.constexpr,
    SUM_HEADS: tl.constexpr, SUM_QUERIES: tl.constexpr, SUM_KEYS: tl.constexpr, D: tl.constexpr, DV: tl.constexpr,
    BQ: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = tl.arange(0, BQ), tl.arange(0, BK)
    q_blocks, k_blocks = tl.cdiv(seq_q, BQ), tl.cdiv(seq_k, BK)
    zero = tl.cast(0, tl.int32)
    own_k, plane = _take(tl.program_id(0), k_blocks, zero, not SUM_KEYS)
    own_q, plane = _take(plane, q_blocks, zero, not SUM_QUERIES)
    own_head, own_batch = _take(plane, heads, zero, not SUM_HEADS)
    if not SUM_QUERIES and not SUM_KEYS:  # skip a tile that lies outside the window
        position = own_q * BQ + seq_k - seq_q
        start, end = key_bounds(F, own_k * BK, own_k * BK + BK, position, position + BQ - 1)
        steps = tl.where(start < end, steps, 0)

    owner = head_of(F, own_batch, own_head, seq_q, seq_k)
    bias = load_bias(F, owner, own_q * BQ, own_k * BK, rows[:, None], columns[None, :])  # the same at every step
    total = tl.zeros([BQ, BK], tl.float32)
    first, last = share_of(zero, steps, tl.program_id(1), tl.num_programs(1), 1)
    for step in range(first, last):
        k_block, rest = _take(zero + step, k_blocks, own_k, SUM_KEYS)
        q_block, rest = _take(rest, q_blocks, own_q, SUM_QUERIES)
        h, rest = _take(rest, heads, own_head, SUM_HEADS)
        batch = rest if SUM_BATCH else own_batch
        q0, k0 = q_block * BQ, k_block * BK
        queries, live = span_of(None, batch, seq_q), live_span(F, span_of(None, batch, seq_k))
        head = head_of(F, batch, h, seq_q, seq_k)
        visible = visible_keys(F, batch, seq_k, head.shift + q0 + rows, head.shift + q0, head.shift + q0 + BQ - 1)
        q, d_out = load_tile(Q, queries, h, q0, BQ, D), load_tile(DOut, queries, h, q0, BQ, DV)
        k, v = load_keys(K, F, live, h // group, k0, BK, D), load_keys(V, F, live, h // group, k0, BK, DV)
        offset, delta = load_statistics(S, None, queries, h, q0, BQ)
        dots = tl.dot(q, k.T, input_precision=F.precision)
        d_weights = tl.dot(d_out, v.T, input_precision=F.precision)
        scores, saved = modify_scores(dots, F, head, q0, k0, rows[:, None], columns[None, :], bias)
        scores = subtract_peaks(scores, F, load_peaks(S, None, queries, h, q0, BQ)[:, None])
        weights = hide_keys(weights_from(F, scores, offset[:, None]), F, visible, k0, 0.0)
        weights = hide_masked(weights, F, head, q0, k0, rows[:, None], columns[None, :], 0.0)
        d_scores, _ = score_gradients(
            F, head, q0, k0, rows[:, None], columns[None, :], weights, d_weights, delta[:, None]
        )  # fmt: skip
        total += score_mod_gradient(d_scores, F, saved)

    if SUM_QUERIES:
        total = tl.sum(total, 0, keep_dims=True)
    if SUM_KEYS:
        total = tl.sum(total, 1, keep_dims=True)
    height, width = 1 if SUM_QUERIES else seq_q, 1 if SUM_KEYS else seq_k
    row = own_q * BQ + tl.arange(0, total.shape[0])[:, None]
    column = own_k * BK + tl.arange(0, total.shape[1])[None, :]
    planes = tl.num_programs(0) // ((1 if SUM_QUERIES else q_blocks) * (1 if SUM_KEYS else k_blocks))
    pointers = DBias + ((tl.cast(tl.program_id(1), tl.int64) * planes + plane) * height + row) * width + column
    tl.store(pointers, total.to(DBias.dtype.element_ty), mask=(row < height) & (column < width))


def bias_gradient(prepared: Prepared, problem: Problem, operands: tuple[Any, ...], variant: Hashable) -> Tensor:
    """`operands` are the kernel's arguments up to its features, and `variant` covers them."""
    assert problem.bias_shape is not None
    batch, heads, seq_q, seq_k = problem.batch, problem.heads, problem.seq_q, problem.seq_k
    own_batch, own_heads, own_queries, own_keys = problem.bias_shape
    is_partial = own_queries < seq_q or own_keys < seq_k
    if is_partial:  # a row or column has too few tiles to fill the GPU, so torch sums over batch and heads
        own_batch, own_heads = batch, heads
    summed = own_batch < batch, own_heads < heads, own_queries < seq_q, own_keys < seq_k
    tile = prepared.configs.bias_tile(problem)
    programs = own_batch * own_heads * ceil_div(own_queries, tile.queries) * ceil_div(own_keys, tile.keys)
    steps = batch * heads * ceil_div(seq_q, tile.queries) * ceil_div(seq_k, tile.keys) // programs
    splits = prepared.configs.splits(tile, programs, steps * tile.keys)
    q, is_whole = operands[0].pointer, splits == 1 and not is_partial
    size, dtype = (own_batch, own_heads, own_queries, own_keys), problem.bias_dtype if is_whole else torch.float32
    d_bias = q.new_empty(size=size if is_whole else (splits, *size), dtype=dtype)
    arguments = (
        *operands, d_bias, seq_q, seq_k, heads, prepared.group, steps, *summed, prepared.width, prepared.value_width,
        tile.queries, tile.keys,
    )  # fmt: skip
    grid, variant = (programs, splits, 1), (variant, summed, is_whole)
    prepared.launcher.launch(bias_gradient_kernel, grid, arguments, q.get_device(), variant, tile)
    return d_bias if is_whole else d_bias.sum_to_size(problem.bias_shape).to(problem.bias_dtype)
