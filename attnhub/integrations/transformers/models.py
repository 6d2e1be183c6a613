"""Keeping a model from accepting the name and then attending in some other way."""

import functools
import sys
from typing import Any

import torch
from transformers import PreTrainedModel

from attnhub._errors import UnsupportedError


def guard(name: str) -> None:
    """Wrap the two methods through which a model takes an implementation. Other names pass through."""
    check, switch = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.set_attn_implementation

    @functools.wraps(check)
    def get_correct_attn_implementation(self: Any, requested_attention: Any, *arguments: Any, **keywords: Any) -> Any:
        if requested_attention == name:
            _refuse_if_bypassing(type(self))
        return check(self, requested_attention, *arguments, **keywords)

    @functools.wraps(switch)
    def set_attn_implementation(self: Any, attn_implementation: Any, *arguments: Any, **keywords: Any) -> None:
        parts = [part for part in self.modules() if isinstance(part, PreTrainedModel)]
        for part in parts:
            if _requested_for(part, self, attn_implementation) == name:
                _refuse_if_bypassing(type(part))
        switch(self, attn_implementation, *arguments, **keywords)
        # transformers skips parts that hold a copy of the model's config, such as T5's encoder and decoder.
        chosen = self.config._attn_implementation
        for part in parts:
            held = part.config._attn_implementation
            if type(part.config) is type(self.config) and held != chosen and name in (held, chosen):
                switch(part, chosen, *arguments, **keywords)

    PreTrainedModel.get_correct_attn_implementation = get_correct_attn_implementation
    PreTrainedModel.set_attn_implementation = set_attn_implementation


def _requested_for(part: Any, model: Any, request: str | dict[str, str]) -> str | None:
    if not isinstance(request, dict):
        return request
    keys = [key for key in model.config.sub_configs if getattr(model.config, key, None) is part.config]
    return request.get(keys[0] if keys else "")


def _refuse_if_bypassing(model_class: type) -> None:
    """A model bypasses us if the files of its classes define attention layers, and none uses the registry."""
    homes = {
        base.__module__
        for base in model_class.__mro__
        if issubclass(base, PreTrainedModel) and base is not PreTrainedModel and base.__module__ in sys.modules
    }
    members = [(home, *member) for home in homes for member in list(vars(sys.modules[home]).items())]
    if any(name == "ALL_ATTENTION_FUNCTIONS" for _, name, _ in members):
        return
    for home, name, member in members:
        is_layer = isinstance(member, type) and issubclass(member, torch.nn.Module) and member.__module__ == home
        if is_layer and "Attention" in name:
            raise UnsupportedError(
                f"{model_class.__name__} would never call attnhub: {name} does not use transformers' "
                "AttentionInterface. Choose another attn_implementation for it"
            )
