"""The checks of offsets, lengths and page numbers in plain PyTorch, for a GPU on which Triton does not work.

kernels.py has the same three functions, and is tested against these. Neither waits for the GPU.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnhub.call.faults import Fault, fault_flags
from attnhub.call.sizes import cache_capacity
from attnhub.plugin import CacheTensors, Problem

from ..support.indices import bad_pages, new_counts, shared_slots
from .batch import Batch, Side


def check_offsets(queries: Side, keys: Side | None, shorten: bool) -> Batch:
    """A region is bad if one of its offsets had to move, if it overlaps a later one, or if it is too long.

    With `shorten`, no sequence stays too long: its last tokens go to the next region, which is then bad too.
    """
    safe_q, is_bad = _check_side(queries, shorten)
    safe_k, has_bad_keys = (safe_q, is_bad) if keys is None else _check_side(keys, shorten)
    return Batch(safe_q, safe_k, is_bad | has_bad_keys)


def _check_side(side: Side, shorten: bool) -> tuple[Tensor, Tensor]:
    given = side.offsets
    safe = given.clamp(0, side.tokens).cummax(0).values
    has_moved, is_long = (safe != given).any(), given.diff() > side.longest
    _report({side.bad_offsets: has_moved, side.too_long: is_long & ~has_moved})
    if shorten:
        steps = torch.arange(len(given), device=given.device) * side.longest
        safe = (steps + (safe - steps).cummin(0).values).int()
    is_moved, overlaps = safe != given, given > given.flip(0).cummin(0).values.flip(0)
    pad = torch.nn.functional.pad
    return safe, pad(is_moved, (1, 0)) | pad(is_moved | overlaps, (0, 1)) | pad(is_long, (1, 1))


def mark(batch: Batch, results: Sequence[Tensor], lse: Tensor | None) -> None:
    """Write NaN into the bad regions, and 0 outside the offsets (-inf into the LSE).

    `results` is the output, or the gradients of q, k and v. They and the LSE are contiguous.
    """
    offsets_q, offsets_k, is_bad = batch
    filled = [(x, offsets, 0.0) for x, offsets in zip(results, (offsets_q, offsets_k, offsets_k), strict=False)]
    for x, offsets, empty in filled + ([] if lse is None else [(lse.T[..., None], offsets_q, -torch.inf)]):
        region = torch.searchsorted(offsets, torch.arange(len(x), device=x.device), right=True)[:, None, None]
        x.masked_fill_((region == 0) | (region == len(offsets)), empty).masked_fill_(is_bad[region], torch.nan)


def check_cache(problem: Problem, tensors: CacheTensors, is_bad: Tensor | None, refused: int) -> Tensor:
    """The lengths, with `refused` for the bad sequences and -1 for the idle ones.

    `is_bad` is that of packed queries. Its sequences count as idle, and those found here are added to it.
    """
    held = tensors.cache_lengths if is_bad is None else tensors.cache_lengths.masked_fill(is_bad[1:-1], -1)
    keys = torch.where(held < 0, 0, held + new_counts(tensors))
    overflows, is_long = keys > cache_capacity(tensors), keys > problem.seq_k
    faults = {Fault.OVERFLOW: overflows, Fault.MAX_SEQLEN_K: is_long & ~overflows}
    is_refused = is_long
    if tensors.page_table is not None:
        tensors = tensors._replace(cache_lengths=held.masked_fill(is_refused, -1))
        faults[Fault.PAGE_NUMBER] = bad_pages(tensors, problem.left).any(1)
        is_refused = is_refused | faults[Fault.PAGE_NUMBER]
        faults[Fault.SHARED_SLOT] = shared_slots(tensors._replace(cache_lengths=held.masked_fill(is_refused, -1)))
        is_refused = is_refused | faults[Fault.SHARED_SLOT]
    _report(faults)
    if is_bad is not None:
        is_bad[1:-1] |= is_refused
    return held.clamp(min=-1).masked_fill_(is_refused, refused)


def _report(faults: dict[Fault, Tensor]) -> None:
    device = next(iter(faults.values())).device
    pinned = fault_flags(device.type == "cuda")
    flags = pinned.to(device, non_blocking=True)  # read first, so that an earlier fault stays set
    for fault, found in faults.items():
        flags[fault].bitwise_or_(found.any())
    pinned.copy_(flags, non_blocking=True)
