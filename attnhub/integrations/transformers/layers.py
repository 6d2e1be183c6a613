"""The attention function that each layer of a transformers model calls."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from attnhub.api.attention import attention, kvcache_attention, varlen_attention
from attnhub.call.errors import UnsupportedError
from attnhub.integrations.transformers import batching, forward_pass, packing, towers
from attnhub.integrations.transformers.masks import LazyMask
from attnhub.integrations.transformers.models import is_made_for_eager_only
from attnhub.integrations.transformers.plans import Plan


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | LazyMask | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    deterministic: bool | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Takes (B, H, S, D) and returns (B, Sq, H, Dv). There are no attention weights to return.

    The host sets the pace of decoding and of short batches, so whatever the layers share belongs in the plan.
    """
    if "sinks" in keywords or "block_indices" in keywords or "output_attentions" in keywords:
        _refuse_what_would_be_dropped(module, keywords)
    if batching.KEYWORD in keywords:
        if isinstance(attention_mask, Tensor) or position_bias is not None or indices is not None or dropout:
            raise UnsupportedError(
                f"{type(module).__name__} passes a mask, a bias, chosen keys or dropout, none of which attnhub applies "
                "in continuous batching: use generate"
            )
        scoring = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
        return batching.attend(module, query, key, value, scoring, keywords), None
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if not q.dtype == k.dtype == v.dtype:  # norms and adapters kept in float32 promote q and k, but not v
        q, k = q.to(v.dtype), k.to(v.dtype)
    plan, dense = _plan_or_tensor(module, q, k, attention_mask, indices, keywords)
    left, right, keys, lengths, has_empty_slots, (start, end, mask, _), documents, reads_positions, _ = plan
    window = (left, right) if left is not None or right else None

    if lengths is not None:
        is_inference = not dropout and not (torch.is_grad_enabled() and _any_requires_grad(q, k, v, s_aux))
        # A model that is split over devices by hand may not move a mask that is None under SDPA.
        if is_inference and position_bias is indices is None and lengths.device == q.device:
            return kvcache_attention(
                q, k, v, cache_lengths=lengths, cache_starts=start, finite_cache=True, scale=scaling, window=window,
                softcap=softcap, sinks=s_aux,
            ), None  # fmt: skip
        if has_empty_slots and isinstance(attention_mask, LazyMask):
            plan, dense, reads_positions = Plan(), attention_mask.dense(), False
            window = right = start = None
    if indices is not None:  # some releases of transformers fold them into the mask, and some do not
        _refuse_selection_across_documents(module, q.shape[0])
        dense = _only_selected(dense, indices, k.shape[1] if keys is None else keys)
    if keys is not None:
        k, v = k[:, :keys], v[:, :keys]
        position_bias = None if position_bias is None else position_bias[..., :keys]

    # The model computes its padding like any token, and its static caches start as zeros.
    options: dict[str, Any] = {
        "causal": right == 0, "scale": scaling, "window": window, "dropout_p": dropout, "softcap": softcap,
        "sinks": s_aux, "finite_padding": True, "deterministic": deterministic or None,
    }  # fmt: skip
    bias = None if position_bias is None else _with_four_axes(position_bias)
    if keywords.get("cu_seq_lens_q") is not None:
        documents = _documents_from_offsets(plan, q, k, keywords)
        if towers.packs(getattr(module, "config", None)):
            documents = towers.windows(documents, q)
    elif reads_positions and documents is None:
        documents = _documents_from_positions(plan, q, k, keywords.get("position_ids"))
    if documents is not None:
        if dense is None and bias is None:
            out = varlen_attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), *documents, **options)
            return out.unflatten(0, q.shape[:2]), None
        mask = documents.as_mask(q.shape[0], q.shape[1], k.shape[1])
    if isinstance(dense, Tensor) and dense.is_floating_point():
        bias = dense if bias is None else bias + dense
    elif dense is not None:
        mask = dense if mask is None else mask & dense
    key_range = None if start is end is None else (start, end)
    return attention(q, k, v, bias=bias, mask=mask, key_range=key_range, **options), None


def _refuse_what_would_be_dropped(module: torch.nn.Module, keywords: dict[str, Any]) -> None:
    if dropped := [name for name in ("sinks", "block_indices") if keywords.get(name) is not None]:
        raise UnsupportedError(
            f'{type(module).__name__} passes {dropped[0]}, which attnhub cannot apply: use attn_implementation="eager"'
        )
    if keywords.get("output_attentions") and not torch.compiler.is_compiling():
        warnings.warn('attnhub returns no attention weights: use attn_implementation="eager" for them', stacklevel=3)


def _refuse_selection_across_documents(module: torch.nn.Module, batch: int) -> None:
    """An indexer learns of documents only from offsets. Without them it has spent its choices on other documents."""
    noted = forward_pass.packing_for(getattr(module, "config", None))
    if noted is None or noted.offsets is not None or noted.position_ids is None:
        return
    message = "position_ids restart, but this model chooses each token's keys from the whole row: pass cu_seq_lens_q"
    if is_tracing(noted.position_ids):
        _assert_on_device(~packing.restarts(noted.position_ids).any(), message)
    elif packing.from_positions(noted.position_ids, batch, may_reuse=True) is not None:
        raise ValueError(message)


