"""From dot products to scores: every feature that changes or hides one. An unused feature is None, and costs nothing.

Scores are kept in a unit of the kernel's choosing, so that the usual scale folds into the exponential. Functions here
take `rows` and `columns` as 2-D ranges inside the tile, so they serve a tile in either orientation.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnhub.call.problem import has_usual_scale
from attnhub.plugin import Problem, Tensors

from ..support.dropout import threshold
from ..support.large_lse import large_lse_bound
from ..support.layout import collapsed
from . import dropout
from .launch import INTERPRETED, constant
from .tiles import Family

LOG2E = tl.constexpr(1.4426950408889634)


class Features(NamedTuple):
    """One flat tuple, because Triton 3.6 loses the types of nested ones."""

    scale: Any
    unit: Any  # a score of 1 in the kernel is this much in the softmax
    precision: Any
    left: Any
    right: Any
    key_start: Any
    key_end: Any
    cap_input: Any  # scale / softcap
    fast_tanh: Any
    gain: Any  # brings scores to the natural unit, where a bias is added
    slopes: Any
    slopes_stride: Any
    sinks: Any
    bias: Any
    bias_batch: Any  # strides, 0 on the axes that broadcast
    bias_head: Any
    bias_query: Any
    bias_key: Any
    mask: Any
    mask_batch: Any
    mask_head: Any
    mask_query: Any
    mask_key: Any
    keys: Any  # the kernel's own argument again, specialised on divisibility so that bias and mask load in vectors
    seed: Any
    threshold: Any
    keep_scale: Any
    large_lse: Any
    heads_outermost: Any  # the order of programs that keeps a head's bias in L2 while the whole batch reads it


def features_of(problem: Problem, tensors: Tensors, family: Family) -> Features:
    scale, softcap, slopes, rate = problem.scale, problem.softcap, tensors.alibi_slopes, problem.dropout_p
    unit, gain = softcap or scale, None
    if tensors.bias is not None or not (softcap or has_usual_scale(problem)):
        unit, gain = 1.0, unit
    is_half = problem.dtype != torch.float32
    return Features(
        scale, unit, constant("ieee" if is_half or INTERPRETED else _float32_precision(problem, family)),
        problem.left, problem.right, tensors.key_start, tensors.key_end,
        None if softcap is None else scale / softcap, constant(is_half and family.fast_tanh and not INTERPRETED), gain,
        slopes, slopes.stride(0) if slopes is not None and slopes.ndim == 2 else 0, tensors.sinks,
        *_with_strides(tensors.bias), *_with_strides(tensors.mask),
        problem.seq_k if problem.bias_shape or problem.mask_shape else None,
        tensors.seed, threshold(rate) if rate else None, 1 / (1 - rate) if rate else None,
        large_lse_bound(problem), constant(_is_shared_by_the_batch(tensors.bias)),
    )  # fmt: skip


def _is_shared_by_the_batch(bias: Tensor | None) -> bool:
    return bias is not None and [size > 1 for size in collapsed(bias).shape] == [False, True, True, True]


def _float32_precision(problem: Problem, family: Family) -> str:
    if family.float32 == "ieee":
        return "ieee"
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    # Tensor cores truncate as they accumulate, which shows in long dot products. bf16x6 takes half as many steps, but
    # Triton 3.6 miscompiles it for wgmma: so it serves only wide heads, whose tiles are too small for that.
    return "tf32x3" if max(problem.dim, problem.dim_v) <= 128 else "bf16x6"


def _with_strides(x: Tensor | None) -> tuple[Any, Any, Any, Any, Any]:
    if x is None:
        return None, None, None, None, None
    if x.dtype == torch.float64:  # the kernel works in float32 anyway, and wider tiles may not fit in shared memory
        x = collapsed(x).float()
    batch, head, query, key = (stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.view(torch.uint8) if x.dtype == torch.bool else x, batch, head, query, key


class Head(NamedTuple):
    """What the scores of one head of one sequence depend on."""

    batch: Any
    index: Any
    queries: Any
    shift: Any  # query i stands at key position i + shift
    slope: Any
    query_stream: Any
    key_stream: Any


@triton.jit
def head_of(F: Features, batch: tl.tensor, index: tl.tensor, queries: tl.tensor, keys: tl.tensor) -> Head:
    slope, query_stream, key_stream = 0.0, 0, 0
    if F.slopes is not None:
        slope = tl.load(F.slopes + tl.cast(batch, tl.int64) * F.slopes_stride + index) / F.unit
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
def _load_per_score(
    X: tl.tensor, strides: tl.tuple, keys: tl.tensor, head: Head, q0: tl.tensor, k0: tl.tensor, rows: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:  # fmt: skip
    X += tl.cast(head.batch, tl.int64) * strides[0] + tl.cast(head.index, tl.int64) * strides[1]
    X += tl.cast(q0, tl.int64) * strides[2] + tl.cast(k0, tl.int64) * strides[3]
    pointers = X + (rows.to(tl.int64) * strides[2] + columns.to(tl.int64) * strides[3])
    return tl.load(pointers, mask=(rows < head.queries - q0) & (columns < keys - k0), other=0)


@triton.jit
def load_bias(F: Features, head: Head, q0: tl.tensor, k0: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    strides = (F.bias_batch, F.bias_head, F.bias_query, F.bias_key)
    return _load_per_score(F.bias, strides, F.keys, head, q0, k0, rows, columns)


@triton.jit
def modify(
    dots: tl.tensor, F: Features, head: Head, q0: tl.tensor, k0: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    loaded_bias: tl.tensor = None,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The scores, apart from the band and the key range, and the tanh of the softcap."""
    capped = dots
    if F.cap_input is not None:
        capped = tanh(dots * F.cap_input, F.fast_tanh)
    scores = capped
    if F.gain is not None:
        scores *= F.gain
    if F.slopes is not None:
        # The range along the tile's columns is split as in `band._column_parts`.
        corner = head.shift + q0 - k0
        if rows.shape[0] == 1:
            distances = (corner - columns + (rows & 6)).to(tl.float32) + (rows & ~6).to(tl.float32)
        else:
            distances = (corner + rows - (columns & 6)).to(tl.float32) - (columns & ~6).to(tl.float32)
        scores -= head.slope * tl.abs(distances)
    if F.bias is not None:
        scores += (load_bias(F, head, q0, k0, rows, columns) if loaded_bias is None else loaded_bias).to(tl.float32)
    if F.mask is not None:
        strides = (F.mask_batch, F.mask_head, F.mask_query, F.mask_key)
        is_kept = _load_per_score(F.mask, strides, F.keys, head, q0, k0, rows, columns) != 0
        scores = tl.where(is_kept, scores, float("-inf"))
    return scores, capped


@triton.jit
def drop(
    weights: tl.tensor, F: Features, head: Head, q0: tl.tensor, k0: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """The weights that dropout keeps, not yet rescaled."""
    if F.seed is not None:
        keeps = dropout.keeps(F.threshold, head.query_stream + q0, head.key_stream + k0, rows, columns)
        # Given a constant 0, LLVM would select after rounding to 16 bits, which costs an unpack and a repack.
        weights = tl.where(keeps, weights, F.keep_scale * 0.0)
    return weights
