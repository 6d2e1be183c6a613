"""The passes of a call with a mask tensor, which run as those of a call with a block mask."""

from collections.abc import Callable

from torch import Tensor

from attnhub.call.problem import has_long_mask
from attnhub.plugin import Backend, Forward, Gradients, Problem, Tensors

from ..common.launch import launcher_for
from .mask_bits import BITS, pack


class MaskedPasses(Backend):
    def __init__(self, problem: Problem, prepare: Callable[[Problem], Backend], reads_bytes: bool) -> None:
        """Kernels that can read the tensor itself do so where it is short, which saves two launches."""
        self._with_bytes, self._with_bits = prepare(problem) if reads_bytes else None, prepare(_with_bits(problem))
        self._launcher = launcher_for(problem)

    def forward(self, problem: Problem, tensors: Tensors) -> Forward:
        passes, problem, tensors = self._call(problem, tensors, by_keys=False)
        return passes.forward(problem, tensors)

    def backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        passes, problem, tensors = self._call(problem, tensors, by_keys=True)
        return passes.backward(problem, tensors, saved, d_out, d_lse)

    def _call(self, problem: Problem, tensors: Tensors, by_keys: bool) -> tuple[Backend, Problem, Tensors]:
        if self._with_bytes and not has_long_mask(problem):
            return self._with_bytes, problem, tensors
        assert tensors.mask is not None
        bits = pack(self._launcher, problem, tensors.mask, by_keys)
        return self._with_bits, _with_bits(problem), tensors._replace(mask=None, block_mask=bits)


def _with_bits(problem: Problem) -> Problem:
    return problem._replace(mask_shape=None, block_mask=BITS)
