"""`patch_sdpa`: PyTorch's `scaled_dot_product_attention` goes to attnhub in one block of one thread."""

import inspect
from collections.abc import Callable
from typing import Any, Self, TypeVar

from torch.compiler import is_dynamo_compiling

from attnhub.call.reminder import Reminder
from attnhub.call.torch_internals import decorated, never_compile
from attnhub.integrations.encoder import leave_fast_paths_when_patched
from attnhub.integrations.redirection import enter_block, leave_block

_Function = TypeVar("_Function", bound=Callable[..., Any])


class patch_sdpa:
    """Send this thread's calls of PyTorch's `scaled_dot_product_attention` to attnhub: `with patch_sdpa(): ...`.

    It catches the function under whatever name it was imported, and inside `nn.MultiheadAttention`. With activation
    checkpointing, call `backward()` in the block too. `@patch_sdpa()` makes a function's body such a block.
    """

    def __init__(self) -> None:
        self._reminder = None if is_dynamo_compiling() else Reminder("attnhub.patch_sdpa()")

    def __enter__(self) -> Self:
        if self._reminder is not None:
            self._reminder.cancel()
        enter_block()
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        leave_block()

    def __call__(self, function: _Function) -> _Function:
        if self._reminder is not None:
            self._reminder.cancel()
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                "patch_sdpa holds for a thread, not for a task, so it cannot decorate an async function. Use "
                "attnhub.install(), or a `with` block around the model's call"
            )
        return decorated(function, patch_sdpa)


leave_fast_paths_when_patched()
# After a graph break in the block these run eagerly, and the kernel has to see it.
never_compile(patch_sdpa.__enter__)
never_compile(patch_sdpa.__exit__)
