"""A recognised mask in the terms of attnhub's calls. It is worked out once a forward pass, for all layers."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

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


class Plan(NamedTuple):
    left: int | None = None
    right: int | None = None
    keys: int | None = None  # only this many keys are in use; the rest are empty slots of a static cache
    cache_lengths: Tensor | None = None  # the same, as (B,) on the device
    padding: Padding = Padding()
    documents: packing.Documents | None = None
    shares_positions: bool = False  # the last reading of position_ids, if there is one, is from this forward pass

    @property
    def hides_nothing(self) -> bool:
        return self.left is None and self.right is None and self.padding.is_absent and self.documents is None


def make_plan(
    pattern: Pattern, batch: int, seq_q: int, seq_k: int, q_offset: int | Tensor, kv_offset: int,
    attention_mask: Tensor | None, device: torch.device | str,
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

    padding = Padding() if attention_mask is None else _padding(attention_mask, kv_offset, seq_k, lengths)
    if lengths is not None and (padding.end is not None or padding.mask is not None):
        return None
    if pattern.document_ids is None:
        return Plan(left, right, keys, lengths, padding)
    is_whole = isinstance(used, int) and used == seq_q == seq_k and kv_offset == 0
    may_count = torch.compiler.is_compiling() or not is_tracing(pattern.document_ids)
    if is_whole and may_count and padding.is_absent and pattern.document_ids.shape == (batch, seq_q):
        return Plan(left, right, keys, documents=packing.from_ids(pattern.document_ids))
    return None


def _padding(attention_mask: Tensor, first: int, count: int, lengths: Tensor | None) -> Padding:
    keep = attention_mask[:, first : first + count].bool()
    if keep.shape[1] < count:
        keep = torch.nn.functional.pad(keep, (0, count - keep.shape[1]))
    if is_tracing(keep) or keep.is_meta or not keep.numel():
        return Padding(mask=keep[:, None, None], unread=True)
    slots = torch.arange(count, device=keep.device)
    if lengths is not None:
        keep = keep | (slots >= lengths[:, None])  # hidden already, so they need not end the range
    start = keep.view(torch.uint8).argmax(1).int()
    end = start + keep.sum(1, dtype=torch.int32)
    holes = keep != ((slots >= start[:, None]) & (slots < end[:, None]))
    has_holes, on_left, on_right = torch.stack([holes.any(), start.any(), (end < count).any()]).tolist()
    if has_holes:
        return Padding(mask=keep[:, None, None])
    return Padding(start if on_left else None, end if on_right else None)
