"""What goes with building a kernel: a disk cache key that other processes share, and a word when it takes long."""

import contextlib
import functools
import inspect
import logging
import threading
from collections.abc import Iterator
from typing import Any

import triton

from .direct_launch import is_jitted
from .overlap import start_triton

_LONG_SECONDS = 5.0
_logger = logging.getLogger("attnhub")


@contextlib.contextmanager
def building(kernel: Any) -> Iterator[None]:
    """Round anything that may make Triton build the kernel."""
    start_triton()
    settle_cache_key(kernel)
    notice = threading.Timer(_LONG_SECONDS, _announce, [kernel.fn.__module__, kernel.fn.__name__])
    notice.daemon = True
    with contextlib.suppress(RuntimeError):  # no thread can start, which must not fail the build
        notice.start()
    try:
        yield
    finally:
        notice.cancel()


def _announce(module: str, name: str) -> None:
    _logger.warning(
        "attnhub: Triton is building %s.%s, and will keep it in %s. `attnhub warm` builds ahead",
        module.removeprefix("attnhub.backends."), name, triton.knobs.cache.dir,
    )  # fmt: skip


def settle_cache_key(function: Any, seen: set[int] | None = None) -> None:
    """Hashes the functions that this one calls before itself.

    Triton 3.6 puts a callee's constants in the caller's key only if the callee was hashed earlier. The key would then
    depend on which kernels the process has used, and a cache that another process filled would miss.
    """
    seen = set() if seen is None else seen
    if id(function) not in seen:
        seen.add(id(function))
        for callee in _callees(function.fn):
            settle_cache_key(callee, seen)
        hash(function)


@functools.cache
def _callees(function: Any) -> list[Any]:
    names, scope = function.__code__.co_names, function.__globals__
    named = [scope[name] for name in names if name in scope]
    members = [vars(module).get(name) for module in filter(inspect.ismodule, named) for name in names]
    return [each for each in named + members if is_jitted(each)]
