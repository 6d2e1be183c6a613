"""Each of torch's ways to take a derivative gives what it gives for attention in plain operators."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import hessian, jacfwd, jacrev, jvp
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import attnhub
from attnhub.runtime import higher_derivatives
from tests.support.helpers import exhaustive_unless, qkv

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")


def squared(attend):
    return lambda x: attend(x, x.cos(), x * x, causal=True).square().sum()


def dense_attention(q, k, v, causal):
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    scores = scores + torch.full(scores.shape[-2:], -1e30, dtype=q.dtype).triu(1)
    weights = scores.exp()  # the tangent of torch's softmax has no gradient outside torch.func
    return torch.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdim=True), v)


def penalty_under_checkpoint(function):
    def run(x):
        x = x.detach().requires_grad_()
        (first,) = torch.autograd.grad(checkpoint(function, x, use_reentrant=False), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    return run


def through_a_dual(function):
    def run(x):
        x, t = x.detach().requires_grad_(), x.sin().requires_grad_()
        with forward_ad.dual_level():
            return torch.autograd.grad(forward_ad.unpack_dual(function(forward_ad.make_dual(x, t))).tangent, (x, t))

    return run


TOOLS = {
    "jacfwd": jacfwd,
    "hessian": hessian,
    "jacrev(jacrev)": lambda f: jacrev(jacrev(f)),
    "jacrev(jacfwd)": lambda f: jacrev(jacfwd(f)),
    "jacfwd(jacfwd)": lambda f: jacfwd(jacfwd(f)),
    "linearize": lambda f: lambda x: torch.func.linearize(f, x)[1](x.cos()),
    "functional.hessian": lambda f: partial(torch.autograd.functional.hessian, f, vectorize=True),
    "functional.jvp": lambda f: lambda x: torch.autograd.functional.jvp(f, x, x.cos()),
    "checkpoint": penalty_under_checkpoint,
    "dual tensors": through_a_dual,
    "compiled jvp": lambda f: torch.compile(lambda x: jvp(f, (x,), (x.cos(),)), fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize("tool", [exhaustive_unless(name != "compiled jvp", name) for name in TOOLS])
@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr Node")
def test_torchs_tools_agree_with_plain_attention(tool):
    x = torch.randn(1, 3, 2, 2, dtype=torch.float64)
    assert_close(*(TOOLS[tool](squared(attend))(x) for attend in (attnhub.attention, dense_attention)))


def test_a_product_with_the_hessian_takes_no_third_derivative(monkeypatch):
    monkeypatch.setattr(higher_derivatives, "differentiate", None)
    x = torch.randn(1, 3, 2, 2, dtype=torch.float64)
    assert_close(*(torch.autograd.functional.hvp(squared(f), x, x) for f in (attnhub.attention, dense_attention)))


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_a_compiled_dual_level_keeps_its_tangent(rate):
    def tangent(q, k, v):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(attnhub.attention(q, k, forward_ad.make_dual(v, v), dropout_p=rate))

    out, found = torch.compile(tangent, fullgraph=True, backend="eager")(*qkv())
    assert_close(found, out)  # the output is linear in v
