"""Keeping NaN and infinity in padding away from a kernel, which would multiply them by a weight of 0."""

import torch
from torch import Tensor

from attnhub.plugin import Gradients, Problem, Tensors

from ..support.additive import key_range_mask
from ..support.indices import locate_tokens
from ..support.layout import collapsed
from .batch import Batch


def keys_behind_window(problem: Problem) -> int:
    """How many of a dense call's first keys no query sees."""
    return 0 if problem.left is None else max(problem.seq_k - problem.seq_q - problem.left, 0)


def without_first_keys(problem: Problem, tensors: Tensors, count: int) -> tuple[Problem, Tensors]:
    """The same dense call on views. Positions count from the last key, so they do not move."""
    bias, mask = (x if x is None or x.shape[-1] == 1 else x[..., count:] for x in (tensors.bias, tensors.mask))
    start, end = (x if x is None else x.clamp(min=0) - count for x in (tensors.key_start, tensors.key_end))
    seq_k = problem.seq_k - count
    problem = problem._replace(
        seq_k=seq_k, tokens_k=problem.batch * seq_k,
        bias_shape=None if bias is None else tuple(bias.shape), mask_shape=None if mask is None else tuple(mask.shape),
    )  # fmt: skip
    k, v = tensors.k[:, count:], tensors.v[:, count:]
    return problem, tensors._replace(k=k, v=v, bias=bias, mask=mask, key_start=start, key_end=end)


def with_first_keys_zeroed(tensors: Tensors, count: int) -> Tensors:
    k, v = (torch.nn.functional.pad(x[:, count:], (0, 0, 0, 0, count, 0)) for x in (tensors.k, tensors.v))
    return tensors._replace(k=k, v=v)


def with_first_keys(gradients: Gradients, problem: Problem, count: int) -> Gradients:
    """The gradients of the call that `without_first_keys` was given."""
    pad = torch.nn.functional.pad
    dk, dv = (pad(x, (0, 0, 0, 0, count, 0)) for x in (gradients.k, gradients.v))
    if gradients.bias is not None and problem.bias_shape and problem.bias_shape[-1] > 1:
        gradients = gradients._replace(bias=pad(gradients.bias, (count, 0)))
    return gradients._replace(k=dk, v=dv)


def with_unseen_keys_zeroed(problem: Problem, tensors: Tensors, by_key_range: bool) -> Tensors:
    """With copies of k and v, if the mask, the key range or a packed call's window may hide a key from every query."""
    is_seen = None
    if tensors.mask is not None:
        is_seen = collapsed(tensors.mask).any(2)
        if is_seen.shape[1] > 1:
            is_seen = is_seen.unflatten(1, (problem.kv_heads, -1)).any(2)
        is_seen = is_seen.mT
    if by_key_range:
        in_range = key_range_mask(problem, tensors)[:, 0].mT
        is_seen = in_range if is_seen is None else is_seen & in_range
    offsets_q, offsets_k = tensors.cu_seqlens_q, tensors.cu_seqlens_k
    if offsets_q is not None and offsets_k is not None and problem.left is not None and not problem.equal_lengths:
        sequence, index, _ = locate_tokens(offsets_k, problem.tokens_k)
        is_seen = (index >= (offsets_k.diff() - offsets_q.diff() - problem.left)[sequence])[:, None]
    if is_seen is None:
        return tensors
    k, v = (torch.where(is_seen[..., None], x, 0) for x in (tensors.k, tensors.v))
    return tensors._replace(k=k, v=v)


def finite_copies(batch: Batch, offsets: Tensor, *operands: Tensor) -> list[Tensor]:
    """Packed operands with 0 for NaN and infinity. A sequence that held any is marked as bad."""
    largest = torch.stack([torch.linalg.vector_norm(x.flatten(1), torch.inf, 1) for x in operands]).amax(0)
    faults_before = torch.nn.functional.pad((~largest.isfinite()).cumsum(0), (1, 0))
    batch.is_bad[1:-1].logical_or_(faults_before[offsets].diff())
    return [x.nan_to_num(0, 0, 0) for x in operands]
