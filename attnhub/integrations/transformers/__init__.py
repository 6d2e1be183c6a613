"""`attn_implementation="attnhub"` for Hugging Face transformers."""

import functools

from attnhub.integrations import versions

__all__ = ["register_transformers"]

_NAME = "attnhub"


@functools.cache
def register_transformers() -> None:
    """Make `attn_implementation="attnhub"` available. Call it before loading a model; further calls do nothing."""
    versions.require("transformers")
    from transformers import AttentionInterface, AttentionMaskInterface

    from attnhub.integrations.transformers import batching, layers, masks, models, patterns

    patterns.label_mask_functions()
    models.guard(_NAME)
    batching.admit(_NAME)
    AttentionInterface.register(_NAME, layers.attend)
    AttentionMaskInterface.register(_NAME, masks.make_mask)
