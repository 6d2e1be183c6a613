"""A recognised mask in the terms of attnhub's calls. It is worked out once a forward pass, for all layers."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from attnhub.call.torch_internals import is_transformed
from attnhub.integrations.transformers import packing
from attnhub.integrations.transformers.patterns import Pattern


class Padding(NamedTuple):
    """A range of keys for each row or, where that is not known to be enough, a (B, 1, 1, Sk) mask."""

    start: Tensor | None = None
    end: Tensor | None = None
    mask: Tensor | None = None
    unread: bool = False  # the host has not seen the mask, which may hide nothing

    @property
    def is_absent(self) -> bool:
        return self.start is None and self.end is None and self.mask is None


_NO_PADDING = Padding()


class Plan(NamedTuple):
    left: int | None = None
    right: int | None = None
    keys: int | None = None  # only this many keys are in use; the rest are empty slots of a static cache
    cache_lengths: Tensor | None = None  # the keys in use as (B,) on the device, where a cache call serves
    has_empty_slots: bool = False  # which only `cache_lengths` hides
    padding: Padding = _NO_PADDING
    documents: packing.Documents | None = None
    reads_positions: bool = False  # position_ids may mark documents that the mask was not shown
    shares_positions: bool = False  # the last reading of position_ids, if there is one, is from this forward pass

    @property
    def hides_nothing(self) -> bool:
        return self.left is None and self.right is None and self.padding.is_absent and self.documents is None


def make_plan(
    pattern: Pattern, batch: int, seq_q: int, seq_k: int, q_offset: int | Tensor, kv_offset: int,
    attention_mask: Tensor | None, device: torch.device, is_eager: bool,
) -> Plan | None:  # fmt: skip
    """None where only a dense mask would do."""
    left, right = pattern.left, pattern.right
    if attention_mask is not None and (attention_mask.ndim != 2 or attention_mask.shape[0] != batch):
        return None
    # attnhub puts the last query at the last key, so the keys must end there.
    used = q_offset + seq_q - kv_offset
    keys = lengths = None
    if left is not None or right is not None:
        if isinstance(used, Tensor):
            lengths = used.to(device, torch.int32).expand(batch).contiguous()
        elif not 0 <= used <= seq_k:
            return None
        elif used < seq_k and seq_q == 1:  # on the device, so that a compiled decoding step keeps its shapes
            lengths = torch.full((batch,), used, dtype=torch.int32, device=device)
        elif used < seq_k:
            keys = seq_k = used
        if right != 0 and (keys is not None or lengths is not None):
            return None

    padding = _NO_PADDING
    if attention_mask is not None:
        padding = _padding(attention_mask, kv_offset, seq_k, None if lengths is None else used, is_eager)
    fits_cache_call = padding.end is None and padding.mask is None
    if lengths is not None and not fits_cache_call:
        return None
    if pattern.document_ids is None:
        has_empty_slots = lengths is not None
        # The kernels made for one query are better for a decoding step. PyTorch's CPU kernel has no such form.
        is_step = right == 0 and fits_cache_call and seq_q == 1 and seq_k > 1
        if is_step and not has_empty_slots and (padding.start is not None or device.type != "cpu"):
            lengths = torch.full((batch,), seq_k, dtype=torch.int32, device=device)
        reads_positions = right == 0 and (padding is _NO_PADDING or padding.unread) and seq_q > 1
        return Plan(left, right, keys, lengths, has_empty_slots, padding, None, reads_positions, is_eager)
    is_whole = isinstance(used, int) and used == seq_q == seq_k and kv_offset == 0
    may_count = torch.compiler.is_compiling() or not is_tracing(pattern.document_ids)
    if is_whole and may_count and padding.is_absent and pattern.document_ids.shape == (batch, seq_q):
        return Plan(left, right, keys, documents=packing.from_ids(pattern.document_ids))
    return None


def _padding(attention_mask: Tensor, first: int, count: int, used: int | Tensor | None, is_eager: bool) -> Padding:
    """The mask is copied to the host and searched there, which takes less time than launching a few kernels."""
    keep = attention_mask if attention_mask.dtype == torch.bool else attention_mask.bool()
    if not is_eager or first or keep.shape[1] != count:
        keep = keep[:, first : first + count]
        if keep.shape[1] < count:
            keep = torch.nn.functional.pad(keep, (0, count - keep.shape[1]))
    is_plain = type(keep) is Tensor
    if not is_eager or (not is_plain and is_tracing(keep)) or keep.is_meta or not keep.numel():
        return Padding(mask=keep[:, None, None], unread=True)
    rows = keep.cpu().numpy() if is_plain and not is_transformed() else np.array(keep.tolist())
    if used is not None:
        rows = rows[:, : int(used)]  # the empty slots are hidden already, so they need not end a range
    kept, width = np.count_nonzero(rows), rows.shape[1]
    if kept == rows.size:
        return _NO_PADDING
    start = np.where(rows.any(1), rows.argmax(1), width)
    if kept == rows.size - start.sum():
        return Padding(start=_on_device(start, keep.device))
    end = width - rows[:, ::-1].argmax(1)
    if kept != (end - start).sum():
        return Padding(mask=keep[:, None, None])
    is_empty = start == end  # an empty range can lie at either end, so it adds no padding on the left
    start[is_empty] = end[is_empty] = 0
    return Padding(_on_device(start, keep.device) if start.any() else None, _on_device(end, keep.device))


def _on_device(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values.astype(np.int32)).to(device, non_blocking=True)
