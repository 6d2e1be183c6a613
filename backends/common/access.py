"""Finding a program's work, and moving tiles of (batch, seq, heads, dim) or (tokens, heads, dim) tensors."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnhub.plugin import Problem

from .launch import constant, new_tuple

# Heads whose blocks are interleaved. A few balance the load; all of them would overflow the L2 cache.
INTERLEAVED_HEADS = tl.constexpr(4)
_MAX_ROW_STRIDE = 2**31 // 256  # offsets inside a tile are 32-bit
ALIGNMENTS = [constant(math.gcd(bits, 8)) for bits in range(8)]  # of some strides, by the low bits of their OR


class Rows(NamedTuple):
    """A tensor as one kernel argument.

    The row stride is a compile-time constant, which turns row addresses into immediate offsets and frees registers.
    It depends on the model's widths, not on a length. A kernel that gains nothing by that can use `variable_stride`.
    """

    pointer: Any
    batch_stride: Any
    head_stride: Any
    row_stride: Any
    width: Any
    alignment: Any  # divides the batch and head strides. Triton itself only looks for multiples of 16


def variable_stride(row: int) -> Any:
    """One build serves all multiples of 16. Of any other stride, only a constant tells Triton the alignment."""
    return constant(row) if row & 15 else row


class Layout:
    """What is known in advance of a tensor with these heads and this width."""

    def __init__(self, heads: int, width: int, row_stride: Callable[[int], Any] = constant) -> None:
        self.width, self._row, self.row_stride = constant(width), heads * width, row_stride
        self._contiguous = width, row_stride(self._row), self.width, constant(math.gcd(width, 8))

    def result(self, x: Tensor, seq: int) -> tuple[Rows, Hashable]:
        """A new tensor as Rows, and its part of a launch's variant. `seq` is 0 if it is packed."""
        batch = seq * self._row
        rows = new_tuple(Rows, (x, batch) + self._contiguous)  # noqa: RUF005, since unpacking is slower
        return rows, (batch & 15, batch.bit_length())

    def parts(self, x: Tensor, seq: int, splits: int) -> tuple[Rows, Hashable]:
        """`result` for what splits.py made. Its row stride is no constant, or each number of splits would be built."""
        if splits == 1:
            return self.result(x, seq)
        (head, _, width, alignment), row = self._contiguous, splits * self._row
        batch = seq * row
        variant = batch & 15, batch.bit_length(), row & 15, row.bit_length()
        return new_tuple(Rows, (x, batch, head, row, width, alignment)), variant


class Layouts:
    """Those of a problem's tensors, and of their gradients."""

    def __init__(self, problem: Problem, row_stride: Callable[[int], Any] = constant) -> None:
        self.q, self.out, self.k, self.v = (
            Layout(heads, width, row_stride)
            for heads in (problem.heads, problem.kv_heads) for width in (problem.dim, problem.dim_v)
        )  # fmt: skip


def rows_of(*operands: tuple[Tensor, Layout]) -> tuple[list[Rows], Hashable]:
    """The caller's tensors as Rows, and their part of a launch's variant."""
    rows: list[Rows] = []
    variant: tuple[int, ...] = ()
    for x, layout in operands:
        strides = x.stride()
        batch, row, head, column = strides if len(strides) == 4 else (0, *strides)
        if column != 1 or row > _MAX_ROW_STRIDE:
            x = x.contiguous()
            batch, row, head, _ = (0, *x.stride())[-4:]
            row = row if row <= _MAX_ROW_STRIDE or x.shape[-3] > 1 else 0
        fields = x, batch, head, layout.row_stride(row), layout.width, ALIGNMENTS[(batch | head) & 7]
        rows.append(new_tuple(Rows, fields))
        variant += x.data_ptr() & 15, row, batch & 15, batch.bit_length(), head & 15, head.bit_length()
    return rows, variant


def new_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def new_output(problem: Problem, q: Tensor) -> Tensor:
    # Sizes parse faster by keyword, and faster still where there are none.
    return new_like(q) if problem.dim_v == problem.dim else q.new_empty(size=(*q.shape[:-1], problem.dim_v))


