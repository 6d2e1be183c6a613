"""xformers' causal, local and block-diagonal biases. Each is a window, and some also hold lengths."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from attnhub.call.check_scalars import integer
from attnhub.call.errors import UnsupportedError
from attnhub.xformers.ops.fmha._lengths import Lengths, PaddedLengths

__all__ = [
    "AttentionBias",
    "BlockDiagonalCausalFromBottomRightMask",
    "BlockDiagonalCausalLocalAttentionFromBottomRightMask",
    "BlockDiagonalCausalLocalAttentionMask",
    "BlockDiagonalCausalMask",
    "BlockDiagonalCausalWithOffsetPaddedKeysMask",
    "BlockDiagonalMask",
    "BlockDiagonalPaddedKeysMask",
    "LocalAttentionFromBottomRightMask",
    "LowerTriangularFromBottomRightLocalAttentionMask",
    "LowerTriangularFromBottomRightMask",
    "LowerTriangularMask",
    "LowerTriangularMaskWithTensorBias",
]


class Window(NamedTuple):
    """The keys that a query sees on each side of its own. None leaves a side open."""

    left: int | None = None
    right: int | None = None
    is_top_left: bool = False  # query i stands at key i, not at i + Sk - Sq. Only with right = 0

    def visible(self, seq_q: int, seq_k: int, device: Any) -> Tensor:
        shift = 0 if self.is_top_left else seq_k - seq_q
        keep = torch.ones(seq_q, seq_k, dtype=torch.bool, device=device)
        keep = keep if self.left is None else keep.triu(shift - self.left)
        return keep if self.right is None else keep.tril(shift + self.right)


def _at_least(least: int, name: str, value: int) -> None:
    if integer(name, value) < least:
        raise ValueError(f"{name} must be at least {least}, but is {value}")


class AttentionBias:
    """`memory_efficient_attention` reads the subclasses of this module without building a tensor."""

    @property
    def _window(self) -> Window:
        return Window()

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
        """The bias as a tensor (..., Sq, Sk) of 0 and -inf."""
        hidden = ~self._visible(shape[-2], shape[-1], device)
        return torch.zeros(tuple(shape), dtype=dtype, device=device).masked_fill_(hidden, -torch.inf)

    def to(self, device: Any) -> Self:
        return self

    def _visible(self, seq_q: int, seq_k: int, device: Any) -> Tensor:
        return self._window.visible(seq_q, seq_k, device)


class LowerTriangularMask(AttentionBias):
    """Causal, aligned at the top left."""

    def __init__(self, device: Any = None) -> None:
        """It holds no tensor, so any device will do."""

    @property
    def _window(self) -> Window:
        return Window(None, 0, is_top_left=True)

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
        return super().materialize(shape, dtype, device) + self._bias

    def to(self, device: Any) -> Self:
        return type(self)(self._bias.to(device))


class LowerTriangularFromBottomRightMask(AttentionBias):
    """Causal, with the last query at the last key."""

    @property
    def _window(self) -> Window:
        return Window(None, 0)

    def make_local_attention(self, window_size: int) -> "LowerTriangularFromBottomRightLocalAttentionMask":
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    _window_size: int  # counts the query's own key, here and below

    def __post_init__(self) -> None:
        _at_least(1, "window_size", self._window_size)

    @property
    def _window(self) -> Window:
        return Window(self._window_size - 1, 0)


@dataclass
class LocalAttentionFromBottomRightMask(AttentionBias):
    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        _at_least(0, "window_left", self.window_left)
        _at_least(0, "window_right", self.window_right)

    @property
    def _window(self) -> Window:
        return Window(self.window_left, self.window_right)


@dataclass
class _Blocks(AttentionBias):
    q_seqinfo: Lengths
    k_seqinfo: Lengths

    def __post_init__(self) -> None:
        counts = len(self.q_seqinfo.seqlen_py), len(self.k_seqinfo.seqlen_py)
        if counts[0] != counts[1]:
            raise ValueError(f"q_seqlen and kv_seqlen must hold equally many lengths, but hold {counts}")

    def to(self, device: Any) -> Self:
        queries = self.q_seqinfo.to(device)
        keys = queries if self.k_seqinfo is self.q_seqinfo else self.k_seqinfo.to(device)
        return dataclasses.replace(self, q_seqinfo=queries, k_seqinfo=keys)

    def _visible(self, seq_q: int, seq_k: int, device: Any) -> Tensor:
        totals = self.q_seqinfo.seqstart_py[-1], self.k_seqinfo.seqstart_py[-1]
        if (seq_q, seq_k) != totals:
            raise ValueError(f"shape must end in {totals}, but ends in {seq_q, seq_k}")
        keep = torch.zeros(totals, dtype=torch.bool, device=device)
        for rows, columns in zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True):
            block = keep[slice(*rows), slice(*columns)]
            block.copy_(self._window.visible(block.shape[0], block.shape[1], device))
        return keep


@dataclass
class BlockDiagonalMask(_Blocks):
    """Sequences packed end to end in a batch of 1, each of which sees only itself."""

    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Any = None
    ) -> Self:
        queries = Lengths("q_seqlen", q_seqlen, device)
        is_same = kv_seqlen is None or list(kv_seqlen) == queries.seqlen_py
        return cls(queries, queries if is_same else Lengths("kv_seqlen", kv_seqlen or (), device))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Self, Tensor]:
        """The bias and the packed tensor for batches (B, S, ...) that differ in B and S."""
        bias = cls.from_seqlens(_lengths_in(tensors), device=tensors[0].device)
        bias._batch_sizes = [len(x) for x in tensors]
        return bias, _packed(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls, tensors_q: Sequence[Tensor], tensors_k: Sequence[Tensor], tensors_v: Sequence[Tensor] | None = None
    ) -> tuple[Self, Tensor, Tensor, Tensor | None]:
        sizes, key_lengths = [len(x) for x in tensors_q], _lengths_in(tensors_k)
        if sizes != [len(x) for x in tensors_k] or (tensors_v is not None and _lengths_in(tensors_v) != key_lengths):
            raise ValueError("the three lists must hold the same batch sizes, and keys and values the same lengths")
        bias = cls.from_seqlens(_lengths_in(tensors_q), key_lengths, device=tensors_q[0].device)
        bias._batch_sizes = sizes
        return bias, _packed(tensors_q), _packed(tensors_k), None if tensors_v is None else _packed(tensors_v)

    def split_queries(self, tensor: Tensor) -> Sequence[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> Sequence[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def split(self, tensor: Tensor) -> Sequence[Tensor]:
        """The inverse of `from_tensor_list`."""
        if self.q_seqinfo is not self.k_seqinfo:
            raise ValueError("queries and keys have different lengths: use split_queries or split_kv")
        return self.split_queries(tensor)

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes)

    def make_causal_from_bottomright(self) -> "BlockDiagonalCausalFromBottomRightMask":
        return BlockDiagonalCausalFromBottomRightMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes)

    def make_local_attention(self, window_size: int) -> "BlockDiagonalCausalLocalAttentionMask":
        return BlockDiagonalCausalLocalAttentionMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes, window_size)

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> "BlockDiagonalCausalLocalAttentionFromBottomRightMask":
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(
            self.q_seqinfo, self.k_seqinfo, self._batch_sizes, window_size
        )


def _lengths_in(batches: Sequence[Tensor]) -> list[int]:
    return [x.shape[1] for x in batches for _ in range(len(x))]


def _packed(batches: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.flatten(0, 1) for x in batches])[None]


class BlockDiagonalCausalMask(BlockDiagonalMask):
    @property
    def _window(self) -> Window:
        return Window(None, 0, is_top_left=True)


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    @property
    def _window(self) -> Window:
        return Window(None, 0)


@dataclass
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    _window_size: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        _at_least(1, "window_size", self._window_size)

    @property
    def _window(self) -> Window:
        return Window(self._window_size - 1, 0, is_top_left=True)


@dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    _window_size: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        _at_least(1, "window_size", self._window_size)

    @property
    def _window(self) -> Window:
        return Window(self._window_size - 1, 0)


@dataclass
class BlockDiagonalPaddedKeysMask(_Blocks):
    """Packed queries over a cache with `kv_padding` slots for each sequence. For inference."""

    k_seqinfo: PaddedLengths

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], causal_diagonal: Any = None, *,
        device: Any = None,
    ) -> Self:  # fmt: skip
        if causal_diagonal is not None:
            raise UnsupportedError("causal_diagonal cannot be honoured: the last query stands at the last key")
        return cls(Lengths("q_seqlen", q_seqlen, device), PaddedLengths("kv_seqlen", kv_seqlen, kv_padding, device))


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    @property
    def _window(self) -> Window:
        return Window(None, 0)
