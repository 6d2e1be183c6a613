"""`install()` and `uninstall()`, against what PyTorch does without them."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import attnhub
from attnhub.bench.baselines import default_sdpa
from attnhub.registry.workloads import Call
from tests.support.fakes import Wrapped
from tests.support.helpers import run_python


@pytest.fixture(autouse=True)
def _uninstalled():
    torch.manual_seed(0)
    attnhub.uninstall()
    yield
    attnhub.uninstall()


def calls_served(run, **tolerances):
    """Check that `install()` leaves the result of `run()` as it is, and count the calls that attnhub got."""
    expected = run()
    attnhub.install()
    with attnhub.record() as decisions:
        out = run()
    attnhub.uninstall()
    assert_close(out, expected, **tolerances)
    return len(decisions)


def attend(q, *arguments, **keywords):
    return torch_sdpa(q, q, q, *arguments, **keywords)


def gradient(function, q):
    q = q.detach().requires_grad_()
    return torch.autograd.grad(function(q).square().sum(), q)[0]


def has_kernel():
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::scaled_dot_product_attention", "AutogradCPU")


@pytest.fixture
def q(device):
    return torch.randn(2, 2, 6, 16, device=device)


def test_every_thread_is_served_until_one_uninstall(q):
    def served(_=None):
        with attnhub.record() as decisions:
            attend(q)
        return len(decisions)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(served).result() == 0
        attnhub.install()
        attnhub.install()
        assert served() == pool.submit(served).result() == 1
        attnhub.uninstall()
        assert served() == pool.submit(served).result() == 0
    assert not has_kernel() and not torch.overrides.has_torch_function((q,))


def test_a_block_and_the_switch_do_not_end_each_other(q):
    with attnhub.record() as decisions:
        with attnhub.patch_sdpa():
            attnhub.install()
            attnhub.uninstall()
            attend(q)
            attnhub.install()
        attend(q)
    assert len(decisions) == 2


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_every_argument_arrives_in_every_grad_mode(mode, q):
    mask, k = torch.rand(6, 6, device=q.device).fill_diagonal_(1) > 0.3, q[:, :1].flip(2)

    def run():
        with mode():
            return attend(q, mask, scale=0.3), torch_sdpa(q, k, k, is_causal=True, enable_gqa=True)

    assert calls_served(run, check_stride=q.is_cpu) == 2


def test_autocast(q):
    def run():
        with torch.autocast(q.device.type, torch.bfloat16):
            return torch_sdpa(q, q.bfloat16(), q, torch.zeros(6, 6, device=q.device))

    assert calls_served(run, atol=2**-6, rtol=0) == 1  # one step of bfloat16 at the largest values


@pytest.mark.parametrize("kind", [nn.Parameter, lambda x: x.as_subclass(type("Labelled", (torch.Tensor,), {}))])
def test_subclasses_that_hold_their_values_are_served(kind, q):
    q = kind(q)
    assert calls_served(lambda: attend(q)) == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_a_causal_bias_builds_no_mask(compiled, q):
    bias = causal_lower_right(4, 6)
    run = torch.compile(lambda: torch_sdpa(q[:, :, :4], q, q, bias), backend="eager", disable=not compiled)
    expected = torch_sdpa(q[:, :, :4], q, q, bias)
    attnhub.install()
    with attnhub.record() as decisions:
        assert_close(run(), expected)
    assert [decision.problem.mask_shape for decision in decisions] == [None]


@pytest.mark.parametrize(
    "keywords",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, [])},
    ],
    ids=["reentrant", "non-reentrant", "selective"],
)
def test_a_checkpoint_draws_its_dropout_mask_again(keywords, q):
    def run(wrap):
        torch.manual_seed(0)
        x = q.clone().requires_grad_()
        with attnhub.record() as decisions:
            wrap(partial(attend, dropout_p=0.5), x).square().sum().backward()
        return x.grad, len(decisions)

    attnhub.install()
    assert_close(run(partial(checkpoint, **keywords)), (run(lambda function, x: function(x))[0], 2))


def pinned(q):
    with sdpa_kernel(SDPBackend.MATH):
        q = q.detach().requires_grad_()
        (first,) = torch.autograd.grad(attend(q).sum(), q, create_graph=True)
        return torch.autograd.grad(first.square().sum(), q)


def counted(q):
    with FlopCounterMode(display=False) as counter:
        attend(q[0])
    return counter.get_total_flops()


def faked(q):
    with FakeTensorMode() as mode:
        return attend(mode.from_tensor(q)).shape


def jagged(q):
    x = torch.nested.nested_tensor([q[0].transpose(0, 1), q[1, :, :3].transpose(0, 1)], layout=torch.jagged)
    return attend(x.transpose(1, 2)).unbind()


LEFT_TO_TORCH = {
    "pinned": pinned,
    "vmap then backward": partial(gradient, torch.vmap(attend)),
    "flop counter": counted,
    "fake": faked,
    "meta": lambda q: attend(q.to("meta")).shape,
    "wrapper subclass": lambda q: attend(Wrapped(q)).shape,
    "strided nested": lambda q: attend(torch.nested.nested_tensor([q[0], q[1, :, :3]])).unbind(),
    "jagged": jagged,
    "negative dropout": lambda q: attend(q[0], dropout_p=-0.5),
}


@pytest.mark.parametrize("case", LEFT_TO_TORCH)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors", "ignore:`torch.jit.script` is deprecated")
def test_what_attnhub_cannot_serve_stays_with_torch(case):
    assert calls_served(partial(LEFT_TO_TORCH[case], torch.randn(2, 2, 6, 16)), atol=0, rtol=0) == 0


@pytest.mark.parametrize("compiled", [False, True])
def test_dtensors_stay_with_torch(compiled):
    from torch import distributed
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    distributed.init_process_group("fake", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        q = DTensor.from_local(torch.randn(2, 6, 8), init_device_mesh("cpu", (1,)), [Shard(0)])
        run = torch.compile(lambda: attend(q).to_local(), fullgraph=True, backend="aot_eager", disable=not compiled)
        assert calls_served(run) == 0
        assert compiled or calls_served(lambda: torch.func.grad(lambda x: attend(x).sum())(q).to_local()) == 0
    finally:
        distributed.destroy_process_group()


def test_a_choice_of_backends_is_never_answered_by_torch(q, monkeypatch):
    attnhub.install()
    with attnhub.use_backend("fa3"), pytest.raises(attnhub.UnsupportedError):
        attend(q)
    monkeypatch.setenv("ATTNHUB_BACKEND", "trition")
    with pytest.raises(ValueError, match="trition"):
        attend(q)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_keeps_its_fused_inference_path(training, device):
    layer = nn.TransformerEncoderLayer(32, 2, 32, dropout=0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).to(device).train(training), torch.randn(2, 5, 32, device=device)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    with torch.set_grad_enabled(training):
        assert calls_served(lambda: model(x, src_key_padding_mask=padding)) == (2 if training else 0)
        # On a GPU the fused path calls the operator from C++.
        assert calls_served(lambda: model(x)) == (2 if training or x.is_cuda else 0)


@pytest.mark.parametrize("module", ["function", "multihead"])
def test_compiled_code_follows_the_switch_and_keeps_both_graphs(module, q):
    layer, graphs = nn.MultiheadAttention(16, 2, batch_first=True, device=q.device), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def model(x):
        return attend(x) if module == "function" else layer(x[0], x[1], x[1], need_weights=False)[0]

    attnhub.install()  # the first one in a process drops what was compiled before
    attnhub.uninstall()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert [calls_served(partial(gradient, compiled, q), atol=1e-4, rtol=0) for _ in range(2)] == [1, 1]
    # The graphs themselves differ, so no cache that is keyed by a graph can mix them up.
    assert ["attnhub" in graph.code for graph in graphs] == [False, True]


def test_compiled_code_follows_the_choice_of_backends(q):
    compiled = torch.compile(lambda x: attend(x), fullgraph=True, backend="aot_eager")
    attnhub.install()
    with attnhub.record() as decisions, torch.inference_mode():
        compiled(q)
        with attnhub.use_backend("sdpa-chunked"):
            compiled(q)
    assert [decision.forward == "sdpa-chunked" for decision in decisions] == [False, True]


class Attending(nn.Module):
    def forward(self, q):
        return torch_sdpa(q, q, q, is_causal=True)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_needs_no_attnhub(strict, q):
    expected = Attending()(q)
    attnhub.install()
    program = torch.export.export(Attending(), (q,), strict=strict)
    assert "scaled_dot_product_attention" in program.graph_module.code
    with attnhub.record() as decisions:
        assert_close(program.module()(q), expected)
    assert len(decisions) == 1
    assert "attnhub" not in program.run_decompositions({}).graph_module.code


def test_the_benchmarks_baseline_is_still_torchs(q):
    call = Call(q, q, q, {})
    problem = attnhub.explain(q, q, q).problem
    assert calls_served(lambda: default_sdpa(problem, call)()) == 0


SCRIPT = """
import sys
import torch, attnhub
from torch.nn.functional import scaled_dot_product_attention as sdpa

q = torch.randn(1, 2, 6, 8)
compiled = torch.compile(lambda q: sdpa(q, q, q), backend="aot_eager")
compiled(q)
attnhub.install()
with attnhub.record() as decisions:
    compiled(q)
assert len(decisions) == 1, "code that was compiled earlier did not follow"
assert not {"transformers", "diffusers"} & sys.modules.keys()

from transformers import AttentionInterface
assert "attnhub" in AttentionInterface()

attnhub.register_diffusers()  # which imports diffusers, and must not be run again for that
from diffusers.models import attention_dispatch
assert [name.value for name in attention_dispatch.AttentionBackendName].count("attnhub") == 1
assert attention_dispatch.flash_attn_func and attention_dispatch.xops, "it could not use the stand-ins"
attnhub.uninstall()
"""


def test_a_new_process_registers_with_libraries_as_they_load_and_overrides_no_kernel():
    pytest.importorskip("transformers")
    pytest.importorskip("diffusers")
    assert "Overriding" not in run_python("-c", SCRIPT).stderr