def _plan_or_tensor(
    module: torch.nn.Module, q: Tensor, k: Tensor, mask: Tensor | LazyMask | None, indices: Tensor | None,
    keywords: dict[str, Any],
) -> tuple[Plan, Any]:  # fmt: skip
    """A mask says everything about causality and windows, as in eager attention. Keywords speak only without one.

    A BlockMask stands in for the tensor where nothing has to be combined with it.
    """
    if mask is None:
        return _plan_from_keywords(module, q, k, keywords), None
    if isinstance(mask, LazyMask):
        plan, (batch, seq_q, _, _) = mask.plan, q.shape
        if plan is not None and (plan.hides_nothing or mask.sizes == (batch, 1, seq_q, k.shape[1])):
            return plan, None
        stands_alone = indices is None and keywords.get("cu_seq_lens_q") is None
        if mask.blocks is not None and stands_alone and mask.sizes == (batch, 1, seq_q, k.shape[1]):
            return Plan(), mask.blocks
        if mask.shape[-1] not in (1, k.shape[1]):
            raise UnsupportedError(
                f"{type(module).__name__} has {k.shape[1]} keys but a mask for {mask.shape[-1]}: it may adjust its "
                'mask only where that is a tensor. Use a newer transformers, or attn_implementation="eager"'
            )
        return Plan(), mask.dense()
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"a prepared attention_mask must be a boolean or an additive float tensor, but is {found}")
    return Plan(), _with_four_axes(mask)


def _plan_from_keywords(module: torch.nn.Module, q: Tensor, k: Tensor, keywords: dict[str, Any]) -> Plan:
    if is_made_for_eager_only(module):  # nothing has ever read its flags, and some are wrong
        return Plan()
    causal, window = keywords.get("is_causal"), keywords.get("sliding_window")
    if causal is None:
        causal = getattr(module, "is_causal", False)
    if causal and q.shape[1] not in (1, k.shape[1]) and keywords.get("cu_seq_lens_q") is None:
        raise UnsupportedError(
            f"{type(module).__name__} asks for causal attention of {q.shape[1]} queries over {k.shape[1]} keys with "
            "no mask, which does not say where the queries stand"
        )
    left, right = (window - 1, window - 1) if isinstance(window, int) else window or (None, None)
    right = 0 if causal else right
    return Plan(left, right, reads_positions=right == 0)


def _any_requires_grad(*tensors: Tensor | None) -> bool:
    return any(x is not None and x.requires_grad for x in tensors)


def _only_selected(dense: Tensor | None, indices: Tensor, keys: int) -> Tensor:
    """`indices` is (B, Sq, n) or (B, H, Sq, n): the keys of each query. One that is out of range names none."""
    columns = indices.long().clamp(-1, keys) + 1
    selected = columns.new_zeros((*columns.shape[:-1], keys + 2), dtype=torch.bool).scatter_(-1, columns, True)
    selected = selected[..., 1:-1] if indices.ndim == 4 else selected[:, None, :, 1:-1]
    if dense is None:
        return selected
    return dense.masked_fill(~selected, -torch.inf) if dense.is_floating_point() else dense & selected


def _with_four_axes(x: Tensor) -> Tensor:
    return x if x.ndim >= 4 else x[(None,) * (4 - x.ndim)]


def _documents_from_offsets(plan: Plan, q: Tensor, k: Tensor, keywords: dict[str, Any]) -> packing.Documents:
    padding, seq_q, seq_k = plan.padding, q.shape[1], k.shape[1]
    conflict = "cu_seq_lens_q describes a batch without padding, but attention_mask hides tokens: pass only one"
    if padding.unread and padding.mask is not None:
        _assert_on_device(padding.mask.all(), conflict)
    elif not padding.is_absent:
        raise ValueError(conflict)
    offsets_q, offsets_k = keywords["cu_seq_lens_q"], keywords.get("cu_seq_lens_k")
    if offsets_k is None or (plan.right == 0 and seq_q == seq_k):  # one tensor for both admits more backends
        offsets_k = offsets_q
    longest_q, longest_k = keywords.get("max_length_q"), keywords.get("max_length_k")
    return packing.Documents(offsets_q, offsets_k, _bound(longest_q, seq_q), _bound(longest_k, seq_k))


def _documents_from_positions(plan: Plan, q: Tensor, k: Tensor, positions: Any) -> packing.Documents | None:
    """For a causal layer, since not every mask is shown `position_ids`."""
    (batch, seq_q, _, _), padding = q.shape, plan.padding
    if not isinstance(positions, Tensor) or positions.ndim != 2 or positions.is_meta:
        return None
    if not positions.shape[1] == seq_q == k.shape[1] or seq_q < 2:
        return None
    is_known_eager = plan.shares_positions and type(positions) is Tensor and not torch.compiler.is_compiling()
    if not padding.unread and (is_known_eager or not is_tracing(positions)):
        return packing.from_positions(positions, batch, plan.shares_positions)
    packed = packing.restarts(positions).any()
    _assert_on_device(
        ~(packed if padding.mask is None else packed & padding.mask.all()),
        "position_ids restart, but this traced forward pass cannot find the documents: pass cu_seq_lens_q",
    )
    return None


def _bound(longest: int | Tensor | None, row: int) -> int:
    """No document is longer than its row, which spares reading a tensor."""
    return row if longest is None or isinstance(longest, Tensor) else longest


def _assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)
