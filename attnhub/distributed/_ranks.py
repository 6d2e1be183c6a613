"""The ranks of a group, and the two ways in which tensors travel between them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from attnhub.call.check_scalars import shown

Group: TypeAlias = "dist.ProcessGroup | DeviceMesh | None"


class Ranks(NamedTuple):
    group: "dist.ProcessGroup"
    rank: int  # this process's, within the group
    size: int


def ranks_of(group: Group) -> Ranks:
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError("attnhub.distributed needs torch.distributed.init_process_group() to have been called")
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"group must be a 1-D mesh, but has shape {tuple(group.shape)}. Pass the axis that splits the "
                "sequence, as in mesh['cp']"
            )
        group = group.get_group()
    found = dist.group.WORLD if group is None else group
    if not isinstance(found, dist.ProcessGroup):
        raise TypeError(f"group must be None, a DeviceMesh or a process group of this rank, but is {shown(group)}")
    return Ranks(found, dist.get_rank(found), dist.get_world_size(found))


class Handover:
    """Tensors on their way to the next rank, while the previous rank's arrive. Starts at once."""

    def __init__(self, tensors: Sequence[Tensor], ranks: Ranks, first_tag: int = 0) -> None:
        self._sent = self._received = [x.contiguous() for x in tensors]
        self._requests: list[Any] = []
        if ranks.size > 1:
            self._received = [torch.empty_like(x) for x in self._sent]
            moves = (dist.isend, self._sent, ranks.rank + 1), (dist.irecv, self._received, ranks.rank - 1)
            operations = [
                dist.P2POp(move, x, group=ranks.group, group_peer=peer % ranks.size, tag=tag)
                for move, buffers, peer in moves
                for tag, x in enumerate(buffers, first_tag)
            ]
            self._requests = dist.batch_isend_irecv(operations)

    def wait(self) -> list[Tensor]:
        for request in self._requests:
            request.wait()
        received, self._sent, self._received, self._requests = self._received, [], [], []
        return received


def all_to_all(ranks: Ranks, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Row r of each tensor goes to rank r, and row r of each result comes from it. Differentiable."""
    return _AllToAll.apply(ranks, *tensors)


class _AllToAll(torch.autograd.Function):
    """One node for all the tensors, so that every rank's backward pass sends them in the same order."""

    @staticmethod
    def forward(ctx: Any, ranks: Ranks, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.ranks = ranks
        sent = [x.contiguous() for x in tensors]
        received = tuple(torch.empty_like(x) for x in sent)
        requests = [
            dist.all_to_all_single(into, x, group=ranks.group, async_op=True)
            for into, x in zip(received, sent, strict=True)
        ]
        for request in requests:
            request.wait()
        return received

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *all_to_all(ctx.ranks, *gradients)
