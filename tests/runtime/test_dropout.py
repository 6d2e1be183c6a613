"""attnhub's dropout mask, and its repetition under checkpointing."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnhub
from attnhub.runtime import dropout as recomputation
from tests.support.helpers import BACKENDS, DEVICE, ints, qkv

BOTH_KINDS = pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def weights(rate, batch=4, heads=4, seq=256, kv_heads=None, device="cpu", backend="sdpa-chunked"):
    """(B, H, Sq, Sk): the weights after dropout, times Sk."""
    q = torch.zeros(batch, seq, heads, seq, device=device)
    v = torch.eye(seq, device=device)[None, :, None].expand(batch, seq, kv_heads or heads, seq)
    return attnhub.attention(q, v, v, dropout_p=rate, backend=backend).transpose(1, 2) * seq


def standardized(kept, rate):
    return (kept.double() - (1 - rate)) / math.sqrt(rate * (1 - rate))


def assert_centred(x):
    """The values have unit variance, so five standard errors bound their mean."""
    assert abs(x.mean()) < 5 / math.sqrt(x.numel())


def test_the_mask_follows_torchs_generator():
    first, second = weights(0.5, seq=16), weights(0.5, seq=16)
    torch.manual_seed(0)
    assert torch.equal(weights(0.5, seq=16), first)
    assert torch.equal(weights(0.5, seq=16), second)
    assert not torch.equal(first, second)


def test_a_call_without_dropout_draws_nothing():
    inputs = qkv(grad=True)
    state = torch.get_rng_state()
    attnhub.attention(*inputs, dropout_p=0.0).sum().backward()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9])
def test_the_rate_and_the_rescaling(rate):
    found = weights(rate)
    assert_centred(standardized(found != 0, rate))
    torch.testing.assert_close(found[found != 0].unique(), torch.tensor([1 / (1 - rate)]))


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_the_mask_is_independent_along_every_axis_and_between_calls(rate):
    masks = standardized(torch.stack([weights(rate, kv_heads=2) != 0 for _ in range(3)]), rate)
    for axis, size in enumerate(masks.shape):
        for lag in (lag for lag in (1, 2, 64) if lag < size):
            assert_centred(masks.narrow(axis, lag, size - lag) * masks.narrow(axis, 0, size - lag))
    assert_centred((masks * masks.mT)[..., torch.ones(256, 256).bool().triu(1)])
    # A mask made of a number a row and a number a column could pass on pairs, and fail on the corners of a square.
    assert_centred(masks[..., ::2, ::2] * masks[..., 1::2, ::2] * masks[..., ::2, 1::2] * masks[..., 1::2, 1::2])
    for axis in -1, -2:
        assert 0.9 < masks.sum(axis).var() / 256 < 1.1


def test_packed_sequences_get_independent_masks():
    v, offsets = torch.eye(128).repeat(2, 1)[:, None].expand(-1, 8, -1), ints(0, 128, 256)
    out = attnhub.varlen_attention(torch.zeros_like(v), v, v, offsets, offsets, 128, 128, dropout_p=0.5)
    first, second = standardized(out != 0, 0.5).split(128)
    assert_centred(first * second)


def test_the_lse_ignores_dropout():
    inputs = qkv()
    torch.testing.assert_close(*(attnhub.attention(*inputs, dropout_p=p, return_lse=True)[1] for p in (0.0, 0.5)))


@pytest.mark.skipif("triton-cuda" not in BACKENDS, reason="needs Triton")
def test_our_kernels_and_the_fallback_draw_the_same_mask():
    masks = []
    for backend in "sdpa-chunked", "triton-cuda":
        torch.manual_seed(0)
        masks.append(weights(0.3, batch=2, heads=2, seq=32, device=DEVICE, backend=backend) != 0)
    assert torch.equal(*masks)


def test_one_backend_runs_both_passes(stage):
    stage.add_backend("mine", backward=False)
    assert attnhub.explain(*qkv(), dropout_p=0.5).forward == "mine"
    decision = attnhub.explain(*qkv(grad=True), dropout_p=0.5)
    assert decision.forward == decision.backward == "sdpa-chunked"


def test_a_backend_with_a_seed_of_its_own_is_not_traced(stage):
    stage.add_backend("mine", dropout="exact")
    function = torch.compile(lambda *x: attnhub.attention(*x, dropout_p=0.5), backend="aot_eager", fullgraph=True)
    with attnhub.record() as decisions:
        attnhub.attention(*qkv(), dropout_p=0.5)
        function(*qkv())
    assert [decision.forward for decision in decisions] == ["mine", "sdpa-chunked"]


class FusedLayer(torch.autograd.Function):
    """Unlike an operator, a function such as this moves autograd's clock even where gradients are off."""

    forward = backward = staticmethod(lambda ctx, x: x.clone())


