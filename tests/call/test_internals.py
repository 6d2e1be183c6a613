"""Each private torch or Python name in attnhub/call/*_internals.py still means what the hub takes it to mean."""

import contextvars
import threading
import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import attnhub
from attnhub.call import autograd_internals
from attnhub.call import torch_internals as _internals
from tests.support.fakes import Wrapped

X = torch.ones(2)
REPLACING = [True]


def during(run, ask):
    """What `ask(x)` says inside a function of one tensor that is given to `run`."""
    answers = []

    def function(x):
        answers.append(ask(x))
        return x.sum()

    run(function)
    return answers[0]


def in_a_backward_pass(ask, **keywords):
    x = torch.ones(2, requires_grad=True)
    y, answers = x * 2, []
    y.register_hook(lambda gradient: answers.append(ask(gradient)))
    torch.autograd.grad(y, x, X[None] if keywords else X, **keywords)
    return answers[0]


def is_plain(x):
    return not _internals.is_intercepted() and _internals.are_ordinary([x])


def test_the_environment_is_read_live(monkeypatch):
    read = _internals.environment_reader("ATTNHUB_TEST_VARIABLE")
    assert read() == ""
    monkeypatch.setenv("ATTNHUB_TEST_VARIABLE", "fä3")
    assert read() == "fä3"
    monkeypatch.delenv("ATTNHUB_TEST_VARIABLE")
    assert read() == ""


def test_ordinary_tensors_are_plain_and_subclasses_are_not():
    assert is_plain(X) and _internals.are_ordinary([torch.nn.Parameter(X), None])
    assert not is_plain(torch._neg_view(X))
    assert not is_plain(Wrapped(X))


def test_a_dispatch_mode_is_noticed():
    with FlopCounterMode(display=False):
        assert not is_plain(X)


def test_the_jit_tracer_is_noticed():
    with warnings.catch_warnings(action="ignore"):
        assert not during(lambda function: torch.jit.trace(function, X), is_plain)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad])
def test_a_transform_is_noticed(transform):
    assert not _internals.is_transformed()
    assert during(lambda function: transform(function)(X), lambda _: _internals.is_transformed())
    assert not during(lambda function: transform(function)(X), is_plain)


def test_a_batched_gradient_is_noticed():
    assert in_a_backward_pass(_internals.is_batched_gradient, is_grads_batched=True)
    assert not in_a_backward_pass(_internals.is_batched_gradient)


def test_a_forward_tangent_is_noticed():
    assert not _internals.has_forward_tangent([X])
    with forward_ad.dual_level():
        assert not _internals.has_forward_tangent([X, None])
        assert _internals.has_forward_tangent([X, forward_ad.make_dual(X, X)])


def test_what_may_need_a_derivative_is_noticed():
    assert not (
        autograd_internals.may_hide_derivatives([X]) or autograd_internals.may_carry_derivatives([X, None, 1.0])
    )
    assert autograd_internals.may_carry_derivatives([X, torch.nn.Parameter(X)])
    for ask in autograd_internals.may_hide_derivatives, autograd_internals.may_carry_derivatives:
        assert during(lambda function: torch.vmap(function)(X), lambda x, ask=ask: ask([x]))
        with forward_ad.dual_level():
            assert ask([forward_ad.make_dual(X, X)])


@pytest.mark.parametrize("outer", [torch.func.grad, torch.func.jacfwd])
@pytest.mark.parametrize("inner", [torch.func.grad, torch.func.jacfwd])
def test_an_autograd_kernel_serves_each_level_of_nested_transforms(outer, inner):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, run, x):
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return run()

        @staticmethod
        def backward(ctx, gradient):
            return None, gradient * op(*ctx.saved_tensors)

        @staticmethod
        def jvp(ctx, _, tangent):
            with autograd_internals.outer_tangents_enabled():
                return tangent * op(forward_ad.unpack_dual(*ctx.saved_tensors).primal)

    def kernel(keys, x):
        return autograd_internals.apply_at_this_level(Exp, autograd_internals.below_autograd(op, keys, [x]), x)

    library = torch.library.Library("attnhub_test", "FRAGMENT")
    try:
        library.define("exp(Tensor x) -> Tensor")
        library.impl("exp", torch.exp, "CompositeExplicitAutograd")
        library.impl("exp", kernel, "Autograd", with_keyset=True)
        op = torch.ops.attnhub_test.exp.default
        torch.testing.assert_close(outer(inner(op))(X[0]), X[0].exp())
    finally:
        _internals.destroy_library(library)


def test_the_formulas_of_a_running_flop_counter_are_found():
    assert _internals.active_flop_formulas() == []
    with FlopCounterMode(display=False) as counter:
        (formulas,) = _internals.active_flop_formulas()
        formulas[torch.ops.aten.sin] = lambda x, out_val: 7
        X.sin()
    assert counter.get_total_flops() == 7


