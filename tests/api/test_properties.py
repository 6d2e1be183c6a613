"""Properties that hold for any call, tried on seeded random ones."""

import itertools
from dataclasses import replace
from random import Random

import pytest
import torch

import attnhub
from attnhub.conformance.case import Inputs
from attnhub.conformance.verdict import check_case
from attnhub.registry.targets import catalogue
from tests.support.helpers import ints, qkv
from tests.support.random_cases import random_case

pytestmark = pytest.mark.filterwarnings("error::attnhub.BackendFailureWarning")
ARCHITECTURES = sorted({gpu.architecture for gpu in catalogue()} | {"cpu"})
SEEDS = pytest.mark.parametrize("seed", range(12))


@pytest.mark.parametrize("seed", range(40))
def test_a_random_call_matches_the_oracle(seed, device):
    check_case(random_case(seed, kinds=None if device.type == "cpu" else 4), "auto", device)


def test_a_kind_fixes_all_but_the_sizes_and_the_data():
    def kind_of(case):
        open_sides = case.window and [side is None for side in case.window]
        return replace(case, queries=(), keys=None, lead=0, tail=0, seed=0, window=open_sides)

    assert random_case(7) == random_case(7) != random_case(8)
    for kind in range(30):
        cases = [random_case(seed, kinds=30) for seed in range(kind, 300, 30)]
        assert all(kind_of(case) == kind_of(cases[0]) for case in cases)
        assert len({(case.queries, case.keys) for case in cases}) > 5


@pytest.fixture(scope="module")
def meta_calls():
    calls = []
    for case in map(random_case, range(120)):
        inputs = Inputs(case, torch.device("meta"))
        for x in inputs.q, *(inputs.keywords.get(name) for name in ("bias", "sinks") if case.learned):
            if x is not None:
                x.requires_grad_(case.grad)
        calls.append((case, inputs))
    return calls


def test_about_half_of_the_random_calls_suit_flash_attn(meta_calls):
    decisions = [attnhub.explain(x.q, x.k, x.v, **x.keywords, gpu="a100") for _, x in meta_calls]
    assert 0.4 < sum("fa2" not in decision.rejected for decision in decisions) / len(decisions) < 0.7


def features_in(case, pass_):
    """Read from the case, not through the selector. The window is left out, since sizes can make it void."""
    used = {
        "gqa": case.heads != case.kv_heads, "value_dim": case.dim_v, "key_range": case.key_range,
        "dropout": case.dropout_p, "softcap": case.softcap, "alibi": case.alibi, "sinks": case.sinks, "bias": case.bias,
        "mask": case.mask, "nonpositive_scale": (case.scale or 1) < 0, "deterministic": case.deterministic,
        "paged": case.page_size, "append": case.append, "rotary": case.rotary, "cache_starts": case.cache_starts,
        "packed_queries": case.packed_queries, "nonfinite_cache": case.call == "cache" and not case.finite_cache,
    }  # fmt: skip
    if pass_ == "backward":
        used |= {"bias_grad": case.bias and case.learned, "sinks_grad": case.sinks and case.learned}
        used["lse_grad"] = case.return_lse is True
    return {name for name, value in used.items() if value}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_selector_never_picks_what_a_spec_excludes(architecture, meta_calls):
    statuses, draw = attnhub.capabilities(architecture).backends, Random(architecture)
    for case, inputs in meta_calls:
        left_out = draw.sample([name for name in statuses if name != "sdpa-chunked"], draw.randrange(8))
        text = ",".join(f"-{name}" for name in left_out)
        decision = attnhub.explain(inputs.q, inputs.k, inputs.v, **inputs.keywords, gpu=architecture, backend=text)
        assert (decision.backward is not None) == case.grad
        assert not (case.dropout_p and case.grad) or decision.forward == decision.backward
        for pass_ in ("forward", "backward")[: 1 + case.grad]:
            name = getattr(decision, pass_)
            support = getattr(statuses[name], pass_)
            assert statuses[name].available and name not in left_out
            assert case.call in support.calls and str(case.dtype).removeprefix("torch.") in support.dtypes
            assert case.dim in support.head_dim and (case.dim_v or case.dim) in support.head_dim
            assert features_in(case, pass_) <= set(support.features)


