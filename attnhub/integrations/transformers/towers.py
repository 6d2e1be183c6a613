"""Vision and audio towers: one packed call for their windows or images, and none of the text's offsets.

A tower asks whether its implementation is FlashAttention, and hands its offsets over only if so. Otherwise it loops.
Other code asks the same for other reasons, so the answer changes only in the tower's file and for the tower's config.
"""

import functools
import inspect
import sys
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, vision_utils
from transformers.utils import generic
from transformers.utils.import_utils import is_tracing

from attnhub.integrations.transformers.packing import Documents

QUESTION = "is_flash_attention_requested"
_OFFSET_KEYWORDS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"

_implementation_of: dict[type, str] = {}  # the class of a tower's config -> the name under which it packs


def prepare(model: torch.nn.Module, implementation: str) -> None:
    """Prepare the towers of a model. Under any other implementation they compute what they did."""
    parts: list[Any] = [part for part in model.modules() if _uses(part, implementation)]
    for part in parts:
        if _take_offsets_from(part.__class__):
            _implementation_of[type(part.config)] = implementation
    for part in parts if parts and _takes_text(model) else ():
        if _is_tower(part) and not hasattr(part, "attnhub_hook"):
            hook = functools.partial(_without_text_offsets, implementation)
            part.register_forward_pre_hook(hook, with_kwargs=True)
            part.attnhub_hook = True


def packs(config: Any) -> bool:
    """Whether this is the config of a tower that hands us its offsets."""
    return type(config) in _implementation_of and config._attn_implementation == _implementation_of[type(config)]


def windows(given: Documents, q: Tensor) -> Documents:
    """A tower's loop splits every row alike, and does not mind which device the offsets are on."""
    offsets, (batch, seq) = given.offsets_q.to(q.device, non_blocking=not q.is_cpu), q.shape[:2]
    if batch > 1:
        starts = offsets[:-1] + seq * torch.arange(batch, device=q.device)[:, None]
        offsets = torch.nn.functional.pad(starts.flatten(), (0, 1), value=batch * seq)
    return given._replace(offsets_q=offsets, offsets_k=offsets)


def _uses(part: Any, implementation: str) -> bool:
    return getattr(getattr(part, "config", None), "_attn_implementation", None) == implementation


def _takes_text(model: Any) -> bool:
    return "input_ids" in inspect.signature(model.forward).parameters


def _is_tower(part: Any) -> bool:
    if not isinstance(part, PreTrainedModel) or _takes_text(part):
        return False
    return part.main_input_name != "input_ids" or "text" not in part.input_modalities or packs(part.config)


def _without_text_offsets(implementation: str, tower: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """A model hands its tower all its keywords, and the tower's layers would take the text's documents for theirs."""
    if not _uses(tower, implementation):
        return None
    return arguments, {name: value for name, value in keywords.items() if name not in _OFFSET_KEYWORDS}


@functools.cache
def _take_offsets_from(layer_class: Any) -> bool:
    """False for a class that has no offsets to hand over."""
    forward = inspect.unwrap(layer_class.forward)
    if not inspect.isfunction(forward) or QUESTION not in forward.__code__.co_names:
        return False
    try:
        if "cu_seq_lens_q=" not in inspect.getsource(forward):
            return False
    except OSError:
        return False
    home: Any = sys.modules[forward.__module__]
    setattr(home, QUESTION, _answer)
    for asker in home, vision_utils:
        if hasattr(asker, "get_max_seqlen"):
            asker.get_max_seqlen = _longest
    return True


def _answer(config: Any = None, *arguments: Any, **keywords: Any) -> bool:
    return packs(config) or generic.is_flash_attention_requested(config, *arguments, **keywords)


def _longest(cu_seqlens: Tensor, config: Any, *arguments: Any, **keywords: Any) -> int | None:
    """A tower asks once for all its layers. Traced code does without, and bounds its windows by all their tokens."""
    longest = generic.get_max_seqlen(cu_seqlens, config, *arguments, **keywords)
    if longest is None and packs(config) and not is_tracing(cu_seqlens) and not cu_seqlens.is_meta:
        return int(cu_seqlens.diff().max())
    return longest