def new_lse(problem: Problem, q: Tensor) -> Tensor:
    if problem.call == "packed" or problem.packed_queries:
        return q.new_empty(size=(problem.heads, problem.tokens_q), dtype=torch.float32)
    return q.new_empty(size=(problem.batch, problem.heads, problem.seq_q), dtype=torch.float32)


# In place of an LSE and its stride, where none is wanted: a stride of 0 skips the store. None would need another build.
NO_LSE = torch.empty(0, dtype=torch.float32, device="cpu"), 0


class Span(NamedTuple):
    """One sequence's rows in a tensor."""

    batch: Any
    first: Any
    length: Any


@triton.jit
def span_of(Offsets: tl.tensor, batch: tl.tensor, max_seqlen: tl.tensor) -> Span:
    if Offsets is None:
        span = Span(batch, tl.cast(0, tl.int32), max_seqlen)
    else:
        first = tl.load(Offsets + batch)
        span = Span(batch, first, tl.load(Offsets + batch + 1) - first)
    return span


@triton.jit
def locate(blocks: tl.tensor, heads: tl.tensor, HEADS_OUTERMOST: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Program number -> (batch, head, block), a few interleaved heads at a time. A flat grid has no 65535 limit."""
    program = tl.program_id(0)
    first = program // (INTERLEAVED_HEADS * blocks) * INTERLEAVED_HEADS
    width = tl.minimum(INTERLEAVED_HEADS, tl.num_programs(0) // blocks - first)
    rank = program - first * blocks
    pair = first + rank % width
    if HEADS_OUTERMOST:
        batches = tl.num_programs(0) // blocks // heads
        batch, head = pair % batches, pair // batches
    else:
        batch, head = pair // heads, pair % heads
    return batch, head, rank // width


@triton.jit
def head_pointer(X: Rows, span: Span, head: tl.tensor) -> tl.tensor:
    offset = tl.cast(span.batch, tl.int64) * X.batch_stride + tl.cast(head, tl.int64) * X.head_stride
    return X.pointer + offset // X.alignment * X.alignment + tl.cast(span.first, tl.int64) * X.row_stride


@triton.jit
def _tile(
    X: Rows, span: Span, head: tl.tensor, start: tl.tensor, column: tl.tensor, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    rows, columns = tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    inside = rows < span.length - start
    if X.width % COLUMNS != 0 or (X.width & (X.width - 1)) != 0:
        inside &= columns < X.width
    corner = head_pointer(X, span, head) + tl.cast(start, tl.int64) * X.row_stride
    return corner + (rows * X.row_stride + columns), inside


@triton.jit
def load_tile(
    X: Rows, span: Span, head: tl.tensor, start: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    column: tl.tensor = 0, first_live: tl.tensor = None,
) -> tl.tensor:  # fmt: skip
    """Rows from `start` on, with zeros before `first_live` and past the end of the sequence or of a row."""
    pointers, inside = _tile(X, span, head, start, column, ROWS, COLUMNS)
    if first_live is not None:
        inside &= tl.arange(0, ROWS)[:, None] >= first_live - start
    return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def store_tile(X: Rows, span: Span, head: tl.tensor, start: tl.tensor, tile: tl.tensor, column: tl.tensor = 0) -> None:
    pointers, inside = _tile(X, span, head, start, column, tile.shape[0], tile.shape[1])
    tl.store(pointers, tile.to(X.pointer.dtype.element_ty), mask=inside)


@triton.jit
def lse_offset(Offsets: tl.tensor, span: Span, head: tl.tensor, heads: tl.tensor, lse_stride: tl.tensor) -> tl.tensor:
    """Where a sequence's rows start in an LSE of (B, H, Sq) or (H, tokens)."""
    if Offsets is None:
        offset = (tl.cast(span.batch, tl.int64) * heads + head) * lse_stride
    else:
        offset = tl.cast(head, tl.int64) * lse_stride + span.first
    return offset
