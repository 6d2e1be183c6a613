"""`triton-cuda` and `triton-rocm`."""

import torch
import triton
from packaging.version import Version
from torch import Tensor

from attnhub.plugin import Backend, CacheTensors, Forward, Found, Gradients, Problem, Tensors
from attnhub.registry.targets import target_of

from ..common.append import append
from ..common.launch import INTERPRETED
from ..common.tiles import Family, family_of
from ..common.toolchain import require_toolchain
from .backward import backward
from .decode import decode
from .forward import forward
from .replay import replay_backward, replay_forward


class TritonCuda(Backend):
    interpreted_as = "sm_90"  # whose tiles the interpreter uses

    def probe(self, device: torch.device) -> Found:
        if Version(triton.__version__).release < (3, 6):
            raise RuntimeError(f"Triton {triton.__version__} is older than 3.6")
        if device.type == "cpu":
            if not INTERPRETED or isinstance(triton.language.cdiv, triton.JITFunction):
                raise RuntimeError("TRITON_INTERPRET=1 must be set before Triton is imported")
            self.aim_at(self.interpreted_as, processors=4)
        elif INTERPRETED:
            raise RuntimeError("TRITON_INTERPRET=1 is set, and the interpreter is only for CPU tensors")
        else:
            architecture = target_of(device).gpu.architecture
            with torch.cuda.device(device):
                require_toolchain(architecture)
            self.aim_at(architecture, torch.cuda.get_device_properties(device).multi_processor_count)
        return Found(triton.__version__)

    def aim_at(self, architecture: str, processors: int) -> None:
        self.family, self.processors = family_of(architecture), processors

    def forward(self, problem: Problem, tensors: Tensors) -> Forward:
        return replay_forward(forward, problem, tensors, self.family)

    def backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        return replay_backward(backward, problem, tensors, saved, d_out, d_lse, self.family)

    def cache(self, problem: Problem, tensors: CacheTensors) -> Forward:
        return replay_forward(_append_and_decode, problem, tensors, self.family, self.processors)


class TritonRocm(TritonCuda):
    interpreted_as = "gfx942"


def _append_and_decode(problem: Problem, tensors: CacheTensors, family: Family, processors: int) -> Forward:
    return decode(problem, tensors, append(problem, tensors), family, processors)
