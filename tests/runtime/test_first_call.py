"""The first training call of a kind builds both passes side by side, and nothing about that changes its route."""

import json
import threading
import warnings
from unittest import mock

import pytest
import torch

import attnhub
from attnhub.runtime.first_call import run_side_by_side
from tests.support.helpers import OURS, run_python


def train(seq=24, grad=True, backend="slow", dim=16):
    q = torch.randn(1, seq, 2, dim, requires_grad=grad)
    out = attnhub.attention(q, q, q, backend=backend)
    return out.sum().backward() if grad else None


def test_both_passes_are_built_at_once_before_the_first_call_only(stage):
    backend, together, before = stage.add_backend("slow"), threading.Barrier(2, timeout=60), threading.active_count()

    def build(pass_):
        together.wait()
        backend.calls.append(f"built {pass_}")

    backend.builds = lambda problem, tensors, pass_: [lambda: build(pass_)]
    train(grad=False)
    assert backend.calls == ["probe", "forward"]
    backend.calls.clear()
    for seq in 24, 24, 500:
        train(seq)
    assert set(backend.calls[:2]) == {"built forward", "built backward"}
    assert backend.calls[2:] == ["forward", "backward"] * 3 and threading.active_count() == before
    train(dim=32)
    assert backend.calls.count("built backward") == 2


def test_each_pass_is_built_by_the_backend_that_runs_it(stage):
    both = stage.add_backend("both")
    limits = [{"passes": ["backward"], "because": "it has none"}]
    forward_only = stage.add_backend("forward-only", limits=limits, outranks=("both", "sdpa-cpu"))
    forward_only.builds, both.builds = mock.Mock(return_value=()), mock.Mock(return_value=())
    train(backend="auto")
    asked = [[call.args[2] for call in each.builds.call_args_list] for each in (forward_only, both)]
    assert asked == [["forward"], ["backward"]]


@pytest.mark.parametrize("step", ["listing", "building"])
def test_a_failure_ahead_changes_no_route(stage, step):
    backend, fail = stage.add_backend("slow"), mock.Mock(side_effect=SystemError("a race in the compiler"))
    backend.builds = fail if step == "listing" else lambda *_: [fail]
    with warnings.catch_warnings(action="error"):
        train(backend="auto")
    assert fail.called and backend.calls == ["probe", "forward", "backward"]


def test_threads_that_restore_warning_filters_out_of_order_leave_them_as_they_were():
    turns, before = threading.Barrier(2, timeout=60), list(warnings.filters)

    def first_in_and_first_out():
        with warnings.catch_warnings(action="ignore", category=BytesWarning):
            turns.wait()
            turns.wait()
        turns.wait()

    def last_in_and_last_out():
        turns.wait()
        with warnings.catch_warnings():
            turns.wait()
            turns.wait()

    run_side_by_side([first_in_and_first_out, last_in_and_last_out], torch.device("cpu"))
    assert warnings.filters == before


def test_each_thread_takes_the_gpu_of_the_call(monkeypatch):
    current, seen, gpu = threading.local(), [], torch.device("cuda", 3)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(current, "device", device))
    run_side_by_side([lambda: seen.append(current.device)] * 3, gpu)
    assert seen == [gpu] * 3


FIRST_CALL = """
import json, sys, threading, torch, triton, attnhub
from attnhub.backends.common.toolchain import trial_kernel

ahead, later = [], []
def listen(*, src, **_):
    if src.fn is not trial_kernel:
        (ahead if threading.current_thread().name.startswith("attnhub-build") else later).append(src.name)
triton.knobs.compilation.listener = listen
qkv = torch.randn(2, 1024, 3, 8, 128, dtype=torch.bfloat16, device="cuda")
q, k, v = (x.requires_grad_() for x in qkv.unbind(2))
out = attnhub.attention(q, k, v, causal=True, backend=sys.argv[1])
torch.autograd.grad(out, (q, k, v), torch.randn_like(out))
torch.cuda.synchronize()
print(json.dumps([ahead, later]))
"""


@pytest.mark.gpu
@pytest.mark.parametrize("backend", OURS)
def test_on_a_gpu_the_passes_find_every_kernel_built(backend):
    ahead, later = json.loads(run_python("-c", FIRST_CALL, backend).stdout)
    assert len(ahead) >= 3 and later == []
