"""The lengths of a packed batch, on the host and on a device. Callers read the fields by xformers' names."""

import copy
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from attnhub.call.check_scalars import integer


class Lengths:
    def __init__(self, name: str, lengths: Iterable[int], device: Any) -> None:
        self.seqlen_py = [integer(f"each of {name}", length) for length in lengths]
        if not self.seqlen_py or min(self.seqlen_py) < 0:
            raise ValueError(f"{name} must hold lengths of at least 0, but is {self.seqlen_py}")
        self.min_seqlen, self.max_seqlen = min(self.seqlen_py), max(self.seqlen_py)
        self.seqstart_py = self._starts()
        self.seqstart = _on_device(self.seqstart_py, device)

    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(self.seqlen_py)]

    def intervals(self) -> Iterable[tuple[int, int]]:
        return ((start, start + length) for start, length in zip(self.seqstart_py, self.seqlen_py, strict=False))

    def to(self, device: Any) -> Self:
        moved = copy.copy(self)
        vars(moved).update({name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)})
        return moved

    def split_blocks(self, x: Tensor) -> Sequence[Tensor]:
        self._check(x)
        return x.split(self.seqlen_py, 1)

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """(1, tokens, ...) as one tensor for each sequence, or for each run of `batch_sizes` equally long ones."""
        self._check(x)
        sizes = batch_sizes or [1] * len(self.seqlen_py)
        edges = [self.seqstart_py[at] for at in itertools.accumulate(sizes, initial=0)]
        runs = x[0].split([end - start for start, end in itertools.pairwise(edges)])
        return [run.unflatten(0, (size, len(run) // size)) for run, size in zip(runs, sizes, strict=True)]

    def _check(self, x: Tensor) -> None:
        if x.shape[:2] != (1, self.seqstart_py[-1]):
            raise ValueError(f"this bias is for tensors (1, {self.seqstart_py[-1]}, ...), not {tuple(x.shape)}")


class PaddedLengths(Lengths):
    """Sequences that each start a run of `padding` slots."""

    def __init__(self, name: str, lengths: Iterable[int], padding: int, device: Any) -> None:
        self.padding = integer("kv_padding", padding)
        super().__init__(name, lengths, device)
        if self.max_seqlen > self.padding:
            raise ValueError(f"{name} holds {self.max_seqlen}, but kv_padding is only {padding}")
        self.seqlen = _on_device(self.seqlen_py, device)

    def _starts(self) -> list[int]:
        return [at * self.padding for at in range(len(self.seqlen_py) + 1)]


def _on_device(values: list[int], device: Any) -> Tensor:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    host = torch.tensor(values, dtype=torch.int32, device="cpu")
    return host.to(default if device is None else device, non_blocking=True)
