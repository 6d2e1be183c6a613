"""Giving a pattern that has no plan to the kernels as a function, where its dense mask would be large."""

from typing import Any

import torch
from transformers import masking_utils

from attnhub.api.masks import block_mask
from attnhub.call.torch_internals import is_transformed
from attnhub.functions.block_mask import BlockMask
from attnhub.registry.probing import installed
from attnhub.registry.specs import registry
from attnhub.registry.targets import target_of
from attnhub.routing.backend_scope import choice_in_force

# Entries of the dense mask. A smaller one is cheap, needs no kernel of its own, and has its empty tiles skipped too.
_LARGE = 2**26


def prepare(recipe: dict[str, Any], dtype: torch.dtype) -> BlockMask | None:
    """What `sdpa_mask` would build from these arguments, or None where the tensor serves better."""
    shape = recipe["batch_size"], 1, recipe["q_length"], recipe["kv_length"]
    if shape[0] * shape[2] * shape[3] < _LARGE or not _has_kernel(recipe["device"], dtype):
        return None
    function, q_offset, kv_offset = recipe["mask_function"], recipe["q_offset"], recipe["kv_offset"]
    padding = masking_utils.prepare_padding_mask(recipe["attention_mask"], shape[3], kv_offset)
    if padding is not None:
        function = masking_utils.and_masks(function, masking_utils.padding_mask_function(padding))
    head = torch.zeros((), dtype=torch.long, device="cpu")

    def keeps(b: Any, h: Any, i: Any, j: Any) -> Any:
        return function(b, head, i + q_offset, j + kv_offset).bool()

    try:
        return block_mask(keeps, shape, device=recipe["device"])
    except (ValueError, TypeError, AttributeError):  # it does something that only real tensors can
        return None


def _has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """A backend selection may leave out all that take a function."""
    if device.type != "cuda" or dtype == torch.float64 or choice_in_force(None) not in ("", "auto") or is_transformed():
        return False
    target = target_of(torch.empty(0, device=device).device)
    return any(spec.skips_tiles and not installed(name, target).reason for name, spec in registry().specs.items())
