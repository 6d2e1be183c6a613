"""Split-KV: several programs share the keys of a row, and a second launch merges what they found.

`Parts` holds an output for each row and split, with the rows numbered as in the LSE. After them all come a peak and a
sum for each. A huge LSE would have no bits left for the sum.
"""

from collections.abc import Hashable

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnhub.plugin import Problem

from .access import Rows, Span, head_pointer
from .launch import Launcher, ceil_div
from .softmax import LOWEST

MAX_SPLITS = 128


@triton.jit
def share_of(
    start: tl.tensor, end: tl.tensor, split: tl.tensor, splits: tl.tensor, BLOCK: tl.constexpr, LEAST: tl.constexpr = 1
) -> tuple[tl.tensor, ...]:
    """This split's whole blocks of the positions from `start` to `end`. Without `splits`, all of them."""
    start = start // BLOCK * BLOCK
    if splits is not None:
        share = tl.cdiv(tl.maximum(tl.cdiv(end - start, splits), LEAST), BLOCK) * BLOCK
        start += split * share
        end = tl.minimum(start + share, end)
    return start, end


@triton.jit
def store_part(
    Parts: tl.tensor, part: tl.tensor, all_parts: tl.tensor, exists: tl.tensor, column: tl.tensor, out: tl.tensor,
    peak: tl.tensor, total: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    columns = column + tl.arange(0, out.shape[1])[None, :]
    tl.store(Parts + part[:, None] * WIDTH + columns, out, mask=exists[:, None] & (columns < WIDTH))
    tl.store(Parts + all_parts * WIDTH + part, peak, mask=exists & (column == 0))
    tl.store(Parts + all_parts * (WIDTH + 1) + part, total, mask=exists & (column == 0))


@triton.jit(do_not_specialize=["heads", "splits", "lse_stride"])
def merge_kernel(
    Parts: tl.tensor, Out: Rows, Lse: tl.tensor, heads: tl.tensor, splits: tl.tensor, lse_stride: tl.tensor,
    SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program merges some columns of one row."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    parts, exists = row * splits + tl.arange(0, SPLITS), tl.arange(0, SPLITS) < splits
    all_parts = tl.num_programs(0).to(tl.int64) * splits
    peaks = tl.load(Parts + all_parts * Out.width + parts, mask=exists, other=LOWEST)
    totals = tl.load(Parts + all_parts * (Out.width + 1) + parts, mask=exists, other=0.0)
    inside = exists[:, None] & (columns < Out.width)[None, :]
    outs = tl.load(Parts + parts[:, None] * Out.width + columns[None, :], mask=inside, other=0.0)
    peak = tl.max(peaks, 0)
    weights = tl.exp(peaks - peak) * totals
    total = tl.sum(weights, 0)
    out = tl.sum(outs * weights[:, None], 0) / tl.where(total == 0, 1.0, total)
    token = Span(row // lse_stride // heads, row % lse_stride, 1)
    pointers = head_pointer(Out, token, row // lse_stride % heads) + columns
    tl.store(pointers, out.to(Out.pointer.dtype.element_ty), mask=columns < Out.width)
    if Lse is not None:
        tl.store(Lse + row, peak + tl.log(total), mask=tl.program_id(1) == 0)


def new_output_parts(problem: Problem, q: Tensor, splits: int) -> Tensor:
    return q.new_empty(size=(problem.tokens_q * problem.heads * splits * (problem.dim_v + 2),), dtype=torch.float32)


def merge(
    launcher: Launcher, problem: Problem, parts: Tensor, splits: int, out: tuple[Rows, Hashable], lse: Tensor | None,
    lse_stride: int,
) -> None:  # fmt: skip
    """`out` is what `Layout.result` gave."""
    most, width = (8, 128) if splits <= 8 else (32, 64) if splits <= 32 else (MAX_SPLITS, 32)
    grid = problem.tokens_q * problem.heads, ceil_div(problem.dim_v, width), 1
    arguments = parts, out[0], lse, problem.heads, splits, lse_stride, most, width
    launcher.launch(merge_kernel, grid, arguments, parts.get_device(), (out[1], most), warps=1)
