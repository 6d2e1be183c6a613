"""What one rank's queries see of another rank's keys, as ordinary attention calls."""

from collections.abc import Iterator
from typing import NamedTuple

from attnhub.distributed._sharding import Order, chunks_of


class Block(NamedTuple):
    """A call in which every query sees a key, and every key is seen."""

    queries: slice  # of the queries' shard
    keys: slice  # of the keys' shard
    first_key: int  # its position in the whole sequence
    left: int | None  # the window, relative to this call's own bottom-right diagonal
    right: int | None


class Geometry(NamedTuple):
    order: Order
    size: int  # the number of ranks
    shard_q: int  # the tokens in a shard
    shard_k: int
    left: int | None  # the window over the whole sequence
    right: int | None
    hides_keys: bool  # by their position, as key_range does

    def blocks(self, query_rank: int, key_rank: int) -> Iterator[Block]:
        left, right = self.left, self.right
        if left is None and right is None and not self.hides_keys:
            if self.shard_q and self.shard_k:
                yield Block(slice(None), slice(None), 0, None, None)
            return
        diagonal = self.size * (self.shard_k - self.shard_q)
        for q_origin, q_chunk in self._chunks(query_rank, self.shard_q, diagonal):
            for k_origin, k_chunk in self._chunks(key_rank, self.shard_k, 0):
                # Cutting off what the window hides altogether also keeps both its sides from turning negative.
                q_span, k_span = _within(q_chunk, k_chunk, right, left), _within(k_chunk, q_chunk, left, right)
                if q_span and k_span and q_chunk and k_chunk:
                    shift = q_span.stop - k_span.stop
                    yield Block(
                        slice(q_span.start - q_origin, q_span.stop - q_origin),
                        slice(k_span.start - k_origin, k_span.stop - k_origin),
                        k_span.start,
                        None if left is None else left - shift,
                        None if right is None else right + shift,
                    )

    def _chunks(self, rank: int, shard: int, offset: int) -> Iterator[tuple[int, range]]:
        """The positions of each chunk of a shard, after what to subtract from them to index the shard."""
        chunks = chunks_of(self.order, rank, self.size)
        length = shard // len(chunks)
        for place, chunk in enumerate(chunks):
            start = offset + chunk * length
            yield start - place * length, range(start, start + length)


def _within(span: range, other: range, before: int | None, after: int | None) -> range:
    """The part of `span` that lies at most so far before and after `other`."""
    return range(
        span.start if before is None else max(span.start, other.start - before),
        span.stop if after is None else min(span.stop, other.stop + after),
    )
