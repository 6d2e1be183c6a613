"""Matrix products, their accumulators, and barriers between warpgroups. A warpgroup (4 warps) always owns 64 rows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

# Triton numbers its own hardware barriers from 0: one per warp partition, and one more.
FREE_BARRIER = gl.constexpr(8)
FIRST, SECOND = gl.constexpr(0), gl.constexpr(1)  # the consumers


@gluon.constexpr_function
def acc_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def zero_acc(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([64, COLUMNS], gl.float32, acc_layout(COLUMNS))


@gluon.jit
def start_product(a: gl.shared_memory_descriptor, b: gl.shared_memory_descriptor) -> gl.tensor:
    """Start a @ b, both in shared memory."""
    return warpgroup_mma(a, b, zero_acc(b.shape[1]), use_acc=False, is_async=True)


@gluon.jit
def start_accumulate(a: gl.tensor, b: gl.shared_memory_descriptor, acc: gl.tensor) -> gl.tensor:
    """Start acc += a @ b, with `a` in registers."""
    a = gl.convert_layout(a, gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)
    return warpgroup_mma(a, b, acc, is_async=True)


@gluon.jit
def row_numbers(x: gl.tensor) -> gl.tensor:
    return gl.arange(0, 64, gl.SliceLayout(1, x.type.layout))[:, None]


@gluon.jit
def column_numbers(x: gl.tensor) -> gl.tensor:
    return gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]


@gluon.constexpr_function
def _pack_asm(dtype: gl.dtype) -> str:
    return f"cvt.rn.{'bf16' if dtype.is_bf16() else 'f16'}x2.f32 $0, $3, $2; mov.b32 $1, 0;"


@gluon.jit
def pack(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Round pairs of float32 into one int32 each. Every second result is a dummy that ptxas drops.

    A 16-bit tensor carried round a loop is unpacked and repacked on every iteration; int32 is not.
    """
    return gl.inline_asm_elementwise(_pack_asm(dtype), "=r,=r,r,r", [x], gl.int32, is_pure=True, pack=2)


@gluon.jit
def unpack(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [x], dtype.value, is_pure=True, pack=2)


@gluon.jit
def fresh(x: gl.tensor) -> gl.tensor:
    """A 32-bit `x` that looks new each time, so that nothing made from it is hoisted out of a loop or a branch."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=1)


@gluon.jit
def execute(INSTRUCTION: gl.constexpr) -> None:
    """Run PTX that Gluon has no function for."""
    gl.inline_asm_elementwise(INSTRUCTION + " mov.b32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def await_earlier_kernel() -> None:
    """A kernel whose launch `overlaps` the one before must do this before it touches memory. The next may start."""
    WAIT: gl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(WAIT, "=r,~{memory}", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def any_in_warp(flags: gl.tensor) -> gl.tensor:
    """Whether any of this warp's share of [64, 4] flags is set: a scalar that differs between warps.

    Gluon's own reduction would make the warps meet. A branch on this one must touch no barrier or shared memory.
    """
    # No asm can take a tensor and give a scalar, so two of them share a scope.
    gl.inline_asm_elementwise(
        "{ .reg .pred found; setp.ne.b32 found, $2, 0; setp.ne.or.b32 found, $3, 0, found; "
        "mov.b32 $0, 0; mov.b32 $1, 0;", "=r,=r,r,r", [flags.to(gl.int32)], gl.int32, is_pure=False, pack=2,
    )  # fmt: skip
    VOTE: gl.constexpr = "vote.sync.any.pred found, found, -1; selp.b32 $0, 1, 0, found; }"
    return gl.inline_asm_elementwise(VOTE, "=r", [], gl.int32, is_pure=False, pack=1) != 0


@gluon.constexpr_function
def _barrier_asm(operation: str, barrier: int) -> str:
    return f"bar.{operation} {barrier}, 256;"


@gluon.jit
def pair_sync(BARRIER: gl.constexpr) -> None:
    execute(_barrier_asm("sync", BARRIER))


@gluon.jit
def pair_arrive(BARRIER: gl.constexpr) -> None:
    execute(_barrier_asm("arrive", BARRIER))
