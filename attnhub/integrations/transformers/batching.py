"""Continuous batching (`generate_batch`). All that relies on its internals, which change often, is in this file.

A batch is one row of tokens from many requests. When each has one token, transformers gives a page table and leaves
the cache to us. Otherwise it writes the new keys and gathers each request's, which makes a packed call.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching import ContinuousBatchingManager, initialization

from attnhub.api.attention import kvcache_attention, varlen_attention
from attnhub.call.errors import UnsupportedError

KEYWORD = "read_index"  # which only continuous batching passes to a model and its layers
SWITCH = "switch_to_cb_friendly_attn"
PAGE_GATES = "ensure_block_table_is_available", "ensure_decode_fast_path_is_available"  # the same, in other releases


def admit(implementation: str) -> None:
    """Open the gates that let only transformers' own implementations in. Other names pass through."""

    def is_ours(config: Any) -> bool:
        return bool(config.get_text_config()._attn_implementation == implementation)

    def start(
        original: Any, manager: Any, model: Any, generation_config: Any, continuous_batching_config: Any,
        *arguments: Any, **keywords: Any,
    ) -> None:  # fmt: skip
        """transformers would choose CUDA graphs wherever the machine has a GPU, even for a model that is not on it."""
        settings = continuous_batching_config
        if is_ours(model.config) and model.device.type != "cuda" and settings.use_cuda_graph is None:
            settings = copy.copy(settings)
            settings.use_cuda_graph = False
        original(manager, model, generation_config, settings, *arguments, **keywords)

    def switch(original: Any, manager: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        if not is_ours(model.config):  # it would refuse the name, or swap it for FlashAttention
            original(manager, model, *arguments, **keywords)

    def needs_no_mask(original: Any, config: Any, **keywords: Any) -> Any:
        """transformers then defaults to CUDA graphs, and prepares each batch while the last one runs."""
        return (not keywords and is_ours(config)) or original(config, **keywords)

    def allow_pages(original: Any, config: Any, *arguments: Any, **keywords: Any) -> None:
        if not (is_ours(config) and _has_only_paged_layers(config)):
            original(config, *arguments, **keywords)

    _wrap(ContinuousBatchingManager, "__init__", start)
    _wrap(ContinuousBatchingManager, SWITCH, switch)
    _wrap(initialization, "is_flash_attention_requested", needs_no_mask)
    for gate in PAGE_GATES:
        _wrap(initialization, gate, allow_pages)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """A gate that has moved stays shut, rather than failing the registration."""
    if (original := getattr(owner, name, None)) is not None:
        setattr(owner, name, functools.wraps(original)(lambda *given, **named: wrapper(original, *given, **named)))


def _has_only_paged_layers(config: Any) -> bool:
    allocators = getattr(initialization, "ATTN_TYPE_TO_ALLOCATOR", None)
    if allocators is None:  # up to 5.17 the cache sees to this
        return True
    return all(allocators[kind].supports_block_table for kind in initialization.group_layers_by_attn_type(config))


@torch.compiler.disable  # the keys and values of all layers are views of one tensor, which a graph would copy
def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, scoring: dict[str, Any], keywords: dict[str, Any]
) -> Tensor:
    """Takes (1, H, tokens, D) and returns (1, tokens, H, Dv)."""
    window = _window(module, keywords.get("sliding_window"))
    if "max_seqlen_q" in keywords:
        key, value = _update_before_5_19(module.layer_idx, key, value, window is not None, keywords)
    elif isinstance(keywords["cu_seq_lens_k"], dict):  # from 5.24 the layer has done this itself
        if keywords.get("cache") is None:
            raise UnsupportedError(f"{type(module).__name__} has not updated the cache of continuous batching")
        key, value = keywords["cache"].update(key, value, module.layer_idx, keywords)

    offsets_k, table = keywords["cu_seq_lens_k"], keywords.get("block_table")
    if table is None:
        q, k, v = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
        sizes = keywords["cu_seq_lens_q"], offsets_k, keywords["max_length_q"], keywords["max_length_k"]
        return varlen_attention(q, k, v, *sizes, causal=True, window=window, **scoring)[None]
    q, k, v = (x.permute(2, 0, 1, 3).to(value.dtype) for x in (query, key, value))
    # A request that only pads the batch has no keys, so its length is -1, which marks an idle slot.
    return kvcache_attention(
        q, keywords["k_cache"], keywords["v_cache"], cache_lengths=offsets_k.diff() - 1, page_table=table, k_new=k,
        v_new=v, window=window, **scoring,
    ).transpose(0, 1)  # fmt: skip


def _window(module: Any, size: int | None) -> tuple[int, int] | None:
    """There is no mask to tell, and some layers pass no `sliding_window`. The cache goes by the config too."""
    kinds = getattr(module.config, "layer_types", None)
    kind = kinds[module.layer_idx] if kinds else None
    if kind == "chunked_attention":
        raise UnsupportedError(
            f"{type(module).__name__} attends in chunks, which continuous batching does not describe"
        )
    if size is None and kind in (None, "sliding_attention"):
        size = getattr(module.config, "sliding_window", None)
    return None if size is None else (size - 1, 0)


def _update_before_5_19(
    layer: int, key: Tensor, value: Tensor, is_sliding: bool, keywords: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Updates the cache and `keywords` as later releases do in `cache.update`."""
    cache, table = keywords["cache"], keywords["block_table"]
    offsets, longest = keywords["cu_seq_lens_k"], keywords["max_seqlen_k"]
    if isinstance(offsets, dict):
        kind = "sliding_attention" if is_sliding else "full_attention"
        offsets, longest = offsets[kind], longest[kind]
    keywords.update(cu_seq_lens_k=offsets, max_length_q=keywords["max_seqlen_q"], max_length_k=longest)
    if table is None:
        gathered = cache.update(key, value, layer, keywords["read_index"], keywords["write_index"])
        key, value = (x.transpose(0, 1)[None] for x in gathered)
        return key, value
    if hasattr(cache, "get_cache_for_block_table"):  # 5.18
        group, k_cache, v_cache = cache.get_cache_for_block_table(layer)
    else:
        group, place = cache.layer_index_to_group_indices[layer]
        k_cache, v_cache = (x[place].unflatten(0, (-1, cache.block_size)) for x in (cache.key_cache, cache.value_cache))
    keywords.update(block_table=table[group], k_cache=k_cache, v_cache=v_cache)
    return key, value
