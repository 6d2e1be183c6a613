"""`attnhub warm`: what other processes build for a stub driver is what a call looks for in Triton's disk cache."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import triton

from attnhub.backends.common import building
from attnhub.backends.triton.forward import forward_kernel
from attnhub.cli import main
from attnhub.cli.warm import warm
from attnhub.registry.targets import resolve
from attnhub.registry.workloads import Workload
from attnhub.routing import stored
from attnhub.tuning import warming
from attnhub.tuning.compiling import Built
from attnhub.tuning.workers import Worker
from tests.support.helpers import ON_CPU, run_python

on_a_cpu = pytest.mark.skipif(not ON_CPU, reason="the interpreter stands in for the GPU")
CALL = Workload(seq=40, heads=(2, 2), dim=16, causal=True)


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))


def tasks_for(*calls):
    return warming.tasks_for(list(calls), resolve(None), "triton-cuda")


@on_a_cpu
def test_each_binary_is_listed_once():
    tasks = tasks_for((CALL, False), (CALL, True), (CALL.model_copy(update={"batch": 3}), True))
    assert [task.launch.kernel.fn.__name__ for task in tasks] == ["forward_kernel", "dq_kernel", "dkv_kernel"]


# With real tensors, and after another kernel that shares its functions: in Triton 3.6 that used to change the key.
LATER_PROCESS = """
import torch
from attnhub.backends.triton.backward import dq_kernel
from attnhub.backends.common.building import settle_cache_key
from attnhub.tuning.compiling import counting_builds
from tests.support.compile_ahead import compiling_for, launch_call, make_backend

settle_cache_key(dq_kernel)
q = torch.empty(1, 40, 2, 16, dtype=torch.bfloat16)
with compiling_for("sm_90") as found, counting_builds() as new:
    launch_call(make_backend("triton-cuda", "sm_90"), q, q, q, {"causal": True}, backward=False)
print(len(found), len(new))
"""


@on_a_cpu
def test_a_later_process_finds_what_was_built():
    [built] = warming.build_all(tasks_for((CALL, False)), "sm_90", 4, 600, print)
    assert built.is_new and built.shared and not built.error
    assert run_python("-c", LATER_PROCESS).stdout.split() == ["1", "0"]


@on_a_cpu
def test_of_ranks_that_share_a_cache_one_builds_and_the_others_wait(monkeypatch):
    is_building, is_waiting, tasks = threading.Event(), threading.Event(), tasks_for((CALL, False))

    def build(*_):
        is_building.set()
        assert is_waiting.wait(60)
        return Built(is_new=True)

    def rank():
        return list(warming.build_all(tasks, "sm_90", 4, 600, lambda words: is_waiting.set()))

    monkeypatch.setattr(Worker, "call", build)
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(rank)
        assert is_building.wait(60)
        assert (rank(), first.result()) == ([], [Built(is_new=True)])


@on_a_cpu
def test_a_call_that_fails_costs_only_itself(tmp_path, monkeypatch, capsys):
    calls = [CALL.model_copy(update={"softcap": 9.0}), CALL]
    stored.save(stored.SavedCalls(calls=calls), path := tmp_path / "calls.json")
    monkeypatch.setattr(sys, "argv", ["attnhub", "warm", "--calls", str(path), "--backend", "sdpa-cpu"])
    with pytest.raises(SystemExit, match="1"), mock.patch("torch.autograd.grad", wraps=torch.autograd.grad) as grad:
        main()
    out, err = capsys.readouterr()
    assert grad.call_count == 1 and "softcap" in err and "Warmed 1 of 2 calls" in out


@on_a_cpu
def test_a_cache_call_may_have_more_queries_than_slots(tmp_path, capsys):
    call = Workload(seq=20, cache=16, heads=(1, 1), dim=16)
    stored.save(stored.SavedCalls(calls=[call]), path := tmp_path / "calls.json")
    warm(path, backend="sdpa-cpu", jobs=1)
    assert "Warmed 1 of 1 calls" in capsys.readouterr().out


def test_only_a_long_build_says_what_it_is_doing(monkeypatch):
    said = threading.Event()
    monkeypatch.setattr(building, "_logger", logger := mock.Mock(**{"warning.side_effect": lambda *_: said.set()}))
    with building.building(forward_kernel):
        pass
    monkeypatch.setattr(building, "_LONG_SECONDS", 0)
    with building.building(forward_kernel):
        assert said.wait(60)
    [(form, *values)] = [call.args for call in logger.warning.call_args_list]
    assert f"triton.forward.forward_kernel, and will keep it in {triton.knobs.cache.dir}" in form % tuple(values)


AFTER_WARMING = """
import json, sys, torch, attnhub
from pathlib import Path
from attnhub.api.explain import function_for
from attnhub.routing import stored
from attnhub.tuning.compiling import counting_builds

with counting_builds() as new:
    for call in reversed(stored.load(Path(sys.argv[1]), stored.SavedCalls).calls):
        *operands, keywords = call.make(torch.device("cuda"))
        leaves = [] if call.cache else [x.requires_grad_() for x in operands]
        out = function_for(keywords)(*operands, **keywords)
        if leaves:
            torch.autograd.grad(out, leaves, torch.randn_like(out))
print(json.dumps(new))
"""


@pytest.mark.gpu
def test_on_a_gpu_a_new_process_builds_nothing(tmp_path):
    sizes = {"heads": (8, 2), "dim": 128, "causal": True}
    calls = [
        Workload(batch=4, seq=2048, **sizes), Workload(lengths=(700, 1300), dropout=0.1, **sizes),
        Workload(batch=4, cache=4096, page=16, **sizes),
    ]  # fmt: skip
    stored.save(stored.SavedCalls(calls=calls), path := tmp_path / "calls.json")
    ours = {"ATTNHUB_BACKEND": "triton"}
    assert "Built 0 kernels" not in run_python("-m", "attnhub", "warm", "--calls", path, env=ours).stdout
    cache = Path(triton.knobs.cache.dir)
    before = sorted(cache.rglob("*.so"))  # Triton's launchers
    assert json.loads(run_python("-c", AFTER_WARMING, path, env=ours).stdout) == []
    assert sorted(cache.rglob("*.so")) == before
