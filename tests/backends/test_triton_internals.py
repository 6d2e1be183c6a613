"""Each private Triton name in backends/common/interpreter.py and backends/hopper/compat.py is still where it was."""

import inspect
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from attnhub.backends.common.launch import INTERPRETED, Launcher  # noqa: E402
from attnhub.backends.hopper import compat  # noqa: E402

interpreted = pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")


def launch(kernel, grid, *arguments):
    Launcher().launch(kernel, grid, arguments, -1, None)


def parameters(function):
    return list(inspect.signature(function).parameters)


@triton.jit
def convert(X, Y, N: tl.constexpr):
    tl.store(Y + tl.arange(0, N), tl.load(X + tl.arange(0, N)).to(Y.dtype.element_ty))


@triton.jit
def square(X, Y):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(Y + at, tl.dot(tl.load(X + at), tl.load(X + at)))


@triton.jit
def count(Bound, Y):
    for at in range(tl.load(Bound)):
        tl.store(Y + at, 1.0)


@triton.jit
def fill_half(Y):
    at = tl.arange(0, 4)
    tl.store(Y + at, 1.0, mask=(at < 2) & (tl.program_id(0) == 0))


@interpreted
@pytest.mark.parametrize(("source", "target"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_the_interpreter_converts_bfloat16_as_a_gpu_does(source, target):
    x, y = torch.linspace(-3, 3, 256).to(source), torch.empty(256, dtype=target)
    launch(convert, (1,), x, y, 256)
    assert torch.equal(y, x.to(target))


@interpreted
def test_the_interpreter_multiplies_bfloat16_matrices():
    x, y = (torch.arange(256).view(16, 16) % 7 - 3).bfloat16(), torch.empty(16, 16)
    launch(square, (1,), x, y)
    assert torch.equal(y, x.float() @ x.float())


@interpreted
def test_the_interpreter_takes_a_loop_bound_from_memory():
    y = torch.zeros(5)
    launch(count, (1,), torch.tensor([3], dtype=torch.int32), y)
    assert y.tolist() == [1, 1, 1, 0, 0]


@interpreted
def test_the_interpreter_takes_a_comparison_of_scalars_in_a_mask():
    y = torch.zeros(4)
    launch(fill_half, (2,), y)
    assert y.tolist() == [1, 1, 0, 0]


def test_the_interpreters_repairs_end_with_the_launch():
    from triton.runtime import interpreter

    from attnhub.backends.common.interpreter import repaired

    def patched():
        names = "cast_impl", "create_fp_to_fp", "create_dot", "create_fma", "create_splat"
        others = interpreter._patch_lang_tensor, interpreter._patch_lang, interpreter.interpreter_builder.options
        return [*others, *(getattr(interpreter.InterpreterBuilder, name) for name in names)]

    before = patched()
    with repaired():
        assert not set(patched()) & set(before)
    assert patched() == before


def test_the_tma_functions_take_their_operands_in_the_order_we_give_them():
    assert parameters(compat.tma_load)[:4] == ["tensor_desc", "coord", "barrier", "result"]
    assert parameters(compat.tma_store)[:3] == ["tensor_desc", "coord", "src"]
    assert parameters(compat.tma_add)[:3] in (["tensor_desc", "coord", "src"], ["desc", "coordinates", "source"])


def test_the_builder_can_make_a_tma_reduction_where_gluon_cannot():
    from triton._C.libtriton import gluon_ir, ir
    from triton.experimental.gluon.language._semantic import GluonSemantic

    if compat.tma_add is not compat._tma_add:
        pytest.skip("this Triton has its own function")
    assert callable(gluon_ir.GluonOpBuilder.create_async_tma_reduce)
    assert ir.DESCRIPTOR_REDUCE_KIND.ADD.name == "ADD"
    assert "require_i64" in parameters(GluonSemantic._convert_to_ir_values)


def test_shared_memory_can_be_reinterpreted():
    from triton.experimental.gluon.language import shared_memory_descriptor as buffer

    reinterpret = getattr(buffer, "reinterpret", None) or buffer._reinterpret
    assert parameters(reinterpret) == ["self", "dtype", "shape", "layout", "_semantic"]


@pytest.mark.parametrize(("width", "shape"), [(128, [1, 1, 64, 128]), (64, [2, 1, 1, 64, 64])])
def test_a_buffer_is_reinterpreted_whole(width, shape):
    buffer = mock.Mock(shape=[128, 32], dtype=tl.float32)
    desc = mock.Mock(block_shape=[1, 1, 64, width], block_type=mock.Mock(nbytes=64 * width * 2))
    compat.view_as_block(buffer, desc, _semantic=object())
    assert buffer.reinterpret.call_args.args[1] == shape


def test_the_names_that_are_released_at_exit_are_where_we_look():
    semantic = compat.gluon_semantic
    assert "GluonOpBuilder" in vars(semantic)
    assert "builder" in semantic.GluonSemantic.__init__.__annotations__


def test_a_descriptors_constructor_does_nothing_but_check():
    """Ours skips it, which is safe only while every other attribute has a default on the class."""
    from triton.experimental.gluon.language import NVMMASharedLayout

    arguments = torch.zeros(64, 64, dtype=torch.float16), [64, 64], [64, 1], [64, 64], NVMMASharedLayout(128, 16)
    assert "__post_init__" in vars(compat.TensorDescriptor)
    ours, theirs = compat.Descriptor(*arguments), vars(compat.TensorDescriptor(*arguments))
    assert all(getattr(ours, name) is value for name, value in theirs.items())
