"""Watching backends/common/overlap.py at work, in a process without TRITON_INTERPRET."""

import tempfile
import threading
from unittest import mock

import pytest
import triton
import triton.language as tl
from triton.experimental import gluon

from attnhub.api.explain import checked_call
from attnhub.backends.common import overlap
from attnhub.backends.common.launch import Launch
from tests.support.compile_ahead import compiling_for, make_backend
from tests.support.helpers import meta_qkv


def empty_kernel(FAILS: tl.constexpr):
    tl.static_assert(not FAILS)


def build(kernel, fails=False):
    with compiling_for("sm_90"), overlap.tracing_in_turn(kernel):
        Launch(kernel, (fails,), None, {}).build()


def hash_meets_driver():
    together = threading.Barrier(2, timeout=20)
    meet = mock.Mock(side_effect=together.wait)
    with (
        mock.patch.object(triton.runtime.cache, "triton_key", meet),
        mock.patch.object(triton.runtime.driver, "_active", mock.Mock(get_current_target=meet)),
    ):
        overlap.start_triton.__wrapped__()
    return meet.call_count == 2 and not together.broken


def hashes_made_and_reused():
    key = triton.runtime.cache.triton_key
    key.cache_clear()
    with compiling_for("sm_90"):
        overlap.start_triton.__wrapped__()
    made = key.cache_info().misses
    build(triton.jit(empty_kernel))
    return made, key.cache_info().hits > 0


def turn_by_step(language):
    kernel, seen = {"triton": triton, "gluon": gluon}[language].jit(empty_kernel), {}
    parse = kernel.parse

    def trace():
        seen["tracing"] = overlap._tracing.locked()
        return parse()

    hash(kernel)  # which parses too
    kernel.parse = trace
    with tempfile.TemporaryDirectory() as cache, triton.knobs.cache.scope(), triton.knobs.compilation.scope():
        triton.knobs.cache.dir = cache
        triton.knobs.compilation.listener = lambda **_: seen.update(compiled=overlap._tracing.locked())
        build(kernel)
    return seen | {"restored": kernel.ASTSource.__module__.startswith("triton.")}


def order_of_builds():
    problem, tensors, _ = checked_call(*meta_qkv(grad=True), {"causal": True})
    builds = make_backend("triton-hopper", "sm_90").builds(problem, tensors, "backward")
    return [build.args[0].kernel.__name__ for build in builds]


def turn_after_a_hit_and_a_failure():
    kernel = triton.jit(empty_kernel)
    for _ in range(2):
        build(kernel)
    after_a_hit = overlap._tracing.locked()
    with pytest.raises(triton.CompilationError):
        build(kernel, fails=True)
    return [after_a_hit, overlap._tracing.locked()]
