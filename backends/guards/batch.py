"""A packed batch after its offsets have been checked."""

from typing import NamedTuple

from torch import Tensor

from attnhub.call.faults import Fault


class Side(NamedTuple):
    """The offsets of the queries or of the keys, their bounds, and the fault that passing each bound is."""

    offsets: Tensor
    tokens: int
    longest: int
    bad_offsets: Fault
    too_long: Fault


class Batch(NamedTuple):
    """Offsets that never fall and lie within their tensors, and the regions whose results must be NaN.

    The regions are the tokens before the first offset, each sequence, and the tokens past the last offset.
    """

    offsets_q: Tensor
    offsets_k: Tensor
    is_bad: Tensor  # (B + 2,) bool
