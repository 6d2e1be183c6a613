"""A new length reuses the checks and the decision of an earlier call, and must still get its own outcome."""

import itertools
import random
from unittest import mock

import pytest
import torch

import attnhub
from attnhub.api.explain import checked_call
from attnhub.call.problem import coarsened, shortest_like
from attnhub.conformance.oracle import reference
from attnhub.registry.schema import Range
from attnhub.registry.targets import resolve
from attnhub.registry.vocabulary import MONOTONIC_SIZES, SIZES
from attnhub.registry.workloads import Workload
from attnhub.routing import selector
from attnhub.routing.conversion import problem_of
from attnhub.routing.decision import moved
from attnhub.routing.precedent import Precedent
from attnhub.routing.router import Contest
from attnhub.runtime import repeats as _repeats
from tests.support.helpers import qkv


def problem(seq, grad=True, **fields):
    return problem_of(Workload(batch=4, seq=seq, heads=(16, 16), dim=64, **fields))._replace(grad=grad)


def outline(decision):
    own, promotion = decision._route.problem, decision._route.promotion
    return decision, own, decision.rejected, promotion and outline(moved(promotion.better, own))


def test_lengths_round_up_to_four_bits():
    lengths = 1, 15, 16, 17, 31, 33, 1024, 1025, 1152, 1153
    assert [coarsened(problem(n)).seq_k for n in lengths] == [1, 15, 16, 18, 32, 36, 1024, 1152, 1152, 1280]
    assert coarsened(problem(1024, causal=True)) == problem(1024, causal=True)


def test_a_monotonic_size_lies_between_those_of_the_shortest_and_the_coarse_problem():
    draw = random.Random(0)
    for _ in range(400):
        seq, keys, other = (draw.randint(1, draw.choice([20, 300, 9000])) for _ in range(3))
        dense = problem(seq, seq_k=keys, bias=draw.random() < 0.5, key_range=draw.random() < 0.5)
        packed = problem_of(Workload(lengths=(seq, keys, other), heads=(4, 4), dim=64))
        for own in dense, packed, problem(seq % 9 + 1, cache=keys):
            three = shortest_like(coarsened(own)), own, coarsened(own)
            for size in MONOTONIC_SIZES:
                low, value, high = map(SIZES[size], three)
                assert low <= value <= high, (size, own)


@pytest.mark.parametrize(
    "fields", [{"min": 5}, {"max": 5}, {"min": 4, "max": 6}, {"multiple_of": 4, "remainder": 1}, {"not_multiple_of": 4}]
)
def test_a_range_owns_up_to_every_stretch_that_it_divides(fields):
    span = Range(**fields)
    for low, high in itertools.combinations(range(12), 2):
        assert span.may_divide(low, high) or len({value in span for value in range(low, high + 1)}) == 1


def test_a_precedent_compares_no_size_that_is_far_from_its_limits():
    contest = Contest(problem(1400, grad=False), resolve("h100"), "sdpa-cudnn", {})
    assert Precedent(contest)._comparisons == []
    assert {"seq_q", "elements"} <= {size for size, _, _ in contest.demand.comparisons}


