"""Recognising the mask functions that transformers composes.

They are closures, which torch.compile cannot look into. So the factories are wrapped to label each function with
what it was made from. A function without a label, or with any part that has none, is not recognised.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

MaskFunction = Callable[..., Any]

_FACTORIES = (
    "and_masks",
    "chunked_overlay",
    "sliding_window_overlay",
    "sliding_window_bidirectional_overlay",
    "packed_sequence_mask_function",
    "remap_positions_for_packed_sequence",
)


class Pattern(NamedTuple):
    """How far a query sees to each side (None is open), and the (B, S) number of each token's document."""

    left: int | None = None
    right: int | None = None
    document_ids: Tensor | None = None
    counts_within_documents: bool = False


def label_mask_functions() -> None:
    for name in _FACTORIES:
        if hasattr(masking_utils, name):
            setattr(masking_utils, name, _labelling(name, getattr(masking_utils, name)))


def _labelling(name: str, factory: Callable[..., Any]) -> Callable[..., MaskFunction]:
    @functools.wraps(factory)
    def make(*arguments: Any, **keywords: Any) -> MaskFunction:
        function = factory(*arguments, **keywords)
        if not keywords:
            function.attnhub_origin = (name, arguments)
        return function

    return make


def recognise(function: MaskFunction) -> Pattern | None:
    pattern = _recognise(function)
    if pattern is not None and pattern.counts_within_documents and pattern.document_ids is None:
        return None
    return pattern


def with_chunks_by_document(function: MaskFunction, ids: Tensor) -> MaskFunction:
    """The same function, with any chunks that count from the start of the row counted from that of each document."""
    factory, arguments = _origin(function)
    if factory == "and_masks":
        return masking_utils.and_masks(*(with_chunks_by_document(part, ids) for part in arguments))
    if factory != "chunked_overlay":
        return function
    places = torch.arange(ids.shape[1], device=ids.device) - torch.searchsorted(ids.contiguous(), ids.contiguous())
    return lambda b, head, q, k: function(b, head, places[b, q], places[b, k])


def _origin(function: MaskFunction) -> tuple[str, Any]:
    return getattr(function, "attnhub_origin", ("", ()))


def _recognise(function: MaskFunction) -> Pattern | None:
    if function is masking_utils.causal_mask_function:
        return Pattern(right=0)
    if function is masking_utils.bidirectional_mask_function:
        return Pattern()
    factory, arguments = _origin(function)
    if factory == "and_masks":
        return _intersection([_recognise(part) for part in arguments])
    if factory == "sliding_window_overlay" and arguments[0] > 0:
        return Pattern(left=arguments[0] - 1)
    if factory == "sliding_window_bidirectional_overlay" and arguments[0] >= 0:
        return Pattern(left=arguments[0], right=arguments[0])
    if factory == "packed_sequence_mask_function":
        return Pattern(document_ids=arguments[0])
    if factory == "remap_positions_for_packed_sequence":
        # Positions rise by one inside a document, so a window over them is the same window over indices.
        inner = _recognise(arguments[0])
        if inner is not None and inner.document_ids is None:
            return Pattern(inner.left, inner.right, counts_within_documents=True)
    return None


def _intersection(parts: list[Pattern | None]) -> Pattern | None:
    whole = Pattern()
    for part in parts:
        if part is None or (part.document_ids is not None and whole.document_ids is not None):
            return None
        whole = Pattern(
            _nearer(whole.left, part.left),
            _nearer(whole.right, part.right),
            whole.document_ids if part.document_ids is None else part.document_ids,
            whole.counts_within_documents or part.counts_within_documents,
        )
    return whole


def _nearer(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else min(a, b)
