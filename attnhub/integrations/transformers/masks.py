"""The mask function that transformers calls once a forward pass, and the mask that it hands to the layers."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from attnhub.call.errors import UnsupportedError
from attnhub.functions.block_mask import BlockMask
from attnhub.integrations.transformers import forward_pass, handover, packing, patterns
from attnhub.integrations.transformers.plans import Plan, make_plan

# Model types that apply logic to their mask, so that eager attention's additive one comes out inverted.
NEEDS_BOOLEAN_MASK = {"nemotron_asr_streaming_encoder"}
_LOGIC_NAMES = {
    form.format(operation)
    for operation in ("not", "and", "or", "xor")
    for form in ("logical_{}", "logical_{}_", "bitwise_{}", "bitwise_{}_", "__{}__", "__r{}__", "__i{}__")
}


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: patterns.MaskFunction = masking_utils.causal_mask_function,
    attention_mask: "Tensor | LazyMask | None" = None,
    dtype: torch.dtype = torch.float32,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    config: Any = None,
    **_: Any,
) -> "Tensor | LazyMask | None":
    if isinstance(attention_mask, LazyMask):  # `generate` made it ahead of the model's forward pass
        return attention_mask
    is_eager, noted = not is_tracing(), forward_pass.packing_for(config)
    if noted is not None and noted.is_continuous_batch:  # its layers get offsets, and keys that no mask was sized for
        return None
    if is_eager and noted is None:
        packing.forget_positions()
    pattern, documents, device = patterns.recognise(mask_function), None, torch.device(device)
    if noted is not None and q_length == kv_length:
        ids, documents = _unseen_documents(noted, pattern, batch_size, q_length)
        if ids is not None:
            mask_function = _within_documents(mask_function, ids.to(device))
            if pattern is not None and documents is None:
                pattern = pattern._replace(document_ids=ids)
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # a static cache advances it in place before the layer attends
    recipe = {
        "batch_size": batch_size, "q_length": q_length, "kv_length": kv_length, "q_offset": q_offset,
        "kv_offset": kv_offset, "mask_function": mask_function, "attention_mask": attention_mask,
        "use_vmap": use_vmap, "device": device,
    }  # fmt: skip
    if getattr(config, "model_type", None) in NEEDS_BOOLEAN_MASK:
        return _build(recipe)
    plan = None
    if pattern is not None:
        plan = make_plan(
            pattern, batch_size, q_length, kv_length, q_offset, kv_offset, attention_mask, device, is_eager
        )
    if plan is not None and documents is not None:
        plan = plan._replace(documents=documents) if plan.padding.is_absent else None  # a model may find its own
    if plan is not None and noted is not None and noted.counts_own_positions:
        plan = plan._replace(reads_positions=False)
    if plan is not None:
        return LazyMask(recipe, dtype, device, plan, None)
    blocks = handover.prepare(recipe, dtype) if is_eager else None
    return LazyMask(recipe, dtype, device, None, _build(recipe) if blocks is None else None, blocks)


def _unseen_documents(
    noted: forward_pass.Packing, pattern: patterns.Pattern | None, batch: int, seq: int
) -> tuple[Tensor | None, packing.Documents | None]:
    """The documents that the model left out of its mask: each token's number and, if they are at hand, offsets."""
    positions, offsets = noted.position_ids, noted.offsets
    if pattern is not None and pattern.document_ids is not None:
        return None, None
    if offsets is not None:
        return packing.ids_from_offsets(offsets, batch, seq), packing.Documents(offsets, offsets, seq, seq)
    if positions is None or positions.shape[1] != seq or positions.shape[0] not in (1, batch):
        return None, None
    if is_tracing(positions):
        # Causal models always get positions, and would pay for the search. Their layers assert that there is no need.
        is_causal = pattern is not None and pattern.right == 0
        return None if is_causal else packing.ids_from_positions(positions, batch), None
    documents = packing.from_positions(positions, batch, may_reuse=True)
    return None if documents is None else packing.ids_from_positions(positions, batch), documents


