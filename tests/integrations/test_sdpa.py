"""`scaled_dot_product_attention` and `patch_sdpa`, against PyTorch's own math kernel."""

import threading
import warnings

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointError, checkpoint

import attnhub
from attnhub import patch_sdpa, scaled_dot_product_attention


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def heads_first(queries=6, keys=6):
    return doubles(2, 4, queries, 8), doubles(2, 4, keys, 8), doubles(2, 4, keys, 8)


def matches_torch(*arguments, torch_mask=None, **keywords):
    """Compare output and gradients, and return the problem that attnhub saw."""
    with attnhub.record() as decisions:
        out = scaled_dot_product_attention(*arguments, **keywords)
    with sdpa_kernel(SDPBackend.MATH):
        truth = torch_sdpa(*arguments, **keywords) if torch_mask is None else torch_sdpa(*arguments[:3], torch_mask)
    leaves, d_out = [x for x in arguments if getattr(x, "requires_grad", False)], torch.randn_like(out)
    assert_close(out, truth)
    assert_close(*(torch.autograd.grad(x, leaves, d_out, materialize_grads=True) for x in (out, truth)))
    (decision,) = decisions
    return decision.problem


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("q", "k", "v", "enable_gqa"),
    [
        ((), (), (), False),
        ((3,), (3,), (3,), False),
        ((2, 3), (2, 3), (2, 3), False),
        ((2, 3, 2, 4), (2, 3, 2, 4), (2, 3, 2, 4), False),
        ((2, 4), (2, 1), (2, 1), False),
        ((2, 1), (1, 4), (2, 1), False),
        ((3, 1, 4), (2, 4), (), False),
        ((), (2, 3), (3,), False),
        ((0, 2), (0, 2), (0, 2), False),
        ((2, 6), (2, 2), (2, 2), True),
        ((6,), (3,), (3,), True),
        ((2, 2, 12), (2, 1, 2), (1, 2, 3), True),
    ],
)
def test_leading_axes_and_heads(q, k, v, enable_gqa, is_causal):
    matches_torch(doubles(*q, 5, 8), doubles(*k, 7, 8), doubles(*v, 7, 4), is_causal=is_causal, enable_gqa=enable_gqa)


@pytest.mark.parametrize(("queries", "keys"), [(6, 6), (1, 9), (4, 9), (9, 4), (9, 1), (0, 3), (3, 0)])
@pytest.mark.filterwarnings("ignore:Lower right causal bias")
def test_both_causal_alignments_without_a_mask_tensor(queries, keys):
    tensors, ones = heads_first(queries, keys), torch.ones(queries, keys, dtype=torch.bool)
    problems = [
        matches_torch(*tensors, None, 0.0, True, scale=0.7),
        matches_torch(*tensors, causal_upper_left(queries, keys), torch_mask=ones.tril()),
        matches_torch(*tensors, causal_lower_right(queries, keys), torch_mask=ones.tril(keys - queries)),
    ]
    assert not any(problem.mask_shape or problem.bias_shape for problem in problems)


@pytest.mark.parametrize("shape", [(), (7,), (5, 7), (5, 1), (4, 1, 7), (2, 1, 5, 7), (3, 1, 1, 1, 7), (3, 2, 4, 5, 7)])
def test_masks_of_any_rank(shape):
    tensors = doubles(3, 2, 4, 5, 8), doubles(3, 2, 4, 7, 8), doubles(3, 2, 4, 7, 8)
    matches_torch(*tensors, torch.rand(shape) > 0.5)
    problem = matches_torch(*tensors, doubles(*shape))
    assert problem.bias_shape[1:] == (1, 1, 1, *shape)[-3:]


@pytest.mark.parametrize(("queries", "keys"), [(6, 6), (4, 9), (9, 4)])
def test_a_mask_and_is_causal_both_apply(queries, keys):
    mask = torch.rand(2, 1, queries, keys) > 0.3
    matches_torch(*heads_first(queries, keys), mask, is_causal=True, torch_mask=mask.tril())


def test_dropout():
    q, k, _ = heads_first(64, 64)
    weights = scaled_dot_product_attention(q * 0, k, torch.eye(64).double(), None, 0.25) * 64
    assert_close(weights[weights != 0], torch.full_like(weights[weights != 0], 1 / 0.75))
    assert 0.23 < (weights == 0).double().mean() < 0.27
    matches_torch(*heads_first(), None, 1.0)


