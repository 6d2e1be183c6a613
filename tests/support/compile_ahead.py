"""Compile kernels for GPUs that are not present, by running the real host code on meta tensors.

A stub driver names the target and every launch becomes a compile, so Triton derives the signature that a launch would.
This needs a process without TRITON_INTERPRET. To print what some calls build:

    python -m tests.support.compile_ahead triton-cuda sm_89 bare-bfloat16-128 featured-float32-64
"""

import contextlib
import io
import json
import os
import pathlib
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from unittest import mock

import torch
import triton

from attnhub.api.explain import checked_call
from attnhub.conformance.case import Case, Inputs
from attnhub.plugin import Forward, Gradients
from attnhub.registry import probing
from attnhub.registry.specs import registry
from attnhub.registry.targets import resolve
from attnhub.routing.eligibility import Requirements, unsupported_reasons
from attnhub.tuning.compiling import StubDriver, spill_of

# The most that one program may have, in KiB.
SHARED_MEMORY = {
    "gfx90a": 64, "gfx942": 64, "gfx950": 160, "gfx1100": 64, "gfx1201": 64,
    "sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99,
}  # fmt: skip

_BARE = Case(queries=(1024,), heads=4, kv_heads=2, causal=True, return_lse=False)
_WINDOWED = replace(_BARE, window=(600, 0), softcap=30.0, alibi="h", sinks=True, return_lse=True)
_STEP = Case("cache", (1,), (1024,), heads=8, kv_heads=2, causal=True)
_CHUNK = replace(_STEP, window=(600, 0), softcap=30.0, alibi="h", sinks=True, page_size=16, cache_starts=True)

VARIANTS = {
    "bare": [_BARE, _STEP],
    "featured": [
        replace(_WINDOWED, key_range=True, dropout_p=0.1, bias="hqk", bias_dtype=torch.float32, mask="qk"),
        replace(_CHUNK, append=True, rotary="halves"),
    ],
    "prefill": [replace(_CHUNK, queries=(200,), packed_queries=True)],
    "fp8": [replace(_STEP, page_size=16, append=True, tree=True, cache_dtype=torch.float8_e4m3fn)],
    "invariant": [replace(case, batch_invariant=True) for case in (_BARE, replace(_STEP, page_size=16))],
    "latent": [replace(_STEP, heads=heads, kv_heads=1, page_size=64, latent=True) for heads in (16, 128)],
    "plain": [replace(_BARE, causal=False)],
    "causal": [_BARE],
    "short": [replace(_BARE, queries=(200,))],
    "dropout": [replace(_BARE, dropout_p=0.1)],
    "windowed": [replace(_WINDOWED, key_range=True)],
    "packed": [replace(_WINDOWED, call="packed", deterministic=True)],
    "deterministic": [replace(_BARE, deterministic=True)],
    "masked": [replace(_BARE, causal=False, block_mask="documents")],
    "long_mask": [replace(_BARE, queries=(4096,), mask="qk")],
    "scored": [replace(_BARE, score_mod="table"), replace(_STEP, score_mod="table")],
    "functions": [replace(_WINDOWED, key_range=True, dropout_p=0.1, bias="hqk", block_mask="holes", score_mod="gated")],
}


