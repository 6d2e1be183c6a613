"""`triton-cuda` and `triton-rocm`."""

import torch
import triton
from torch import Tensor

from attnhub.call.problem import has_long_mask
from attnhub.plugin import Backend, Forward, Found, Gradients, Problem, Tensors
from attnhub.registry.targets import target_of

from ..common import tuned
from ..common.preparing import PreparingBackend
from ..common.tiles import Family, family_of
from ..common.toolchain import require_triton
from .backward import backward
from .decode import decode
from .forward import forward
from .mask_bits import BITS, pack
from .prepared import Prepared


class TritonCuda(PreparingBackend):
    interpreted_as = "sm_90"  # whose tiles the interpreter uses
    tuned: dict[tuned.Kind, tuned.TileSet]

    def probe(self, device: torch.device) -> Found:
        require_triton(device)
        if device.type == "cpu":
            self.aim_at(self.interpreted_as, num_sms=4)
        else:
            num_sms = torch.cuda.get_device_properties(device).multi_processor_count
            self.aim_at(target_of(device).gpu.architecture, num_sms)
        gpu = target_of(device).gpu
        self.family, self.tuned = tuned.tiles_for(gpu, self.architecture, tuned.own_table(gpu, self.architecture))
        return Found(triton.__version__)

    def aim_at(self, architecture: str, num_sms: int) -> None:
        self.architecture, self.family, self.num_sms = architecture, family_of(architecture), num_sms
        self.tuned = {}

    def prepare(self, problem: Problem) -> Backend:
        may_skip_tiles = problem.mask_shape and not problem.batch_invariant  # that would depend on the call's size
        return (_MaskedPasses if may_skip_tiles else _Passes)(problem, self.family, self.num_sms, self.tuned)


class TritonRocm(TritonCuda):
    interpreted_as = "gfx942"


class _Passes(Prepared, Backend):
    forward = forward
    backward = backward
    cache = decode


class _MaskedPasses(Backend):
    """The passes of a call with a mask tensor. A long one runs as a block mask."""

    def __init__(self, problem: Problem, family: Family, num_sms: int, tiles: dict[tuned.Kind, tuned.TileSet]) -> None:
        self._with_bytes = _Passes(problem, family, num_sms, tiles)
        self._with_bits = _Passes(_with_bits(problem), family, num_sms, tiles)

    def forward(self, problem: Problem, tensors: Tensors) -> Forward:
        return forward(*self._call(problem, tensors, by_keys=False))

    def backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        return backward(*self._call(problem, tensors, by_keys=True), saved, d_out, d_lse)

    def _call(self, problem: Problem, tensors: Tensors, by_keys: bool) -> tuple[Prepared, Problem, Tensors]:
        if tensors.mask is None or not has_long_mask(problem):
            return self._with_bytes, problem, tensors
        bits = pack(self._with_bits.launcher, problem, tensors.mask, by_keys)
        return self._with_bits, _with_bits(problem), tensors._replace(mask=None, block_mask=bits)


def _with_bits(problem: Problem) -> Problem:
    return problem._replace(mask_shape=None, block_mask=BITS)