def test_a_jagged_tensor_tells_its_ragged_axis_and_its_lengths():
    x = torch.nested.nested_tensor_from_jagged(torch.ones(5, 2, 4), torch.tensor([0, 2, 5])).transpose(1, 2)
    assert (_internals.ragged_axis(x), _internals.cached_length_bounds(x)) == (2, (None, None))
    assert (_internals.longest_length(x), _internals.cached_length_bounds(x)) == (3, (None, 3))


def test_a_tensor_is_found_inside_the_wrappers_of_transforms():
    inner = torch.func.grad(lambda x: (found.append(_internals.unwrapped(x)), x.sum())[1])
    found = []
    torch.vmap(inner)(X)
    assert found[0] is X


def test_a_gradient_that_a_backward_pass_skips_is_noticed():
    x, y, wanted = torch.nn.Parameter(X) * 1, torch.nn.Parameter(X) * 1, []
    product = x * y
    product.register_hook(lambda _: wanted.extend(map(autograd_internals.is_gradient_wanted, (x, y, X))))
    torch.autograd.grad(product.sum(), x)
    assert wanted == [True, False, False]


def test_a_backward_pass_is_noticed():
    assert not _internals.in_backward_pass()
    assert in_a_backward_pass(lambda _: _internals.in_backward_pass())


@pytest.mark.parametrize("reentrant", [False, True])
def test_only_a_non_reentrant_recomputation_runs_under_hooks(reentrant):
    answers = []

    def function(x):
        answers.append(_internals.has_saved_tensor_hooks())
        return x.sin()

    checkpoint(function, torch.ones(1, requires_grad=True), use_reentrant=reentrant).backward()
    assert answers == [not reentrant] * 2


def test_the_clock_counts_nodes():
    before = _internals.autograd_clock()
    torch.ones(1, requires_grad=True).sin().cos()
    assert _internals.autograd_clock() == before + 2


def test_in_a_backward_pass_the_clock_stands_just_after_the_running_node():
    early, seen = torch.ones(1, requires_grad=True).sin(), []
    after_early = _internals.autograd_clock()
    early.grad_fn.register_prehook(lambda _: seen.append(_internals.autograd_clock()))
    early.cos().cos().backward()
    assert seen == [after_early]


def test_the_activation_memory_budget_is_read_live():
    assert _internals.activation_memory_budget() == 1
    with torch._functorch.config.patch(activation_memory_budget=0.5):
        assert _internals.activation_memory_budget() == 0.5


@pytest.mark.parametrize(("text", "expected"), [(None, False), ("0", False), (" Off ", False), ("1", True)])
def test_a_switch_is_read_live(text, expected, monkeypatch):
    is_on = _internals.switch_reader("ATTNHUB_TEST_VARIABLE")
    if text is not None:
        monkeypatch.setenv("ATTNHUB_TEST_VARIABLE", text)
    assert is_on() is expected


def test_views_are_told_from_their_bases():
    assert _internals.is_view(X[:1]) and not _internals.is_view(X) and not _internals.is_view(X[:1].detach())


def test_the_ambient_modes_are_read_live():
    assert _internals.ambient_modes(X) == (True, False, None)
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        assert _internals.ambient_modes(X) == (False, False, torch.float16)
        assert _internals.ambient_modes(X.to("meta"))[2] is None
    torch.use_deterministic_algorithms(True)
    try:
        assert _internals.ambient_modes(X)[1]
    finally:
        torch.use_deterministic_algorithms(False)


def test_forward_mode_is_noticed():
    with forward_ad.dual_level():
        assert not is_plain(X)


def test_the_profiler_is_noticed():
    assert not _internals.is_profiling()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert _internals.is_profiling()


def test_a_direct_apply_records_a_gradient():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(_internals.direct_apply(Double)(x), x) == (2,)


def test_a_custom_op_gives_up_its_function():
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    op = torch.library.custom_op("attnhub_tests::double", double, mutates_args=())
    assert _internals.inner_function(op) is _internals.inner_function(double) is double


@pytest.mark.gpu
def test_the_current_gpu_is_read_and_can_be_kept_waiting():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    _internals.idle_gpu(4_000_000)
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) > 1
    assert _internals.current_cuda_device() == torch.cuda.current_device()


def test_a_choice_of_sdpa_kernels_is_noticed():
    def state():
        return _internals.is_sdpa_pinned(), _internals.has_only_math_sdpa()

    assert _internals.TORCH_SDPA is torch.nn.functional.scaled_dot_product_attention
    assert state() == (False, False)
    with sdpa_kernel(SDPBackend.MATH):
        assert state() == (True, True)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
        assert state() == (True, False)