def drawn(seed):
    """A generator, and keywords that all three calls take, for four heads."""
    torch.manual_seed(seed)
    draw = Random(seed)
    return draw, {
        "window": draw.choice([None, (draw.randrange(9), draw.randrange(9))]),
        "softcap": draw.choice([None, 2.0]),
        "alibi_slopes": draw.choice([None, torch.rand(4)]),
        "sinks": draw.choice([None, torch.randn(4)]),
        "return_lse": True,
    }


def assert_same_with_gradients(got, expected, inputs):
    torch.testing.assert_close(got, expected)
    incoming = [torch.randn_like(x) for x in expected]
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs, incoming) for each in (got, expected)))


@SEEDS
def test_splitting_the_keys_and_merging_equals_one_call(seed):
    draw, keywords = drawn(seed)
    keys, keywords["causal"] = draw.randint(1, 40), draw.random() < 0.5
    inputs = qkv(2, draw.randint(1, 40), keys=keys, kv_heads=2, dtype=torch.float64, grad=True)
    cuts = torch.tensor([[0, *sorted(draw.choices(range(keys + 1), k=3)), keys] for _ in range(2)]).T
    parts = [
        attnhub.attention(*inputs, key_range=span, **keywords | ({"sinks": None} if at else {}))
        for at, span in enumerate(itertools.pairwise(cuts))
    ]
    assert_same_with_gradients(attnhub.merge(*zip(*parts, strict=True)), attnhub.attention(*inputs, **keywords), inputs)


@SEEDS
def test_a_packed_call_equals_a_call_for_each_sequence(seed):
    draw, keywords = drawn(seed)
    keywords["causal"] = draw.random() < 0.5
    queries, keys = (draw.choices([0, 1, 2, 7, 20, 33], k=5) for _ in "qk")
    inputs = qkv(1, sum(queries), keys=sum(keys), kv_heads=2, dtype=torch.float64, grad=True)
    offsets = [ints(*itertools.accumulate(lengths, initial=0)) for lengths in (queries, keys)]
    packed = attnhub.varlen_attention(*(x[0] for x in inputs), *offsets, max(queries), max(keys), **keywords)
    sequences = zip(
        *(x.split(lengths, 1) for x, lengths in zip(inputs, (queries, keys, keys), strict=True)), strict=True
    )
    outs, lses = zip(*(attnhub.attention(*sequence, **keywords) for sequence in sequences), strict=True)
    assert_same_with_gradients(packed, (torch.cat(outs, 1)[0], torch.cat(lses, 2)[0]), inputs)


@SEEDS
def test_decoding_step_by_step_equals_one_causal_call(seed):
    draw, keywords = drawn(seed)
    steps, page_size = draw.choices([1, 1, 1, 2, 9], k=6), draw.choice([None, 1, 5])
    q, k, v = qkv(2, sum(steps), kv_heads=2, dtype=torch.float64)
    caches = torch.full((2, *((120, page_size) if page_size else (2, 60)), 2, 32), torch.nan, dtype=q.dtype)
    table = page_size and torch.randperm(120).view(2, 60)
    angles = torch.randn(60, 8, dtype=q.dtype)
    rotary = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": True} if seed % 2 else {}

    def turned(x):
        pairs = torch.view_as_complex(x[..., :16].unflatten(-1, (8, 2))) * (1j * angles[: x.shape[1], None]).exp()
        return torch.cat([torch.view_as_real(pairs).flatten(-2), x[..., 16:]], -1) if rotary else x

    results = [
        attnhub.kvcache_attention(
            q[:, start:end], *caches, cache_lengths=start, page_table=table, k_new=k[:, start:end],
            v_new=v[:, start:end], **rotary, **keywords,
        )
        for start, end in itertools.pairwise(itertools.accumulate(steps, initial=0))
    ]  # fmt: skip
    outs, lses = zip(*results, strict=True)
    whole = attnhub.attention(turned(q), turned(k), v, causal=True, **keywords)
    torch.testing.assert_close((torch.cat(outs, 1), torch.cat(lses, 2)), whole)
