"""attnhub's dropout mask, in plain PyTorch. backends/common/dropout.py draws the same one.

Each query and each key of a head gets a random odd 32-bit number, hashed from the seed. A weight is kept if the
product of the two, as a signed 32-bit integer, reaches a threshold: multiply-shift hashing. That costs one multiply a
weight, and is the same in either orientation of a tile, which a backward pass needs.
"""

from torch import Tensor

MULTIPLIERS = (0x7FEB352D, 0x2C1B3C6D)


def threshold(dropout_p: float) -> int:
    return min(round(dropout_p * 2**32), 2**32 - 1) - 2**31


def keeps(seed: Tensor, dropout_p: float, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Which weights are kept. The indices are int32 and broadcast against each other."""
    per_query = _scramble(_scramble(_scramble(seed[0] + batch) + head) + query) | 1
    per_key = _scramble(_scramble(_scramble(seed[1] + batch) + head) + key) | 1
    return per_query * per_key >= threshold(dropout_p)


def _scramble(x: Tensor) -> Tensor:
    x = x * MULTIPLIERS[0]
    x = (x ^ (x >> 16 & 0xFFFF)) * MULTIPLIERS[1]
    return x ^ (x >> 15 & 0x1FFFF)
