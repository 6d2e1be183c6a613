"""Documents packed into the rows of a batch, as offsets into its flattened tokens."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor


class Documents(NamedTuple):
    offsets_q: Tensor
    offsets_k: Tensor
    longest_q: int
    longest_k: int

    def as_mask(self, batch: int, seq_q: int, seq_k: int) -> Tensor:
        """(B, 1, Sq, Sk), True where query and key share a document."""
        queries = _document_of_each_token(self.offsets_q, batch * seq_q).view(batch, 1, seq_q, 1)
        return queries == _document_of_each_token(self.offsets_k, batch * seq_k).view(batch, 1, 1, seq_k)


def _document_of_each_token(offsets: Tensor, tokens: int) -> Tensor:
    return torch.bucketize(torch.arange(tokens, device=offsets.device), offsets, right=True)


def from_ids(document_ids: Tensor) -> Documents:
    """From the (B, S) number of each token's document."""
    return _from_boundaries(document_ids != document_ids.roll(1, 1), document_ids.device)


def ids_from_offsets(offsets: Tensor, batch: int, seq: int) -> Tensor:
    return _document_of_each_token(offsets, batch * seq).view(batch, seq)


def ids_from_positions(position_ids: Tensor, batch: int) -> Tensor:
    return restarts(position_ids).cumsum(1).expand(batch, -1)


def restarts(position_ids: Tensor) -> Tensor:
    """(B, S): whether each token, other than the first, is back at its row's lowest position."""
    return (position_ids == position_ids.amin(1, keepdim=True)) & ~_is_first(position_ids)


def _is_first(rows: Tensor) -> Tensor:
    """For use in place of a slice: torch.export would take a length of S - 1 to mean that S is at least 3."""
    return torch.arange(rows.shape[1], device=rows.device) == 0


# Every layer of a forward pass asks about the same tensor. It is read once.
_last_read: tuple["weakref.ref[Tensor]", int, Documents | None] | None = None


def from_positions(position_ids: Tensor, batch: int, may_reuse: bool) -> Documents | None:
    """None if each row is one document."""
    global _last_read
    last = _last_read
    if may_reuse and last is not None and last[0]() is position_ids and last[1] == batch:
        return last[2]
    boundaries = restarts(position_ids.cpu())
    documents = _from_boundaries(boundaries.expand(batch, -1), position_ids.device) if boundaries.any() else None
    _last_read = (weakref.ref(position_ids), batch, documents)
    return documents


def forget_positions() -> None:
    """Called as a forward pass starts, since the caller may have refilled the tensor."""
    global _last_read
    if not torch.compiler.is_compiling():
        _last_read = None


def _from_boundaries(boundaries: Tensor, device: torch.device) -> Documents:
    """`boundaries` is (B, S), and marks the start of each document. That of a row need not be marked."""
    batch, row = boundaries.shape
    compiling = torch.compiler.is_compiling()
    boundaries = boundaries if compiling else boundaries.cpu()
    starts = boundaries | _is_first(boundaries)
    offsets = torch.nn.functional.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=batch * row).int()
    longest = row if compiling else int(offsets.diff().max())
    offsets = offsets.to(device, non_blocking=True)
    return Documents(offsets, offsets, longest, longest)
