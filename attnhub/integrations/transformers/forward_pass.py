"""How the caller packed the running forward pass.

Many models, such as ModernBERT, show `position_ids` to neither their masks nor their layers, and some drop
`cu_seq_lens_q` on the way too. So both are noted as the model's `forward` receives them.
"""

import functools
import inspect
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnhub.integrations.transformers import batching, packing


class Packing(NamedTuple):
    config: Any
    position_ids: Tensor | None
    offsets: Tensor | None
    counts_own_positions: bool = False  # so they mark no documents, and nothing need wait to read them
    is_continuous_batch: bool = False


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.packing: Packing | None = None


_state = _ThreadState()


def packing_for(config: Any) -> Packing | None:
    """The config tells a model from its parts, such as a vision tower, whose tokens are others."""
    noted = _state.packing
    return noted if noted is not None and noted.config is config else None


def watch(model_class: type, implementation: str) -> None:
    """Wrap the `forward` of a model of text. Further calls do nothing."""
    owner: Any = next(base for base in model_class.__mro__ if "forward" in vars(base))
    original = owner.forward
    names = tuple(inspect.signature(original).parameters)[1:]
    if "input_ids" not in names or hasattr(original, "attnhub_watches"):
        return

    @functools.wraps(original)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        is_ours = self.config._attn_implementation == implementation
        given = dict(zip(names, arguments, strict=False)) | keywords
        noted = _read(self.config, given, "position_ids" in names) if is_ours else None
        if noted is None:
            return original(self, *arguments, **keywords)
        outer, _state.packing = _state.packing, noted
        packing.forget_positions()
        try:
            return original(self, *arguments, **keywords)
        finally:
            _state.packing = outer

    forward.attnhub_watches = True  # type: ignore[attr-defined]
    owner.forward = forward


def _read(config: Any, given: dict[str, Any], takes_positions: bool) -> Packing | None:
    if batching.KEYWORD in given:
        return Packing(config, None, None, is_continuous_batch=True)
    if given.get("attention_mask") is not None:
        return None
    # The mask of cross-attention looks like that of self-attention when the two lengths agree.
    if getattr(config, "is_encoder_decoder", False) or given.get("encoder_hidden_states") is not None:
        return None
    positions, offsets = given.get("position_ids"), given.get("cu_seq_lens_q")
    if positions is offsets is None and takes_positions and not torch.compiler.is_compiling():
        return Packing(config, None, None, counts_own_positions=True)
    if not isinstance(positions, Tensor) or positions.ndim != 2 or positions.shape[1] < 2 or positions.is_meta:
        positions = None
    return None if positions is None and offsets is None else Packing(config, positions, offsets)
