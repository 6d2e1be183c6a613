"""Attention over a sequence that is split between the ranks of a torch.distributed group."""

from attnhub.distributed._ring import ring_attention
from attnhub.distributed._sharding import gather_sequence, shard_sequence
from attnhub.distributed._ulysses import ulysses_attention

__all__ = ["gather_sequence", "ring_attention", "shard_sequence", "ulysses_attention"]
