"""torch's tools give through attnhub what they give through PyTorch's own SDPA."""

import contextlib
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jvp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import attnhub
from tests.support.helpers import exhaustive_unless, ints

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    yield
    attnhub.uninstall()


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def penalty(function, x, order=2):
    loss = function(x.requires_grad_())
    for _ in range(order - 1):
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].sin().sum()
    return torch.autograd.grad(loss, x)


def batched_gradients(function, x):
    return torch.autograd.grad(function(x.requires_grad_()), x, x.new_tensor([1, -2, 3]), is_grads_batched=True)


def mapped_gradients(function, x):
    loss = function(x.requires_grad_())
    return vmap(lambda weight: torch.autograd.grad(loss, x, weight))(x.new_tensor([1, -2, 3]))


def samples(x):
    return torch.stack([x, x.cos(), -x])


TOOLS = {
    "jvp": lambda f, x: jvp(f, (x,), (x.cos(),)),
    "dual tensors": dual,
    "jacfwd": lambda f, x: jacfwd(f)(x),
    "hessian": lambda f, x: hessian(f)(x),
    "gradient penalty": penalty,
    "third derivative": partial(penalty, order=3),
    "functionalize": lambda f, x: torch.func.functionalize(grad(f))(x),
    "gradient of a tangent": lambda f, x: torch.autograd.grad(jvp(f, (x.requires_grad_(),), (x.cos(),))[1], x),
    "vmap then backward": lambda f, x: torch.autograd.grad(vmap(f)(samples(x.requires_grad_())).square().sum(), x),
    "batched gradients": batched_gradients,
    "vmap of autograd.grad": mapped_gradients,
}
COMPILED = {
    "grad": lambda f, x, wrap: wrap(grad(f))(x),
    "vmap": lambda f, x, wrap: torch.autograd.grad(wrap(vmap(f))(samples(x.requires_grad_())).square().sum(), x),
    "vmap(grad)": lambda f, x, wrap: wrap(vmap(grad(f)))(samples(x)),
    "dual tensors": lambda f, x, wrap: wrap(lambda x: dual(f, x))(x),
}


def loss_with(sdpa):
    def loss(x):
        grouped = sdpa(x, x[:, :1].cos(), x[:, 1:] * 2, is_causal=True, enable_gqa=True)
        return sdpa(grouped, x, x, x[:1, :1, :, :3].sin()).sin().sum()

    return loss


def assert_like_torch(door, run, run_on_torch):
    x = torch.randn(2, 2, 3, 4, dtype=torch.float64)
    with sdpa_kernel(SDPBackend.MATH):
        expected = run_on_torch(loss_with(torch_sdpa), x.clone())
    if door == "install":
        attnhub.install()
    with attnhub.patch_sdpa() if door == "patch_sdpa" else contextlib.nullcontext(), attnhub.record() as decisions:
        found = run(loss_with(attnhub.scaled_dot_product_attention if door == "drop-in" else torch_sdpa), x)
    assert_close(found, expected)
    assert len(decisions) == 2


# vmap has a kernel of its own for PyTorch's operator, which takes the call first.
REDIRECTED = [("jvp", "patch_sdpa"), *((tool, "install") for tool in TOOLS if tool != "vmap then backward")]


@pytest.mark.parametrize(("tool", "door"), [*((tool, "drop-in") for tool in TOOLS), *REDIRECTED])
def test_a_tool_gives_what_it_gives_with_torchs_math_kernel(tool, door):
    assert_like_torch(door, TOOLS[tool], TOOLS[tool])


@pytest.mark.parametrize(
    ("tool", "door"),
    [
        *(exhaustive_unless(tool == "grad", tool, "drop-in") for tool in COMPILED),
        *(exhaustive_unless(tool == "vmap(grad)", tool, "install") for tool in COMPILED),
    ],
)
def test_a_transform_compiles(tool, door):
    assert_like_torch(door, partial(COMPILED[tool], wrap=compiled), partial(COMPILED[tool], wrap=lambda f: f))


@pytest.mark.parametrize(
    "tool", ["vmap then backward", "batched gradients", "gradient penalty", "gradient of a tangent"]
)
def test_a_tool_works_on_the_fused_kernels(tool, device):
    def run(sdpa, x):
        return TOOLS[tool](lambda x: sdpa(x, x.flip(2), x.flip(3), is_causal=True).square().sum(), x.clone())[0]

    x = torch.randn(2, 2, 96, 64, device=device).bfloat16()
    with sdpa_kernel(SDPBackend.MATH):
        expected = run(torch_sdpa, x.double())
    with attnhub.record() as decisions:
        found = run(attnhub.scaled_dot_product_attention, x)
    assert [decision.forward == "sdpa-chunked" for decision in decisions] == [False]
    assert (found - expected).norm() < 4 * torch.finfo(x.dtype).eps * expected.norm()


def test_dropout_keeps_the_derivatives_that_torchs_math_kernel_would_give(stage, device):
    stage.add_backend("other", dropout="exact")
    x = torch.randn(2, 5, 8, device=device)  # no fused kernel takes three axes
    attnhub.install()
    with attnhub.record() as decisions:
        (second,) = penalty(lambda x: torch_sdpa(x, x, x, dropout_p=0.5).sum(), x)
    assert [each.forward.startswith(("triton", "sdpa-chunked")) for each in decisions] == [True] and second.any()


