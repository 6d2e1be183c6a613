"""attnhub's dropout mask, in Triton. backends/support/dropout.py explains it."""

import triton
import triton.language as tl

from ..support.dropout import MULTIPLIERS

FIRST_MULTIPLIER, SECOND_MULTIPLIER = map(tl.constexpr, MULTIPLIERS)


@triton.jit
def scramble(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32, bitcast=True) * FIRST_MULTIPLIER
    x = (x ^ (x >> 16)) * SECOND_MULTIPLIER
    return (x ^ (x >> 15)).to(tl.int32, bitcast=True)


@triton.jit
def stream_of(Seed: tl.tensor, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    return scramble(scramble(tl.load(Seed) + batch) + head)


@triton.jit
def keeps(
    threshold: tl.tensor, query_stream: tl.tensor, key_stream: tl.tensor, queries: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    return (scramble(query_stream + queries) | 1) * (scramble(key_stream + keys) | 1) >= threshold
