"""From dot products to scores, and back: softcap, ALiBi, bias, mask and dropout, for every kernel.

The functions are elementwise. The caller passes `queries` and `keys`, the indices inside a tile as a column and a row,
so they know neither the tile's orientation nor its layout, and compile in Gluon too. A score is not yet multiplied by
`F.softmax_scale`, which folds into the exponential.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import dropout
from .features import Features

LOG2E = tl.constexpr(1.4426950408889634)


class Head(NamedTuple):
    """What the scores of one head of one sequence depend on."""

    batch: Any
    index: Any
    length: Any  # of the queries
    shift: Any  # query i stands at key position i + shift
    slope: Any
    query_stream: Any
    key_stream: Any


@triton.jit
def head_of(F: Features, batch: tl.tensor, index: tl.tensor, queries: tl.tensor, keys: tl.tensor) -> Head:
    slope, query_stream, key_stream = 0.0, 0, 0
    if F.slopes is not None:
        slope = tl.load(F.slopes + tl.cast(batch, tl.int64) * F.slopes_stride + index) / F.softmax_scale
    if F.seed is not None:
        query_stream, key_stream = dropout.stream_of(F.seed, batch, index), dropout.stream_of(F.seed + 1, batch, index)
    return Head(batch, index, queries, keys - queries, slope, query_stream, key_stream)


@triton.jit
def tanh(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        # The closed form cancels near 0, where a few terms of the series are exact to float32.
        x2 = x * x
        series = x + x * x2 * (-1 / 3 + x2 * (2 / 15 + x2 * (-17 / 315 + x2 * (62 / 2835 - x2 * (1382 / 155925)))))
        y = tl.where(x2 < 0.16, series, 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1))
    return y


@triton.jit
def split_columns(columns: tl.tensor) -> tuple[tl.tensor, ...]:
    """A tile's column numbers as a part that NVIDIA's matrix layout makes a constant, and one value per thread.

    Arithmetic on plain column numbers takes a register a column, and spills.
    """
    return columns & ~6, columns & 6


@triton.jit
def _distances(corner: tl.tensor, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """abs(corner + query - key)."""
    if queries.shape[0] == 1:
        fixed, per_thread = split_columns(queries)
        signed = (corner - keys + per_thread).to(tl.float32) + fixed.to(tl.float32)
    else:
        fixed, per_thread = split_columns(keys)
        signed = (corner + queries - per_thread).to(tl.float32) - fixed.to(tl.float32)
    return tl.abs(signed)


@triton.jit
def _load_per_score(
    X: tl.tensor, strides: tl.tuple, seq_k: tl.tensor, head: Head, q0: tl.tensor, k0: tl.tensor, queries: tl.tensor,
    keys: tl.tensor,
) -> tl.tensor:  # fmt: skip
    X += tl.cast(head.batch, tl.int64) * strides[0] + tl.cast(head.index, tl.int64) * strides[1]
    X += tl.cast(q0, tl.int64) * strides[2] + tl.cast(k0, tl.int64) * strides[3]
    pointers = X + (queries.to(tl.int64) * strides[2] + keys.to(tl.int64) * strides[3])
    return tl.load(pointers, mask=(queries < head.length - q0) & (keys < seq_k - k0), other=0)


@triton.jit
def load_bias(F: Features, head: Head, q0: tl.tensor, k0: tl.tensor, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    strides = (F.bias_batch, F.bias_head, F.bias_query, F.bias_key)
    return _load_per_score(F.bias, strides, F.keys, head, q0, k0, queries, keys)


@triton.jit
def load_mask(F: Features, head: Head, q0: tl.tensor, k0: tl.tensor, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    strides = (F.mask_batch, F.mask_head, F.mask_query, F.mask_key)
    return _load_per_score(F.mask, strides, F.keys, head, q0, k0, queries, keys)


@triton.jit
def modify_scores(
    dots: tl.tensor, F: Features, head: Head, q0: tl.tensor, k0: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    bias: tl.tensor = None, mask: tl.tensor = None,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The scores of the tile at (q0, k0), and the softcap's tanh. visibility.py applies the window and key range."""
    capped = dots
    if F.cap_input is not None:
        capped = tanh(dots * F.cap_input, F.fast_tanh)
    scores = capped
    if F.pre_bias_scale is not None:
        scores *= F.pre_bias_scale
    if F.slopes is not None:
        scores -= head.slope * _distances(head.shift + q0 - k0, queries, keys)
    if F.bias is not None:
        scores += (load_bias(F, head, q0, k0, queries, keys) if bias is None else bias).to(tl.float32)
    if F.mask is not None:
        is_kept = (load_mask(F, head, q0, k0, queries, keys) if mask is None else mask) != 0
        scores = tl.where(is_kept, scores, float("-inf"))
    return scores, capped


@triton.jit
def modify_scores_gradient(x: tl.tensor, F: Features, capped: tl.tensor) -> tl.tensor:
    """`x` times the derivative of `modify_scores`, short of the scale, which kernels apply once at their end."""
    if F.cap_input is not None:
        x *= 1 - capped * capped
    return x


@triton.jit
def apply_dropout(
    weights: tl.tensor, F: Features, head: Head, q0: tl.tensor, k0: tl.tensor, queries: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """The weights that dropout keeps, not yet rescaled."""
    if F.seed is not None:
        keeps = dropout.keeps(F.threshold, head.query_stream + q0, head.key_stream + k0, queries, keys)
        # Given a constant 0, LLVM would select after rounding to 16 bits, which costs an unpack and a repack.
        weights = tl.where(keeps, weights, F.keep_scale * 0.0)
    return weights
