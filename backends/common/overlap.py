"""Overlapping the steps of Triton's builds. tests/backends/test_overlap.py checks the private names used here."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton

_tracing = threading.Lock()


@functools.cache
def start_triton() -> None:
    """Before its first build, Triton compiles its driver and hashes its own library. Neither needs the other."""
    with contextlib.suppress(Exception), ThreadPoolExecutor(1, "attnhub-hash") as thread:  # the build does what is left
        thread.submit(triton.runtime.cache.triton_key)
        triton.runtime.driver.active.get_current_target()


@contextlib.contextmanager
def tracing_in_turn(kernel: Any) -> Iterator[None]:
    """Round a build on one of several threads. The next starts once this one has traced the kernel's source.

    Only tracing holds the GIL for long. Threads that shared it would all start to compile when the last had traced.
    On Python 3.11, parsing on two threads at once can also raise a SystemError.
    """
    with contextlib.ExitStack() as turn:
        turn.enter_context(_tracing)
        start_triton()
        kernel.device_caches[triton.runtime.driver.active.get_current_device()]  # its first use sets ASTSource
        plain: Any = kernel.ASTSource

        class Source(plain):
            def make_ir(self, *arguments: Any, **keywords: Any) -> Any:
                module = super().make_ir(*arguments, **keywords)
                if threading.current_thread() is owner:
                    turn.close()
                return module

        owner, kernel.ASTSource = threading.current_thread(), Source
        turn.callback(setattr, kernel, "ASTSource", plain)
        yield
