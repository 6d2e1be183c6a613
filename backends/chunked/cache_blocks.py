"""The blocks of a cache call, whose keys may be scaled and whose own tokens may form a tree."""

import torch
from torch import Tensor

from attnhub.plugin import CacheTensors, Problem, Tensors

from .blocks import Block, Blocks, Scores
from .sequences import Dense


class CacheBlocks(Blocks):
    def __init__(self, problem: Problem, tensors: Tensors, queries: Dense, keys: Dense, given: CacheTensors) -> None:
        super().__init__(problem, tensors, queries, keys)
        self._given = given

    def keys_and_values(self, block: Block) -> tuple[Tensor, Tensor]:
        k, v = super().keys_and_values(block)
        return self._scaled(k, self._given.k_scale, block), self._scaled(v, self._given.v_scale, block)

    def scores(self, block: Block, q: Tensor, k: Tensor, needs_derivatives: bool = False) -> Scores:
        scores, seq_q = super().scores(block, q, k), self.problem.seq_q
        if self._given.tree_mask is not None:
            own = self._indices(block.keys).long() - (self.keys.lengths[block.batch, None, None] - seq_q)
            rows = self._given.tree_mask.expand(self.problem.batch, -1, -1)[block.batch, block.queries]
            is_kept = rows.gather(2, own.clamp(0, seq_q - 1).expand(-1, rows.shape[1], -1)) | (own < 0)
            scores.final.masked_fill_(~is_kept[:, None], -torch.inf)
        return scores

    def _scaled(self, x: Tensor, scale: Tensor | None, block: Block) -> Tensor:
        if scale is None:
            return x
        return x * scale.expand(self.problem.batch, self.problem.kv_heads)[block.batch, :, None, None]
