"""The private torch and Python names that the hub relies on. tests/call/test_internals.py fails when one moves.

autograd_internals.py has those of the ops' derivatives. The SDPA adapters also call private aten operators, which the
conformance suite covers.
"""

import functools
import operator
import os
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from types import FunctionType
from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

_ORDINARY_TYPES = frozenset({Tensor, torch.nn.Parameter})
is_profiling = torch.autograd._profiler_enabled
is_view = Tensor._is_view
# torch.cuda.current_device() without its check that CUDA has started, which a CUDA tensor proves.
current_cuda_device: Any = getattr(_C, "_cuda_getDevice", None)
TORCH_SDPA = torch._C._nn.scaled_dot_product_attention  # the public name may have been reassigned


def environment_reader(name: str) -> Callable[[], str]:
    """Returns a function that reads a variable in a way that torch.compile guards. `os.getenv` goes stale there."""
    data, key = os.environ._data, os.environ.encodekey(name)  # type: ignore[attr-defined]

    def read() -> str:
        value = data.get(key, "")
        return value if isinstance(value, str) else value.decode("utf-8", "replace")

    return read


def switch_reader(name: str) -> Callable[[], bool]:
    """Returns a function that says whether a variable is set to anything but a word for off."""
    data, key = os.environ._data, os.environ.encodekey(name)  # type: ignore[attr-defined]
    return lambda: key in data and os.environ.get(name, "").strip().lower() not in ("", "0", "false", "no", "off")


def context_reader(variable: ContextVar[Any]) -> Any:
    """Returns an object whose `.value` is the variable's, or the object itself while the variable is unset.

    torch.compile cannot trace `variable.get()`. But it evaluates a property whose getter is written in C, and guards on
    the result.
    """
    return type("ContextReader", (), {"value": property(variable.get)})()


def is_intercepted() -> bool:
    """Whether a tracer, a transform, a dispatch mode or forward-mode differentiation needs to see the torch ops."""
    return (
        is_compiling()
        or forward_ad._current_level >= 0
        or _C._len_torch_dispatch_stack() > 0
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
    )


def are_ordinary(tensors: Iterable[Any]) -> bool:
    """Whether a kernel can read these tensors' values from their memory.

    A subclass or a lazily negated view, such as `z.conj().imag`, needs the dispatcher for that.
    """
    for x in tensors:
        if isinstance(x, Tensor) and (type(x) not in _ORDINARY_TYPES or x.is_neg() or x.is_meta):
            return False
    return True


