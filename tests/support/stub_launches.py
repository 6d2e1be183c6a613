"""Triton's real launch path for NVIDIA, down to the call into C, which a mock receives. It needs no GPU."""

import contextlib
import functools
import threading
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.nvidia import driver as nvidia

from attnhub.api.explain import checked_call
from attnhub.backends.common import direct_launch, launch
from attnhub.runtime.first_call import run_side_by_side
from tests.support.compile_ahead import VARIANTS, StubDriver, launch_case, make_backend, problem_of
from tests.support.helpers import meta_qkv

STREAM = 77


@contextlib.contextmanager
def launching():
    """Yields the mock of the C launcher."""
    driver = StubDriver("sm_90")
    driver.launcher_cls, driver.get_current_stream = nvidia.CudaLauncher, lambda device: STREAM
    driver.utils = utils = mock.Mock()
    utils.load_binary.return_value = "module", "function", 0, 0, 1024
    utils.get_device_properties.return_value = {"max_shared_mem": 2**20}
    utils.build_signature_metadata = tuple
    utils.fill_tma_descriptor = utils.fill_tma_descriptor_tiled = lambda *encoded: encoded
    in_c = {"compile_module_from_src": lambda **_: utils, "library_dirs": list, "PyKernelArg": dict}
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.multiple(nvidia, create=True, ARG_CONSTEXPR=0, ARG_KERNEL=1, ARG_TUPLE=2, **in_c),
        mock.patch.object(launch, "_shared_launcher", functools.cache(lambda kind: launch.Launcher())),
        mock.patch.object(triton.JITFunction, "run", _on_a_fresh_copy()),
    ):
        yield utils.launch


def _on_a_fresh_copy():
    """A built kernel keeps its launcher, which must not outlive the mock."""
    run, seen = triton.JITFunction.run, set()

    def run_afresh(self, *arguments, **options):
        if self.fn not in seen:
            seen.add(self.fn)
            self.device_caches.clear()
        return run(self, *arguments, **options)

    return run_afresh


def plain(value):
    """Arguments in a form that can be compared."""
    if hasattr(value, "block_shape"):
        return plain([value.base, value.shape, value.strides, value.block_shape])
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, tl.constexpr) and isinstance(value.value, triton.JITFunction):
        return value.value.__name__
    if isinstance(value, launch.Pointer):
        return value.dtype
    return [plain(part) for part in value] if isinstance(value, list | tuple) else value


def first_and_second_launches(name, case):
    """What C receives when Triton launches the case's kernels, and when we do. Also how often Triton did."""
    hookless = mock.patch.multiple(triton.knobs.runtime, launch_enter_hook=None, launch_exit_hook=None)
    watched = mock.patch.object(launch, "_launch_through_triton", wraps=launch._launch_through_triton)
    with launching() as in_c, hookless, watched as through_triton:
        found = []
        for _ in range(2):
            launch_case(make_backend(name, "sm_90"), case, case.grad)
            found.append(([plain(call.args) for call in in_c.call_args_list], through_triton.call_count))
            in_c.reset_mock()
            through_triton.reset_mock()
    return found


def builds_of_a_first_call(name):
    """The kernels that threads asked of Triton's compiler or its disk cache, and those that the passes then did."""
    q, k, v = (torch.empty(1, 1024, heads, 128, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2, 2))
    problem, tensors, _ = checked_call(q, k, v, {"causal": True})
    backend, ahead, later = make_backend(name, "sm_90"), [], []

    def listen(*, src, **_):
        (later if threading.current_thread() is threading.main_thread() else ahead).append(src.name)

    with launching() as in_c, mock.patch.object(triton.knobs.compilation, "listener", listen), torch.no_grad():
        builds = [build for pass_ in ("forward", "backward") for build in backend.builds(problem, tensors, pass_)]
        run_side_by_side(builds, q.device)
        assert not in_c.called
        saved = backend.forward(problem, tensors)
        backend.backward(problem, tensors, saved, torch.empty_like(saved.out), None)
        assert in_c.call_count == len(builds)
    return sorted(ahead), later


@triton.jit
def idle_kernel(x, CONSTANT: tl.constexpr):
    pass


def listed_and_launched():
    """Of two launches in a listing: by the launcher of a problem that has run, and by one that all calls share."""
    problem, kept = problem_of(VARIANTS["causal"][0]), launch.Launcher()
    with launching() as in_c:
        for launcher in launch.launcher_for(problem), kept:
            launcher.launch(idle_kernel, (1, 1, 1), (5, 0), 0, None)
        in_c.reset_mock()
        with launch.listing() as listed:
            launch.launcher_for(problem).launch(idle_kernel, (1, 1, 1), (5, 0), 0, None)
            kept.launch(idle_kernel, (1, 1, 1), (5, 0), torch.empty(0, device="meta").get_device(), None)
        return len(listed), in_c.call_count


def hooks_seen_by_c():
    """For a kernel's second launch without a profiler's hook, and its third with one."""
    with launching() as in_c:
        launch_idle = functools.partial(launch.Launcher().launch, idle_kernel, (1, 1, 1), (5, 0), 0, None)
        for _ in range(2):
            launch_idle()
        hooks = triton.knobs.runtime.launch_enter_hook
        hooks.add(print)
        launch_idle()
        hooks.remove(print)
        return [hooks in call.args for call in in_c.call_args_list[1:]]


def builds_by_variant():
    """For each of our variants, the builds that Triton chose for the arguments that have it."""
    memory = torch.empty(256, dtype=torch.float16)
    values = [
        None, True, False, 0.0, 1.0, 0.3, 1e300, 0, 1, 2, 3, 4, 8, 16, 24, 32, 128, 256, -1, -16, 2**31 - 16, 2**31 - 1,
        2**31, 2**31 + 1, 2**32 - 1, 2**32, -(2**31), -(2**31) - 1, 2**63, *(memory[at:] for at in (0, 1, 4, 8, 64)),
        memory.float(), memory.view(torch.uint8), launch.Pointer(torch.float16), tl.constexpr(4), tl.constexpr(8),
    ]  # fmt: skip
    found = {}
    with launching():
        for arguments in [(x, 0) for x in values] + [((x, 5), 0) for x in values]:
            compiled = idle_kernel.warmup(*arguments, grid=(1,))
            found.setdefault(direct_launch.traits(arguments), set()).add(compiled.hash)
    return list(found.values())


def hopper_builds_for_all_strides():
    """How many binaries serve two head counts, and a fused projection."""
    calls = [meta_qkv(4, 4096, heads, 128, grad=True) for heads in (16, 24)]
    calls.append(meta_qkv(4, 4096, 48, 128, grad=True)[0].chunk(3, 2))
    backend, keys = make_backend("triton-hopper", "sm_90"), set()
    for q, k, v in calls:
        forward, backward = backend.launches(*checked_call(q, k, v, {"causal": True})[:2])
        keys |= {each.key for each in forward + backward}
    return len(keys)
