"""Gradients whose sums are split among programs. Each split writes a head of its own, and one launch adds them up."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .access import new_like
from .launch import Launcher, ceil_div, padded

_ROWS = 32


def new_parts(x: Tensor, splits: int, dtype: torch.dtype) -> Tensor:
    """Room for the gradient of `x`: (..., heads * splits, dim) in `dtype` or, unsplit, the gradient itself."""
    if splits == 1:
        return new_like(x)
    *outer, heads, dim = x.shape
    return x.new_empty(size=(*outer, heads * splits, dim), dtype=dtype)


@triton.jit
def _sum_rows(
    Parts: tl.tensor, Total: tl.tensor, rows: tl.tensor, splits: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    exists, total = (row < rows) & (column < DIM), tl.zeros([ROWS, WIDTH], tl.float32)
    for split in range(splits):
        total += tl.load(Parts + (row * splits + split) * DIM + column, mask=exists).to(tl.float32)
    tl.store(Total + row * DIM + column, total.to(Total.dtype.element_ty), mask=exists)


@triton.jit(do_not_specialize=["rows", "splits"])
def sum_splits_kernel(
    Parts: tl.tensor, OtherParts: tl.tensor, Total: tl.tensor, OtherTotal: tl.tensor, rows: tl.tensor,
    splits: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr, OTHER_DIM: tl.constexpr, OTHER_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    if tl.program_id(1) == 0:
        _sum_rows(Parts, Total, rows, splits, DIM, WIDTH, ROWS)
    else:
        _sum_rows(OtherParts, OtherTotal, rows, splits, OTHER_DIM, OTHER_WIDTH, ROWS)


def sum_splits(launcher: Launcher, parts: Sequence[Tensor], operands: Sequence[Tensor], splits: int) -> Any:
    """The gradients of one or two operands that have the same rows, from what `new_parts` gave for them."""
    if splits == 1:
        return parts
    totals = [new_like(x) for x in operands]
    dim, other_dim = totals[0].shape[-1], totals[-1].shape[-1]
    rows, widths = totals[0].numel() // dim, (dim, padded(dim), other_dim, padded(other_dim))
    arguments = parts[0], parts[-1], totals[0], totals[-1], rows, splits, *widths, _ROWS
    grid = ceil_div(rows, _ROWS), len(parts), 1
    launcher.launch(sum_splits_kernel, grid, arguments, parts[0].get_device(), (parts[0].dtype, dim, other_dim))
    return totals
