"""Preparing a block mask, and FlexAttention's call. docs/masks.md has the full meaning of each argument."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnhub.api.attention import attention
from attnhub.call import check_scalars, check_tensors
from attnhub.functions.block_mask import BlockMask, summarize_cells
from attnhub.functions.program import Function, without_repeats
from attnhub.functions.tracing import trace_mask
from attnhub.runtime.function_ops import summarize

Shape = tuple[int, int, int, int]
_PARTIAL, _FULL = 1, 2  # the lists of FlexAttention that name a block


def block_mask(
    source: Any, shape: Sequence[int | None] | None = None, *, block_size: int = 1, device: Any = None
) -> BlockMask:
    """Prepares a mask whose empty blocks are skipped. Make it once, and give it to every layer as `mask`.

    It holds copies of the tensors that it reads, so it stays as it was made, whatever changes afterwards.

    Args:
        source: A function of (b, h, i, j) that says whether query i sees key j, a BlockMask of FlexAttention, or a
            4-D boolean tensor in which True keeps.
        shape: (B, H, Sq, Sk), where B and H may be 1 or None for all alike. A function needs it. A tensor needs it
            only if its last blocks are short, or an axis of size 1 stands for all queries or keys.
        block_size: Each entry of a tensor stands for a square of this many tokens.
        device: By default that of the tensors in `source`. Without any, the current GPU if there is one.
    """
    size = check_scalars.integer("block_size", block_size)
    if size < 1 or (size != 1 and not isinstance(source, Tensor)):
        raise ValueError(f"block_size must be 1 or, if the source is a tensor, more, but is {size}")
    sizes = None if shape is None else _checked_shape(shape)
    device = None if device is None else torch.empty(0, device=device).device  # with its index
    if isinstance(source, Tensor):
        mask = _from_tensor(source if device is None else source.to(device), sizes, size)
    elif _is_flex_mask(source):
        mask = _from_flex(source)
        if sizes is not None and sizes != mask.shape:
            raise ValueError(f"shape is {sizes}, but the source was made for {mask.shape}: leave it out")
    elif not callable(source):
        raise TypeError(
            "source must be a mask function, a BlockMask of FlexAttention or a boolean tensor, but is "
            + check_scalars.shown(source)
        )
    elif sizes is None:
        raise TypeError("a mask function needs a shape, (B, H, Sq, Sk)")
    else:
        return _from_function(source, sizes, device)
    device = device or mask.device
    return BlockMask(mask.shape, _frozen(mask.function, device), mask.blocks.to(device), mask.broadcasts)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention`, with no need for torch.compile.

    Args:
        query: (B, H, Sq, D).
        key: (B, Hk, Sk, D), where B may be 1.
        value: (B, Hk, Sk, Dv), likewise.
        score_mod: A function of (score, b, h, i, j).
        block_mask: That of `attnhub.block_mask`, or that of FlexAttention, which each call converts.
        scale: Multiplies q.k. The default is D ** -0.5.
        enable_gqa: Allows fewer heads in `key` and `value` than in `query`.
        return_lse: Also return the log-sum-exp of each row, (B, H, Sq), with a gradient.
    """
    for name, x in ("query", query), ("key", key), ("value", value):
        check_tensors.operand(name, x, check_tensors.LAYOUTS["bhsd"], None)
    if not check_scalars.flag("enable_gqa", enable_gqa) and query.shape[1] != key.shape[1]:
        raise ValueError(f"query has {query.shape[1]} heads and key has {key.shape[1]}, which needs enable_gqa=True")
    if key.shape[0] == 1 and value.shape[0] == 1 and query.shape[0] != 1:
        key, value = key.expand(query.shape[0], -1, -1, -1), value.expand(query.shape[0], -1, -1, -1)
    if _is_flex_mask(block_mask):
        block_mask = _from_flex(block_mask)
    elif block_mask is not None and not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask must be a BlockMask or None, but is {check_scalars.shown(block_mask)}")
    return attention(
        query, key, value, mask=block_mask, score_mod=score_mod, scale=scale, layout="bhsd",
        return_lse=check_scalars.flag("return_lse", return_lse),
    )  # fmt: skip


def _checked_shape(shape: Any) -> Shape:
    if not isinstance(shape, tuple | list) or len(shape) != 4:
        raise TypeError(f"shape must be (B, H, Sq, Sk), but is {check_scalars.shown(shape)}")
    batch, heads, seq_q, seq_k = (
        1 if size is None and axis < 2 else check_scalars.length_bound("each size in shape", size)
        for axis, size in enumerate(shape)
    )
    return batch, heads, seq_q, seq_k