def test_compiled_code_is_guarded_on_a_context_reader():
    variable = contextvars.ContextVar("step")
    reader = _internals.context_reader(variable)
    function = torch.compile(lambda x: x + len(reader.value), backend="eager", fullgraph=True)
    assert reader.value is reader
    for text in "a", "abc", "a":
        variable.set(text)
        assert function(X).tolist() == [1 + len(text)] * 2


def test_the_composite_kernel_is_reached_past_an_override_until_its_library_is_destroyed():
    q, library = torch.randn(1, 2, 3, 8), torch.library.Library("aten", "IMPL")
    expected = _internals.TORCH_SDPA(q, q, q, scale=0.5)
    attnhub.uninstall()  # after a test of patch_sdpa, its kernel is there
    library.impl("scaled_dot_product_attention", lambda q, *_, **__: q * 0, "AutogradCPU")
    try:
        assert not _internals.TORCH_SDPA(q, q, q).any()
        assert torch.equal(_internals.composite_sdpa(q, q, q, scale=0.5), expected)
    finally:
        _internals.destroy_library(library)
    assert torch.equal(_internals.TORCH_SDPA(q, q, q, scale=0.5), expected)


def test_all_modes_but_selective_checkpointing_need_aten_ops():
    assert not _internals.needs_aten_ops()
    with FlopCounterMode(display=False):
        assert _internals.needs_aten_ops()
    with create_selective_checkpoint_contexts([])[0]:
        assert _internals.is_intercepted() and not _internals.needs_aten_ops()


def test_a_wrapper_has_its_own_dispatch():
    plain = X, torch.nn.Parameter(X), X.as_subclass(type("Labelled", (torch.Tensor,), {}))
    assert _internals.has_own_dispatch(Wrapped(X)) and not any(map(_internals.has_own_dispatch, plain))


def test_the_forward_of_an_autograd_function_is_noticed():
    x = torch.ones(2, requires_grad=True)
    assert during(
        lambda function: checkpoint(function, x, use_reentrant=True), lambda _: _internals.in_autograd_function()
    )
    for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
        with mode():
            assert not _internals.in_autograd_function()


def test_a_count_reaches_autograds_threads_and_no_others(device):
    seen, x = [], torch.ones((), device=device, requires_grad=True)
    x.register_hook(lambda _: seen.append(_internals.thread_count("test")))
    thread = threading.Thread(target=lambda: seen.append(_internals.thread_count("test")))
    _internals.set_thread_count("test", 2)
    x.sin().backward()
    thread.start()
    thread.join(60)
    _internals.set_thread_count("test", 0)
    x.sin().backward()
    assert seen == [2, 0, 0]


def test_compiled_code_is_guarded_on_a_result_reader():
    answers = [0]
    reader = _internals.result_reader(lambda: answers[-1])
    function = torch.compile(lambda x: x + reader.value, backend="eager", fullgraph=True)
    for answer in False, True, False:
        answers.append(answer)
        assert function(X).tolist() == [1 + answer] * 2


def test_a_decorated_generator_leaves_its_context_between_steps():
    def steps():
        yield torch.is_grad_enabled()

    assert [(inside, torch.is_grad_enabled()) for inside in _internals.decorated(steps, torch.no_grad)()] == [
        (False, True)
    ]


def test_a_function_that_is_never_compiled_keeps_its_callees_eager():
    def inner(x):
        return x + torch.compiler.is_dynamo_compiling()

    def outer(x):
        return inner(x)

    _internals.never_compile(outer)
    assert torch.compile(outer, backend="eager")(X).tolist() == [1, 1]
    assert torch.compile(lambda x: outer(x), backend="eager", fullgraph=True)(X).tolist() == [2, 2]


def test_a_function_is_replaced_in_code_compiled_from_then_on():
    function = torch.compile(lambda x: torch.signbit(x), backend="eager", fullgraph=True)
    assert not function(X).any()
    _internals.replace_when_compiling(torch.signbit, _is_positive, lambda x: REPLACING[0])
    try:
        assert not function(X).any()
        _internals.forget_compiled_code()
        assert function(X).all()
    finally:
        REPLACING[0] = False
    assert not function(X).any()


def _is_positive(x):
    return x > 0


def test_multi_head_attention_is_traced_down_to_sdpa():
    layer, x, targets = torch.nn.MultiheadAttention(8, 2), torch.randn(5, 2, 8), []
    padding, copy = torch.zeros(2, 5), _internals.traceable_multi_head_attention()

    def attend(x):
        weights = layer.in_proj_weight, layer.in_proj_bias, None, None, False, 0.0, *layer.out_proj.parameters()
        return copy(x, x, x, 8, 2, *weights, key_padding_mask=padding, need_weights=False)[0]

    def backend(graph, _):
        targets.extend(node.target for node in graph.graph.nodes)
        return graph

    torch.testing.assert_close(torch.compile(attend, backend=backend, fullgraph=True)(x), layer(x, x, x)[0])
    assert _internals.TORCH_SDPA in targets
