"""Which tokens each rank holds."""

from typing import Any, Literal

import torch
from torch import Tensor

from attnhub.call import check_scalars as scalars
from attnhub.call import check_tensors as check
from attnhub.distributed._agreement import agreement
from attnhub.distributed._ranks import Group, all_to_all, ranks_of

Order = Literal["contiguous", "zigzag", "striped"]


def shard_sequence(x: Tensor, group: Group = None, *, order: Order, dim: int = 1) -> Tensor:
    """This rank's tokens of a whole sequence, as a new tensor. Differentiable, and sends nothing.

    Args:
        x: Anything with a sequence axis: token ids, position ids, labels, hidden states.
        group: A process group, a 1-D DeviceMesh, or None for all ranks.
        order: With N ranks, "contiguous" gives rank r the r-th of N equal chunks. "zigzag" gives it the r-th and the
            r-th last of 2N, so that under a causal mask all ranks have the same work. "striped" gives it tokens r,
            r + N, r + 2N and so on, which also evens out packed documents.
        dim: The sequence axis.
    """
    ranks, dim = ranks_of(group), _axis(x, dim)
    chunks = ranks.size * len(chunks_of(order, 0, 1))
    if x.shape[dim] % chunks:
        raise ValueError(
            f"x has {x.shape[dim]} tokens on axis {dim}, but order={order!r} on {ranks.size} ranks needs a multiple "
            f"of {chunks}: pad the sequence"
        )
    pieces = _cut(x, chunks, order, dim)
    return torch.cat([pieces[chunk] for chunk in chunks_of(order, ranks.rank, ranks.size)], dim)


@torch.compiler.disable
def gather_sequence(x: Tensor, group: Group = None, *, order: Order, dim: int = 1) -> Tensor:
    """The whole sequence on every rank, from each rank's shard. The arguments are those of `shard_sequence`.

    The gradient of a shard is the sum of all ranks' gradients for its tokens.
    """
    ranks = ranks_of(group)
    with agreement("gather_sequence", ranks, x) as terms:
        dim = _axis(x, dim)
        check_shard("x", x.shape[dim], order)
        terms |= {"the shape of x": tuple(x.shape), "the dtype": x.dtype, "the device type": x.device.type}
        terms |= {"order": order, "dim": dim, "whether x needs a gradient": x.requires_grad and torch.is_grad_enabled()}
    (shards,) = all_to_all(ranks, x.expand(ranks.size, *x.shape))
    return join(shards, order, dim)


def chunks_of(order: Order, rank: int, size: int) -> tuple[int, ...]:
    """Which of a sequence's equal chunks a rank holds. Those of "striped" are interleaved."""
    if order in ("contiguous", "striped"):
        return (rank,)
    if order == "zigzag":
        return rank, 2 * size - 1 - rank
    raise ValueError(f'order must be "contiguous", "zigzag" or "striped", but is {scalars.shown(order)}')


def check_shard(name: str, length: int, order: Order) -> None:
    if length % len(chunks_of(order, 0, 1)):
        raise ValueError(f"with order='zigzag' a shard is two equal chunks, but {name} has {length} tokens")


def split(x: Tensor, size: int, order: Order, dim: int) -> Tensor:
    """The shards of all ranks, stacked on a new first axis."""
    dealt = _dealing(order, size)
    pieces = _cut(x, len(dealt), order, dim)
    stacked = torch.stack([pieces[chunk] for chunk in dealt]).unflatten(0, (size, len(dealt) // size))
    return stacked.movedim(1, dim + 1).flatten(dim + 1, dim + 2)


def join(shards: Tensor, order: Order, dim: int) -> Tensor:
    """The inverse of `split`."""
    if order == "striped":
        return shards.movedim(0, dim + 1).flatten(dim, dim + 1).contiguous()
    dealt = _dealing(order, len(shards))
    each = len(dealt) // len(shards)
    pieces = [piece for x in shards.unbind() for piece in _cut(x, each, order, dim)]
    return torch.cat([pieces[dealt.index(chunk)] for chunk in range(len(dealt))], dim)


def _cut(x: Tensor, chunks: int, order: Order, dim: int) -> tuple[Tensor, ...]:
    """By unbind, whose gradient is one copy. Each slice's would be a whole tensor of zeros."""
    length = x.shape[dim] // chunks
    if order == "striped":
        return x.unflatten(dim, (length, chunks)).unbind(dim + 1)
    return x.unflatten(dim, (chunks, length)).unbind(dim)


def _dealing(order: Order, size: int) -> list[int]:
    return [chunk for rank in range(size) for chunk in chunks_of(order, rank, size)]


def _axis(x: Any, dim: Any) -> int:
    check.tensor("x", x, None)
    if not -x.ndim <= scalars.integer("dim", dim) < x.ndim:
        raise ValueError(f"dim is {dim}, but x has shape {tuple(x.shape)}")
    return int(dim) % x.ndim
