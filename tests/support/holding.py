"""Holding each backend that declares some features to the oracle, unless its record refuses the call."""

import contextlib
import itertools
from dataclasses import replace

import pytest
import torch

import attnhub
from attnhub.conformance.verdict import check_call, check_case
from tests.support.helpers import DEVICE, backends_with, only

ON_CPU = DEVICE.type == "cpu"
QKV = ("q", "k", "v")


def on(*features, call="dense", backward=False):
    """The backends that declare these features. Interpreted, triton-rocm would only repeat triton-cuda."""
    names = backends_with(*features, call=call, backward=backward)
    return pytest.mark.parametrize("backend", [only(name) for name in names if not (ON_CPU and name == "triton-rocm")])


def is_interpreted(backend):
    return ON_CPU and backend.startswith("triton")


@contextlib.contextmanager
def unless_its_record_refuses(backend):
    try:
        yield
    except attnhub.UnsupportedError as error:
        assert error.__cause__ is None and "failed to build" not in str(error)
        assert backend not in ("sdpa-chunked", "triton-cuda", "triton-rocm"), "these serve every call here"
        pytest.skip(str(error).splitlines()[1].strip())


def in_both_passes(check, backend):
    """Runs `check(grad)` with gradients, or without if the record refuses only those."""
    with unless_its_record_refuses(backend):
        try:
            check(True)
        except attnhub.UnsupportedError as error:
            if "backward: " not in str(error) or "failed to build" in str(error):
                raise
            check(False)


def hold_case(case, backend):
    in_both_passes(lambda grad: check_case(replace(case, grad=grad), backend, DEVICE), backend)


def hold_call(operands, backend, wanted=QKV, make_gradient=torch.randn_like, **keywords):
    arguments = dict(zip(QKV, operands, strict=True)) | {"backend": backend, "return_lse": "detached"} | keywords
    in_both_passes(lambda grad: check_call(arguments, wanted if grad else (), make_gradient), backend)


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def operands(batch=1, seq=32, keys=None, heads=2):
    return [randn(batch, length, heads, 64) for length in (seq, keys or seq, keys or seq)]


def ints(numbers):
    return torch.tensor(list(numbers), dtype=torch.int32, device=DEVICE)


def offsets(lengths):
    return ints(itertools.accumulate(lengths, initial=0))
