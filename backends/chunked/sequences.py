"""Dense, packed and cached tensors, all seen as a batch of sequences that is read a block at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Dense:
    """Tensors of (B, S, H, D). The other layouts extend this one."""

    lengths: Tensor  # (B,)
    longest: int

    def length_bounds(self, batch: slice) -> tuple[int, int]:
        return self.longest, self.longest

    def read(self, x: Tensor, batch: slice, rows: slice) -> Tensor:
        """(sequences, rows, H, D), with zeros where a sequence has no such row."""
        return x[batch, rows]

    def add(self, x: Tensor, batch: slice, rows: slice, block: Tensor) -> None:
        x[batch, rows] += block


@dataclass
class Ragged(Dense):
    def length_bounds(self, batch: slice) -> tuple[int, int]:
        if not self.lengths.is_cpu:
            return 0, self.longest
        return int(self.lengths[batch].min()), int(self.lengths[batch].max())

    def _positions(self, batch: slice, rows: slice) -> tuple[Tensor, Tensor]:
        positions = torch.arange(rows.start, rows.stop, device=self.lengths.device)
        return positions, positions < self.lengths[batch, None]


@dataclass
class Packed(Ragged):
    offsets: Tensor

    def _tokens(self, x: Tensor, batch: slice, rows: slice) -> tuple[Tensor, Tensor]:
        positions, exists = self._positions(batch, rows)
        return (self.offsets[:-1][batch, None] + positions).clamp(max=len(x) - 1), exists[..., None, None]

    def read(self, x: Tensor, batch: slice, rows: slice) -> Tensor:
        tokens, exists = self._tokens(x, batch, rows)
        return torch.where(exists, x[tokens], 0)

    def add(self, x: Tensor, batch: slice, rows: slice, block: Tensor) -> None:
        tokens, exists = self._tokens(x, batch, rows)
        x.index_add_(0, tokens.flatten(), torch.where(exists, block, 0).flatten(0, 1).to(x.dtype))


@dataclass
class Cached(Ragged):
    starts: Tensor  # of what each sequence sees
    page_table: Tensor | None

    def read(self, x: Tensor, batch: slice, rows: slice) -> Tensor:
        positions, exists = self._positions(batch, rows)
        exists &= positions >= self.starts[batch, None]
        dtype, x = x.dtype, x.view(torch.uint8) if x.itemsize == 1 else x  # few operators take FP8
        if self.page_table is None:
            block = x[batch, rows]
        else:
            block = x[self.page_table[batch][:, positions // x.shape[1]], positions % x.shape[1]]
        return torch.where(exists[..., None, None], block, 0).view(dtype)  # the other slots may hold NaN


def sequences_of(offsets: Tensor | None, batch: int, longest: int, device: torch.device) -> Dense:
    if offsets is None:
        return Dense(torch.full((batch,), longest, dtype=torch.int32, device=device), longest)
    return Packed(offsets.diff(), longest, offsets)
