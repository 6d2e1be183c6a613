"""`triton-hopper`."""

import torch
import triton
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from torch import Tensor

from attnhub.plugin import Backend, Forward, Found, Gradients, Problem, Tensors

from ..common.launch import INTERPRETED
from ..common.preparing import PreparingBackend
from ..functions.masked import MaskedPasses
from ..support.layout import aligned, with_aligned_operands
from . import wide_backward
from .backward import backward
from .cache import cache
from .cache_config import CachePrepared
from .compat import TESTED
from .forward import forward
from .prepared import Prepared


class Hopper(PreparingBackend):
    num_sms: int

    def probe(self, device: torch.device) -> Found:
        if Version(triton.__version__).base_version not in SpecifierSet(TESTED):
            raise RuntimeError(f"Gluon's API moves, and Triton {triton.__version__} is outside the tested {TESTED}")
        if INTERPRETED:
            raise RuntimeError("TRITON_INTERPRET=1 is set, and the interpreter cannot run Gluon")
        self.num_sms = torch.cuda.get_device_properties(device).multi_processor_count
        return Found(triton.__version__)

    def prepare(self, problem: Problem) -> Backend:
        if problem.call == "cache":
            return _CachePass(problem, self.num_sms)
        if problem.mask_shape or problem.block_mask:
            return MaskedPasses(problem, self._passes, reads_bytes=False)
        return self._passes(problem)

    def _passes(self, problem: Problem) -> Backend:
        return _Passes(problem, self.num_sms)


class _CachePass(CachePrepared, Backend):
    cache = cache


class _Passes(Prepared, Backend):
    forward = forward

    def backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        run = wide_backward.backward if self.configs.is_wide else backward
        return run(self, problem, with_aligned_operands(tensors), saved, aligned(d_out), d_lse)