def test_autocast_casts_the_mask_as_torch_does():
    q, k, v = torch.randn(3, 1, 2, 6, 8)
    mask = torch.zeros(6, 6).index_fill(0, torch.tensor([2]), torch.finfo(torch.float32).min)  # -inf in bfloat16
    with torch.autocast("cpu", torch.bfloat16), attnhub.record() as decisions:
        out, expected = scaled_dot_product_attention(q, k, v, mask), torch_sdpa(q, k, v, mask)
    assert_close(out, expected)
    assert decisions[0].problem.bias_dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": torch.randn(2, 4, 6, 8)}, TypeError, "share a dtype"),
        ({"query": torch.ones(2, 4, 6, 8, dtype=torch.int64)}, TypeError, "query must be float16"),
        ({"query": doubles(2, 4, 6, 4)}, ValueError, "share a head dim"),
        ({"key": doubles(2, 4, 6, 8).to("meta")}, ValueError, "is on meta"),
        ({"dropout_p": 2.0}, ValueError, "dropout_p must be"),
        ({"query": doubles(8)}, ValueError, r"query must be \(..., seq, dim\)"),
        ({"key": doubles(2, 2, 6, 8), "value": doubles(2, 2, 6, 8)}, ValueError, "need enable_gqa=True"),
        ({"key": doubles(2, 3, 6, 8), "enable_gqa": True}, ValueError, "must divide"),
        ({"key": doubles(3, 4, 6, 8)}, ValueError, "batch axes"),
        ({"key": doubles(2, 4, 9, 8), "value": doubles(2, 4, 8, 8), "is_causal": True}, ValueError, "equally long"),
        ({"attn_mask": torch.ones(2, 6, 6, dtype=torch.bool)}, ValueError, r"must broadcast to \(2, 4, 6, 6\)"),
        ({"attn_mask": torch.ones(6, 6, dtype=torch.int64)}, TypeError, "boolean or floating"),
        ({"attn_mask": causal_lower_right(6, 6), "is_causal": True}, ValueError, "is_causal must be False"),
        ({"attn_mask": causal_lower_right(2, 6)}, ValueError, "6 queries and 6 keys"),
    ],
)
def test_malformed_calls_raise_torchs_error_and_attnhubs_in_one(change, error, message):
    with pytest.raises(error, match=message) as caught:
        scaled_dot_product_attention(**dict(zip(("query", "key", "value"), heads_first(), strict=True)) | change)
    assert isinstance(caught.value, RuntimeError)


def test_a_malformed_call_under_the_patch_gets_torchs_error():
    with patch_sdpa(), pytest.raises(RuntimeError, match="to have the same dtype"):
        torch_sdpa(torch.randn(2, 4, 6, 8), *heads_first()[1:])


@pytest.mark.parametrize(
    "keywords", [{"dropout_p": False}, {"dropout_p": torch.tensor(0.0)}, {"scale": True}, {"scale": torch.tensor(0.5)}]
)
def test_numbers_may_come_in_every_form_that_torch_takes(keywords):
    matches_torch(*heads_first(), **keywords)


LAYOUTS = {
    "contiguous": lambda: torch.randn(2, 4, 6, 8),
    "sequence-major": lambda: torch.randn(2, 6, 4, 8).transpose(1, 2),
    "sequence-first": lambda: torch.randn(6, 2, 4, 8).permute(1, 2, 0, 3),
    "part of a projection": lambda: torch.randn(2, 6, 3, 4, 8)[:, :, 0].transpose(1, 2),
    "part of a cache": lambda: torch.randn(2, 4, 9, 8)[:, :, :6],
    "dim-major": lambda: torch.randn(2, 4, 8, 6).mT,
    "expanded": lambda: torch.randn(2, 1, 6, 8).expand(-1, 4, -1, -1),
    "3-D": lambda: torch.randn(6, 4, 8).transpose(0, 1),
    "5-D": lambda: torch.randn(3, 2, 6, 4, 8).transpose(2, 3),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_output_has_torchs_strides(layout):
    q = LAYOUTS[layout]()
    for arguments, keywords in [
        ((q, q), {}),
        ((q[..., :3, :], q[..., :3, :]), {"is_causal": True}),
        ((q[..., :2, :, :], q[..., :2, :, :]), {"enable_gqa": True}),
        ((q[:1], q[:1]), {}),
        ((q, q[..., :4]), {}),
        ((q, q, torch.rand(6, 6) > 0.2), {}),
        ((q, q, torch.randn(4, 6, 6)), {}),
        ((q, q, torch.randn(6, 6, requires_grad=True)), {}),
        ((q, q, None, 1.0), {}),
    ]:
        out, expected = (call(q, *arguments, **keywords) for call in (scaled_dot_product_attention, torch_sdpa))
        assert_close(out, expected, check_stride=True)


@pytest.mark.parametrize("layout", ["contiguous", "sequence-major", "sequence-first"])
def test_a_compiled_call_keeps_the_strides_and_the_gradient(layout, device):
    q = LAYOUTS[layout]().to(device).requires_grad_()
    out = torch.compile(lambda x: scaled_dot_product_attention(x, x, x), fullgraph=True, backend="aot_eager")(q)
    assert out.stride() == q.stride()
    assert_close(*(torch.autograd.grad(x.square().sum(), q) for x in (out, torch_sdpa(q, q, q))), atol=1e-4, rtol=0)


def gradient_penalty(call, q):
    (gradient,) = torch.autograd.grad(call(q, q, q).sum(), q, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), q)


