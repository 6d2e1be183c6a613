"""The ops of dense and packed calls under `torch.vmap`.

The mapped axis is folded into the batch or else into the heads, so that all samples are one call. Where neither will
do, each sample is a call.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnhub.call.inputs import Tensors
from attnhub.call.tangents import Tangents
from attnhub.runtime import ops
from attnhub.runtime.axes import BROADCASTING, Axis, position
from attnhub.runtime.derivative_ops import NAMES, Kind, OpCall, parse

_RESULTS = "out", "lse"


def _rule(kind: Kind, info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
    call, count = parse(kind, arguments), info.batch_size
    dims = parse(kind, in_dims).all_tensors()
    values = [x if dim is None else x.movedim(dim, 0) for x, dim in zip(call.all_tensors(), dims, strict=True)]
    is_mapped = [dim is not None for dim in dims]
    axes: list[Axis] = ["heads"] if call.is_packed else ["batch", "heads"]
    for axis in axes:
        if _can_fold(call, is_mapped, axis):
            results = _folded_call(call, values, is_mapped, count, axis)
            break
    else:
        results = _call_per_sample(call, values, is_mapped, count)
    return tuple(results), (0,) * len(results)


def _call_per_sample(call: OpCall, values: Sequence[Any], is_mapped: Sequence[bool], count: int) -> list[Tensor]:
    def sample(x: Tensor, at: int) -> Tensor:
        return x[at] if count else x.sum(0).to(x.dtype)  # without a sample, zeros give the shapes of the results

    found = [
        call.with_tensors([sample(x, at) if mapped else x for x, mapped in zip(values, is_mapped, strict=True)]).run()
        for at in range(count or 1)
    ]
    return [torch.stack(each)[:count] for each in zip(*found, strict=True)]


def _names(call: OpCall) -> list[str]:
    """For each of the call's tensors, the one whose axes it has."""
    saved, incoming = _RESULTS[: len(call.saved)], _RESULTS[: len(call.incoming)]
    return [*Tensors._fields[: ops.TENSOR_COUNT], *saved, *incoming, *Tangents._fields * len(call.directions)]


def _can_fold(call: OpCall, is_mapped: Sequence[bool], axis: Axis) -> bool:
    if call.options["dropout_p"]:  # the mask depends on the number of the sequence and of the head
        return False
    if axis == "batch" and call.incoming and call.options["sinks_grad"]:  # it would be summed over the samples
        return False
    # Any rank will do that is large enough: slopes without a batch axis are given one.
    return not any(
        mapped and position(name, 4, axis) is None for name, mapped in zip(_names(call), is_mapped, strict=True)
    )


def _folded_call(
    call: OpCall, values: Sequence[Any], is_mapped: Sequence[bool], count: int, axis: Axis
) -> list[Tensor]:
    shapes: list[Any] = [None if x is None else x.shape[mapped:] for x, mapped in zip(values, is_mapped, strict=True)]
    names = _names(call)
    size = shapes[0][position("q", len(shapes[0]), axis)]
    # A bias and its tangents must keep one shape, and each sample needs a gradient of its own.
    varying = {name for name, mapped in zip(names, is_mapped, strict=True) if mapped}
    varying |= {"bias"} if call.incoming and call.options["bias_grad"] else set()

    def fold(name: str, x: Tensor | None, mapped: bool) -> Tensor | None:
        if x is None:
            return None
        x = x if mapped else x[None]
        if name == "alibi_slopes" and axis == "batch" and x.ndim == 2 and mapped:
            x = x[:, None]
        at = position(name, x.ndim - 1, axis)
        broadcasts = at is not None and name in (*BROADCASTING, "alibi_slopes") and x.shape[at + 1] == 1
        if at is None or (name in BROADCASTING and broadcasts and name not in varying):
            return x[0]
        shape = [count, *x.shape[1:]]
        shape[at + 1] = size if broadcasts else shape[at + 1]
        x = x.expand(shape).movedim(0, at).flatten(at, at + 1)
        return x if name in ("q", "k", "v", "out", *BROADCASTING) else x.contiguous()

    def unfold(name: str, x: Tensor) -> Tensor:
        if x.ndim == 1 and not x.numel() and (name != "sinks" or not call.options["sinks_grad"]):  # it is not needed
            return x.expand(count, 0)
        at = position(name, x.ndim, axis)
        assert at is not None
        each = shapes[names.index(name)][at] if name in ("k", "v") else size
        x = x.unflatten(at, (count, each)).movedim(at, 0)
        return x.sum_to_size(count, *shapes[names.index(name)]) if name == "bias" else x

    results = call.with_tensors([fold(*each) for each in zip(names, values, is_mapped, strict=True)]).run()
    return [unfold(*each) for each in zip(Tangents._fields if call.incoming else _RESULTS, results, strict=True)]


for _kind, _name in NAMES.items():
    torch.library.register_vmap(f"attnhub::{_name}", functools.partial(_rule, _kind), lib=ops.library)
