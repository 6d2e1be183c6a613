"""A call's features as one kernel argument. An unused feature is None, and compiles away."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnhub.call.problem import has_usual_scale
from attnhub.plugin import CacheTensors, Problem, Tensors

from ..support.dropout import threshold
from ..support.large_lse import large_lse_bound
from ..support.layout import collapsed
from .direct_launch import traits
from .launch import INTERPRETED, constant, new_tuple
from .tiles import Family


class Features(NamedTuple):
    """One flat tuple, because Triton 3.6 loses the types of nested ones."""

    # The same for all calls of a prepared problem.
    scale: Any
    softmax_scale: Any  # the part of the scale that is folded into the exponential
    pre_bias_scale: Any  # the part that cannot be, since a bias or a score function comes after it
    cap_input: Any  # scale / softcap
    fast_tanh: Any
    left: Any
    right: Any
    threshold: Any
    keep_scale: Any
    large_lse: Any
    # Those of one call.
    precision: Any
    key_start: Any = None
    key_end: Any = None
    sinks: Any = None
    seed: Any = None
    slopes: Any = None
    slopes_stride: Any = None
    heads_outermost: Any = None  # the order of programs that keeps a head's bias in L2 while the whole batch reads it
    keys: Any = None  # the length again, specialised on divisibility so that bias and mask load in vectors
    bias: Any = None
    bias_batch: Any = None  # strides, 0 on the axes that broadcast
    bias_head: Any = None
    bias_query: Any = None
    bias_key: Any = None
    mask: Any = None
    mask_batch: Any = None
    mask_head: Any = None
    mask_query: Any = None
    mask_key: Any = None
    # Users' functions, each with the plain tuple of what it captured. backends/functions/codegen.py makes both.
    score_mod: Any = None
    score_values: Any = None
    mask_mod: Any = None
    mask_values: Any = None


_NO_TENSOR = (None,) * 5
_NO_FUNCTIONS = (None,) * 4
_NO_BIAS_OR_MASK = (None, None, *_NO_TENSOR, *_NO_TENSOR, *_NO_FUNCTIONS)
_IEEE = constant("ieee")


class FeatureBinder:
    """Makes the Features of each call of a prepared problem. Its methods also return their part of the variant."""

    def __init__(self, problem: Problem, family: Family) -> None:
        scale, softcap, rate = problem.scale, problem.softcap, problem.dropout_p
        softmax_scale, pre_bias_scale = softcap or scale, None
        if problem.bias_shape or problem.score_mod or not (softcap or has_usual_scale(problem)):
            softmax_scale, pre_bias_scale = 1.0, softmax_scale
        is_half = problem.dtype != torch.float32
        self._fixed = (
            scale, softmax_scale, pre_bias_scale, None if softcap is None else scale / softcap,
            constant(is_half and family.fast_tanh and not INTERPRETED), problem.left, problem.right,
            threshold(rate) if rate else None, 1 / (1 - rate) if rate else None, large_lse_bound(problem),
        )  # fmt: skip
        self.fixed_traits = traits(self._fixed)

        # Tensor cores truncate as they accumulate, which shows in long dot products. bf16x6 takes half as many steps,
        # but Triton 3.6 miscompiles it for wgmma: so it serves only wide heads, whose tiles are too small for that.
        self._may_use_tf32 = not (is_half or INTERPRETED or family.float32 == "ieee")
        self._without_tf32 = "tf32x3" if max(problem.dim, problem.dim_v) <= 128 else "bf16x6"

        has_tensors = problem.key_range or problem.cache_starts or problem.sinks or problem.alibi or rate
        is_constant = not (has_tensors or problem.bias_shape or problem.mask_shape or self._may_use_tf32)
        self._constant = (Features(*self._fixed, _IEEE), None) if is_constant else None

    def bind(self, problem: Problem, tensors: Tensors) -> tuple[Features, Hashable]:
        if self._constant:
            return self._constant
        bias, mask, per_score = tensors.bias, tensors.mask, None
        if bias is not None or mask is not None:
            bias_fields = _with_strides(bias)
            is_shared_by_the_batch = bias is not None and not bias_fields[1] and all(bias_fields[2:])
            per_score = constant(is_shared_by_the_batch), problem.seq_k, *bias_fields, *_with_strides(mask)
        vectors = tensors.key_start, tensors.key_end, tensors.sinks, tensors.seed
        return self._bind(vectors, tensors.alibi_slopes, per_score)

    def bind_cache(self, tensors: CacheTensors) -> tuple[Features, Hashable]:
        return self._constant or self._bind((tensors.cache_starts, None, tensors.sinks, None), tensors.alibi_slopes)

    def _bind(
        self, vectors: tuple[Any, ...], slopes: Tensor | None, per_score: tuple[Any, ...] | None = None
    ) -> tuple[Features, Hashable]:
        precision = _IEEE
        if self._may_use_tf32:
            precision = constant("tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else self._without_tf32)
        vectors += (None, None) if slopes is None else (slopes, slopes.shape[1] if slopes.ndim == 2 else 0)
        last = per_score + _NO_FUNCTIONS if per_score else _NO_BIAS_OR_MASK
        features = new_tuple(Features, (*self._fixed, precision, *vectors, *last))
        return features, (precision.value, traits(vectors + per_score if per_score else vectors))


def _with_strides(x: Tensor | None) -> tuple[Any, ...]:
    if x is None:
        return _NO_TENSOR
    if x.dtype == torch.bool:
        x = x.view(torch.uint8)
    elif x.dtype == torch.float64:  # the kernel works in float32 anyway, and wider tiles may not fit in shared memory
        x = collapsed(x).float()
    (batches, heads, queries, keys), (batch, head, query, key) = x.shape, x.stride()
    return x, batch * (batches > 1), head * (heads > 1), query * (queries > 1), key * (keys > 1)
