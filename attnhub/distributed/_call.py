"""The checks that ring and Ulysses attention share."""

import hashlib
from typing import Any

from attnhub.call import check_tensors as check
from attnhub.call.check_calls import check_keywords
from attnhub.call.inputs import CheckedCall
from attnhub.distributed._agreement import terms_of
from attnhub.distributed._documents import Offsets, longest, on_device, read_offsets
from attnhub.distributed._ranks import Ranks
from attnhub.distributed._sharding import Order, check_shard
from attnhub.routing.backend_scope import choice_in_force


def check_shards(
    terms: dict[str, Any], ranks: Ranks, order: Order, cu_seqlens: Any, backend: str | None, **given: Any
) -> tuple[CheckedCall, Offsets | None]:
    """This rank's checked call and the offsets of any documents. Adds what all ranks must share to `terms`.

    Packed tokens come back as a batch of one row, so that the sequence is always axis 1.
    """
    if cu_seqlens is None:
        call, documents = check_keywords("dense", choice_in_force(backend), **given), None
    else:
        call, documents = _check_packed(cu_seqlens, ranks, choice_in_force(backend), given)
    terms |= terms_of(call.tensors, call.options) | {"order": order, "cu_seqlens": documents and _summary(documents)}
    if documents:
        q, k, v = (x[None] for x in call.tensors[:3])
        call = call._replace(tensors=call.tensors._replace(q=q, k=k, v=v))
    check_shard("q", call.tensors.q.shape[1], order)
    check_shard("k", call.tensors.k.shape[1], order)
    return call, documents


def _check_packed(cu_seqlens: Any, ranks: Ranks, choice: str, given: dict[str, Any]) -> tuple[CheckedCall, Offsets]:
    if given["key_range"] is not None:
        raise ValueError("key_range does not go with cu_seqlens: make the padding a document of its own")
    q, k = (check.operand(name, given[name], check.PACKED, None) for name in "qk")
    if len(q) != len(k):
        raise ValueError(f"cu_seqlens describes both q and k, but they have {len(q)} and {len(k)} tokens")
    documents = read_offsets(cu_seqlens, len(q), ranks.size)
    offsets, bound = on_device(documents, q.device), longest(documents)
    packing = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": bound, "max_seqlen_k": bound}
    return check_keywords("packed", choice, **given, **packing), documents


def _summary(documents: Offsets) -> str:
    """The ranks' reports have room for only a few offsets."""
    text = str(list(documents))
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    return text if len(text) <= 80 else f"{len(documents)} offsets with the digest {digest}"
