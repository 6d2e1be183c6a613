"""`set_attention_backend("attnhub")` for diffusers.

diffusers has no public way to add a backend. This file holds every private name of its that attnhub uses, and
tests/integrations/test_diffusers.py fails when one moves.
"""

import functools
from enum import Enum
from typing import Any

from torch import Tensor

from attnhub.call.check_scalars import flag
from attnhub.call.errors import UnsupportedError
from attnhub.integrations import permissions, versions
from attnhub.integrations.sdpa_function import with_permission

_NAME = "attnhub"


def register_diffusers(*, allow_int8: bool = False) -> None:
    """Make `model.set_attention_backend("attnhub")` available.

    Args:
        allow_int8: As in `attention`, for every model on this backend. A further call changes only this.
    """
    permissions.diffusers = flag("allow_int8", allow_int8)
    add_backend()


@functools.cache
def add_backend() -> None:
    versions.require("diffusers")
    from diffusers import ModelMixin
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

    _AttentionBackendRegistry.register(_add_member(AttentionBackendName))(_attend)
    _guard(ModelMixin)


def _add_member(names: Any) -> Enum:
    member = str.__new__(names, _NAME)
    member._name_, member._value_ = _NAME.upper(), _NAME
    setattr(names, member._name_, member)
    names._member_map_[member._name_] = names._value2member_map_[_NAME] = member
    names._member_names_.append(member._name_)
    return member


def _guard(model_class: Any) -> None:
    """diffusers passes over the processors that take no backend, even when that is all of them."""
    switch = model_class.set_attention_backend

    @functools.wraps(switch)
    def set_attention_backend(self: Any, backend: str) -> None:
        if backend.lower() == _NAME:
            processors = [module.processor for module in self.modules() if hasattr(module, "processor")]
            if processors and not any(hasattr(processor, "_attention_backend") for processor in processors):
                raise UnsupportedError(
                    f"{type(self).__name__} would never call attnhub: {type(processors[0]).__name__} takes no "
                    "attention backend. Run the model inside attnhub.patch_sdpa() instead"
                )
        switch(self, backend)

    model_class.set_attention_backend = set_attention_backend


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: object = None,
) -> Tensor:
    """Takes and returns (B, S, H, D). diffusers drops any argument that is not named here."""
    if _parallel_config is not None:
        raise UnsupportedError("the attnhub backend does not take part in diffusers' context parallelism")
    if return_lse:
        raise UnsupportedError("the attnhub backend, like the native one, does not take return_lse")
    if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):
        attn_mask = attn_mask[:, None, None]  # padding, where PyTorch would read (Sq, Sk)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    allow_int8 = permissions.diffusers or permissions.installed
    return with_permission(allow_int8, q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa).transpose(1, 2)
