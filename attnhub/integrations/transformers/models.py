"""Keeping a model from accepting the name and then attending in some other way."""

import functools
import sys
from typing import Any, NoReturn

import torch
from transformers import PreTrainedModel

from attnhub.call.errors import UnsupportedError
from attnhub.integrations.transformers import forward_pass, towers

_eager_only_files: set[str] = set()


def guard(name: str) -> None:
    """Wrap the methods through which a model takes an implementation. Other names pass through."""
    check, switch = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.set_attn_implementation
    finish = PreTrainedModel.post_init

    @functools.wraps(check)
    def get_correct_attn_implementation(self: Any, requested_attention: Any, *arguments: Any, **keywords: Any) -> Any:
        if requested_attention == name:
            _admit(type(self), name)
        return check(self, requested_attention, *arguments, **keywords)

    @functools.wraps(switch)
    def set_attn_implementation(self: Any, attn_implementation: Any, *arguments: Any, **keywords: Any) -> None:
        parts = [part for part in self.modules() if isinstance(part, PreTrainedModel)]
        for part in parts:
            if _requested_for(part, self, attn_implementation) == name:
                _admit(type(part), name)
        switch(self, attn_implementation, *arguments, **keywords)
        # transformers skips parts that hold a copy of the model's config, such as T5's encoder and decoder.
        chosen = self.config._attn_implementation
        for part in parts:
            held = part.config._attn_implementation
            if type(part.config) is type(self.config) and held != chosen and name in (held, chosen):
                switch(part, chosen, *arguments, **keywords)
        towers.prepare(self, name)

    @functools.wraps(finish)
    def post_init(self: Any, *arguments: Any, **keywords: Any) -> Any:
        towers.prepare(self, name)  # only now does it have its layers
        return finish(self, *arguments, **keywords)

    PreTrainedModel.post_init = post_init
    PreTrainedModel.get_correct_attn_implementation = get_correct_attn_implementation
    PreTrainedModel.set_attn_implementation = set_attn_implementation


def _requested_for(part: Any, model: Any, request: str | dict[str, str]) -> str | None:
    if not isinstance(request, dict):
        return request
    keys = [key for key in model.config.sub_configs if getattr(model.config, key, None) is part.config]
    return request.get(keys[0] if keys else "")


def is_made_for_eager_only(layer: torch.nn.Module) -> bool:
    return type(layer).__module__ in _eager_only_files


def _admit(model_class: type, name: str) -> None:
    """Raise if the files of the model's classes define attention layers, and none uses the registry."""
    homes = {
        base.__module__
        for base in model_class.__mro__
        if issubclass(base, PreTrainedModel) and base is not PreTrainedModel and base.__module__ in sys.modules
    }
    members = [(home, *member) for home in homes for member in list(vars(sys.modules[home]).items())]
    own_classes = [member for home, _, member in members if isinstance(member, type) and member.__module__ == home]
    if not any(label == "ALL_ATTENTION_FUNCTIONS" for _, label, _ in members):
        for layer in own_classes:
            if issubclass(layer, torch.nn.Module) and "Attention" in layer.__name__:
                _refuse(model_class.__name__, layer)
    # Some parts take their layer class from a table of implementations, where ours would be a bare KeyError.
    for _, label, table in members:
        if label.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table:
            table.setdefault(name, functools.partial(_refuse, "a part of this model", table["eager"]))
    forward_pass.watch(model_class, name)
    # A model from elsewhere may rely on `is_causal` without declaring a thing.
    if not any(getattr(own, flag, False) for own in own_classes for flag in ("_supports_sdpa", "_supports_flash_attn")):
        _eager_only_files.update(home for home in homes if home.startswith("transformers.models."))


def _refuse(model: str, layer: type, *_arguments: Any, **_keywords: Any) -> NoReturn:
    raise UnsupportedError(
        f"{model} would never call attnhub: {layer.__name__} does not use transformers' AttentionInterface. "
        "Choose another attn_implementation for it"
    )
