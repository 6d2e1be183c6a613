"""Functions and block masks under torch.compile, export, checkpoints and CUDA graphs."""

import io

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import attnhub
from tests.support.helpers import DEVICE, ints, qkv

pytestmark = pytest.mark.filterwarnings("error::attnhub.BackendFailureWarning")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def documents(seq):
    ids = torch.arange(seq, device=DEVICE) // 11
    return attnhub.block_mask(lambda b, h, i, j: (ids[i] == ids[j]) & (j <= i), (None, None, seq, seq), device=DEVICE)


def layer(q, k, v, table, mask, **keywords):
    def score_mod(score, b, h, i, j):
        return score * 0.5 + table[h, (i - j).clamp(-4, 4) + 4]

    # Tests compare two runs, which on a GPU would otherwise add up the table's gradient in different orders.
    return attnhub.attention(q, k, v, mask=mask, score_mod=score_mod, **{"deterministic": True} | keywords)


def leaves_for(seq):
    return *qkv(seq=seq, device=DEVICE, grad=True), torch.randn(4, 9, device=DEVICE, requires_grad=True)


def results_of(function, leaves, *others):
    out = function(*leaves, *others)
    return out, *torch.autograd.grad(out.square().sum(), leaves)


@pytest.mark.parametrize("prepares_inside", [False, True])
def test_one_graph_serves_every_length(prepares_inside):
    def model(q, k, v, table, mask):
        return layer(q, k, v, table, documents(q.shape[1]) if prepares_inside else mask)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for seq in 300, 400, 470:
        leaves, mask = leaves_for(seq), documents(seq)
        torch.testing.assert_close(results_of(compiled, leaves, mask), results_of(model, leaves, mask))
    assert counter.frame_count == 1


def test_a_compiled_function_sees_a_changed_number():
    state, operands = {"gain": 2.0, "period": 3}, qkv(device=DEVICE)

    def model(q, k, v):
        return attnhub.attention(q, k, v, score_mod=lambda s, b, h, i, j: s * state["gain"] + j % state["period"])

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for change in {}, {"gain": 0.5}, {"period": 7}, {"gain": 1.5, "period": 2}:
        state.update(change)
        torch.testing.assert_close(compiled(*operands), model(*operands))


def pythons_operators(score, b, h, i, j, table, three):
    x = abs(i - j) + abs(j) + (7 - i) % 5 + 9 // (j + 1) + three % (j + 1) + (~i & 3 | 1 << h ^ j >> 1)
    x //= 2
    chosen = (i > 1).where(j > 2, j > 3)
    return abs(abs(+score) - 1).where(chosen, -score) + x / np.sqrt(99) + table[h][j % table[h].shape[0]]


@pytest.mark.filterwarnings("ignore:While compiling, we found certain side effects")
@pytest.mark.parametrize("tool", ["compiled checkpoint", "strict export"])
def test_a_tracer_reads_pythons_operators_as_eager_mode_does(tool):
    class Model(torch.nn.Module):
        def forward(self, q, k, v, table, three):
            return attnhub.attention(q, k, v, score_mod=lambda *a: pythons_operators(*a, table, three))

    model, inputs = Model(), (*leaves_for(24), torch.tensor(3, device=DEVICE))
    if tool == "strict export":
        traced = torch.export.export(model, inputs, strict=True).module()
    else:
        traced = torch.compile(lambda *a: checkpoint(model, *a, use_reentrant=False), backend="eager", fullgraph=True)
    torch.testing.assert_close(traced(*inputs), model(*inputs))


def test_a_function_may_break_the_graph():
    def score_mod(score, b, h, i, j):
        distance = abs(i - j)
        torch._dynamo.graph_break()
        return abs(score) - distance / 9

    operands = qkv(device=DEVICE)
    found = torch.compile(attnhub.attention, backend="eager")(*operands, score_mod=score_mod)
    torch.testing.assert_close(found, attnhub.attention(*operands, score_mod=score_mod))


def test_a_compiled_function_never_reads_a_stand_in():
    compiled = torch.compile(attnhub.attention, backend="eager", fullgraph=True)
    with pytest.raises(Exception, match="score_mod uses the operator"):
        compiled(*qkv(device=DEVICE), score_mod=lambda score, b, h, i, j: score * score.data)


