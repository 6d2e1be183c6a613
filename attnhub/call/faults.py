"""Telling the user about bad offsets, lengths and page numbers that a GPU has found, without waiting for it.

A kernel sets one byte of pinned memory for each kind of fault. Every call looks at those bytes before it runs.
"""

import atexit
import enum
import functools

import torch
from torch import Tensor

from attnhub.call.errors import BadIndicesWarning, warn


class Fault(enum.IntEnum):
    CU_SEQLENS_Q = 0
    CU_SEQLENS_K = 1
    MAX_SEQLEN_Q = 2
    MAX_SEQLEN_K = 3
    OVERFLOW = 4
    PAGE_NUMBER = 5
    SHARED_SLOT = 6


_CAUSES = {
    Fault.CU_SEQLENS_Q: "cu_seqlens_q fell, or lay outside the tokens of q",
    Fault.CU_SEQLENS_K: "cu_seqlens_k fell, or lay outside the tokens of k",
    Fault.MAX_SEQLEN_Q: "max_seqlen_q was less than the queries of a sequence",
    Fault.MAX_SEQLEN_K: "max_seqlen_k was less than the keys of a sequence",
    Fault.OVERFLOW: "cache_lengths, with the new tokens, passed the capacity of the cache or the rotary tables",
    Fault.PAGE_NUMBER: "page_table held a number that is no page of the cache, in an entry that is used",
    Fault.SHARED_SLOT: "page_table gave two new tokens the same slot",
}
# A cache length that overflows, and so gives NaN, in place of a sequence whose real fault has been reported.
REPORTED_LENGTH = 2**31 - 2

_BYTES = 8  # so that one read sees them all

_words: list[memoryview] = []  # a list, since two threads may each make their own flags


@functools.cache
def fault_flags(on_gpu: bool) -> Tensor:
    """A byte for each Fault. Every GPU can write to it, in a CUDA graph's replay too."""
    with torch.inference_mode(False):
        flags = torch.zeros(_BYTES, dtype=torch.uint8, device="cpu", pin_memory=on_gpu)
    _words.append(flags.numpy().data.cast("Q"))
    return flags


@atexit.register
def warn_of_faults() -> None:
    for word in _words:
        if word[0]:
            found, word[0] = word.tobytes(), 0
            causes = "; ".join(cause for fault, cause in _CAUSES.items() if found[fault])
            warn(
                f"in an earlier attnhub call, {causes}. The sequences concerned got NaN, and nothing was appended for "
                "them. With ATTNHUB_CHECK=1 the call itself raises, and quotes the values",
                BadIndicesWarning,
            )
