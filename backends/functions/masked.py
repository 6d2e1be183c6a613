"""The passes of a call with a mask tensor or a block mask. Wherever that pays, either runs as bits."""

from collections.abc import Callable

from torch import Tensor

from attnhub.call.problem import has_long_mask
from attnhub.plugin import Backend, Forward, Gradients, Problem, Tensors

from ..common.launch import launcher_for
from .mask_bits import BITS
from .packing import bytes_as_bits, pack_function, pack_tensor

_SMALL_BYTES = 2**26


def fits_as_bits(tensors: Tensors) -> bool:
    """Bits grow with the square of the length. Past the size of q and the output, kernels call the function itself."""
    return bytes_as_bits(tensors.block_mask.blocks) <= max(2 * tensors.q.nbytes, _SMALL_BYTES)


class MaskedPasses(Backend):
    def __init__(self, problem: Problem, prepare: Callable[[Problem], Backend], reads_bytes: bool) -> None:
        """Kernels that can read a mask tensor itself do so where it is short, which saves three launches."""
        self._as_given, self._with_bits = prepare(problem), prepare(_with_bits(problem))
        self._launcher, self._reads_bytes = launcher_for(problem), reads_bytes

    def forward(self, problem: Problem, tensors: Tensors) -> Forward:
        passes, problem, tensors = self._call(problem, tensors, by_keys=False)
        return passes.forward(problem, tensors)

    def backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        passes, problem, tensors = self._call(problem, tensors, by_keys=True)
        return passes.backward(problem, tensors, saved, d_out, d_lse)

    def _call(self, problem: Problem, tensors: Tensors, by_keys: bool) -> tuple[Backend, Problem, Tensors]:
        if tensors.mask is None and fits_as_bits(tensors):
            bits = pack_function(self._launcher, tensors.block_mask, by_keys)
        elif tensors.mask is not None and (has_long_mask(problem) or not self._reads_bytes):
            bits = pack_tensor(self._launcher, problem, tensors.mask, by_keys)
        else:
            return self._as_given, problem, tensors
        return self._with_bits, _with_bits(problem), tensors._replace(mask=None, block_mask=bits)


def _with_bits(problem: Problem) -> Problem:
    return problem._replace(mask_shape=None, block_mask=BITS)