def _is_flex_mask(x: Any) -> bool:
    return hasattr(x, "kv_indices")  # importing its class would import the compiler


def _frozen(function: Function, device: torch.device) -> Function:
    """With its own tensors. Otherwise a write to one would change the mask in its partial blocks alone."""
    for x in function.tensors:
        check_tensors.tensor("a tensor that the mask function reads", x, None)
    return function.copied_to(device)


def _from_function(source: Callable[..., Any], shape: Shape, device: torch.device | None) -> BlockMask:
    target = device or torch.empty(0, device="cuda" if torch.cuda.is_available() else None).device
    function, ignores = trace_mask(source, target)
    if device is None and function.tensors and function.tensors[0].device != target:
        return _from_function(source, shape, function.tensors[0].device)
    function.check_limits("the mask function", shape)
    function = _frozen(function, target)
    distinct = 1 if ignores[0] else shape[0], 1 if ignores[1] else shape[1], shape[2], shape[3]
    return BlockMask(shape, function, summarize(function, distinct, target), ignores)


def _from_tensor(source: Tensor, shape: Shape | None, size: int) -> BlockMask:
    if check_tensors.tensor("source", source, None).dtype != torch.bool or source.ndim != 4:
        raise TypeError(f"source must be boolean (True keeps) and 4-D, but is {check_scalars.shown(source)}")
    shape = shape or (source.shape[0], source.shape[1], source.shape[2] * size, source.shape[3] * size)
    counts = shape[0], shape[1], (shape[2] + size - 1) // size, (shape[3] + size - 1) // size
    for given, count in zip(source.shape, counts, strict=True):
        if given != 1 and given != count:
            raise ValueError(
                f"for the shape {shape} and block_size {size}, each axis of source must be that of {counts} or 1, but "
                f"its shape is {tuple(source.shape)}"
            )
    cells = without_repeats(source)
    cells = cells.expand(-1, -1, counts[2], counts[3])
    function = trace_mask(lambda b, h, i, j: _cell_at(cells, (size, size), b, h, i, j), cells.device)[0]
    if size == 1:
        return BlockMask(shape, function, summarize(function, cells.shape, cells.device))
    return BlockMask(shape, function, summarize_cells(cells, ~cells, (size, size), shape[2:]))


def _cell_at(cells: Tensor, size: tuple[int, int], b: Any, h: Any, i: Any, j: Any) -> Any:
    row, column = i if size[0] == 1 else i // size[0], j if size[1] == 1 else j // size[1]
    return cells[0 if cells.shape[0] == 1 else b, 0 if cells.shape[1] == 1 else h, row, column]


def _from_flex(source: Any) -> BlockMask:
    """As in FlexAttention's kernels: a block in neither list is hidden, and only a partial one asks the function."""
    from torch.nn.attention.flex_attention import noop_mask

    size, (seq_q, seq_k), mask_mod = source.BLOCK_SIZE, source.seq_lengths, source.mask_mod
    columns = (seq_k + size[1] - 1) // size[1]
    cells = source.kv_indices.new_zeros((*source.kv_num_blocks.shape, columns + 1), dtype=torch.uint8)
    lists = (
        (source.kv_num_blocks, source.kv_indices, _FULL if mask_mod is noop_mask else _PARTIAL),
        (source.full_kv_num_blocks, source.full_kv_indices, _FULL),
    )
    for counts, indices, kind in lists:
        if counts is not None:
            is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            cells.scatter_(-1, indices.long().where(is_listed & (indices >= 0), columns).clamp(max=columns), kind)
    cells = cells[(None,) * (4 - cells.ndim)]
    if cells.ndim != 4 or cells.shape[2] * size[0] < seq_q:
        raise ValueError(
            f"the BlockMask's lists, {tuple(source.kv_indices.shape)}, do not cover (B, H, {seq_q}, Sk). After slicing "
            "one, set its seq_lengths and its mask_mod"
        )

    def keeps(b: Any, h: Any, i: Any, j: Any) -> Any:
        cell = _cell_at(cells, size, b, h, i, j)
        return (cell == _FULL) | ((cell == _PARTIAL) & mask_mod(b, h, i, j))

    function, ignores = trace_mask(keeps, cells.device)
    for x in function.tensors:
        if x.device != cells.device:
            raise ValueError(f"the BlockMask is on {cells.device}, but its function reads a tensor on {x.device}")
    blocks = summarize_cells(cells != 0, cells != _FULL, size, (seq_q, seq_k))
    return BlockMask((cells.shape[0], cells.shape[1], seq_q, seq_k), function, blocks, ignores)
