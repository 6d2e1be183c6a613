"""How a kernel divides its work. triton/config.py and hopper/config.py choose it, and nothing else does."""

from typing import Generic, NamedTuple, TypeVar

TileShape = TypeVar("TileShape")


class KernelConfig(NamedTuple, Generic[TileShape]):
    """Any config gives a right result. It sets the speed, and the last bits."""

    tile: TileShape
    splits: int = 1  # parts of a sum that are computed apart and then merged: of keys (split-KV), or of a GQA group
    longest_first: int = 0  # how many of the last tiles or sequences are reordered, so that the short ones end the run
    static_schedule: bool = False  # whether a persistent kernel assigns its tiles in advance, without a counter