@pytest.mark.parametrize("call", [torch_sdpa, scaled_dot_product_attention])
def test_the_math_kernel_is_left_to_torch_for_its_second_derivative(call):
    q = doubles(1, 2, 6, 8)
    with sdpa_kernel(SDPBackend.MATH):
        expected = gradient_penalty(torch_sdpa, q)
    with patch_sdpa(), attnhub.record() as decisions:
        with sdpa_kernel(SDPBackend.MATH):
            assert_close(gradient_penalty(call, q), expected)
        assert not decisions
        call(q, q, q)
    assert len(decisions) == 1


def test_the_global_switches_pin_a_kernel_only_when_they_leave_math():
    q, switches = doubles(1, 2, 6, 8), torch.backends.cuda
    try:
        with patch_sdpa(), attnhub.record() as decisions:
            switches.enable_mem_efficient_sdp(False)
            torch_sdpa(q, q, q)
            switches.enable_flash_sdp(False)
            gradient_penalty(torch_sdpa, q)
        assert len(decisions) == 1
    finally:
        switches.enable_mem_efficient_sdp(True)
        switches.enable_flash_sdp(True)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_fused_kernel_is_pinned_for_torchs_function_and_not_for_attnhubs(compiled):
    def model(q):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return torch_sdpa(q, q, q), scaled_dot_product_attention(q, q, q)

    with patch_sdpa(), attnhub.record() as decisions:
        assert_close(*torch.compile(model, fullgraph=True, backend="eager", disable=not compiled)(doubles(1, 2, 6, 8)))
    assert len(decisions) == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda q, flag: scaled_dot_product_attention(q, q, q, is_causal=flag, enable_gqa=flag),
        lambda q, flag: torch_sdpa(q, q, q, is_causal=flag),
        lambda q, flag: attnhub.attention(q, q, q, causal=flag, deterministic=flag, layout="bhsd"),
        lambda q, flag: attnhub.flash_attn.flash_attn_func(*[q.transpose(1, 2)] * 3, causal=flag).transpose(1, 2),
    ],
    ids=["drop-in", "patch", "attention", "flash_attn"],
)
def test_a_flag_may_compare_a_dynamic_length(call):
    torch.compiler.reset()
    compiled = torch.compile(lambda q: call(q, q.shape[2] > 5), fullgraph=True, dynamic=True, backend="aot_eager")
    for length in 7, 3, 9:
        q = torch.randn(1, 2, length, 8)
        with patch_sdpa(), attnhub.record() as decisions:
            out = compiled(q)
        assert_close(out, torch_sdpa(q, q, q, is_causal=length > 5))
        assert len(decisions) == 1


def test_one_graph_serves_many_lengths():
    graphs = []

    def count(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, dynamic=True, backend=count)
    for length in 9, 12, 17:
        q, k, mask = doubles(2, 6, length, 8), doubles(2, 3, length + 5, 8), torch.rand(length, length + 5) > 0.2
        expected = torch_sdpa(q, k, k, mask.tril(), enable_gqa=True)
        assert_close(compiled(q, k, k, mask, is_causal=True, enable_gqa=True), expected)
    assert len(graphs) == 1


