"""`triton-cuda` and `triton-rocm`."""

import torch
import triton

from attnhub.plugin import Backend, Found, Problem
from attnhub.registry.targets import target_of

from ..common import tuned
from ..common.preparing import PreparingBackend
from ..common.tiles import family_of
from ..common.toolchain import require_triton
from ..functions.masked import MaskedPasses
from .backward import backward
from .decode import decode
from .forward import forward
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
        # Whether a tensor's tiles are skipped depends on the call's size.
        if problem.block_mask or (problem.mask_shape and not problem.batch_invariant):
            return MaskedPasses(problem, self._passes, reads_bytes=True)
        return self._passes(problem)

    def _passes(self, problem: Problem) -> Backend:
        return _Passes(problem, self.family, self.num_sms, self.tuned)


class TritonRocm(TritonCuda):
    interpreted_as = "gfx942"


class _Passes(Prepared, Backend):
    forward = forward
    backward = backward
    cache = decode
