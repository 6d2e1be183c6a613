"""How contenders take turns, and what the direct baselines are asked. Clocks and kernels here are stand-ins."""

from collections import Counter
from functools import partial
from itertools import pairwise

import pytest
import torch

import attnhub
from attnhub.api.explain import checked_call
from attnhub.bench import direct, timing
from attnhub.registry.workloads import Workload

CPU = torch.device("cpu")


def test_a_race_spends_its_turns_on_the_close_contenders(monkeypatch):
    order = []

    def burst(ms, device, calls):
        order.append(ms)
        return ms

    monkeypatch.setattr(timing, "_burst", burst)
    times = {"best": 2.0, "close": 2.5, "slow": 5.9, "behind": 7.0}
    assert timing.race(times, CPU, rounds=5) == times
    assert Counter(order[4:]) == {2.0: 5, 2.5: 5, 5.9: 5, 7.0: 1}


@pytest.mark.parametrize("contenders", [4, 9, 15])
def test_no_contender_always_follows_the_same_one(contenders, monkeypatch):
    order = []
    monkeypatch.setattr(timing, "_burst", lambda step, device, calls: order.append(step) or 0.5)
    timing.race({name: name for name in range(contenders)}, CPU, rounds=5)
    assert max(Counter(pairwise(order[contenders:])).values()) <= 3


def test_the_tuners_timer_discards_its_warm_up(monkeypatch):
    samples = {"best": [9000, 310, 300, 330], "close": [400, 410, 405, 400], "behind": [900, 950]}
    monkeypatch.setattr(timing, "_apart", lambda step, calls, host_us: (step.pop(0), 50 + len(step)))
    found = timing.device_and_host(samples, torch.device("cuda"), rounds=3)
    assert found == {"best": (310, 50), "close": (405, 50), "behind": (950, 50)}
    assert timing.device_and_host({}, torch.device("cuda"), rounds=3) == {}


@pytest.mark.gpu
def test_a_graphed_step_keeps_the_tensors_that_only_it_owns(device):
    out = torch.zeros(1024, device=device)
    replay, _ = timing.graphed(partial(out.copy_, torch.ones_like(out)), device)
    _in_freed_memory = [torch.full_like(out, 7) for _ in range(8)]
    replay()
    assert out.eq(1).all()


PAGED = {"cache": 32, "page": 16}
SINKS = {"seq": 32, "sinks": True, "window": (3, 0)}


@pytest.mark.parametrize(
    ("name", "home", "fields", "function", "expected"),
    [
        ("fa2", "flash_attn/__init__", PAGED, "with_kvcache", {"cache_seqlens", "block_table"}),
        ("fa3", "flash_attn_interface", PAGED, "with_kvcache", {"cache_seqlens", "page_table"}),
        ("fa3", "flash_attn_3/flash_attn_interface", PAGED, "with_kvcache", {"cache_seqlens", "page_table"}),
        ("fa4", "flash_attn/cute", {"cache": 32}, "varlen_func", {"seqused_k", "page_table"}),
        ("fa4", "flash_attn/cute", SINKS, "func", {"learnable_sink", "window_size"}),
    ],
)
def test_a_direct_call_uses_the_packages_own_names(name, home, fields, function, expected, stage, monkeypatch):
    monkeypatch.setattr(direct.Router, "route", lambda *_: None)
    source = f"def flash_attn_{function}(q, k, v, **keywords): return set(keywords), None"
    stage.install({"flash_attn/__init__.py": "", "flash_attn_3/__init__.py": "", f"{home}.py": source})
    call = Workload(heads=(2, 2), dim=16, **fields).make(CPU)
    assert direct.direct(name, checked_call(*call)[0], call)() == {"causal", "softmax_scale", *expected}


@pytest.mark.parametrize("fields", [{"seq": 8}, {"lengths": (8, 3), "softcap": 5.0}, {"lengths": (8, 3)}])
def test_a_direct_call_is_refused_where_it_would_add_nothing_or_be_wrong(fields):
    call = Workload(heads=(2, 2), dim=16, **fields).make(CPU)
    with pytest.raises(attnhub.UnsupportedError):
        direct.direct("fa3", checked_call(*call)[0], call)
