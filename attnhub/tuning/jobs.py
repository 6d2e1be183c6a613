"""A call on one of our Triton backends, and the launches that it would make. Listing them needs no GPU."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from attnhub.api.explain import checked_call
from attnhub.backends.common.launch import Launch
from attnhub.backends.common.preparing import PreparingBackend
from attnhub.conformance.case import Case, Inputs
from attnhub.plugin import Problem
from attnhub.registry.workloads import Call, Workload

META = torch.device("meta")


class Job(NamedTuple):
    backend: PreparingBackend  # probed, and with the tiles to use. It is copied to other processes
    call: Workload | Case
    grad: bool
    tf32: bool = False


def inputs_of(call: Workload | Case, grad: bool, device: torch.device) -> Call:
    if isinstance(call, Workload):
        made = call.make(device)
    else:
        inputs = Inputs(call, device)
        made = Call(inputs.q, inputs.k, inputs.v, inputs.keywords)
    for x in (*made[:3], made.keywords.get("bias"), made.keywords.get("sinks")):
        if grad and x is not None:
            x.requires_grad_()
    return made


def problem_of(call: Workload | Case, grad: bool = False) -> Problem:
    with torch.enable_grad():
        return checked_call(*inputs_of(call, grad, META))[0]


def launches_of(job: Job) -> tuple[list[Launch], list[Launch]]:
    """Those of the forward pass or the cache call, and those of the backward pass."""
    with torch.enable_grad():
        problem, tensors, _ = checked_call(*inputs_of(job.call, job.grad, META))
    if problem.dropout_p:
        tensors = tensors._replace(seed=torch.empty(2, dtype=torch.int32, device=META))
    return job.backend.launches(problem, tensors)


@contextlib.contextmanager
def precision_of(job: Job) -> Iterator[None]:
    """It is the whole process's, so this is only for one with a single thread."""
    before, torch.backends.cuda.matmul.fp32_precision = (
        torch.backends.cuda.matmul.fp32_precision, "tf32" if job.tf32 else "ieee"
    )  # fmt: skip
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
