"""SageAttention 1's own kernels on CPU tensors, in Triton's interpreter."""

from unittest import mock

import sageattention
import torch
from triton.runtime.interpreter import InterpretedFunction

from attnhub.backends.common.interpreter import repaired
from attnhub.registry.specs import registry

_sageattn = sageattention.sageattn


class _PassesForCuda(torch.Tensor):
    is_cuda = True
    __torch_function__ = torch._C._disabled_torch_function_impl


def _interpreted(q, k, v, **keywords):
    with mock.patch.object(InterpretedFunction, "run", repaired()(InterpretedFunction.run)):
        return _sageattn(q.as_subclass(_PassesForCuda), k, v, **keywords)


def on_the_cpu(patch):
    patch.setattr(sageattention, "sageattn", _interpreted)
    patch.setitem(registry().specs, "sage", registry().specs["sage"].model_copy(update={"architectures": ("cpu",)}))
