"""`triton-hopper`."""

import torch
import triton
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from torch import Tensor

from attnhub.plugin import Backend, Forward, Found, Gradients, Problem, Tensors

from ..common.launch import INTERPRETED
from ..support.layout import aligned, with_aligned_operands
from ..triton.replay import replay_backward
from . import wide_backward
from .backward import backward
from .compat import TESTED
from .forward import forward


class Hopper(Backend):
    processors: int

    def probe(self, device: torch.device) -> Found:
        if Version(triton.__version__).base_version not in SpecifierSet(TESTED):
            raise RuntimeError(f"Gluon's API moves, and Triton {triton.__version__} is outside the tested {TESTED}")
        if INTERPRETED:
            raise RuntimeError("TRITON_INTERPRET=1 is set, and the interpreter cannot run Gluon")
        self.processors = torch.cuda.get_device_properties(device).multi_processor_count
        return Found(triton.__version__)

    def forward(self, problem: Problem, tensors: Tensors) -> Forward:
        return forward(problem, tensors, self.processors)

    def backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        run = backward if max(problem.dim, problem.dim_v) <= 128 else wide_backward.backward
        operands = with_aligned_operands(tensors)
        return replay_backward(run, problem, operands, saved, aligned(d_out), d_lse, self.processors)