def flops(run):
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


def fused_flops(q, k, v):
    """Those of the forward and the backward pass of PyTorch's kernel for GPUs, which runs on meta tensors too."""
    operands = [x.detach().to("meta").requires_grad_() for x in (q, k, v)]
    return flops(
        lambda: torch.ops.aten._scaled_dot_product_efficient_attention(*operands, None, True)[0].sum().backward()
    )


def test_flops_are_counted_as_for_sdpa():
    q, k, v = (torch.randn(2, 4, *shape, requires_grad=True) for shape in [(5, 8), (7, 8), (7, 16)])
    ours = partial(attnhub.scaled_dot_product_attention, q, k, v)
    with sdpa_kernel(SDPBackend.MATH):
        forward = flops(lambda: torch_sdpa(q, k, v))
        tangent = flops(lambda: jvp(torch_sdpa, (q, k, v), (q, k, v)))
    with torch.inference_mode():
        assert flops(ours) == forward > 0
    assert flops(lambda: ours().sum().backward()) == fused_flops(q, k, v)
    assert flops(ours().sum().backward) == fused_flops(q, k, v) - forward
    # The scores are computed again.
    assert flops(lambda: jvp(ours.func, (q, k, v), (q, k, v))) == tangent + flops(lambda: q @ k.mT)


def test_flops_are_counted_for_each_sequence_and_each_head_of_the_query():
    q, k, offsets, per_pair = torch.randn(9, 4, 8), torch.randn(9, 2, 8), ints(0, 2, 9), 2 * 4 * (8 + 8)
    assert flops(lambda: attnhub.varlen_attention(q, k, k, offsets, offsets, 7, 7)) == (4 + 49) * per_pair
    assert flops(lambda: attnhub.attention(q[None], k[None], k[None], score_mod=lambda s, *_: -s)) == 81 * per_pair
    cache, new = torch.randn(3, 20, 2, 8), torch.randn(3, 1, 2, 8)
    step = partial(attnhub.kvcache_attention, q[:3, None], cache, cache.clone(), cache_lengths=ints(4, -1, 10))
    assert flops(step) == 14 * per_pair
    assert flops(partial(step, k_new=new, v_new=new)) == 16 * per_pair


def jagged(values, *offsets):
    return torch.nested.nested_tensor_from_jagged(values, *offsets).transpose(1, 2)


@pytest.mark.parametrize("kind", ["self", "cross", "causal grouped", exhaustive_unless(False, "compiled")])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_jagged_tensors_are_one_packed_call(kind, device):
    keywords = {"is_causal": True, "enable_gqa": True, "scale": 0.3} if kind == "causal grouped" else {}
    offsets_q = torch.tensor([0, 3, 4, 9], device=device)
    offsets_k = torch.tensor([0, 2, 7, 9], device=device) if kind == "cross" else offsets_q
    shapes = (9, 4, 8), *[(9, 2 if keywords else 4, 8)] * 2
    leaves = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    q, k, v = map(jagged, leaves, (offsets_q, offsets_k, offsets_k))
    attend = attnhub.scaled_dot_product_attention
    with attnhub.record() as decisions:
        out = (compiled(attend) if kind == "compiled" else attend)(q, k, v, **keywords)
    assert [(each.problem.call, each.problem.equal_lengths) for each in decisions] == [("packed", kind != "cross")]
    assert out.shape == q.shape
    spans = [x.tensor_split(at[1:-1].cpu()) for x, at in zip(leaves, (offsets_q, offsets_k, offsets_k), strict=True)]
    parts = [torch_sdpa(*(x.transpose(0, 1) for x in each), **keywords) for each in zip(*spans, strict=True)]
    values = out.values(), torch.cat(parts, 1)
    assert_close(*values)
    assert_close(*(torch.autograd.grad(x.sin().sum(), leaves) for x in values))
    if kind == "self":
        assert_close(out.values(), torch_sdpa(q, k, v).values())


def test_a_jagged_batch_axis_is_a_dense_call():
    x = torch.nested.nested_tensor_from_jagged(torch.randn(5, 2, 6, 8), torch.tensor([0, 2, 5]))
    out, expected = (sdpa(x, x, x, is_causal=True) for sdpa in (attnhub.scaled_dot_product_attention, torch_sdpa))
    assert out.shape == expected.shape
    assert_close(out.values(), expected.values())


def test_jagged_calls_without_one_meaning_raise():
    values, offsets = torch.randn(5, 2, 8), torch.tensor([0, 2, 5])
    x, other = jagged(values, offsets), jagged(values, torch.tensor([0, 3, 5]))
    calls = {
        "attn_mask must be None": (x, x, x, torch.ones(1, 1, dtype=torch.bool)),
        "is_causal needs": (x, other, other, None, 0.0, True),
        "key and value must share": (x, x, other),
        "key must be one too": (x, values, values),
        "has gaps": (jagged(values, offsets, torch.tensor([1, 2])), x, x),
        "enable_gqa": (x, *[jagged(values[:, :1], offsets)] * 2),
        "ragged seq": (x.transpose(1, 2), x, x),
    }
    for words, arguments in calls.items():
        with pytest.raises(RuntimeError, match=words):
            attnhub.scaled_dot_product_attention(*arguments)
