"""torch.compile, export and the other tracers see one opaque op, and get what an eager call gets."""

import functools
import threading

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import attnhub
from attnhub.conformance.oracle import reference
from tests.support.helpers import ints, meta_qkv, qkv

# No length equals another size of the first call: the compiler would take the two for one symbol.
LENGTHS = [(24, 40), (7, 9), (130, 50), (33, 33)]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, backend="aot_eager", dynamic=True):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, dynamic=dynamic), counter


def results_and_gradients(function, *arguments):
    torch.manual_seed(1)
    results = function(*arguments)
    results = list(results) if isinstance(results, tuple) else [results]
    leaves = [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]
    if not leaves:
        return results
    loss = sum(x.nan_to_num(neginf=0).sin().sum() for x in results)
    return [*results, *torch.autograd.grad(loss, leaves)]


def assert_same(function, eager, *arguments):
    got, expected = (results_and_gradients(each, *arguments) for each in (function, eager))
    torch.testing.assert_close(got, expected)
    assert got[0].stride() == expected[0].stride()


def assert_backward_uses_the_forward_mask(function):
    """With one-hot values the output is the kept weights, and dv must be their product with the gradient."""
    q, k, _ = qkv(2, 16, 3, 16, grad=True)
    v = torch.eye(16)[None, :, None].repeat(2, 1, 3, 1).requires_grad_()
    weights = function(q, k, v)
    d_out = torch.randn_like(weights)
    weights.backward(d_out)
    assert 0.3 < (weights == 0).float().mean() < 0.7
    torch.testing.assert_close(v.grad, torch.einsum("bqhk,bqhd->bkhd", weights, d_out))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "eager",
    [
        lambda q, k, v: attnhub.attention(q, k, v),
        lambda q, k, v: attnhub.attention(q, k, v, causal=True, return_lse="detached", deterministic=True),
        lambda q, k, v: attnhub.attention(q, k, v, window=(5, 2), scale=0.3, softcap=2.0, return_lse=True),
        lambda q, k, v: attnhub.attention(q, k, v, dropout_p=0.25, causal=True),
    ],
    ids=["plain", "causal", "window", "dropout"],
)
def test_dense_calls_make_one_graph(eager, grad):
    function, counter = compiled(eager)
    for batch, (queries, keys) in enumerate(LENGTHS, 3):
        assert_same(function, eager, *qkv(batch, queries, keys=keys, kv_heads=2, grad=grad))
    assert counter.frame_count == 1


def test_tensor_features_make_one_graph():
    def eager(q, k, v, bias, sinks, mask, slopes, end):
        return attnhub.attention(
            q, k, v, bias=bias, sinks=sinks, mask=mask, alibi_slopes=slopes, key_range=(None, end), layout="bhsd"
        )

    function, counter = compiled(eager)
    for queries, keys in LENGTHS:
        q, k, v = (x.transpose(1, 2).contiguous().requires_grad_() for x in qkv(3, queries, keys=keys, kv_heads=2))
        bias, sinks = torch.randn(1, 4, queries, keys, requires_grad=True), torch.randn(4, requires_grad=True)
        mask, end = torch.rand(3, 1, 1, keys) > 0.2, torch.tensor([keys, 3, 0])
        assert_same(function, eager, q, k, v, bias, sinks, mask, torch.rand(4), end)
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_packed_calls_make_one_graph(backend):
    def eager(q, k, v, offsets, longest):
        return attnhub.varlen_attention(q, k, v, offsets, offsets, longest, longest, causal=True, return_lse=True)

    function, counter = compiled(eager, backend)
    for lengths in (9, 0, 14, 3), (50, 3), (5, 6, 7, 8, 9, 10):
        offsets = torch.tensor([0, *lengths]).cumsum(0)
        q, k, v = (x[0].clone().requires_grad_() for x in qkv(1, sum(lengths) + 2, kv_heads=2))
        assert_same(function, eager, q, k, v, offsets, max(lengths))
    assert counter.frame_count == 1