class Step:
    """A checkpointed dropout call whose output is the kept weights, and whose dv is the same again."""

    def __init__(self, reentrant, nested=False):
        def attend(q, k, v):
            return attnhub.attention(FusedLayer.apply(q), k, v, dropout_p=0.5).clone()

        def within(q, k, v):
            return checkpoint(attend, q + 0, k, v, use_reentrant=reentrant).clone()

        q = torch.zeros(1, 16, 2, 16, requires_grad=True)
        self.v = torch.eye(16)[None, :, None].repeat(1, 1, 2, 1).requires_grad_()
        self.out = checkpoint(within if nested else attend, q, q, self.v, use_reentrant=reentrant)

    def assert_backward_uses_the_same_mask(self):
        self.out.backward(self.v.detach())
        torch.testing.assert_close(self.v.grad.permute(0, 3, 2, 1), self.out)


@BOTH_KINDS
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("then", ["nothing", "another thread", "another choice", "the variable"])
def test_a_recomputation_keeps_its_backend_after_use_backend_has_ended(then, nested, reentrant, stage, monkeypatch):
    mine = stage.add_backend("mine")
    with attnhub.use_backend("chunked"):
        step = Step(reentrant, nested)
    if then == "the variable":
        monkeypatch.setenv("ATTNHUB_BACKEND", "mine")
    with attnhub.use_backend("fa3" if then == "another choice" else None), attnhub.record() as decisions:
        if then == "another thread":
            with ThreadPoolExecutor(1) as pool:
                pool.submit(step.assert_backward_uses_the_same_mask).result()
        else:
            step.assert_backward_uses_the_same_mask()
    assert {decision.forward for decision in decisions} == {"sdpa-chunked"}
    assert "forward" not in mine.calls


@BOTH_KINDS
@pytest.mark.parametrize("reseeds", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_equal_calls_on_different_backends_each_keep_their_own(order, reseeds, reentrant, stage):
    stage.add_backend("mine")
    steps = []
    for backend in "chunked", "mine", "chunked":
        if reseeds:
            torch.manual_seed(5)
        with attnhub.use_backend(backend):
            steps.append(Step(reentrant))
    assert not torch.equal(steps[0].out, steps[1].out)
    for step in steps[::order]:
        step.assert_backward_uses_the_same_mask()


def from_one_seed(backend, **keywords):
    torch.manual_seed(6)
    with attnhub.use_backend(backend):
        return Step(**keywords)


@BOTH_KINDS
def test_equal_calls_from_one_seed_on_two_threads_and_two_backends_raise(reentrant, stage):
    stage.add_backend("mine")
    first = from_one_seed("chunked", reentrant=reentrant)
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(from_one_seed, "mine", reentrant=reentrant).result()
    for step in first, second:
        with pytest.raises(attnhub.UnsupportedError, match="cannot be told which"):
            step.assert_backward_uses_the_same_mask()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_nested_reentrant_checkpoints_from_one_seed_on_two_backends_raise(stage):
    stage.add_backend("mine")
    for step in [from_one_seed(backend, reentrant=True, nested=True) for backend in ("chunked", "mine")]:
        with pytest.raises(attnhub.UnsupportedError, match="cannot be told which"):
            step.assert_backward_uses_the_same_mask()


def test_backends_and_kinds_of_checkpoint_can_be_compared_in_turn_from_one_seed(stage):
    stage.add_backend("mine")
    for reentrant in True, False, True:
        for backend in "chunked", "mine", "chunked", "mine", "mine":
            from_one_seed(backend, reentrant=reentrant).assert_backward_uses_the_same_mask()


def test_a_recomputation_that_its_backend_cannot_serve_raises(stage):
    stage.add_backend("mine", backward=False)
    step = Step(reentrant=True)  # its first run needs no gradient
    with pytest.raises(attnhub.UnsupportedError, match="first ran on mine"):
        step.assert_backward_uses_the_same_mask()


@pytest.mark.parametrize("choice_changes", [False, True])
def test_a_call_too_old_to_be_remembered_is_repeated_only_if_that_is_safe(choice_changes, stage, monkeypatch):
    stage.add_backend("mine")
    monkeypatch.setattr(recomputation, "CALLS_REMEMBERED", 2)
    with attnhub.use_backend("chunked" if choice_changes else None):
        oldest, *_ = (Step(reentrant=False) for _ in range(4))
    if choice_changes:
        with pytest.raises(attnhub.UnsupportedError, match="mask cannot be drawn again for certain"):
            oldest.assert_backward_uses_the_same_mask()
    else:
        oldest.assert_backward_uses_the_same_mask()
    assert len(recomputation._runs) == 2
