"""Dense and packed calls on DTensors. Each rank attends to its own part of the batch and of the heads.

As in PyTorch's SDPA, the query's placements decide, and whatever is placed otherwise is redistributed.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Size, Tensor

from attnhub.call import check_scalars
from attnhub.call import check_tensors as check
from attnhub.call.arguments import SCALARS_OF, TENSORS_OF
from attnhub.call.errors import UnsupportedError
from attnhub.call.inputs import CallKind, Tensors
from attnhub.call.sizes import SIZES_OF, Bounds
from attnhub.runtime.axes import BROADCASTING, Axis, position

_DROPOUT = [row.name for row in SCALARS_OF["dense"]].index("dropout_p")


def is_sharded(x: Any) -> bool:
    return type(x) is not Tensor and isinstance(x, Tensor) and hasattr(x, "device_mesh")


def attend(
    run: Callable[..., Sequence[Any]], kind: CallKind, tensors: Any, scalars: tuple[Any, ...], bounds: Bounds,
    choice: str,
) -> tuple[Any, Any]:  # fmt: skip
    """`run` takes the other arguments, with this rank's tensors."""
    from torch.distributed.tensor import DTensor, Partial  # slow to import, and loaded by whoever made a DTensor

    named = Tensors(*tensors)
    _check(kind, named, bounds)
    q: Any = named.q
    mesh, axes = q.device_mesh, _axes_of(q, named.k.shape[-2])
    is_copied = any(axis is None and size > 1 for axis, size in zip(axes, _shape_of(mesh), strict=True))
    if is_copied and check_scalars.dropout_rate("dropout_p", scalars[_DROPOUT]) > 0:
        raise UnsupportedError(
            "dropout needs DTensors that are sharded over the batch or the heads along every axis of their mesh: "
            "ranks that hold the same sequences would each draw their own mask"
        )

    def local(name: str, x: Any) -> Tensor:
        placements = _placements(name, x.shape, axes, q.shape)
        # What all shards read gets a part of its gradient from each.
        summed = [
            Partial() if axis and each.is_replicate() else each for axis, each in zip(axes, placements, strict=True)
        ]
        return x.redistribute(placements=placements).to_local(grad_placements=summed)

    def whole(name: str, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        strides = tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))
        placements = _placements(name, shape, axes, q.shape)
        return DTensor.from_local(x, mesh, placements, shape=Size(shape), stride=strides)

    own = [None if x is None else local(name, x) for name, x in zip(Tensors._fields, tensors, strict=True)]
    if named.cu_seqlens_k is named.cu_seqlens_q:  # which is how equal lengths are known
        own[Tensors._fields.index("cu_seqlens_k")] = own[Tensors._fields.index("cu_seqlens_q")]
    out, lse = run(kind, tuple(own), scalars, bounds, choice)[:2]
    out = whole("out", out, (*q.shape[:-1], named.v.shape[-1]))
    return out, whole("lse", lse, (*q.shape[:-3], q.shape[-2], q.shape[-3])) if scalars[2] else None


def _check(kind: CallKind, tensors: Any, bounds: Bounds) -> None:
    """The shapes of the whole call, since those of a rank's parts may agree by chance."""
    for at, row in TENSORS_OF[kind]:
        x, name = tensors[at], row.label or row.name
        if x is None and kind not in row.required_by:
            continue
        if row.name in ("block_mask", "score_mod"):
            raise TypeError(
                "q is a DTensor, but must be a plain tensor with a score_mod or a block mask: pass its to_local()"
            )
        if not is_sharded(x):
            raise TypeError(f"q is a DTensor, so {name} must be one too, but is {check_scalars.shown(x)}")
        if x.device_mesh != tensors.q.device_mesh:
            raise ValueError(
                f"{name} and q must share a device mesh, but have {x.device_mesh} and {tensors.q.device_mesh}"
            )
        if at < 3:
            check.operand(
                name, x, check.LAYOUTS["bshd"] if kind == "dense" else check.PACKED, None, may_be_sharded=True
            )
    SIZES_OF[kind](tensors, bounds, True)


def _shape_of(mesh: Any) -> list[int]:
    return [mesh.size(at) for at in range(mesh.ndim)]  # torch.compile cannot read `mesh.shape` in torch 2.11


def _axes_of(q: Any, kv_heads: int) -> list[Axis | None]:
    """For each axis of the mesh, what it divides. None where each of its ranks computes the whole."""
    from torch.distributed.tensor import Shard

    axes: list[Axis | None] = []
    head_shards = 1
    for placement, ranks in zip(q.placements, _shape_of(q.device_mesh), strict=True):
        at = placement.dim if type(placement) is Shard else -1
        # A query head must land on the rank that has its keys.
        keeps_groups = kv_heads == q.shape[-2] or kv_heads == 1 or kv_heads % (head_shards * ranks) == 0
        if at == position("q", q.ndim, "heads") and keeps_groups:
            axes.append("heads")
            head_shards *= ranks
        else:
            axes.append("batch" if at == position("q", q.ndim, "batch") else None)
    return axes


def _placements(name: str, shape: Sequence[int], axes: Sequence[Axis | None], q_shape: Sequence[int]) -> list[Any]:
    from torch.distributed.tensor import Replicate, Shard

    placements: list[Any] = []
    for axis in axes:
        at = None if axis is None else position(name, len(shape), axis)
        if at is not None and shape[at] == 1 and name in (*BROADCASTING, "k", "v"):
            is_shared = q_shape[-2 if axis == "heads" else 0] != 1
            at = None if is_shared else at
        placements.append(Replicate() if at is None else Shard(at))
    return placements