def test_numbers_may_be_arguments():
    def eager(q, k, v, scale, softcap, dropout_p, left):
        return attnhub.attention(q, k, v, scale=scale, softcap=softcap, dropout_p=dropout_p, window=(left, 0))

    function, counter = compiled(eager)
    for left, (queries, keys) in enumerate(LENGTHS, 5):
        assert_same(function, eager, *qkv(3, queries, keys=keys, grad=True), 0.3, 2.0, 0.25, left)
    assert counter.frame_count <= 2  # the compiler starts its first trace again, with the floats fixed
    for numbers in (0.5, 2.0, 0.25, 5), (0.5, 0.0, 0.0, -1):
        assert_same(function, eager, *qkv(3, grad=True), *numbers)


def test_a_scale_may_come_from_the_shapes():
    def eager(q, k, v):
        return attnhub.attention(q, k, v, scale=q.shape[-1] ** -0.25)

    function, counter = compiled(eager)
    for queries, keys in LENGTHS:
        assert_same(function, eager, *qkv(3, queries, keys=keys, grad=True))
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("lengths_as", ["tensor", "int"])
def test_decoding_makes_one_graph_and_later_code_sees_the_append(lengths_as, backend):
    def eager(q, k_cache, v_cache, k_new, v_new, lengths, cos, sin):
        before = k_cache.sum()
        out = attnhub.kvcache_attention(
            q, k_cache, v_cache, cache_lengths=lengths, k_new=k_new, v_new=v_new, rotary_cos=cos, rotary_sin=sin
        )
        return out, k_cache.sum() - before

    function, counter = compiled(eager, backend)
    angles = torch.randn(50, 8)
    caches, expected_caches = ([torch.zeros(3, 40, 2, 32) for _ in "kv"] for _ in range(2))
    for length in range(5, 12):
        q, k, v = qkv(3, 1, kv_heads=2)
        rest = k, v, length if lengths_as == "int" else ints(length, 0, -1), angles.cos(), angles.sin()
        torch.testing.assert_close(function(q, *caches, *rest), eager(q, *expected_caches, *rest), atol=1e-4, rtol=0)
        torch.testing.assert_close(caches, expected_caches)
        assert torch.equal(caches[1][0, length], v[0, 0])
    assert counter.frame_count == 1


def test_an_append_whose_output_is_unused_is_kept_and_writes_through_views():
    def fill(q, store, k, v):
        attnhub.kvcache_attention(q, store[0], store[1], cache_lengths=2, k_new=k, v_new=v)

    q, k, v = qkv(3, 5)
    store = torch.zeros(2, 3, 12, 4, 32)
    compiled(fill)[0](q, store, k, v)
    assert torch.equal(store[:, :, 2:7], torch.stack([k, v]))
    assert store.count_nonzero() == 2 * k.numel()


def test_paged_and_packed_cache_calls_make_one_graph():
    def eager(q, k_cache, v_cache, lengths, table, offsets, longest):
        return attnhub.kvcache_attention(
            q, k_cache, v_cache, cache_lengths=lengths, page_table=table, cu_seqlens_q=offsets, max_seqlen_q=longest,
            window=(9, 0), softcap=3.0, return_lse=True,
        )  # fmt: skip

    function, counter = compiled(eager)
    _, k_cache, v_cache = qkv(30, 8, kv_heads=2)
    for batch, queries, pages in (5, 3, 7), (2, 6, 3), (6, 2, 4):
        table, offsets = torch.randint(30, (batch, pages)), torch.arange(batch + 1) * queries
        lengths = torch.randint(queries, 8 * pages, (batch,))
        q = torch.randn(batch * queries, 4, 32)
        assert_same(function, eager, q, k_cache, v_cache, lengths, table, offsets, queries)
    assert counter.frame_count == 1


def merged_halves(q, k, v, made_as, merged_as):
    parts = [(q, k[:, span], v[:, span]) for span in (slice(5), slice(5, None))]
    if made_as == "bhsd":
        parts = [[x.transpose(1, 2) for x in operands] for operands in parts]
    results = [attnhub.attention(*operands, return_lse=True, layout=made_as) for operands in parts]
    return attnhub.merge(*zip(*results, strict=True), layout=merged_as)


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_merge_makes_one_graph(layout):
    def eager(q, k, v):
        return merged_halves(q, k, v, layout, layout)

    function, counter = compiled(eager)
    for queries, keys in *LENGTHS, (4, 40):  # the last has as many queries as heads
        assert_same(function, eager, *qkv(3, queries, keys=keys, grad=True))
    assert counter.frame_count == 1