def test_the_patch_catches_every_name_in_its_block_and_thread_only():
    tensors = heads_first(4, 6)
    elsewhere = []

    def other_thread():
        with attnhub.record() as decisions:
            torch_sdpa(*tensors)
        elsewhere.append(len(decisions))

    with attnhub.record() as decisions:
        with pytest.raises(KeyError), patch_sdpa():
            with patch_sdpa():
                early = torch_sdpa(*tensors, is_causal=True)
            late = nn.functional.scaled_dot_product_attention(*tensors, attn_mask=causal_lower_right(4, 6))
            thread = threading.Thread(target=other_thread)
            thread.start()
            thread.join(60)
            raise KeyError
        assert_close(early, torch_sdpa(*tensors, is_causal=True))
        assert_close(late, torch_sdpa(*tensors, causal_lower_right(4, 6)))
    assert len(decisions) == 2 and elsewhere == [0]


@pytest.mark.parametrize("training", [True, False])
def test_an_unmodified_transformer(training, device):
    """In inference these modules have a fused path that never calls SDPA, and it must be left."""
    model = nn.Transformer(16, 2, 1, 1, 32, dropout=0.0, batch_first=True).to(device, torch.float64).train(training)
    source, target = (doubles(2, length, 16).to(device) for length in (7, 5))
    padding = torch.arange(7, device=device) >= torch.tensor([[7], [4]], device=device)
    causal = model.generate_square_subsequent_mask(5, device, torch.float64)

    def run():
        with torch.set_grad_enabled(training):
            out = model(source, target, tgt_mask=causal, src_key_padding_mask=padding, memory_key_padding_mask=padding)
        return out, torch.autograd.grad(out[..., 0].sum(), list(model.parameters())) if training else ()

    with patch_sdpa(), attnhub.use_backend("sdpa"), attnhub.record() as decisions:
        got = run()
    assert len(decisions) == 3
    assert_close(got, run())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors", "ignore:enable_nested_tensor is True")
@pytest.mark.parametrize("rows", [["00000", "00011"], ["00111", "00011"], ["00000", "11111"], ["01000", "10011"]])
@pytest.mark.parametrize(
    "case", ["plain", "norm", "float mask", "unchecked", "not nested", "norm first", "gradients", "frozen", "training"]
)
def test_an_encoders_padded_rows_are_what_they_are_without_the_patch(case, rows, device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True, norm_first=case == "norm first")
    norm = nn.LayerNorm(16) if case == "norm" else None
    model = nn.TransformerEncoder(layer, 2, norm, case != "not nested", mask_check=case != "unchecked")
    model.to(device, torch.float64).train(case == "training").requires_grad_(case != "frozen")
    if norm is not None:
        nn.init.normal_(norm.bias)
    source = torch.randn(2, 5, 16, dtype=torch.float64, device=device)
    padding = torch.tensor([[bit == "1" for bit in row] for row in rows], device=device)
    if case == "float mask":
        padding = torch.where(padding, -torch.inf, 0.0).double()
    with torch.set_grad_enabled(case in ("gradients", "frozen")):
        expected = model(source, src_key_padding_mask=padding)
        with patch_sdpa(), attnhub.record() as decisions:
            out = model(source, src_key_padding_mask=padding)
    defined = ~expected.isnan()  # PyTorch's fused layer gives NaN to a sequence that is all padding
    assert_close(out[defined], expected[defined])
    assert len(decisions) == 2


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_an_encoder_can_still_be_scripted_and_compiled():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True), 1)
    inputs = torch.randn(2, 5, 16), None, torch.arange(5) >= torch.tensor([[5], [3]])
    with patch_sdpa():
        expected = model(*inputs)
        assert_close(torch.compile(model, fullgraph=True, backend="eager")(*inputs), expected)
    assert_close(torch.jit.script(model)(*inputs), expected)


def test_a_transposed_padding_mask_is_refused_in_compiled_code_too():
    layer, x = nn.MultiheadAttention(16, 2, batch_first=True), torch.randn(2, 5, 16)
    compiled = torch.compile(lambda *inputs, **keywords: layer(*inputs, **keywords), backend="eager")
    with patch_sdpa(), pytest.raises(AssertionError, match=r"key_padd"):
        compiled(x, x, x, key_padding_mask=torch.zeros(5, 2), need_weights=False)


def test_a_patch_that_is_never_entered_warns():
    with pytest.warns(RuntimeWarning, match="never entered") as caught:
        patch_sdpa()
    assert caught[0].filename == __file__
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with patch_sdpa():
            pass
    assert not caught


