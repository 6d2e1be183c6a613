"""Under vmap each sample gets what a call of its own would, and all samples are one call where they can be."""

from dataclasses import replace

import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import attnhub
from attnhub.api.explain import function_for
from attnhub.conformance.case import Case, Inputs
from tests.support.helpers import DEVICE, ints, qkv

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")

SAMPLES = 3
DENSE = Case(queries=(4, 4), keys=(6, 6), heads=4, kv_heads=2, dim=3, dim_v=2, dtype=torch.float64, finite_padding=True)
PACKED = replace(DENSE, call="packed", queries=(3, 5), keys=(4, 2), sinks=True, alibi="bh")
BROADCAST = replace(DENSE, bias="k", mask="qk", alibi="h")
FULL = replace(DENSE, bias="bhqk", mask="bk", alibi="bh", key_range=True)
DIFFERENTIABLE = "q", "k", "v", "bias", "sinks"

# The case, the tensors that are mapped, and the forward calls that it takes.
CASES = {
    "all operands": (DENSE, "q k v", 1),
    "queries alone": (BROADCAST, "q", 1),
    "values alone": (FULL, "v", 1),
    "a broadcast bias": (BROADCAST, "bias", 1),
    "a broadcast mask": (BROADCAST, "mask", 1),
    "slopes of each head": (BROADCAST, "alibi_slopes", 1),
    "slopes of each sequence": (FULL, "alibi_slopes bias mask", 1),
    "one sequence": (replace(FULL, queries=(4,), keys=(6,)), "k bias", 1),
    "key range": (FULL, "key_end q", 1),
    "shared sinks": (replace(BROADCAST, sinks=True), "q", 1),
    "sinks": (replace(FULL, sinks=True), "sinks", 1),
    "sinks with one head of keys": (replace(BROADCAST, sinks=True, kv_heads=1), "sinks bias", 1),
    "sinks and key range": (replace(FULL, sinks=True), "sinks key_end", SAMPLES),
    "packed": (PACKED, "q v alibi_slopes", 1),
    "offsets": (PACKED, "k cu_seqlens_q", SAMPLES),
}


def samples_of(x, inputs):
    """Stacked along the last axis, which no fold finds in place."""
    if x.is_floating_point():
        return torch.stack([x + inputs.random(*x.shape, dtype=x.dtype) for _ in range(SAMPLES)], -1)
    return torch.stack(
        [x.roll(at, -1) if x.dtype == torch.bool else (x - at).clamp(min=0) for at in range(SAMPLES)], -1
    )


@pytest.mark.parametrize("name", CASES)
def test_each_sample_gets_its_own_results_and_derivatives(name):
    case, mapped, calls = CASES[name]
    inputs = Inputs(case, DEVICE)
    given = {"q": inputs.q, "k": inputs.k, "v": inputs.v, **inputs.keywords, "return_lse": True}
    given["key_start"], given["key_end"] = given.pop("key_range", (None, None))
    samples = {name: samples_of(given[name], inputs) for name in mapped.split()}

    def attend(tensors):
        keywords = given | tensors
        start, end = keywords.pop("key_start"), keywords.pop("key_end")
        out, lse = function_for(keywords)(**keywords, **{} if end is None else {"key_range": (start, end)})
        return out.sin().sum() + lse.masked_fill(lse.isinf(), 0).sin().sum()

    def derivatives(sample):
        primals = {name: x for name, x in (given | sample).items() if name in DIFFERENTIABLE}
        direction = {name: x.clamp(min=-9).cos() for name, x in primals.items()}
        return jvp(grad(lambda primals: attend(sample | primals)), (primals,), (direction,))

    def one_by_one(function):
        found = [function({name: x[..., at] for name, x in samples.items()}) for at in range(SAMPLES)]
        return torch.utils._pytree.tree_map(lambda *each: torch.stack(each), *found)

    with attnhub.record() as decisions:
        assert_close(vmap(attend, -1)(samples), one_by_one(attend))
    assert len(decisions) == calls + SAMPLES
    assert_close(vmap(derivatives, -1)(samples), one_by_one(derivatives))

    given |= {name: x.clone().requires_grad_() for name, x in given.items() if name in DIFFERENTIABLE}
    leaves = [x.requires_grad_() for name, x in (given | samples).items() if name in DIFFERENTIABLE]
    losses = vmap(attend, -1)(samples), one_by_one(attend)
    assert_close(*(torch.autograd.grad(loss.square().sum(), leaves) for loss in losses))


def test_nested_maps_are_one_call():
    q, k, v = torch.randn(3, 2, 3, 1, 5, 2, 8)
    with attnhub.record() as decisions:
        out = vmap(vmap(attnhub.attention))(q, k, v)
    assert [decision.problem.batch for decision in decisions] == [6]
    assert_close(out[1, 2], attnhub.attention(q[1, 2], k[1, 2], v[1, 2]))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_the_randomness_and_keeps_its_mask(randomness):
    q, k, _ = qkv(1, 16, 1, 16)
    v = torch.eye(16).expand(2, 1, 16, 16)[:, :, :, None].clone().requires_grad_()
    weights = vmap(lambda v: attnhub.attention(q, k, v, dropout_p=0.5), randomness=randomness)(v)
    assert torch.equal(weights[0] == 0, weights[1] == 0) == (randomness == "same")
    weights.backward(d_out := torch.randn_like(weights))
    assert_close(v.grad, torch.einsum("nbqhk,nbqhd->nbkhd", weights, d_out))


def test_a_map_over_no_samples_gives_empty_results():
    x = torch.randn(0, 1, 4, 2, 8)
    for rate in 0.0, 0.5:
        gradient = grad(lambda x, rate=rate: attnhub.attention(x, x, x, dropout_p=rate).sum())
        assert vmap(gradient, randomness="different")(x).shape == x.shape


def test_a_detached_lse_stays_detached():
    x = torch.randn(3, 4, 2, 8, requires_grad=True)
    attend = vmap(lambda x: attnhub.varlen_attention(x, x, x, *[ints(0, 4)] * 2, 4, 4, return_lse="detached"))
    assert [result.requires_grad for result in attend(x)] == [True, False]
