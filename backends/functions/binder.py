"""The Features of calls with a score function or a block mask."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from attnhub.plugin import CacheTensors, Problem, Tensors

from ..common.direct_launch import traits
from ..common.features import FeatureBinder, Features
from ..common.launch import new_tuple
from ..common.tiles import Family
from .codegen import mask_function, score_function, values_of
from .mask_bits import MaskBits


class FunctionBinder(FeatureBinder):
    def __init__(self, problem: Problem, family: Family) -> None:
        super().__init__(problem, family)
        self._score = score_function(problem.score_mod) if problem.score_mod else None
        self._mask = mask_function(problem.block_mask) if problem.block_mask else None

    def bind(self, problem: Problem, tensors: Tensors) -> tuple[Features, Hashable]:
        return self._with_values(*super().bind(problem, tensors), tensors.score_mod, tensors.block_mask)

    def bind_cache(self, tensors: CacheTensors) -> tuple[Features, Hashable]:
        return self._with_values(*super().bind_cache(tensors), tensors.score_mod, None)

    def _with_values(self, features: Features, variant: Hashable, score: Any, mask: Any) -> tuple[Features, Hashable]:
        of_score = score and values_of(score)
        of_mask = mask and (mask.values if type(mask) is MaskBits else values_of(mask.function))
        features = new_tuple(Features, (*features[:-4], self._score, of_score, self._mask, of_mask))
        # Every integer is encoded, and so has the same traits.
        return features, (variant, traits([x for x in (of_score or ()) + (of_mask or ()) if type(x) is not int]))


def binder_for(problem: Problem, family: Family) -> FeatureBinder:
    return (FunctionBinder if problem.score_mod or problem.block_mask else FeatureBinder)(problem, family)


def with_gradients(features: Features, tensors: Tensors, gradients: Sequence[Tensor | None]) -> Features:
    return features._replace(score_values=values_of(tensors.score_mod, gradients))