def test_a_compiled_merge_refuses_a_swapped_layout():
    with pytest.raises(ValueError, match='pass layout="bhsd"'):
        torch.compile(merged_halves, backend="aot_eager")(*qkv(seq=4, keys=9), "bhsd", "bshd")


def backend_of(function, *arguments):
    with attnhub.record() as decisions:
        function(*arguments)
    (decision,) = decisions
    return decision.forward


def test_a_change_of_the_variable_is_honoured(monkeypatch):
    function, _ = compiled(lambda q, k, v: attnhub.attention(q, k, v))
    inputs = qkv()
    assert backend_of(function, *inputs) == "sdpa-cpu"
    for text, expected in ("chunked", "sdpa-chunked"), ("cpu", "sdpa-cpu"), ("-sdpa-cpu", "sdpa-chunked"):
        monkeypatch.setenv("ATTNHUB_BACKEND", text)
        assert backend_of(function, *inputs) == expected
    monkeypatch.delenv("ATTNHUB_BACKEND")
    assert backend_of(function, *inputs) == "sdpa-cpu"


def test_use_backend_is_honoured_on_each_thread():
    function, _ = compiled(lambda q, k, v: attnhub.attention(q, k, v))
    inputs, elsewhere = qkv(), []
    with attnhub.use_backend("chunked"):
        assert backend_of(function, *inputs) == "sdpa-chunked"
        thread = threading.Thread(target=lambda: elsewhere.append(backend_of(function, *inputs)))
        thread.start()
        thread.join()
    assert elsewhere == ["sdpa-cpu"]
    assert backend_of(function, *inputs) == "sdpa-cpu"


def test_use_backend_works_inside_a_graph():
    def both(q, k, v):
        with attnhub.use_backend("chunked"):
            q = attnhub.attention(q, k, v)
        return attnhub.attention(q, k, v)

    function, _ = compiled(both)
    for _ in range(2):
        with attnhub.record() as decisions:
            function(*qkv())
        assert [decision.forward for decision in decisions] == ["sdpa-chunked", "sdpa-cpu"]


def test_the_global_deterministic_switch_is_honoured():
    function, _ = compiled(lambda q, k, v: attnhub.attention(q, k, v))
    with attnhub.record() as decisions:
        function(*qkv())
        torch.use_deterministic_algorithms(True)
        try:
            function(*qkv())
        finally:
            torch.use_deterministic_algorithms(False)
    assert [decision.problem.deterministic for decision in decisions] == [False, True]


