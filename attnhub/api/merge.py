"""Combining attention over disjoint sets of keys."""

from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor

from attnhub.call import check_tensors as check
from attnhub.call.check_scalars import shown

_AXES = {"bshd": "(B, Sq, H, Dv) or (tokens, H, Dv)", "bhsd": "(B, H, Sq, Dv) or (H, tokens, Dv)"}


def merge(
    outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor, *, layout: Literal["bshd", "bhsd"] = "bshd"
) -> tuple[Tensor, Tensor]:
    """The attention over all keys, from the results over disjoint parts of them. Differentiable.

    Args:
        outs: One output a part: (B, Sq, H, Dv), or packed (tokens, H, Dv).
        lses: One LSE a part: (B, H, Sq), or packed (H, tokens). A part is absent from rows where it is -inf.
        layout: "bhsd" takes and returns outputs of (B, H, Sq, Dv), as `attention` does.

    Returns:
        The output and the LSE, shaped as one part's.
    """
    if not isinstance(layout, str) or layout not in _AXES:
        raise ValueError(f'layout must be "bshd" or "bhsd", but is {shown(layout)}')
    is_stacked = isinstance(outs, Tensor)
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    _check_parts(outs, lses, layout)
    if layout == "bhsd":
        out, lse = _merged([out.transpose(-3, -2) for out in outs], lses)
        return out.transpose(-3, -2), lse
    if not is_stacked:  # torch.stack does not keep its inputs' strides
        _refuse_swapped_axes(outs)
    return _merged(outs, lses)


def _merged(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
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


def _check_parts(outs: list[Tensor], lses: list[Tensor], layout: str) -> None:
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"outs and lses must have one entry a part, at least one, but have {len(outs)} and {len(lses)}"
        )
    first = check.floats("outs[0]", outs[0], None, may_be_sharded=True)
    if first.ndim not in (3, 4):
        raise ValueError(f"outs must be {_AXES[layout]}, but outs[0] is {tuple(first.shape)}")
    lse_shapes = {"bshd": (*first.shape[:-3], first.shape[-2], first.shape[-3]), "bhsd": tuple(first.shape[:-1])}
    for at, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        check.floats(f"outs[{at}]", out, None, may_be_sharded=True)
        check.floats(f"lses[{at}]", lse, None, may_be_sharded=True)
        if out.device != first.device or lse.device != first.device:
            raise ValueError(f"outs[{at}] and lses[{at}] must be on {first.device}, not {out.device} and {lse.device}")
        if out.shape != first.shape or out.dtype != first.dtype:
            raise ValueError(
                f"outs[{at}] is {out.dtype} {tuple(out.shape)}, but outs[0] is {first.dtype} {tuple(first.shape)}"
            )
        if lse.shape != lse_shapes[layout]:
            other = "bhsd" if layout == "bshd" else "bshd"
            raise ValueError(
                f"lses[{at}] must have shape {lse_shapes[layout]} to go with outputs of {tuple(first.shape)}, but has "
                f"{tuple(lse.shape)}" + (f'. That fits layout="{other}"' if lse.shape == lse_shapes[other] else "")
            )


def _refuse_swapped_axes(outs: list[Tensor]) -> None:
    """With as many queries as heads, both layouts have the same shapes, but `attention` gives "bhsd" as a transpose.

    The converse cannot be seen: a contiguous part may have either layout.
    """
    for at, out in enumerate(outs):
        if 0 < out.stride(-3) < out.stride(-2) and out.shape[-3] == out.shape[-2] > 1:
            raise ValueError(
                f'outs[{at}] has the strides of an output in layout "bhsd", and as many queries as heads: pass '
                f'layout="bhsd". If it is {_AXES["bshd"]} all the same, pass its contiguous()'
            )
