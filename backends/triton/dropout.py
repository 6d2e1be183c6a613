"""attnhub's dropout mask, in Triton. backends/support/dropout.py explains it."""

import triton
import triton.language as tl

from ..support.dropout import MULTIPLIERS

FIRST_MULTIPLIER, SECOND_MULTIPLIER = map(tl.constexpr, MULTIPLIERS)


@triton.jit
def scramble(x):
    x = x.to(tl.uint32, bitcast=True) * FIRST_MULTIPLIER
    x = (x ^ (x >> 16)) * SECOND_MULTIPLIER
    return (x ^ (x >> 15)).to(tl.int32, bitcast=True)


@triton.jit
def stream_of(Seed, batch, head):
    return scramble(scramble(tl.load(Seed) + batch) + head)


@triton.jit
def keeps(threshold, query_stream, key_stream, queries, keys):
    return (scramble(query_stream + queries) | 1) * (scramble(key_stream + keys) | 1) >= threshold
