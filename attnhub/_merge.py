"""Combining attention over disjoint sets of keys."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from attnhub.checks import tensors as check
from attnhub.checks.scalars import shown


def merge(outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """The attention over all keys, from the results over disjoint parts of them. Differentiable.

    Args:
        outs: One output a part: (B, Sq, H, Dv), or packed (tokens, H, Dv).
        lses: One LSE a part: (B, H, Sq), or packed (H, tokens). A part is absent from rows where it is -inf.

    Returns:
        The output and the LSE, shaped as one part's.
    """
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    _check_parts(outs, lses)
    stacked = torch.stack(lses).to(check.statistics_dtype(outs[0].dtype))
    top = stacked.detach().amax(0)
    empty = top == -torch.inf
    top = top.masked_fill(empty, 0)
    weights = (stacked - top).exp()
    total = weights.sum(0).masked_fill(empty, 1)
    shares, absent = (weights / total).mT[..., None], (stacked == -torch.inf).mT[..., None]
    out = outs[0].masked_fill(absent[0], 0) * shares[0]
    for part in range(1, len(outs)):
        out = out + outs[part].masked_fill(absent[part], 0) * shares[part]
    return out.to(outs[0].dtype).contiguous(), (top + total.log()).masked_fill(empty, -torch.inf)


def _parts(name: str, value: object) -> list[Tensor]:
    if not isinstance(value, Iterable) or (isinstance(value, Tensor) and value.ndim == 0):
        raise TypeError(f"{name} must be a sequence of tensors, one a part, but is {shown(value)}")
    return list(value)


def _check_parts(outs: list[Tensor], lses: list[Tensor]) -> None:
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"outs and lses must have one entry a part, at least one, but have {len(outs)} and {len(lses)}"
        )
    first = check.floats("outs[0]", outs[0], None)
    if first.ndim not in (3, 4):
        raise ValueError(f"outs must be (B, Sq, H, Dv) or (tokens, H, Dv), but outs[0] is {tuple(first.shape)}")
    lse_shape = (*first.shape[:-3], first.shape[-2], first.shape[-3])
    for at, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        check.floats(f"outs[{at}]", out, None)
        check.floats(f"lses[{at}]", lse, None)
        if out.device != first.device or lse.device != first.device:
            raise ValueError(f"outs[{at}] and lses[{at}] must be on {first.device}, not {out.device} and {lse.device}")
        if out.shape != first.shape or out.dtype != first.dtype:
            raise ValueError(
                f"outs[{at}] is {out.dtype} {tuple(out.shape)}, but outs[0] is {first.dtype} {tuple(first.shape)}"
            )
        if lse.shape != lse_shape:
            raise ValueError(
                f"lses[{at}] must have shape {lse_shape} to go with outputs of {tuple(first.shape)}, but has "
                f'{tuple(lse.shape)}. Outputs in layout "bhsd" need .transpose(1, 2) first'
            )