def test_autocast_is_honoured():
    function, _ = compiled(lambda q, k, v: attnhub.attention(q, k, v))
    inputs = qkv(grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert function(*inputs).dtype == torch.bfloat16
        assert_same(function, attnhub.attention, *inputs)
    assert function(*inputs).dtype == torch.float32


def test_errors_keep_their_type_and_words():
    function = torch.compile(attnhub.attention, backend="aot_eager", dynamic=True)
    with pytest.raises(attnhub.UnsupportedError, match="fa3: runs on"):
        function(*qkv(), backend="fa3")
    with pytest.raises(ValueError, match="unknown backend 'fa9'"):
        function(*qkv(), backend="fa9")
    with pytest.raises(ValueError, match="the 3 heads of k must divide the 4 heads of q"):
        function(*qkv(kv_heads=3))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_equal_dropout_calls_get_different_masks(backend):
    def twice(q, k, v):
        return attnhub.attention(q, k, v, dropout_p=0.5), attnhub.attention(q, k, v, dropout_p=0.5)

    function, _ = compiled(twice, backend, dynamic=False)
    inputs = qkv(grad=True)
    torch.manual_seed(3)
    first, second = function(*inputs)
    assert not torch.equal(first, second)
    assert not torch.equal(first, function(*inputs)[0])
    torch.manual_seed(3)
    assert torch.equal(first, function(*inputs)[0])


def dropping(q, k, v):
    return attnhub.attention(q.sin(), k, v, dropout_p=0.5).clone()


def selectively(function, policy):
    def policy_of(context, op, *arguments, **keywords):
        return policy if op is torch.ops.attnhub.forward.default else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy_of)
    return lambda q, k, v: checkpoint(function, q, k, v, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_checkpoint_repeats_the_mask(backend):
    function, _ = compiled(lambda q, k, v: checkpoint(dropping, q, k, v, use_reentrant=False), backend, dynamic=False)
    assert_backward_uses_the_forward_mask(function)


def test_a_checkpoint_around_compiled_code_repeats_the_mask_and_the_backend():
    function, _ = compiled(dropping)

    def forced(q, k, v):
        with attnhub.use_backend("chunked"):
            return checkpoint(function, q, k, v, use_reentrant=False)

    with attnhub.record() as decisions:
        assert_backward_uses_the_forward_mask(forced)
    assert [decision.forward for decision in decisions] == ["sdpa-chunked"] * 2


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(("policy", "runs"), [(CheckpointPolicy.MUST_SAVE, 1), (CheckpointPolicy.MUST_RECOMPUTE, 2)])
def test_selective_checkpointing_can_name_the_op(policy, runs, compiles):
    function = selectively(dropping, policy)
    with attnhub.record() as decisions:
        assert_backward_uses_the_forward_mask(compiled(function, dynamic=False)[0] if compiles else function)
    assert len(decisions) == runs


def test_a_memory_budget_refuses_dropout_and_nothing_else():
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        with pytest.raises(RuntimeError, match="activation_memory_budget < 1"):
            compiled(dropping)[0](*qkv(grad=True))
        function, _ = compiled(lambda q, k, v: attnhub.attention(q, k, v), dynamic=False)
        assert_same(function, attnhub.attention, *qkv(grad=True))


def op_calls(function):
    """The attnhub ops that a function runs, with their arguments."""
    calls = []

    class Listener(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "attnhub":
                calls.append((op, args))
            return op(*args, **kwargs or {})

    with Listener():
        function()
    return calls


def _training_step():
    bias, sinks = torch.randn(1, 4, 24, 24, requires_grad=True), torch.randn(4, requires_grad=True)
    out, lse = attnhub.attention(*qkv(grad=True), bias=bias, sinks=sinks, dropout_p=0.1, return_lse=True)
    (out.sum() + lse.sum()).backward()


def _appending_step():
    (q, k, v), (_, k_cache, v_cache) = qkv(seq=3), qkv()
    attnhub.kvcache_attention(q, k_cache, v_cache, cache_lengths=5, k_new=k, v_new=v, return_lse=True)


STEPS = {
    "inference": (lambda: attnhub.attention(*(x.transpose(1, 2) for x in qkv()), layout="bhsd"), ["forward"]),
    "fused": (lambda: attnhub.attention(*qkv(grad=True), causal=True).sum().backward(), ["forward", "backward"]),
    "training": (_training_step, ["forward", "backward"]),
    "reading": (lambda: attnhub.kvcache_attention(*qkv(seq=1, keys=9), cache_lengths=ints(3, 9)), ["read_cache"]),
    "appending": (_appending_step, ["update_cache"]),
}


@pytest.mark.parametrize("name", STEPS)
def test_opcheck(name):
    step, expected = STEPS[name]
    calls = op_calls(step)
    assert [op.name() for op, _ in calls] == [f"attnhub::{each}" for each in expected]
    for op, arguments in calls:
        is_forward = op is torch.ops.attnhub.forward.default
        arguments = [
            x.detach().requires_grad_(is_forward and x.requires_grad) if isinstance(x, torch.Tensor) else x
            for x in arguments
        ]
        assert set(torch.library.opcheck(op, tuple(arguments)).values()) == {"SUCCESS"}


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.sinks = torch.nn.Parameter(torch.randn(4))

    def forward(self, q, k, v):
        return attnhub.attention(q, k, v, causal=True, window=(9, 0), sinks=self.sinks)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_takes_any_length(strict, tmp_path):
    layer, queries, keys = Layer(), torch.export.Dim("queries"), torch.export.Dim("keys")
    shapes = {1: queries}, {1: keys}, {1: keys}
    program = torch.export.export(layer, tuple(qkv(keys=40)), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, tmp_path / "layer.pt2")
    loaded = torch.export.load(tmp_path / "layer.pt2").module()
    for seq_q, seq_k in LENGTHS:
        assert_same(loaded, layer, *qkv(seq=seq_q, keys=seq_k, grad=True))


def test_a_gradient_that_was_not_exported_is_never_dropped_in_silence():
    layer = Layer().requires_grad_(False)
    inferring, training = (torch.export.export(layer, tuple(qkv(grad=trains))).module() for trains in (False, True))
    with pytest.raises(RuntimeError, match="traced without a gradient for q"):
        inferring(*qkv(grad=True)).sum().backward()
    operands = qkv(grad=True)
    found = (torch.autograd.grad(x.requires_grad_()(*operands).sum(), [*x.parameters()]) for x in (training, layer))
    torch.testing.assert_close(*found)


def test_an_exported_step_writes_the_cache():
    class Step(torch.nn.Module):
        def forward(self, q, k, v, k_cache, v_cache, lengths):
            return attnhub.kvcache_attention(q, k_cache, v_cache, cache_lengths=lengths, k_new=k, v_new=v)

    q, k, v = qkv(seq=1)
    example = (q, k, v, *qkv()[1:], ints(1, 2))
    program = torch.export.export(Step(), example).run_decompositions().module()
    _, k_cache, v_cache = qkv()
    program(q, k, v, k_cache, v_cache, ints(7, 7))
    assert torch.equal(k_cache[:, 7:8], k)
    assert torch.equal(v_cache[:, 7:8], v)


def test_meta_tensors_give_shapes_and_run_nothing():
    q, k, _ = meta_qkv(keys=77, kv_heads=2, grad=True)
    v = torch.empty(2, 77, 2, 48, dtype=q.dtype, device="meta", requires_grad=True)
    offsets = ints(0, 5, 9, device="meta")
    with attnhub.record() as decisions:
        out, lse = attnhub.attention(q, k, v, dropout_p=0.1, return_lse=True)
        out.sum().backward()
        packed = attnhub.varlen_attention(q[0], k[0], v[0], offsets, offsets, 5, 5, return_lse=True)
        with torch.no_grad():
            step = attnhub.kvcache_attention(q[:, :1], k, v, cache_lengths=3, k_new=k[:, :1], v_new=v[:, :1])
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == ((2, 1024, 8, 48), q.dtype, (2, 8, 1024), torch.float32)
    assert [x.grad.shape for x in (q, k, v)] == [q.shape, k.shape, v.shape]
    assert [x.shape for x in (*packed, step)] == [(1024, 8, 48), (8, 1024), (2, 1, 8, 48)]
    assert not decisions


def plain(q, k, v, bias):
    return reference(q, k, v, bias=bias, causal=True)[0].sin().sum()


def ours(q, k, v, bias):
    return attnhub.attention(q, k, v, bias=bias, causal=True).sin().sum()


def test_torch_func_gives_per_sample_gradients():
    samples = [torch.randn(3, *shape) for shape in [(1, 6, 2, 8)] * 3 + [(1, 2, 6, 6)]]
    got = torch.vmap(torch.func.grad(ours, (0, 1, 2, 3)))(*samples)
    for at in range(3):
        leaves = [x[at].requires_grad_() for x in samples]
        torch.testing.assert_close([x[at] for x in got], torch.autograd.grad(plain(*leaves), leaves))


VMAPPED = {
    "slopes": (lambda x: attnhub.attention(*qkv(1, 4), alibi_slopes=x[0, 0, 0]), "pass learned slopes as bias"),
    "cache": (lambda x: attnhub.kvcache_attention(x, *qkv(1, 4, dim=4)[1:], cache_lengths=4), "is for inference"),
}


@pytest.mark.parametrize("call", VMAPPED)
def test_a_gradient_that_vmap_hides_is_never_dropped_in_silence(call):
    (function, words), x = VMAPPED[call], torch.randn(3, 1, 4, 4, 4, requires_grad=True)

    def loss(x):
        return torch.vmap(function, randomness="same")(x).sum() + x.sum()

    for differentiate in lambda: loss(x).backward(), lambda: torch.func.grad(loss)(x):
        with pytest.raises((NotImplementedError, ValueError), match=words):
            differentiate()


@pytest.mark.parametrize("compiles", [False, True])
def test_vmap_gives_each_sample_its_own_cache_call(compiles):
    samples = torch.randn(3, 2, 1, 6, 2, 8)
    step = torch.vmap(lambda q, k, v: attnhub.kvcache_attention(q, k, v, cache_lengths=6))
    out = (compiled(step, dynamic=False)[0] if compiles else step)(*samples)
    torch.testing.assert_close(out[1], reference(*samples[:, 1], causal=True)[0])
