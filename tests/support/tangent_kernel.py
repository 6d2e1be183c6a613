"""The tangent kernel's host code on meta tensors, for GPUs that are not present. To print what some calls build:

python -m tests.support.tangent_kernel sm_90 bare-bfloat16-128 featured-float32-64
"""

import random
import sys
from dataclasses import replace
from unittest import mock

import torch

from attnhub.backends.common.access import new_lse, new_output
from attnhub.backends.common.tiles import family_of
from attnhub.backends.triton.tangent import tangent
from attnhub.call.tangents import Tangents
from attnhub.plugin import Backend, Forward
from tests.support import compile_ahead, stub_launches, variants


class TangentOnly(Backend):
    """Its forward pass launches the tangent kernel. With `draw`, the direction has random gaps and layouts."""

    def __init__(self, architecture, draw=None):
        self._family, self._draw = family_of(architecture), draw

    def forward(self, problem, tensors):
        direction = [getattr(tensors, name) for name in Tangents._fields]
        if draw := self._draw:
            direction = [
                None if draw.random() < 0.1 else variants._relaid(x, draw, name != "sinks")
                for name, x in zip(Tangents._fields, direction, strict=True)
            ]
        saved = Forward(new_output(problem, tensors.q), new_lse(problem, tensors.q))
        return Forward(*tangent(self._family, problem, tensors, saved, Tangents(*direction)))


def _in_place_of_the_backend(module=compile_ahead):
    return mock.patch.object(module, "make_backend", lambda _, architecture: TangentOnly(architecture))


def build(architecture, case):
    with _in_place_of_the_backend(), compile_ahead.compiling_for(architecture) as built:
        compile_ahead._launch_declared(compile_ahead.portable_backend(architecture), architecture, _inferring(case))
    [kernel] = built
    is_serialised = architecture == "sm_90" and compile_ahead.is_serialised(kernel)
    return compile_ahead.resources(kernel) | {"serialised": is_serialised}


def shared_memory(architecture, case):
    with _in_place_of_the_backend():
        [(_, size)] = compile_ahead.allocate(architecture, _inferring(case))
    return size


def builds_of_each_variant(case, sizes, layouts):
    backend = TangentOnly("sm_90", random.Random(0))
    with variants._noting() as noted:
        for seed in range(sizes):
            variants._run(backend.prepare, _inferring(case), seed, layouts)
    return variants._builds_by_key(noted)["tangent_kernel"]


def first_and_second_launches(case):
    with _in_place_of_the_backend(stub_launches):
        return stub_launches.first_and_second_launches("triton-cuda", _inferring(case))


def _inferring(case):
    return replace(case, grad=False)


if __name__ == "__main__":
    for call in sys.argv[2:]:
        variant, dtype, dim = call.split("-")
        case = replace(compile_ahead.VARIANTS[variant][0], dtype=getattr(torch, dtype), dim=int(dim))
        print(call, build(sys.argv[1], case), flush=True)
