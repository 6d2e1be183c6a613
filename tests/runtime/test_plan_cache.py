"""One plan serves many calls, and each must still get its own outcome."""

import contextlib
import itertools
import random
from unittest import mock

import numpy as np
import pytest
import torch

import attnhub
from attnhub.api.explain import checked_call
from attnhub.call.problem import largest_in_bucket, smallest_in_bucket
from attnhub.registry.schema import Range
from attnhub.registry.targets import resolve
from attnhub.registry.vocabulary import MONOTONIC_SIZES, SIZES
from attnhub.registry.workloads import Workload
from attnhub.routing.conversion import problem_of
from attnhub.routing.router import Router
from attnhub.runtime import plan_cache
from tests.support.helpers import ints, qkv


def problem(seq, grad=True, **fields):
    return problem_of(Workload(batch=4, seq=seq, heads=(16, 16), dim=64, **fields))._replace(grad=grad)


def test_lengths_round_up_to_four_bits():
    lengths = 1, 15, 16, 17, 31, 33, 1024, 1025, 1152, 1153
    assert [largest_in_bucket(problem(n)).seq_k for n in lengths] == [1, 15, 16, 18, 32, 36, 1024, 1152, 1152, 1280]
    assert largest_in_bucket(problem(1024, causal=True)) == problem(1024, causal=True)


def test_a_monotonic_size_lies_between_those_of_the_two_ends_of_its_bucket():
    draw = random.Random(0)
    for _ in range(400):
        seq, keys, other = (draw.randint(1, draw.choice([20, 300, 9000])) for _ in range(3))
        dense = problem(seq, seq_k=keys, **{name: draw.random() < 0.5 for name in ("bias", "mask", "key_range")})
        packed = problem_of(Workload(lengths=(seq, keys, other) * draw.randint(1, 40), heads=(4, 4), dim=64))
        for own in dense, packed, problem(seq % 9 + 1, cache=keys):
            for size in MONOTONIC_SIZES:
                low, value, high = map(SIZES[size], (smallest_in_bucket(own), own, largest_in_bucket(own)))
                assert low <= value <= high, (size, own)


@pytest.mark.parametrize(
    "fields", [{"min": 5}, {"max": 5}, {"min": 4, "max": 6}, {"multiple_of": 4, "remainder": 1}, {"not_multiple_of": 4}]
)
def test_a_range_owns_up_to_every_stretch_that_it_divides(fields):
    span = Range(**fields)
    for low, high in itertools.combinations(range(12), 2):
        assert span.may_divide(low, high) or len({value in span for value in range(low, high + 1)}) == 1


def test_no_size_is_checked_that_is_far_from_its_limits():
    router = Router(problem(1400, grad=False), resolve("h100"), "sdpa-cudnn", {})
    router.route()
    assert router.size_checks() == []
    assert {"seq_q", "elements"} <= {size for size, _, _ in router.needs.comparisons}


