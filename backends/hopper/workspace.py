"""The backward pass's float32 workspace, and the small kernels that set it up and read the gradients out.

It is laid out by head, then by block of queries. Every sequence starts a block of its own, and has at least one.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnhub.plugin import Forward, Problem, Tensors

from ..common.access import Rows, load_tile, lse_offset, rows_of, span_of, store_tile
from ..common.large_lse import has_large_rows, sink_weights, split_lse
from ..common.launch import allocate, ceil_div, launch, padded
from ..common.scores import Features, features_of
from ..common.softmax import exponent_offset
from ..common.tiles import family_of


class Workspace(NamedTuple):
    statistics: Tensor  # every query's base-2 LSE, then every delta = sum(out * d_out) - d_lse
    peaks: Tensor | None  # every query's, see triton/large_lse.py. None if no row can have one
    has_peaks: Tensor | None
    dq_sums: Tensor  # in the register order of the kernel that adds to them
    blocks: int  # of each head
    queries: int  # in a block
    width: int


@triton.jit
def first_block_of(Offsets: tl.tensor, batch: tl.tensor, longest: tl.tensor, QUERIES: tl.constexpr) -> tl.tensor:
    return batch * tl.cdiv(longest, QUERIES) if Offsets is None else tl.load(Offsets + batch) // QUERIES + batch


@triton.jit
def _locate(
    Offsets: tl.tensor, longest: tl.tensor, heads: tl.tensor, blocks: tl.tensor, QUERIES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A program has 64 queries of one head: its span, head and first row, and its place in the workspace."""
    pieces = tl.cdiv(longest, QUERIES) * (QUERIES // 64)
    head, rest = tl.program_id(0) % heads, tl.program_id(0) // heads
    batch, piece = rest // pieces, rest % pieces
    first_block = tl.cast(head, tl.int64) * blocks + first_block_of(Offsets, batch, longest, QUERIES)
    return span_of(Offsets, batch, longest), head, piece * 64, first_block * QUERIES + piece * 64


@triton.jit(do_not_specialize=["lse_stride", "longest", "longest_k", "heads", "group", "blocks"])
def prepare_kernel(
    Q: Rows, K: Rows, Out: Rows, DOut: Rows, F: Features, Lse: tl.tensor, DLse: tl.tensor, DSinks: tl.tensor,
    Statistics: tl.tensor, Peaks: tl.tensor, HasPeaks: tl.tensor, Sums: tl.tensor, Offsets: tl.tensor,
    OffsetsK: tl.tensor, lse_stride: tl.tensor, longest: tl.tensor, longest_k: tl.tensor, heads: tl.tensor,
    group: tl.tensor, blocks: tl.tensor, QUERIES: tl.constexpr, WIDTH: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    span, head, row, at = _locate(Offsets, longest, heads, blocks, QUERIES)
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
            q, keys = load_tile(Q, span, head, row, 64, D), span_of(OffsetsK, span.batch, longest_k)
            peaks, lse = split_lse(lse, HasPeaks, q, K, F, span, keys, head, group, row, 32)
        tl.store(Peaks + at + rows, peaks)
    if DSinks is not None:
        tl.store(DSinks + tl.program_id(0), -tl.sum(sink_weights(F, head, peaks, lse) * delta))
    tl.store(Statistics + at + rows, exponent_offset(lse))
    tl.store(Statistics + tl.cast(heads, tl.int64) * blocks * QUERIES + at + rows, delta)
    if Sums is not None:
        tl.store(Sums + at * WIDTH + tl.arange(0, 64 * WIDTH), 0.0)


@triton.jit(do_not_specialize=["longest", "heads", "blocks"])
def finish_kernel(
    Sums: tl.tensor, DQ: Rows, Offsets: tl.tensor, scale: tl.tensor, longest: tl.tensor, heads: tl.tensor,
    blocks: tl.tensor, QUERIES: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    span, head, row, at = _locate(Offsets, longest, heads, blocks, QUERIES)
    if row >= span.length:
        return
    dq = (tl.load(Sums + at * WIDTH + tl.arange(0, 64 * WIDTH)) * scale).to(DQ.pointer.dtype.element_ty)
    store_tile(DQ, span, head, row, dq.reshape(WIDTH // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(64, WIDTH))


def _programs(problem: Problem, queries: int) -> int:
    return problem.batch * ceil_div(problem.seq_q, queries) * queries // 64 * problem.heads


def prepare(
    problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None, queries: int, width: int,
    with_sums: bool = True,
) -> tuple[Workspace, Any]:  # fmt: skip
    """The workspace, and the gradient of the sinks."""
    assert saved.lse is not None
    is_dense, programs = problem.call == "dense", _programs(problem, queries)
    blocks = (
        problem.batch * ceil_div(problem.seq_q, queries) if is_dense else problem.tokens_q // queries + problem.batch
    )
    rows = problem.heads * blocks * queries
    statistics = allocate(saved.lse, (2 * rows,))
    sums = allocate(saved.lse, (with_sums * rows * width // 32, 32))
    sink_parts = allocate(saved.lse, (programs,), zeroed=True) if problem.sinks_grad else None
    features, peaks, has_peaks = features_of(problem, tensors, family_of("sm_90")), None, None
    if features.large_lse:
        peaks, has_peaks = allocate(saved.lse, (rows,)), allocate(saved.lse, (1,), torch.int32, zeroed=True)
    launch(
        prepare_kernel, (programs,), rows_of(tensors.q), rows_of(tensors.k), rows_of(saved.out), rows_of(d_out),
        features, saved.lse, d_lse, sink_parts, statistics, peaks, has_peaks, sums if with_sums else None,
        tensors.cu_seqlens_q, tensors.cu_seqlens_k, saved.lse.shape[-1], problem.seq_q, problem.seq_k, problem.heads,
        problem.heads // problem.kv_heads, blocks, queries, width, padded(problem.dim), warps=8,
    )  # fmt: skip
    d_sinks = None if sink_parts is None else torch.sum(sink_parts.view(-1, problem.heads), 0)
    return Workspace(statistics, peaks, has_peaks, sums, blocks, queries, width), d_sinks


def finish(problem: Problem, tensors: Tensors, workspace: Workspace) -> Tensor:
    dq = allocate(tensors.q, tensors.q.shape)
    launch(
        finish_kernel, (_programs(problem, workspace.queries),), workspace.dq_sums, rows_of(dq), tensors.cu_seqlens_q,
        problem.scale, problem.seq_q, problem.heads, workspace.blocks, workspace.queries, workspace.width, warps=8,
    )  # fmt: skip
    return dq


@triton.jit(do_not_specialize=["rows", "copies"])
def sum_copies_kernel(
    Parts: tl.tensor, Total: tl.tensor, rows: tl.tensor, copies: tl.tensor, DIM: tl.constexpr, ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    exists, total = (row < rows) & (column < DIM), tl.zeros([ROWS, WIDTH], tl.float32)
    for copy in range(copies):
        total += tl.load(Parts + (row * copies + copy) * DIM + column, mask=exists).to(tl.float32)
    tl.store(Total + row * DIM + column, total.to(Total.dtype.element_ty), mask=exists)


def sum_copies(parts: Tensor, heads: int) -> Tensor:
    """Sum neighbouring heads of a contiguous (..., heads * copies, dim)."""
    *outer, all_heads, dim = parts.shape
    total = allocate(parts, (*outer, heads, dim))
    rows = total.numel() // dim
    launch(sum_copies_kernel, (ceil_div(rows, 32),), parts, total, rows, all_heads // heads, dim, 32, padded(dim))
    return total