def test_an_autograd_functions_own_gradient_is_never_dropped():
    class Rounding(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.floor()

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    for attend in attnhub.attention, torch.compile(attnhub.attention, backend="eager", fullgraph=True):
        with pytest.raises(Exception, match=r"score_mod computes under no_grad or in an autograd\.Function"):
            attend(*qkv(device=DEVICE, grad=True), score_mod=lambda score, b, h, i, j: Rounding.apply(score))


def test_a_compiled_step_appends_to_its_cache():
    (q, k_new, v_new), lengths = qkv(seq=1, device=DEVICE), ints(5, 9, device=DEVICE)

    def step(caches):
        return attnhub.kvcache_attention(
            q, *caches, cache_lengths=lengths, k_new=k_new, v_new=v_new,
            score_mod=lambda score, b, h, i, j: score - (lengths[b] + i - j) / 4,
        )  # fmt: skip

    caches = qkv(device=DEVICE)[1:]
    copies = [x.clone() for x in caches]
    torch.testing.assert_close(torch.compile(step, backend="aot_eager", fullgraph=True)(copies), step(caches))
    torch.testing.assert_close(copies, caches)


def test_an_exported_program_holds_its_functions():
    class Model(torch.nn.Module):
        def forward(self, q, k, v, table):
            return layer(q, k, v, table, documents(q.shape[1]))

    inputs, file = tuple(x.detach() for x in leaves_for(24)), io.BytesIO()
    torch.export.save(torch.export.export(Model(), inputs), file)
    others = [x.detach() for x in leaves_for(24)]
    torch.testing.assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(*others), Model()(*others))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_repeats_the_dropout(use_reentrant):
    leaves, mask, found = leaves_for(24), documents(24), []

    def model(*leaves):
        return layer(*leaves, mask, dropout_p=0.3, deterministic=False)

    for run in model, lambda *leaves: checkpoint(model, *leaves, use_reentrant=use_reentrant):
        torch.manual_seed(0)
        copies = [x.detach().requires_grad_() for x in leaves]
        run(*copies).square().sum().backward()
        found.append([x.grad for x in copies])
    torch.testing.assert_close(*found)


def test_a_captured_tensor_that_changes_before_the_backward_pass_raises():
    *operands, table = leaves_for(24)
    table = table.detach()
    out = layer(*operands, table, None)
    table.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_tangent_of_a_captured_tensor_is_never_dropped():
    *operands, table = (x.detach() for x in leaves_for(24))
    layer(*operands, table, None)  # so that the next call finds a plan
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        layer(*operands, forward_ad.make_dual(table, torch.ones_like(table)), None)


def test_a_mapped_captured_tensor_is_refused():
    *operands, table = (x.detach() for x in leaves_for(24))
    layer(*operands, table, None)
    with pytest.raises(NotImplementedError, match="vmap"):
        torch.vmap(lambda own: layer(*operands, own, None))(table.expand(3, -1, -1))


def test_batched_gradients_and_mapped_masks_are_refused_by_name():
    leaves = leaves_for(24)
    out = layer(*leaves, None)
    batch = out.detach().expand(2, *out.shape)
    for run in (
        lambda: torch.autograd.grad(out, leaves, batch, is_grads_batched=True, retain_graph=True),
        lambda: torch.vmap(lambda d_out: torch.autograd.grad(out, leaves, d_out, retain_graph=True))(batch),
        lambda: torch.vmap(lambda x: attnhub.block_mask(x).blocks)(batch > 0),
    ):
        with pytest.raises(NotImplementedError, match="score_mod and block masks do not work"):
            run()


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_a_new_mask_and_table():
    q, k, v = qkv(1, 300, 4, 64, dtype=torch.bfloat16, device=DEVICE)
    ids, table = torch.arange(300, device=DEVICE) // 200, torch.randn(4, 9, device=DEVICE)

    def model():
        return layer(q, k, v, table, attnhub.block_mask(lambda b, h, i, j: ids[i] == ids[j], (1, 1, 300, 300)))

    model()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = model()
    ids.copy_(torch.arange(300) // 70), table.normal_()
    graph.replay()
    assert torch.equal(out, model())


@pytest.mark.gpu
def test_inductor_trains_through_the_kernels():
    leaves = *qkv(1, 300, 4, 64, dtype=torch.bfloat16, device=DEVICE, grad=True), leaves_for(1)[3]
    ids = torch.arange(300, device=DEVICE) // 200

    def model(q, k, v, table):
        mask = attnhub.block_mask(lambda b, h, i, j: ids[i] == ids[j], (1, 1, 300, 300))
        return layer(q, k, v, table, mask, deterministic=False)

    with attnhub.record() as decisions:
        *found, d_table = results_of(torch.compile(model, fullgraph=True), leaves)
    *expected, eager_d_table = results_of(model, leaves)
    assert [(each.forward, each.backward) for each in decisions] == [("triton-cuda",) * 2]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert (d_table - eager_d_table).abs().max() <= 2**-14 * eager_d_table.abs().max()  # the order of its atomics
