"""The backward pass's float32 workspace, and the small kernels that set it up and read the gradients out.

It is laid out by head, then by block of queries. Every sequence starts a block of its own, and has at least one.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental.gluon import language as gl

from attnhub.plugin import Forward, Problem, Tensors

from ..common.access import Rows, load_tile, lse_offset, new_like, rows_of, span_of, store_tile
from ..common.direct_launch import traits
from ..common.features import Features
from ..common.large_lse import has_large_rows, sink_weights, split_lse
from ..common.launch import Pointer, ceil_div, new_tuple
from ..common.softmax import exponent_offset
from .compat import Descriptor
from .config import BackwardTile
from .prepared import Prepared

_STATISTICS_LAYOUT = gl.NVMMASharedLayout(0, 32, rank=1)
_SUMS_LAYOUT = gl.NVMMASharedLayout(128, 32)


# The zeroed int32 words: the flag of the peaks, a tile counter for each launch, and a deterministic call's turns.
_COUNTER_BYTES, _TURNS_AT = 16, 32


class Workspace(NamedTuple):
    allocations: tuple[Tensor, Tensor]  # which the pointers lie in
    statistics: Pointer  # every query's base-2 LSE, then every delta = sum(out * d_out) - d_lse
    peaks: Pointer | None  # every query's, see common/large_lse.py. None if no row can have one
    has_peaks: Pointer | None
    dq_sums: Pointer | None  # in the register order of the kernel that adds to them. None if dQ has its own kernel
    turns: Pointer | None  # see `_dq_writer`
    blocks: int  # of each head
    rows: int  # of all heads
    programs: int  # of the kernels here
    tile: BackwardTile

    def counter(self, launch: int) -> Pointer:
        return Pointer(torch.int32, self.allocations[1].data_ptr() + _COUNTER_BYTES * (1 + launch))

    def describe_statistics(self) -> Descriptor:
        return Descriptor(self.statistics, [2 * self.rows], [1], [self.tile.queries], _STATISTICS_LAYOUT)

    def describe_sums(self) -> Descriptor:
        return Descriptor(self.dq_sums, [self.rows * self.tile.value_width // 32, 32], [32, 1], [128, 32], _SUMS_LAYOUT)


@triton.jit
def first_block_of(Offsets: tl.tensor, batch: tl.tensor, max_seqlen: tl.tensor, QUERIES: tl.constexpr) -> tl.tensor:
    return batch * tl.cdiv(max_seqlen, QUERIES) if Offsets is None else tl.load(Offsets + batch) // QUERIES + batch


@triton.jit
def _locate(
    Offsets: tl.tensor, max_seqlen: tl.tensor, heads: tl.tensor, blocks: tl.tensor, QUERIES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A program has 64 queries of one head: its span, head and first row, and its place in the workspace."""
    pieces = tl.cdiv(max_seqlen, QUERIES) * (QUERIES // 64)
    head, rest = tl.program_id(0) % heads, tl.program_id(0) // heads
    batch, piece = rest // pieces, rest % pieces
    first_block = tl.cast(head, tl.int64) * blocks + first_block_of(Offsets, batch, max_seqlen, QUERIES)
    return span_of(Offsets, batch, max_seqlen), head, piece * 64, first_block * QUERIES + piece * 64


@triton.jit(do_not_specialize=["lse_stride", "max_seqlen", "max_seqlen_k", "heads", "group", "blocks"])
def preprocess_kernel(
    Q: Rows, K: Rows, Out: Rows, DOut: Rows, F: Features, Lse: tl.tensor, DLse: tl.tensor, DSinks: tl.tensor,
    Statistics: tl.tensor, Peaks: tl.tensor, HasPeaks: tl.tensor, Sums: tl.tensor, Offsets: tl.tensor,
    OffsetsK: tl.tensor, lse_stride: tl.tensor, max_seqlen: tl.tensor, max_seqlen_k: tl.tensor, heads: tl.tensor,
    group: tl.tensor, blocks: tl.tensor, QUERIES: tl.constexpr, WIDTH: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    span, head, row, at = _locate(Offsets, max_seqlen, heads, blocks, QUERIES)
    if row // QUERIES * QUERIES >= tl.maximum(span.length, 1):
        return
    out, d_out = load_tile(Out, span, head, row, 64, WIDTH), load_tile(DOut, span, head, row, 64, WIDTH)
    delta = tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1)
    rows = tl.arange(0, 64)
    lse_at = lse_offset(Offsets, span, head, heads, lse_stride) + row + rows
    lse = tl.load(Lse + lse_at, mask=rows < span.length - row, other=float("-inf"))
    if DLse is not None:
        delta -= tl.load(DLse + lse_at, mask=lse != float("-inf"), other=0.0)
    peaks = tl.zeros([64], tl.float32)
    if Peaks is not None:
        if has_large_rows(lse, F):
            q, keys = load_tile(Q, span, head, row, 64, D), span_of(OffsetsK, span.batch, max_seqlen_k)
            peaks, lse = split_lse(lse, HasPeaks, q, K, F, span, keys, head, group, row, 32)
        tl.store(Peaks + at + rows, peaks)
    if DSinks is not None:
        tl.store(DSinks + tl.program_id(0), -tl.sum(sink_weights(F, head, peaks, lse) * delta))
    tl.store(Statistics + at + rows, exponent_offset(lse))
    tl.store(Statistics + tl.cast(heads, tl.int64) * blocks * QUERIES + at + rows, delta)
    if Sums is not None:
        tl.store(Sums + at * WIDTH + tl.arange(0, 64 * WIDTH), 0.0)


@triton.jit(do_not_specialize=["max_seqlen", "heads", "blocks"])
def postprocess_kernel(
    Sums: tl.tensor, DQ: Rows, Offsets: tl.tensor, scale: tl.tensor, max_seqlen: tl.tensor, heads: tl.tensor,
    blocks: tl.tensor, QUERIES: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    span, head, row, at = _locate(Offsets, max_seqlen, heads, blocks, QUERIES)
    if row >= span.length:
        return
    dq = (tl.load(Sums + at * WIDTH + tl.arange(0, 64 * WIDTH)) * scale).to(DQ.pointer.dtype.element_ty)
    store_tile(DQ, span, head, row, dq.reshape(WIDTH // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(64, WIDTH))


def preprocess(
    prepared: Prepared, problem: Problem, tensors: Tensors, bound: tuple[Features, Hashable], saved: Forward,
    d_out: Tensor, d_lse: Tensor | None, tile: BackwardTile,
) -> tuple[Workspace, Any]:  # fmt: skip
    """Returns the workspace, and the gradient of the sinks. `bound` is what `FeatureBinder.bind` gave."""
    (features, feature_traits), (queries, _, _, width), lse, heads = bound, tile, saved.lse, problem.heads
    assert lse is not None
    blocks, lse_stride = problem.batch * ceil_div(problem.seq_q, queries), problem.seq_q
    programs = blocks * queries // 64 * heads
    if prepared.is_packed:
        blocks, lse_stride = problem.tokens_q // queries + problem.batch, problem.tokens_q
    rows = heads * blocks * queries
    has_sums = not prepared.configs.is_wide
    turn_count = 2 * heads * blocks if problem.deterministic and has_sums else 0
    floats = lse.new_empty(size=(rows * (3 + has_sums * width),))
    words = lse.new_zeros(size=(_TURNS_AT + turn_count,), dtype=torch.int32)
    first_float, first_word = floats.data_ptr(), words.data_ptr()
    sums = Pointer(torch.float32, first_float) if has_sums else None
    first_float += 4 * rows * has_sums * width
    statistics, peaks, has_peaks = Pointer(torch.float32, first_float), None, None
    if features.large_lse:
        peaks, has_peaks = Pointer(torch.float32, first_float + 8 * rows), Pointer(torch.int32, first_word)
    turns = Pointer(torch.int32, first_word + 4 * _TURNS_AT) if turn_count else None
    sink_parts = lse.new_zeros(size=(programs,)) if problem.sinks_grad else None

    own = prepared.layouts
    operands, layouts = rows_of((tensors.q, own.q), (tensors.k, own.k), (saved.out, own.out), (d_out, own.out))
    offsets = tensors.cu_seqlens_q, tensors.cu_seqlens_k
    arguments = (
        *operands, features, lse, d_lse, sink_parts, statistics, peaks, has_peaks, sums, *offsets, lse_stride,
        problem.seq_q, problem.seq_k, heads, prepared.group, blocks, queries, width, prepared.width,
    )  # fmt: skip
    variant = layouts, feature_traits, traits((lse, d_lse, *offsets) if prepared.is_packed else (lse, d_lse))
    prepared.launcher.launch(preprocess_kernel, (programs, 1, 1), arguments, lse.get_device(), variant, warps=8)
    d_sinks = None if sink_parts is None else torch.sum(sink_parts.view(-1, heads), 0)
    fields = (floats, words), statistics, peaks, has_peaks, sums, turns, blocks, rows, programs, tile
    return new_tuple(Workspace, fields), d_sinks


def postprocess(prepared: Prepared, problem: Problem, tensors: Tensors, workspace: Workspace) -> Tensor:
    """Returns dQ, from its sums."""
    dq, offsets, tile = new_like(tensors.q), tensors.cu_seqlens_q, workspace.tile
    dq_rows, layout = prepared.layouts.q.result(dq, 0 if prepared.is_packed else problem.seq_q)
    arguments = (
        workspace.dq_sums, dq_rows, offsets, problem.scale, problem.seq_q, problem.heads, workspace.blocks,
        tile.queries, tile.value_width,
    )  # fmt: skip
    grid, variant = (workspace.programs, 1, 1), (layout, prepared.is_packed and traits((offsets,)))
    prepared.launcher.launch(postprocess_kernel, grid, arguments, dq.get_device(), variant, warps=8)
    return dq
