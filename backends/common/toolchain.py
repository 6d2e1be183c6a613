"""Whether the installed Triton can build for the current GPU."""

import contextlib
import io
import re

import torch
import triton
import triton.language as tl
from packaging.version import Version

from attnhub.call.errors import summarize
from attnhub.registry.targets import target_of

from .launch import INTERPRETED
from .overlap import start_triton


# For a GPU that LLVM does not know, a kernel with a reduction or a product aborts the process. This one only raises.
@triton.jit
def trial_kernel(X: tl.tensor) -> None:
    tl.store(X, 0.0)


def require_triton(device: torch.device) -> None:
    """Raises, with the reason, unless our portable Triton kernels can run on `device`."""
    if Version(triton.__version__).release < (3, 6):
        raise RuntimeError(f"Triton {triton.__version__} is older than 3.6")
    if device.type == "cpu":
        if not INTERPRETED or isinstance(tl.cdiv, triton.JITFunction):
            raise RuntimeError("TRITON_INTERPRET=1 must be set before Triton is imported")
    elif INTERPRETED:
        raise RuntimeError("TRITON_INTERPRET=1 is set, and the interpreter is only for CPU tensors")
    else:
        with torch.cuda.device(device):
            require_toolchain(target_of(device).gpu.architecture)


def require_toolchain(architecture: str) -> None:
    """Builds a kernel and launches nothing, so that it may run while a CUDA graph is captured."""
    start_triton()
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # Triton prints all the PTX that ptxas refuses
            trial_kernel.warmup(torch.float32, grid=(1,), enable_fp_fusion=True)  # unset, Triton 3.9 warns
    except Exception as error:
        fatal = re.search(r"ptxas\S* fatal *: (.*)", str(error))
        cause = fatal[1] if fatal else summarize(error)
        raise RuntimeError(f"Triton {triton.__version__} cannot build for {architecture}: {cause}") from error
