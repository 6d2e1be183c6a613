"""Forward-mode and second derivatives equal the oracle's, or raise."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jvp
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import attnhub
from attnhub.api.explain import checked_call
from attnhub.backends.chunked import blocks, derivatives
from attnhub.call.tangents import Tangents
from attnhub.conformance.case import Case
from attnhub.conformance.oracle import reference
from tests.support.derivatives import Differentiated, assert_as_accurate, doubled, without_nan
from tests.support.helpers import BACKENDS, ON_CPU, exhaustive_unless, is_interpreted, only, qkv

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")

SMALL = Case(queries=(5, 5), keys=(7, 7), heads=4, kv_heads=2, dim=3, dim_v=2, dtype=torch.float64)
PACKED = replace(SMALL, call="packed", queries=(3, 0, 5), keys=(7, 2, 4), lead=1, tail=2)
FEATURES = {"causal": True, "window": (2, 0), "softcap": 1.5, "alibi": "bh", "sinks": True}
CASES = {
    "plain": SMALL,
    "features": replace(SMALL, **FEATURES, bias="hqk"),
    "masks": replace(SMALL, mask="bqk", key_range=True, bias="bk", scale=-0.7),
    "empty rows": replace(SMALL, keys=(3, 3), causal=True, strides="bhsd"),
    "dropout": replace(SMALL, dropout_p=0.3, window=(1, 0), softcap=2.0, sinks=True, bias="k"),
    "packed": PACKED,
    "packed features": replace(PACKED, **FEATURES),
}


def leaves(tensors):
    return [x.detach().requires_grad_() for x in tensors]


def loss_of(function):
    return lambda *primals: sum(x.sin().sum() for x in function(*primals))


def second_derivatives(function, primals, first, second):
    """A tangent, and each of the four ways to differentiate twice."""

    def tangent(*primals):
        return jvp(function, primals, first)[1]

    gradient, xs = grad(loss_of(function), tuple(range(len(primals)))), leaves(primals)
    gradients = torch.autograd.grad(loss_of(function)(*xs), xs, create_graph=True)
    return (
        *tangent(*primals), *jvp(tangent, primals, second)[1], *jvp(gradient, primals, first)[1],
        *torch.autograd.grad(loss_of(tangent)(*xs), xs), *torch.autograd.grad(gradients, xs, first),
    )  # fmt: skip


def assert_like_the_oracle(case):
    call = Differentiated(case)
    arguments = call.primals, call.directions(), call.directions()
    finite = map(without_nan, arguments)
    assert_close(second_derivatives(call.ours, *arguments), second_derivatives(call.oracle, *finite))


@pytest.mark.parametrize("name", CASES)
def test_derivatives_equal_the_oracles_with_nan_in_the_padding(name):
    assert_like_the_oracle(CASES[name])


@pytest.mark.parametrize("call", ["dense", "packed"])
def test_derivatives_add_up_over_blocks(call, monkeypatch):
    monkeypatch.setattr(blocks, "_CPU_BLOCK", 1)
    monkeypatch.setattr(blocks, "_GPU_BLOCK", 1)
    lengths = {"queries": (70, 70), "keys": (140, 140), "bias": "qk"} if call == "dense" else {"queries": (70, 9)}
    assert_like_the_oracle(replace(SMALL, **{"keys": None} | lengths, call=call, softcap=2.0, sinks=True, causal=True))


@pytest.mark.parametrize(
    "case",
    [CASES["features"], CASES["packed features"], exhaustive_unless(False, CASES["dropout"])],
    ids=["dense", "packed", "dropout"],
)
def test_gradcheck_and_gradgradcheck_pass(case):
    call = Differentiated(replace(case, finite_padding=True), backend="sdpa-chunked" if case.dropout_p else None)
    primals = leaves(x.clamp(min=-30) for x in call.primals)
    # torch's older vmap refuses every random operator, and a GPU adds packed rows with atomics.
    batched = {"check_batched_grad": not case.dropout_p, "fast_mode": True, "nondet_tol": 0 if ON_CPU else 1e-12}
    assert torch.autograd.gradcheck(
        call.ours, primals, check_forward_ad=True, check_batched_forward_grad=not case.dropout_p, **batched
    )
    assert torch.autograd.gradgradcheck(call.ours, primals, check_fwd_over_rev=True, **batched)


@pytest.mark.parametrize("at", range(5), ids=["q", "k", "v", "bias", "sinks"])
def test_each_tensor_may_be_the_only_one_that_changes(at):
    call = Differentiated(replace(CASES["features"], finite_padding=True))
    arguments = [(each[at],) for each in (call.primals, call.directions(), call.directions())]

    def alone(function):
        return lambda x: function(*call.primals[:at], x, *call.primals[at + 1 :])

    assert_close(*(second_derivatives(alone(function), *arguments) for function in (call.ours, call.oracle)))


def oracle(*operands, **keywords):
    return reference(*operands, **keywords)[0]


@pytest.mark.parametrize("backend", [only(name) for name in BACKENDS if not is_interpreted(name)])
def test_any_backend_may_run_the_forward_pass(backend):
    call = Differentiated(Case(queries=(96, 96), causal=True), backend)
    call.keywords["return_lse"] = "detached"
    arguments = call.primals, call.directions(), call.directions()

    def differentiated(function, *arguments):
        return second_derivatives(lambda *primals: function(*primals)[:1], *arguments)

    with attnhub.record() as decisions:
        found = differentiated(call.ours, *arguments)
    assert {decision.forward for decision in decisions} == {backend.split(",")[0]}
    plain, truth = differentiated(call.oracle, *arguments), differentiated(call.oracle, *map(doubled, arguments))
    assert_as_accurate(found, plain, truth, 3)


def test_rows_with_a_huge_lse_keep_their_derivatives():
    q, k, v = qkv(1, 6, 2, 4, dtype=torch.float64)
    bias = torch.zeros(1, 1, 6, 6, dtype=torch.float64)
    bias[..., 2, :] = torch.finfo(torch.float64).min
    functions = (lambda *x, f=f: (f(*x, bias=bias),) for f in (attnhub.attention, oracle))
    assert_close(*(second_derivatives(function, (q, k, v), (k, v, q), (v, q, k)) for function in functions))


@pytest.mark.parametrize("sizes", [{"queries": ()}, {"queries": (0,), "keys": (3,)}, {"queries": (3,), "keys": (0,)}])
@pytest.mark.parametrize("call", ["dense", "packed"])
def test_an_empty_call_has_derivatives(call, sizes):
    call = Differentiated(replace(SMALL, **{"keys": None} | sizes, call=call, sinks=True))
    directions = call.directions()
    t_out, t_lse, *others = second_derivatives(call.ours, call.primals, directions, directions)
    assert not t_out.any() and all(x.isfinite().all() for x in others)
    assert_close(t_lse, directions[-1][:, None].expand_as(t_lse))


def test_a_detached_lse_has_no_tangent():
    q, k, v = qkv()
    with forward_ad.dual_level():
        results = attnhub.attention(forward_ad.make_dual(q, k), k, v, return_lse="detached")
        assert [forward_ad.unpack_dual(x).tangent is None for x in results] == [False, True]


def test_an_eager_call_takes_a_tangent_on_its_incoming_gradient():
    q, k, v = qkv(grad=True)
    out = attnhub.attention(q, k, v)
    (expected,) = torch.autograd.grad(out, q, v, retain_graph=True)
    with forward_ad.dual_level():
        (dq,) = torch.autograd.grad(out, q, forward_ad.make_dual(k.detach(), v.detach()))
        assert_close(forward_ad.unpack_dual(dq).tangent, expected)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        result = op(*arguments, **keywords or {})
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_no_pass_makes_a_tensor_that_grows_with_the_square_of_the_length(monkeypatch):
    monkeypatch.setattr(blocks, "_CPU_BLOCK", 2**14)
    q, k, v = qkv(1, 384, 1, 4)
    (problem, tensors, _), direction = checked_call(q, k, v, {"softcap": 5.0}), Tangents(q, k, v)
    with LargestTensor() as largest:
        derivatives.second_tangent(problem, tensors, direction, direction)
        derivatives.backward_tangent(problem, tensors, direction, q, None)
    assert largest.elements == 2**14


@pytest.mark.parametrize("modes", ["fff", "rrr", "frf", "rfr", exhaustive_unless(False, "rrrr")])
def test_higher_derivatives_of_what_sdpa_computes_equal_the_oracles(modes):
    case = replace(
        SMALL, keys=(4, 4), causal=True, window=(2, 0), bias="hqk", mask="bqk", key_range=True, dropout_p=0.3
    )
    call = Differentiated(case)
    directions = [call.directions() for _ in modes]

    def along(function, mode, direction):
        def reverse(*primals):
            gradients = grad(function, tuple(range(len(primals))))(*primals)
            return sum((x * t).sum() for x, t in zip(gradients, without_nan(direction), strict=True))

        return reverse if mode == "r" else lambda *primals: jvp(function, primals, direction)[1]

    def derivative(function, prepare):
        function = loss_of(function)
        for mode, direction in zip(modes, directions, strict=True):
            function = along(function, mode, prepare(direction))
        return function(*prepare(call.primals))

    assert_close(derivative(call.ours, tuple), derivative(call.oracle, without_nan))


@pytest.mark.parametrize("mode", [grad, jacfwd])
def test_other_third_derivatives_raise(mode):
    q, k, v = qkv(1, 3, 1, 2)
    with pytest.raises(NotImplementedError, match="no third derivative"):
        mode(mode(mode(lambda x: attnhub.attention(q * x, k, v, softcap=2.0).sum())))(torch.tensor(1.0))


@pytest.mark.parametrize("kind", ["exact", "seeded"])
def test_derivatives_of_dropout_that_another_backend_drew_raise(kind, stage):
    stage.add_backend("other", dropout=kind)
    q, k, v = qkv(grad=True)
    attend = partial(attnhub.attention, k=k, v=v, dropout_p=0.5, backend="other")
    out, refusal = attend(q), partial(pytest.raises, NotImplementedError, match="dropout that other drew")
    (dq,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    assert_close(dq, torch.autograd.grad(out.sum(), q, retain_graph=True)[0])
    with refusal():
        (dq.square().sum() + q.sum()).backward()
    with refusal() if kind == "seeded" else pytest.raises(attnhub.UnsupportedError, match="draws its own seed"):
        jvp(attend, (q,), (k,))
    if kind == "exact":
        with forward_ad.dual_level(), refusal():
            torch.autograd.grad(out, q, forward_ad.make_dual(k.detach(), v.detach()))


def test_a_program_exported_for_inference_refuses_a_tangent():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return attnhub.attention(x, x, x)

    q, k, _ = qkv()
    with pytest.raises(NotImplementedError, match="traced without derivatives"):
        jvp(torch.export.export(Layer(), (q,)).module(), (q,), (k,))


def test_slopes_cannot_have_a_tangent():
    with pytest.raises(NotImplementedError, match="alibi_slopes cannot have a tangent"):
        jvp(lambda slopes: attnhub.attention(*qkv(), alibi_slopes=slopes), (torch.ones(4),), (torch.ones(4),))


@pytest.mark.parametrize("name", ["score_mod", "mask"])
def test_derivatives_with_a_function_raise(name):
    q, k, v = qkv(1, 8, 2, 16, grad=True)
    mask = attnhub.block_mask(lambda b, h, i, j: j <= i, (1, 1, 8, 8), device="cpu")
    attend = partial(attnhub.attention, k=k, v=v, **{name: mask if name == "mask" else lambda s, b, h, i, j: s * 2})
    out = attend(q)
    (dq,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (dq.square().sum() + q.sum()).backward()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(q.detach(), k.detach())
        for differentiate in lambda: attend(dual), lambda: torch.autograd.grad(attend(q), q, dual):
            with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
                differentiate()