def idle_gpu(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which only torch.func needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def inner_function(function: Any) -> Callable[..., Any]:
    """The function inside a `torch.library.custom_op`, which is slow to call. Any other is returned as it is."""
    return getattr(function, "_init_fn", function)


def ambient_modes(x: Tensor) -> tuple[bool, bool, torch.dtype | None]:
    """Grad mode, torch's deterministic setting, and autocast on x's device."""
    may_autocast = _C._is_any_autocast_enabled() or not (x.is_cpu or x.is_cuda)  # that function overlooks MPS
    return _C.is_grad_enabled(), _C._get_deterministic_algorithms(), autocast_dtype(x) if may_autocast else None


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """What autocast casts to on x's device, or None if it is off there."""
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    is_on = (kind in ("cuda", "cpu") or torch.amp.is_autocast_available(kind)) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def is_transformed() -> bool:
    """Whether a torch.func transform is running."""
    return torch._C._are_functorch_transforms_active()


def is_batched_gradient(x: Tensor | None) -> bool:
    """Whether `x` comes from `is_grads_batched=True`, whose vmap is not torch.func's."""
    return x is not None and torch._C._functorch.is_legacy_batchedtensor(x)


def has_forward_tangent(tensors: Iterable[Tensor | None]) -> bool:
    if forward_ad._current_level < 0:
        return False
    # A nested transform hides the tangents of an outer one, so there every tensor is taken to have one.
    return is_transformed() or any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def active_flop_formulas() -> list[dict[Any, Callable[..., int]]]:
    """The formulas, by op, of each FlopCounterMode that is running."""
    modes = map(_C._get_dispatch_stack_at, range(_C._len_torch_dispatch_stack()))
    return [mode.counter.flop_registry for mode in modes if type(mode).__module__ == "torch.utils.flop_counter"]


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def has_saved_tensor_hooks() -> bool:
    """True, among other times, whenever a non-reentrant checkpoint is recomputing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def autograd_clock() -> int:
    """A count of autograd nodes: those made so far or, in a backward pass, those up to the one that is running."""
    node = torch._C._current_autograd_node()
    return torch._C._autograd._get_sequence_nr() if node is None else node._sequence_nr() + 1


def activation_memory_budget() -> float:
    from torch._functorch import config

    return config.activation_memory_budget


def has_only_math_sdpa() -> bool:
    """Whether PyTorch's flash and memory-efficient kernels are off, and its math kernel is what the caller wants.

    torch.compile cannot trace the public getters in `torch.backends.cuda`.
    """
    if torch._C._get_flash_sdp_enabled() or torch._C._get_mem_efficient_sdp_enabled():
        return False
    # The older way, two calls of `enable_*_sdp(False)`, predates cuDNN's kernel and leaves it on.
    wants_cudnn = torch._C._get_cudnn_sdp_enabled() and is_sdpa_pinned()
    return torch._C._get_math_sdp_enabled() and not wants_cudnn


def is_sdpa_pinned() -> bool:
    """Whether this is inside `sdpa_kernel`: nothing else turns off the slot for other devices' kernels."""
    return not torch._C._get_overrideable_sdp_enabled()


# PyTorch's own SDPA, even while `install()` has put attnhub's kernel in its place. It skips autocast.
composite_sdpa = functools.partial(
    torch.ops.aten.scaled_dot_product_attention.default._op_dk, _C.DispatchKey.CompositeImplicitAutograd
)


def destroy_library(library: torch.library.Library) -> None:
    library._destroy()


def needs_aten_ops() -> bool:
    """Whether a dispatch mode is at work, which may know only aten's ops. Those of selective checkpointing take any."""
    if torch.compiler.is_dynamo_compiling() or not (depth := _C._len_torch_dispatch_stack()):
        return False
    return any(type(_C._get_dispatch_stack_at(at)).__module__ != "torch.utils.checkpoint" for at in range(depth))


def has_own_dispatch(x: Tensor) -> bool:
    """True of fake tensors, DTensors and other wrappers, and false of subclasses that hold their values as usual."""
    return type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__


def unwrapped(x: Tensor) -> Tensor:
    """The tensor inside the wrappers of torch.func, which hide its type."""
    while _C._functorch.is_functorch_wrapped_tensor(x):
        x = _C._functorch.get_unwrapped(x)
    return x


def ragged_axis(jagged: Any) -> int:
    return jagged._ragged_idx


def cached_length_bounds(jagged: Any) -> tuple[int | None, int | None]:
    """The shortest and the longest sequence of a jagged tensor, where it knows them."""
    return jagged._maybe_min_seqlen, jagged._maybe_max_seqlen


def longest_length(jagged: Any) -> int:
    """An upper bound. As in PyTorch's SDPA, a tensor that does not know it waits for the GPU once, unless compiled."""
    if is_compiling() and jagged._maybe_max_seqlen is None:
        return jagged.values().shape[ragged_axis(jagged) - 1]
    return jagged._get_max_seqlen()


def in_autograd_function() -> bool:
    """Only inference mode and the forward of an autograd.Function switch forward-mode gradients off."""
    if is_compiling() or torch.is_grad_enabled():
        return False
    return not (torch.is_inference_mode_enabled() or _C._is_fwd_grad_enabled())


def thread_count(key: str) -> int:
    """A count in torch's thread-local state, which autograd's threads take over from the caller of `backward()`."""
    return _C._get_obj_in_tls(key) if _C._is_key_in_tls(key) else 0


def set_thread_count(key: str, count: int) -> None:
    # A thread that ends with an object there needs the GIL to free it. Older releases cannot remove one.
    if count == 0 and hasattr(_C, "_remove_obj_from_tls"):
        _C._remove_obj_from_tls(key)
    else:
        _C._stash_obj_in_tls(key, count)


def result_reader(function: Callable[[], Any]) -> Any:
    """Returns an object whose `.value` is `function()`. As with `context_reader`, torch.compile guards on it."""
    return type("ResultReader", (), {"__call__": staticmethod(function), "value": property(operator.call)})()


def decorated(function: Callable[..., Any], make_context: Callable[[], Any]) -> Any:
    """`function` inside a new context for each call or, if it is a generator, for each step."""
    from torch.utils._contextlib import context_decorator

    return context_decorator(lambda: make_context(), function)  # it refuses a class that has `__enter__`


def never_compile(function: Callable[..., Any]) -> None:
    """Keep torch.compile from starting a trace at this function or below it. It may still trace through it.

    Unlike `torch.compiler.disable`, this costs a call nothing.
    """
    frames = _C._dynamo.eval_frame
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))


def replace_when_compiling(
    function: Callable[..., Any], replacement: Callable[..., Any], applies: Callable[..., bool]
) -> None:
    """Make torch.compile trace `replacement` for those calls of a torch function of which `applies` holds.

    All three take the same arguments. `applies` is traced too, so compiled code is guarded on the globals that it
    reads. Neither may be a closure. Export keeps the function.
    """
    from torch._dynamo.variables import TorchInGraphFunctionVariable, UserFunctionVariable

    handlers = TorchInGraphFunctionVariable._get_handlers()
    earlier = handlers.get(function, lambda *_, **__: None)

    def handle(variable: Any, tracer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        def trace(traced: Any) -> Any:
            return tracer.inline_user_function_return(UserFunctionVariable(traced), list(arguments), dict(keywords))

        if not (tracer.export or torch.compiler.is_exporting()) and trace(applies).as_python_constant():
            return trace(replacement)
        return earlier(variable, tracer, *arguments, **keywords)

    handlers[function] = handle


def forget_compiled_code() -> None:
    """Unlike `torch.compiler.reset`, this spares the CUDA graphs that a pending backward pass needs."""
    torch._dynamo.reset_code_caches()


def traceable_multi_head_attention() -> Callable[..., Any]:
    """A copy of `multi_head_attention_forward` that torch.compile can look into, as it cannot into the original."""
    original = torch.nn.functional.multi_head_attention_forward
    names = original.__globals__ | {"_check_key_padding_mask": _check_padding}
    del names["__name__"]  # or the guards would look for these names in torch's module
    return FunctionType(original.__code__, names, None, original.__defaults__)


def _check_padding(mask: Tensor, keys: int, batch: int) -> None:
    if mask.shape != (batch, keys):
        raise AssertionError(f"key_padding_mask must have shape ({batch}, {keys}), but has {tuple(mask.shape)}")