@pytest.mark.parametrize("gpu", ["h100", "b200", "a100", "t4", "mi300x"])
@pytest.mark.parametrize("choice", ["", "sdpa"])
def test_a_precedent_gives_what_a_contest_would(gpu, choice):
    target, draw, reused = resolve(gpu), random.Random(0), 0
    for _ in range(25):
        top, fields = draw.choice([128, 256, 1152, 4096, 2**19]), {"causal": draw.random() < 0.5}
        first, second = (problem(top - draw.choice([0, 1, 5, top // 18]), **fields) for _ in range(2))
        assert coarsened(first) == coarsened(second)
        if decision := Precedent(Contest(first, target, choice, {})).decision_for(second):
            reused += 1
            assert outline(decision) == outline(Contest(second, target, choice, {}).decide())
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


def test_a_failed_kernel_is_avoided_at_near_lengths_without_new_contests(stage, monkeypatch):
    flaky, contests, decide = stage.add_backend("flaky"), [], Contest.decide
    attnhub.attention(*qkv(seq=65))
    flaky.faults["forward"] = RuntimeError("no kernel image")
    with pytest.warns(attnhub.BackendFailureWarning):
        attnhub.attention(*qkv(seq=66))
    monkeypatch.setattr(Contest, "decide", lambda self: contests.append(self) or decide(self))
    with attnhub.record() as decisions:
        for seq in range(65, 73):
            attnhub.attention(*qkv(seq=seq))
    assert (len(contests), flaky.calls.count("forward")) == (1, 2)
    assert {decision.forward for decision in decisions} == {"sdpa-cpu"}
    assert "no kernel image" in decisions[-1].rejected["flaky"][0]


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda q, k, v: (q, k, v[:, 1:]), "must agree"),
        (lambda q, k, v: (q, k[1:], v[1:]), "batch size"),
        (lambda q, k, v: (q, k, v[1:]), "must agree"),
        (lambda q, k, v: (q, k[:, :, 1:], v[:, :, 1:]), "must divide"),
        (lambda q, k, v: (q[..., 1:], k, v), "head dim"),
        (lambda q, k, v: (q[None], k, v), "4-D"),
    ],
)
def test_a_malformed_call_is_refused_after_a_good_one_of_its_kind(change, words, layout):
    def attend(*operands):
        return attnhub.attention(*(x.transpose(1, 2) if layout == "bhsd" else x for x in operands), layout=layout)

    attend(*qkv())
    with pytest.raises(ValueError, match=words):
        attend(*change(*qkv()))


def the_long_way(*operands, **keywords):
    with mock.patch.object(_repeats, "attend_if_plain", return_value=None) as shortcut:
        results = attnhub.attention(*operands, **keywords)
    shortcut.assert_called_once()
    return results


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize("window", [None, (5, 0), (66, 0)])  # the last hides a key only from 68 keys on
def test_a_shortcut_gives_each_length_the_results_and_strides_of_the_long_way(stage, window, layout):
    keywords = {"causal": True, "window": window, "return_lse": True}
    for first, *near in [(65, 65), (72, 72), (67, 67)], [(1, 72), (1, 65)], [(65, 33), (72, 36)]:
        for seq, keys in first, *near:
            operands, known = qkv(2, seq, keys=keys), len(selector.shortcuts)
            expected = reference(*operands, causal=True, window=window)
            operands = [x.transpose(1, 2) if layout == "bhsd" else x for x in operands]
            out, lse = attnhub.attention(*operands, **keywords, layout=layout)
            assert len(selector.shortcuts) == known + ((seq, keys) == first)
            long = the_long_way(*operands, **keywords, layout=layout)
            torch.testing.assert_close((out, lse), long, rtol=0, atol=0, check_stride=True)
            torch.testing.assert_close((out.transpose(1, 2) if layout == "bhsd" else out, lse), expected)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("window", [None, (None, 0), (5, 0), (66, 68), (70, None), (200, 0)])
def test_a_shortcut_gives_the_problem_and_the_route_of_the_long_way(stage, monkeypatch, window, grad):
    """Unrecorded, since a recorded call makes its own decision."""
    limits = [{"sizes": {"seq_k": {"multiple_of": 3}}, "because": "it dislikes thirds"}]
    backends = {"picky": stage.add_backend("picky", limits=limits, outranks=("sdpa-cpu", "other"))}
    backends["other"], seen, draw = stage.add_backend("other"), [], random.Random(0)
    for name, backend in backends.items():

        def forward(problem, tensors, name=name, run=backend.forward):
            seen.append((name, problem))
            return run(problem, tensors)

        monkeypatch.setattr(backend, "forward", forward)
    for _ in range(120):
        seq = draw.choice([1, 2, draw.randint(63, 74), draw.randint(63, 74)])
        q, k, v = qkv(1, seq, 2, 8, keys=draw.choice([seq, draw.randint(63, 74)]), grad=grad)
        q = draw.choice([q, q, q.repeat(1, 1, 1, 2)[..., :8]])
        keywords = {"window": window, "finite_padding": True}  # or the backend gets only the keys within the window
        attnhub.attention(q, k, v, **keywords, backend="picky,other")
        expected = checked_call(q, k, v, keywords)[0]
        assert seen[-1] == ("other" if expected.seq_k % 3 == 0 else "picky", expected)
    assert len(selector.shortcuts) < 60


def test_a_new_length_makes_no_decision_unless_it_is_watched(stage, monkeypatch):
    selected, select = [], selector.select
    monkeypatch.setattr(selector, "select", lambda problem, *rest: selected.append(problem) or select(problem, *rest))
    for seq in range(65, 72):
        attnhub.attention(*qkv(seq=seq))
    with attnhub.record() as decisions:
        attnhub.attention(*qkv(seq=72))
    assert [problem.seq_q for problem in selected] == [65, 72]
    assert "Sq72" in str(decisions[0])


def test_a_failure_voids_the_shortcuts_of_other_lengths(stage):
    flaky = stage.add_backend("flaky")
    for seq in 65, 200:
        attnhub.attention(*qkv(seq=seq))
    flaky.faults["forward"] = RuntimeError("no kernel image")
    with pytest.warns(attnhub.BackendFailureWarning):
        attnhub.attention(*qkv(seq=66))
    attnhub.attention(*qkv(seq=201))
    assert flaky.calls.count("forward") == 3
