"""Which blocks of a mask are full, partial or empty. Every score is tested, and none is stored."""

import itertools

import torch
from torch import Tensor

from attnhub.call.problem import has_long_mask
from attnhub.functions.block_mask import BLOCK, HIDES, KEEPS, BlockMask, summarize_cells
from attnhub.plugin import Problem, Tensors

from ..support.layout import collapsed

_CPU_SCORES, _GPU_SCORES = 2**20, 2**24  # tested at once


def summarize(mask: BlockMask) -> None:
    """Fills `mask.blocks`."""
    batches, heads, seq_q, seq_k = mask.shape
    budget = _CPU_SCORES if mask.blocks.is_cpu else _GPU_SCORES
    key_step = max(1, min(mask.blocks.shape[3], budget // BLOCK**2)) * BLOCK
    query_step = max(1, budget // key_step // BLOCK) * BLOCK
    corners = itertools.product(range(batches), range(heads), range(0, seq_q, query_step), range(0, seq_k, key_step))
    for b, h, i, j in corners:
        queries, keys = slice(i, min(i + query_step, seq_q)), slice(j, min(j + key_step, seq_k))
        keeps = mask.part(slice(b, b + 1), slice(h, h + 1), queries, keys)[0, 0]
        part = _any_in_block(keeps) * KEEPS | _any_in_block(~keeps) * HIDES
        mask.blocks[b, h, i // BLOCK :, j // BLOCK :][: part.shape[0], : part.shape[1]] = part


def summary_on_host(problem: Problem, tensors: Tensors) -> Tensor | None:
    """That of the call's block mask, or of its long mask tensor. None on a GPU, where reading it would wait."""
    if tensors.q.is_cuda:
        return None
    if tensors.block_mask is not None:
        return tensors.block_mask.blocks.cpu()
    if tensors.mask is None or not has_long_mask(problem):
        return None
    strips, shape = collapsed(tensors.mask).split(BLOCK, 2), (-1, -1, -(-problem.seq_q // BLOCK), problem.seq_k)
    some, every = (torch.stack([test(x, 2) for x in strips], 2).expand(shape) for test in (torch.any, torch.all))
    return summarize_cells(some, ~every, (BLOCK, 1), (problem.seq_q, problem.seq_k)).cpu()


def _any_in_block(x: Tensor) -> Tensor:
    x = torch.nn.functional.pad(x.to(torch.uint8), (0, -x.shape[1] % BLOCK, 0, -x.shape[0] % BLOCK))
    return x.unflatten(0, (-1, BLOCK)).amax(1).unflatten(1, (-1, BLOCK)).amax(2)
