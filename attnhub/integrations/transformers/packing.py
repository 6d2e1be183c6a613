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
    return _from_boundaries(document_ids[:, 1:] != document_ids[:, :-1])


def ids_from_offsets(offsets: Tensor, batch: int, seq: int) -> Tensor:
    return _document_of_each_token(offsets, batch * seq).view(batch, seq)


def ids_from_positions(position_ids: Tensor, batch: int) -> Tensor:
    return torch.nn.functional.pad(restarts(position_ids).cumsum(1), (1, 0)).expand(batch, -1)


def restarts(position_ids: Tensor) -> Tensor:
    """(B, S - 1): whether each token after the first is back at its row's lowest position."""
    return position_ids[:, 1:] == position_ids.amin(1, keepdim=True)


# Every layer of a forward pass asks about the same tensor. It is read once.
_last_read: tuple["weakref.ref[Tensor]", int, Documents | None] | None = None


def from_positions(position_ids: Tensor, batch: int, may_reuse: bool) -> Documents | None:
    """None if each row is one document."""
    global _last_read
    last = _last_read
    if may_reuse and last is not None and last[0]() is position_ids and last[1] == batch:
        return last[2]
    found = _from_boundaries(restarts(position_ids).expand(batch, -1))
    documents = found if len(found.offsets_q) - 1 > batch else None
    _last_read = (weakref.ref(position_ids), batch, documents)
    return documents


def forget_positions() -> None:
    """Called as a forward pass starts, since the caller may have refilled the tensor."""
    global _last_read
    if not torch.compiler.is_compiling():
        _last_read = None


def _from_boundaries(boundaries: Tensor) -> Documents:
    device, (batch, row) = boundaries.device, (boundaries.shape[0], boundaries.shape[1] + 1)
    compiling = torch.compiler.is_compiling()
    starts = torch.nn.functional.pad(boundaries if compiling else boundaries.cpu(), (1, 0), value=True)
    offsets = torch.nn.functional.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=batch * row).int()
    longest = row if compiling else int(offsets.diff().max())
    offsets = offsets.to(device, non_blocking=True)
    return Documents(offsets, offsets, longest, longest)