def test_the_patch_may_be_entered_in_compiled_code():
    def model(q):
        with patch_sdpa():
            return torch_sdpa(q, q, q)

    q = torch.randn(1, 2, 6, 8)
    with attnhub.record() as decisions:
        assert_close(torch.compile(model, fullgraph=True, backend="eager")(q), torch_sdpa(q, q, q))
    assert len(decisions) == 1


def test_a_block_outlasts_a_graph_break():
    def model(q):
        with patch_sdpa():
            q = torch_sdpa(q, q, q)
            torch._dynamo.graph_break()
            return torch_sdpa(q, q, q)

    q = torch.randn(1, 2, 6, 8)
    with attnhub.record() as decisions:
        out = torch.compile(model, backend="eager")(q)
        assert_close(out, torch_sdpa(*[torch_sdpa(q, q, q)] * 3))
    assert len(decisions) == 2


@pytest.mark.parametrize("compiled", [False, True])
def test_the_patch_decorates_a_function(compiled):
    @patch_sdpa()
    def model(q):
        return torch_sdpa(q, q, q)

    q = torch.randn(1, 2, 6, 8)
    with attnhub.record() as decisions:
        for _ in range(2):
            assert_close(
                torch.compile(model, fullgraph=True, backend="eager", disable=not compiled)(q), torch_sdpa(q, q, q)
            )
    assert len(decisions) == 2 and model.__name__ == "model"


def test_a_decorated_generator_is_patched_only_while_it_runs():
    @patch_sdpa()
    def steps(q):
        for _ in range(2):
            yield torch_sdpa(q, q, q)

    q = torch.randn(1, 2, 6, 8)
    with attnhub.record() as decisions:
        for out in steps(q):
            assert_close(out, torch_sdpa(q, q, q))
    assert len(decisions) == 2


def test_the_patch_refuses_to_decorate_a_coroutine():
    async def serve():
        pass

    with pytest.raises(TypeError, match="async function"):
        patch_sdpa()(serve)


@pytest.mark.parametrize("differentiate", [torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad])
def test_a_checkpoint_recomputes_under_the_patch(differentiate, device):
    q = torch.randn(1, 2, 16, 16, device=device, requires_grad=True)

    def gradient(run):
        torch.manual_seed(0)
        with patch_sdpa(), attnhub.record() as decisions:
            q.grad, loss = None, run(lambda x: torch_sdpa(x, x, x, dropout_p=0.5), q).square().sum()
            found = differentiate(loss, inputs=[q])
        return q.grad if found is None else found[0], len(decisions)

    plain, _ = gradient(lambda function, x: function(x))
    assert_close(gradient(lambda function, x: checkpoint(function, x, use_reentrant=False)), (plain, 2))


def test_a_recomputation_after_the_block_never_draws_another_mask():
    tensors = heads_first()
    with patch_sdpa():
        out = checkpoint(torch_sdpa, *tensors, None, 0.5, use_reentrant=False)
        with pytest.raises(attnhub.UnsupportedError, match="use_reentrant=False"):
            checkpoint(torch_sdpa, *tensors, None, 0.5, use_reentrant=True)
        checkpoint(torch_sdpa, *tensors, use_reentrant=True).sum().backward()
        for inference in torch.no_grad, torch.inference_mode:
            with inference():
                torch_sdpa(*tensors, None, 0.5)
    with pytest.raises(CheckpointError):
        out.sum().backward()


@pytest.mark.parametrize("module", ["function", "multihead"])
def test_a_compiled_model_follows_the_patch(module):
    x, layer = torch.randn(2, 6, 16), nn.MultiheadAttention(16, 2, batch_first=True)

    def model(x):
        return torch_sdpa(x, x, x, is_causal=True) if module == "function" else layer(x, x, x, need_weights=False)[0]

    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with attnhub.record() as decisions:
        with patch_sdpa():
            patched = compiled(x)
        assert len(decisions) == 1
        assert_close(patched, compiled(x))
    assert len(decisions) == 1


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors_are_left_to_torch():
    parts = [torch.randn(2, length, 8) for length in (3, 5)]
    x = torch.nested.nested_tensor(parts)
    with pytest.raises(TypeError, match="nested"):
        scaled_dot_product_attention(x, x, x)
    with patch_sdpa():
        out = torch_sdpa(x, x, x)
    assert_close(out.unbind(), [torch_sdpa(part, part, part) for part in parts])


def test_padding_is_declared_finite_as_torch_needs_it_to_be():
    assert matches_torch(*heads_first(), torch.arange(6)[None] < 4).finite_padding