@contextlib.contextmanager
def compiling_for(architecture):
    """Yields a list that receives the compiled kernel of each launch in the block."""
    built, run = [], triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        built.append(run(self, *arguments, warmup=True, **options))

    with (
        mock.patch.object(triton.runtime.driver, "_active", StubDriver(architecture)),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        yield built


def make_backend(name, architecture):
    if name == "triton-hopper":
        from attnhub.backends.hopper.backend import Hopper

        backend = Hopper()
        backend.num_sms = 132
    else:
        from attnhub.backends.triton.backend import TritonCuda

        backend = TritonCuda()
        backend.aim_at(architecture, num_sms=100)
    return backend


def launch_call(backend, q, k, v, keywords, backward=True):
    problem, tensors, _ = checked_call(q, k, v, keywords)
    if problem.call == "cache":
        backend.cache(problem, tensors)
        return
    if problem.dropout_p:
        tensors = tensors._replace(seed=q.new_empty(2, dtype=torch.int32))
    saved = backend.forward(problem, tensors)
    if backward:
        backend.backward(problem, tensors, saved, saved.out, saved.lse if problem.lse_grad else None)


def _inputs(case):
    inputs = Inputs(case, torch.device("meta"))
    for x in inputs.q, inputs.keywords.get("bias"), inputs.keywords.get("sinks"), *inputs.captured.values():
        if x is not None and case.call != "cache":
            x.requires_grad_()
    return inputs


def launch_case(backend, case, backward=True):
    inputs = _inputs(case)
    launch_call(backend, inputs.q, inputs.k, inputs.v, inputs.keywords, backward)


def resources(kernel):
    code = kernel.asm.get("amdgcn") or kernel.asm["ptx"]
    matrix = re.search(r"v_mfma|v_wmma|tcgen05\.mma|wgmma\.mma_async|mma\.sync", code)
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "tensor_memory": getattr(kernel.metadata, "tmem_size", None) or 0,
        "spill": spill_of(kernel),
        "matrix": matrix and matrix[0],
    }


def is_serialised(kernel):
    """Whether ptxas had to serialise Hopper's asynchronous products, which only its log says."""
    from triton.backends.nvidia.compiler import get_ptxas

    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "k.ptx").write_text(kernel.asm["ptx"])
        command = [get_ptxas(90).path, "-v", "-arch=sm_90a", "k.ptx"]
        return "serialized" in subprocess.check_output(command, cwd=folder, stderr=subprocess.STDOUT, text=True)


def idle_barriers(kernel):
    """The barriers that no warp partition holds. Their memory is reused while the GPU still takes it for a barrier."""
    code = kernel.asm["ttgir"]
    held = re.search(r"ttg\.warp_specialize\((.*?)\)", code)[1].split(", ")
    made = re.findall(r"(%\S+) = ttg\.local_alloc .*memdesc<\d+x1xi64", code)
    assert made
    return [name for name in made if name not in held]


def problem_of(case):
    inputs = _inputs(case)
    return checked_call(inputs.q, inputs.k, inputs.v, inputs.keywords)[0]


def declared_passes(name, architecture, case):
    """The passes of the case that the backend's spec promises on this architecture."""
    spec, demand = registry().specs[name], Requirements(problem_of(case))
    limits = probing.declared(name, resolve(architecture)).limits
    return [p for p in ("forward", "backward") if not any(unsupported_reasons(spec, limits, demand, p, forced=True))]


def _launch_declared(name, architecture, case):
    passes = declared_passes(name, architecture, case)
    if "forward" in passes:
        launch_case(make_backend(name, architecture), case, case.grad and "backward" in passes)


def portable_backend(architecture):
    return "triton-cuda" if architecture.startswith("sm_") else "triton-rocm"


def build(name, architecture, case):
    """The resources of each kernel that the case launches."""
    with compiling_for(architecture) as built:
        _launch_declared(name, architecture, case)
    rows = [resources(kernel) for kernel in built]
    for kernel, row in zip(built, rows, strict=True):
        if "ttg.warp_specialize" in kernel.asm["ttgir"]:
            row |= {"serialised": is_serialised(kernel), "idle_barriers": idle_barriers(kernel)}
    return rows


def build_without_scales(case):
    inputs = _inputs(case)
    with compiling_for("sm_90") as built:
        keywords = inputs.keywords | {"k_scale": None, "v_scale": None}
        launch_call(make_backend("triton-cuda", "sm_90"), inputs.q, inputs.k, inputs.v, keywords)
    return [kernel.name for kernel in built]


def has_local_array(curve):
    """Whether the portable forward kernel has one, with this function of each score."""
    inputs = _inputs(_BARE)
    with compiling_for("sm_90") as built:
        keywords = inputs.keywords | {"score_mod": lambda score, b, h, i, j: getattr(score, curve)()}
        launch_call(make_backend("triton-cuda", "sm_90"), inputs.q, inputs.k, inputs.v, keywords, backward=False)
    return ".local" in built[-1].asm["ptx"]