@pytest.mark.parametrize("gpu", ["h100", "b200", "a100", "t4", "mi300x"])
@pytest.mark.parametrize("choice", ["", "sdpa"])
def test_a_problem_that_passes_the_size_checks_would_get_the_same_route(gpu, choice):
    def outline(own):
        router = Router(own, resolve(gpu), choice, {})
        route = router.route()
        better = router.calls_to_repay_planning(route) and router.for_problem(own, may_plan=True).route()
        return (route, better), router.size_checks()

    draw, reused = random.Random(0), 0
    for _ in range(25):
        top, fields = draw.choice([128, 256, 1152, 4096, 2**19]), {"causal": draw.random() < 0.5}
        first, second = (problem(top - draw.choice([0, 1, 5, top // 18]), **fields) for _ in range(2))
        assert largest_in_bucket(first) == largest_in_bucket(second)
        routes, checks = outline(first)
        if all(holds(second) for holds in checks):
            reused += 1
            assert routes == outline(second)[0]
    assert reused > 10


def test_a_limit_on_a_length_holds_between_near_lengths(stage):
    stage.add_backend("picky", limits=[{"sizes": {"seq_k": {"multiple_of": 2}}, "because": "it needs odd lengths"}])
    with attnhub.record() as decisions:
        for seq in range(65, 73):
            attnhub.attention(*qkv(seq=seq))
    assert [decision.forward for decision in decisions] == ["picky", "sdpa-cpu"] * 4
    assert decisions[-1].rejected["picky"] == ["seq k 72: it needs odd lengths"]


@pytest.mark.parametrize("lengths", [range(65, 73), range(72, 64, -1)])
@pytest.mark.parametrize(
    ("sizes", "refused"),
    [
        ({"seq_q": {"min": 72}}, {72}),
        ({"seq_k": {"max": 65}}, {65}),
        ({"seq_k": {"min": 67, "max": 68}}, {67, 68}),
        ({"scores": {"min": 2 * 4 * 71 * 71}}, {71, 72}),
    ],
)
def test_a_bound_among_near_lengths_holds(stage, sizes, refused, lengths):
    picky, served = stage.add_backend("picky", limits=[{"sizes": sizes, "because": "it has a bound"}]), set()
    for seq in lengths:
        picky.calls.clear()
        attnhub.attention(*qkv(seq=seq))
        served.update([seq] if "forward" in picky.calls else [])
    assert served == set(lengths) - refused


def calls_of_near_lengths(seq):
    (q, k, v), offsets = qkv(2, seq), ints(*range(0, 2 * seq + 1, 2))
    packed = [x.flatten(0, 1) for x in (q, k, v)]
    attnhub.attention(q, k, v, bias=torch.zeros(1, 4, seq, seq))
    attnhub.varlen_attention(*packed, offsets, offsets, seq, seq)
    attnhub.kvcache_attention(q[:, :1], k, v, cache_lengths=seq)
    attnhub.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True)
    with torch.autocast("cpu", torch.bfloat16):
        attnhub.attention(q, k, v, window=[5, 0])


def test_each_kind_of_call_is_routed_and_prepared_once_for_near_lengths(stage):
    backend = stage.add_backend("fake")
    with (
        mock.patch.object(Router, "route", autospec=True, side_effect=Router.route) as route,
        mock.patch.object(backend, "prepare", wraps=backend.prepare) as prepare,
    ):
        for seq in range(65, 73):
            calls_of_near_lengths(seq)
    assert route.call_count == prepare.call_count == 5


def test_the_cache_is_bounded(stage, monkeypatch):
    monkeypatch.setattr(plan_cache, "MAX_KEYS", 3)
    for seq in range(1, 9):
        attnhub.attention(*qkv(seq=seq))
    assert len(plan_cache._plans) == 3


@pytest.mark.parametrize(
    ("error", "at_other_sizes"), [(RuntimeError("bad grid"), "flaky"), (ImportError("no compiler"), "sdpa-cpu")]
)
def test_a_failure_holds_for_near_lengths_and_a_failed_build_for_all(stage, error, at_other_sizes):
    flaky = stage.add_backend("flaky")
    for seq in 65, 200:
        attnhub.attention(*qkv(seq=seq))
    flaky.faults["forward"] = error
    with pytest.warns(attnhub.BackendFailureWarning):
        attnhub.attention(*qkv(seq=66))
    flaky.faults.clear()
    with attnhub.record() as decisions:
        for seq in 65, 72, 200:
            attnhub.attention(*qkv(seq=seq))
    assert [decision.forward for decision in decisions] == ["sdpa-cpu", "sdpa-cpu", at_other_sizes]
    assert str(error) in decisions[0].rejected["flaky"][0]


# Values that equal a valid one, or look like it to a careless key, among the plainly wrong.
SCALARS = {
    "causal": [False, True, 1, 1.0, np.True_, 2, None],
    "scale": [None, 1, 1.0, True, 0.5, np.float32(0.5), torch.tensor(0.5)],
    "window": [None, (5, 0), [5, 0], (5.0, 0), (True, 0), (1, 0), (torch.tensor(5), 0), (17, None), (None, 17), 5],
    "softcap": [None, 0, False, 2, 2.0, -2],
    "return_lse": [False, True, 1, "detached", "yes"],
    "backend": [None, None, "picky,auto", "sdpa-chunked", "picky", "nobody", 0],
}
SPOILERS = [
    lambda x: x[1:],
    lambda x: x[..., 1:],
    lambda x: x[None],
    lambda x: x[:, None] if x.ndim == 1 else x[:, 1:],
    lambda x: x.double() if x.is_floating_point() else x.long(),
    lambda x: x.int() if x.is_floating_point() else x.float(),
    lambda x: torch.stack([x, x], -1)[..., 0],
    lambda x: x[:1].expand(x.shape),
    lambda x: torch._neg_view(-x) if x.is_floating_point() else ~x,
    lambda x: x.to("meta"),
    lambda x: x.to_sparse(),
    lambda x: x.numpy(),
    lambda x: x.clone().requires_grad_(x.is_floating_point()),
    lambda x: None,
]


def random_call(draw, kind):
    """From few enough choices that most calls find a plan that another call left."""
    seq = draw.choice([17, 18, 19, 20])
    keys = draw.choice([seq, seq, 19, 20])
    q, k, v = qkv(2, seq, 2, 8, keys=keys)
    optional = {"sinks": torch.randn(2), "alibi_slopes": torch.rand(2, 2)}
    if kind == "dense":
        function, arguments = attnhub.attention, {"q": q, "k": k, "v": v}
        optional |= {"bias": torch.randn(1, 2, draw.choice([1, seq]), keys), "mask": torch.rand(2, 1, seq, keys) > 0.2}
    elif kind == "packed":
        offsets = ints(0, 9, draw.choice([2 * min(seq, keys), 30]))
        function, arguments = (
            attnhub.varlen_attention,
            {"q": q.flatten(0, 1), "k": k.flatten(0, 1), "v": v.flatten(0, 1)},
        )
        arguments |= {"cu_seqlens_q": offsets, "cu_seqlens_k": draw.choice([offsets, offsets.clone(), ints(0, 8, 30)])}
        arguments |= {
            name: draw.choice([31, 31, 31, 32, 32, 32, 29, 32.0]) for name in ("max_seqlen_q", "max_seqlen_k")
        }
    else:
        function, arguments = attnhub.kvcache_attention, {"q": q[:, :2].clone(), "k_cache": k, "v_cache": v}
        arguments["cache_lengths"] = draw.choice([ints(3, 16), ints(3, 16), 16, 18, 16.0])
        arguments |= draw.choice([{}, {"k_new": k[:, :2] + 1, "v_new": v[:, :2] + 1}])
        optional = {"page_table": ints(1, 0)[:, None], "cache_starts": ints(1, 2), "rotary_cos": torch.rand(19, 4)}
    if draw.random() < 0.4:
        name = draw.choice(list(optional))
        arguments |= {name: optional[name]} | ({"rotary_sin": torch.rand(19, 4)} if name == "rotary_cos" else {})
    if draw.random() < 0.35:
        name = draw.choice([name for name, x in arguments.items() if isinstance(x, torch.Tensor)])
        arguments[name] = draw.choice(SPOILERS)(arguments[name])
    if draw.random() < 0.4:
        name = draw.choice(list(SCALARS))
        arguments[name] = draw.choice(SCALARS[name])
    return function, arguments


def outcomes(seed, kind, seen, between_calls):
    draw, found = random.Random(seed), []
    torch.manual_seed(seed)
    for _ in range(500):
        function, arguments = random_call(draw, kind)
        mode = draw.choice(
            [contextlib.nullcontext] * 8 + [torch.no_grad, lambda: torch.autocast("cpu", torch.bfloat16)]
        )
        between_calls()
        seen.clear()
        try:
            with mode():
                results = function(**arguments)
        except (TypeError, ValueError, attnhub.UnsupportedError) as error:
            found.append((type(error), str(error)))
        else:
            results = [*(results if isinstance(results, tuple) else [results]), arguments.get("k_cache", torch.ones(1))]
            found.append(([(x.tolist(), x.stride(), x.dtype, x.requires_grad) for x in results], list(seen)))
    return found


@pytest.mark.parametrize("kind", ["dense", "packed", "cache"])
@pytest.mark.parametrize("seed", range(2))
def test_any_sequence_of_calls_has_the_same_outcomes_with_the_cache_on_and_off(seed, kind, stage):
    """An outcome is the error, or else the results' bits and the problem that each backend got."""
    seen, limits = [], [{"sizes": {"seq_k": {"multiple_of": 2}}, "because": "it needs odd lengths"}]
    backends = {"picky": stage.add_backend("picky", limits=limits, outranks=("sdpa-cpu", "other"))}
    backends["other"] = stage.add_backend("other")
    for (name, backend), method in itertools.product(backends.items(), ("forward", "cache")):
        run = getattr(backend, method)
        setattr(backend, method, lambda own, tensors, name=name, run=run: seen.append((name, own)) or run(own, tensors))
    with mock.patch.object(plan_cache, "describe", wraps=plan_cache.describe) as misses:
        cached = outcomes(seed, kind, seen, lambda: None)
    assert cached == outcomes(seed, kind, seen, plan_cache.clear)
    served = sum(isinstance(outcome[0], list) for outcome in cached)
    assert misses.call_count < served - 40 and 100 < served < 450


@pytest.mark.parametrize("window", [None, (None, 0), (5, 0), (66, 68), (70, None), (200, 0)])
def test_a_backend_gets_the_problem_that_explain_describes(stage, window):
    backend, draw = stage.add_backend("fake"), random.Random(0)
    with mock.patch.object(backend, "forward", wraps=backend.forward) as forward:
        for _ in range(60):
            seq = draw.choice([1, 2, draw.randint(63, 74), draw.randint(63, 74)])
            q, k, v = qkv(1, seq, 2, 8, keys=draw.choice([seq, draw.randint(63, 74)]))
            keywords = {"window": window, "finite_padding": True}  # or it gets only the keys within the window
            attnhub.attention(q, k, v, **keywords)
            assert forward.call_args.args[0] == checked_call(q, k, v, keywords)[0]
