"""Where the batch and the heads lie in each tensor of a dense or packed call. Attention never mixes either."""

from typing import Literal

Axis = Literal["batch", "heads"]

# Counted from the last axis, so that a dense and a packed call agree on the heads.
_ROWS, _PER_SCORE, _PER_SEQUENCE = {"batch": -4, "heads": -2}, {"batch": -4, "heads": -3}, {"batch": -1}
_AXES = {
    "q": _ROWS, "k": _ROWS, "v": _ROWS, "out": _ROWS, "lse": {"batch": -3, "heads": -2}, "bias": _PER_SCORE,
    "mask": _PER_SCORE, "sinks": {"heads": -1}, "alibi_slopes": {"batch": -2, "heads": -1},
    "key_start": _PER_SEQUENCE, "key_end": _PER_SEQUENCE,
}  # fmt: skip
BROADCASTING = "bias", "mask"  # any of their axes may have size 1


def position(name: str, ndim: int, axis: Axis) -> int | None:
    """That of the axis in the tensor of this name. None if the tensor is the same all along it."""
    at = _AXES.get(name, {}).get(axis)
    return None if at is None or ndim + at < 0 else ndim + at