def forward_flaws(case):
    """Of the portable forward kernel on Hopper: whether its products are serialised, and its reductions of a tile."""
    with compiling_for("sm_90") as built:
        launch_case(make_backend("triton-cuda", "sm_90"), case, backward=False)
    [kernel] = [each for each in built if each.name == "forward_kernel"]
    return is_serialised(kernel), kernel.asm["ttgir"].count('"tt.reduce"')


def try_toolchain(architecture):
    """Why Triton cannot build for the architecture, if it cannot, and what it printed."""
    from attnhub.backends.common.toolchain import require_toolchain

    with compiling_for(architecture) as built, contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            require_toolchain(architecture)
        except RuntimeError as error:
            return str(error), printed.getvalue()
    assert built
    return None, printed.getvalue()


def build_summary(architecture, case):
    """The resources of the kernel that prepares the case's block mask."""
    from attnhub.backends.functions.summary import summarize

    with compiling_for(architecture) as built:
        summarize(_inputs(case).keywords["mask"])
    return [resources(kernel) for kernel in built]


def build_guards(architecture, case):
    """The names of the kernels that check the case's indices."""
    from attnhub.backends.guards import backend as guards
    from attnhub.backends.guards import kernels

    def results(problem, tensors):
        return Forward(tensors.q, tensors.q.new_empty(tensors.q.shape[:-1], dtype=torch.float32).mT)

    idle = mock.Mock(forward=results, cache=results, backward=lambda problem, tensors, *_: Gradients(*tensors[:3]))
    with compiling_for(architecture) as built, mock.patch.object(guards, "device_checks", lambda device: kernels):
        launch_case(guards.guard(idle, registry().specs["fa2"], problem_of(case), None), case)
    return {kernel.name for kernel in built}


class _Stop(Exception):
    pass


def allocate(architecture, case, tf32=False):
    """(name, bytes of shared memory) of each tiled portable kernel that the case launches.

    Four times as fast as `build`: the compiler stops after laying out shared memory, before it lowers to LLVM.
    """
    from triton._C.libtriton import amd, nvidia

    vendor, allocations, run = nvidia if architecture.startswith("sm_") else amd, [], triton.JITFunction.run
    compiler = type(triton.compiler.make_backend(StubDriver(architecture).target))
    add_stages = compiler.add_stages

    def stop(passes, *_):
        raise _Stop(passes)

    def add_stages_that_stop(self, stages, *rest):
        add_stages(self, stages, *rest)
        lower = stages["llir"]

        def lay_out(module, metadata):
            try:
                lower(module, metadata)
            except _Stop as stopped:
                stopped.args[0].run(module, "lay_out")
                raise _Stop(module.get_int_attr("ttg.shared")) from None

        stages["llir"] = lay_out

    def allocate_only(self, *arguments, warmup, **options):
        if "num_stages" in options:
            try:
                shared = run(self, *arguments, warmup=True, **options).metadata.shared  # if this process has built it
            except _Stop as stopped:
                shared = stopped.args[0]
            allocations.append((self.__name__, shared))

    precision = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else "ieee"
    try:
        with (
            compiling_for(architecture),
            mock.patch.object(triton.JITFunction, "run", allocate_only),
            mock.patch.dict(os.environ, TRITON_ALWAYS_COMPILE="1"),
            mock.patch.object(compiler, "add_stages", add_stages_that_stop),
            mock.patch.object(vendor.passes.ttgpuir, "add_to_llvmir", stop),
        ):
            _launch_declared(portable_backend(architecture), architecture, case)
    finally:
        torch.backends.cuda.matmul.fp32_precision = precision
    return allocations


def main(name, architecture, *calls):
    for call in calls:
        variant, dtype, dim, *dim_v = call.split("-")
        sizes = {"dtype": getattr(torch, dtype), "dim": int(dim), "dim_v": int(dim_v[0]) if dim_v else None}
        for case in VARIANTS[variant]:
            for row in build(name, architecture, replace(case, **sizes)):
                print(json.dumps({"call": call} | row), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
