"""flash-attn's rotary operator, in plain PyTorch."""

import torch
from torch import Tensor

from attnhub.call import check_tensors as check
from attnhub.flash_attn import _arguments
from attnhub.flash_attn._rotation import rotate_by_position
from attnhub.integrations.errors import raising_runtime_errors

__all__ = ["apply_rotary"]


@raising_runtime_errors
def apply_rotary(
    x: Tensor, cos: Tensor, sin: Tensor, seqlen_offsets: int | Tensor = 0, cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None, interleaved: bool = False, inplace: bool = False, conjugate: bool = False,
) -> Tensor:  # fmt: skip
    """Turn the first rotary-dim channels of each token by its position. A position beyond the tables gives NaN.

    Args:
        x: (B, S, H, D), or (tokens, H, D) with `cu_seqlens`.
        cos: (positions, rotary dim / 2).
        sin: As `cos`.
        seqlen_offsets: The position of each sequence's first token, as an int or (B,).
        cu_seqlens: (B + 1,) offsets of packed sequences.
        max_seqlen: An upper bound on their lengths.
        interleaved: Pair neighbouring channels, rather than the two halves of the rotary dim.
        inplace: Also write the result into x. Gradients flow through the result that is returned.
        conjugate: Turn the other way.
    """
    check.operand("x", x, check.LAYOUTS["bshd"] if cu_seqlens is None else check.PACKED, None)
    _check_tables(cos, sin, x)
    positions = _positions(x, seqlen_offsets, cu_seqlens)
    longest = x.shape[1] if cu_seqlens is None else max_seqlen
    if isinstance(seqlen_offsets, int) and isinstance(longest, int) and seqlen_offsets + longest > cos.shape[0]:
        raise ValueError(f"cos must have a row for each of {seqlen_offsets + longest} positions, but has {len(cos)}")
    is_learned = cos.requires_grad or sin.requires_grad  # their gradients need x as it was
    source = x.clone() if inplace and is_learned else x
    out = rotate_by_position(source, cos, -sin if conjugate else sin, positions, bool(interleaved))
    if not inplace:
        return out
    # Past autograd, as flash-attn's kernel writes: callers pass the views of a split, which autograd would refuse.
    x.data.copy_(out.detach())
    return out if out.requires_grad else x


def _check_tables(cos: Tensor, sin: Tensor, x: Tensor) -> None:
    for name, table in ("cos", cos), ("sin", sin):
        check.operand(name, table, ("positions", "rotary dim / 2"), x.device)
    if cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos and sin must share a shape with at most {x.shape[-1] // 2} columns, but have {tuple(cos.shape)} "
            f"and {tuple(sin.shape)}"
        )


def _positions(x: Tensor, firsts: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Broadcasts to the axes of x before its heads."""
    steps = torch.arange(x.shape[-3], device=x.device)
    offsets = None if cu_seqlens is None else check.indices("cu_seqlens", cu_seqlens, None, x.device)
    batch = x.shape[0] if offsets is None else offsets.shape[0] - 1
    if isinstance(firsts, Tensor):
        starts = check.indices("seqlen_offsets", firsts, batch, x.device)
    else:
        starts = steps.new_full((1 if offsets is None else batch,), _arguments.integer("seqlen_offsets", firsts))
    if offsets is None:
        return starts[:, None] + steps
    sequence = torch.searchsorted(offsets[1:-1], steps, right=True)
    is_padding = (steps < offsets[0]) | (steps >= offsets[-1])
    return (steps + (starts - offsets[:-1])[sequence]).masked_fill(is_padding, 0)