def _within_documents(function: patterns.MaskFunction, ids: Tensor) -> patterns.MaskFunction:
    apart = masking_utils.packed_sequence_mask_function(ids)
    return masking_utils.and_masks(patterns.with_chunks_by_document(function, ids), apart)


def _build(recipe: dict[str, Any]) -> Tensor:
    return masking_utils.sdpa_mask(**recipe, allow_is_causal_skip=False, allow_is_bidirectional_skip=False).bool()


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: "LazyMask", *arguments: Any) -> Any:
        return getattr(self.additive(), name)(*_as_tensors(arguments))

    return method


def _refuse_logic(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError(
        "this model treats its mask as boolean, but attnhub gives it the additive mask of eager attention: "
        'use attn_implementation="sdpa"'
    )


class LazyMask:
    """Stands for the (B, 1, Sq, Sk) additive mask of eager attention, without being built.

    Our attention function reads `plan` or `blocks`. A model that slices the mask or computes with it gets the real
    tensor.
    """

    ndim = 4
    requires_grad = False

    def __init__(
        self, recipe: dict[str, Any], dtype: torch.dtype, device: torch.device, plan: Plan | None, kept: Tensor | None,
        blocks: BlockMask | None = None,
    ) -> None:  # fmt: skip
        self._recipe, self._kept = recipe, kept
        self._additive: Tensor | None = None
        self.dtype, self.device, self.plan, self.blocks = dtype, device, plan, blocks
        self.sizes = recipe["batch_size"], 1, recipe["q_length"], recipe["kv_length"]

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.sizes)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def dense(self) -> Tensor:
        """Boolean, unless the model has had the additive tensor and may have edited it."""
        if self._additive is not None:
            return self._additive
        if self._kept is None and self.blocks is not None:  # each layer would ask again
            self._kept = _build(self._recipe).to(self.device)
        return _build(self._recipe).to(self.device) if self._kept is None else self._kept

    def additive(self) -> Tensor:
        if self._additive is not None:
            return self._additive
        zero = torch.zeros((), dtype=self.dtype, device=self.device)
        additive = torch.where(self.dense(), zero, torch.finfo(self.dtype).min)
        self._additive, self.plan, self.blocks = additive, None, None
        return additive

    def to(self, *arguments: Any, **keywords: Any) -> "Tensor | LazyMask":
        """A model split over devices moves its mask to each layer, which is no reason to build it."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*_as_tensors(arguments), **keywords)
        if target.dtype != self.dtype or self._additive is not None:
            return self.additive().to(target.device, target.dtype)
        if target.device == self.device and not keywords.get("copy"):
            return self
        plan, kept, blocks = _moved((self.plan, self._kept, self.blocks), target.device)
        return LazyMask(self._recipe, self.dtype, target.device, plan, kept, blocks)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return _refuse_logic if name in _LOGIC_NAMES else getattr(self.additive(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if getattr(function, "__name__", "") in _LOGIC_NAMES:
            _refuse_logic()
        keywords = {name: _as_tensors(value) for name, value in (keywords or {}).items()}
        return function(*_as_tensors(arguments), **keywords)

    __getitem__, __setitem__, __neg__ = map(_forwarded, ("__getitem__", "__setitem__", "__neg__"))
    __add__, __radd__, __sub__, __rsub__ = map(_forwarded, ("__add__", "__radd__", "__sub__", "__rsub__"))
    __mul__, __rmul__, __truediv__ = map(_forwarded, ("__mul__", "__rmul__", "__truediv__"))
    __lt__, __le__, __gt__, __ge__ = map(_forwarded, ("__lt__", "__le__", "__gt__", "__ge__"))
    __eq__, __ne__ = map(_forwarded, ("__eq__", "__ne__"))
    __invert__ = __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = _refuse_logic
    __hash__ = object.__hash__


def _as_tensors(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_as_tensors(item) for item in value])
    return value.additive() if isinstance(value, LazyMask) else value


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, tuple):
        items = [_moved(item, device) for item in value]
        return tuple(items) if type(value) is tuple else type(value)(*items)
    return value.to(device) if isinstance(value, Tensor | BlockMask) else value
