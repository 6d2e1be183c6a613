"""The backward pass for head dims above 128, where the registers cannot hold all that one kernel would need.

dQ has a kernel of its own, which computes the scores again. Nothing is added in memory, so it is always deterministic.
"""

from torch import Tensor

from attnhub.plugin import Forward, Gradients, Problem, Tensors

from ..common.launch import allocate, ceil_div, launch
from .backward import STATISTICS_LAYOUT, heads_per_tile
from .compat import COPIES_OPERANDS, Descriptor
from .descriptors import describe
from .features import features_of, unused
from .schedule import plan_tiles
from .wide_keys import BOTH, DK, DV, wide_keys_kernel
from .wide_queries import wide_queries_kernel
from .workspace import Workspace, prepare, sum_copies


def _widths(problem: Problem) -> tuple[int, int, int]:
    """The head dim's chunks, their width, and the width of the values."""
    return (3, 64, 128) if problem.dim <= 192 and problem.dim_v <= 128 else (1, 256, 256)


def _operands(problem: Problem, tensors: Tensors, d_out: Tensor) -> tuple[Descriptor, ...]:
    _, width, value_width = _widths(problem)
    return (
        describe(tensors.q, 64, width), describe(tensors.k, 64, width),
        describe(tensors.v, 64, value_width), describe(d_out, 64, value_width),
    )  # fmt: skip


def _query_gradient(
    problem: Problem, tensors: Tensors, operands: tuple[Descriptor, ...], workspace: Workspace, processors: int
) -> Tensor:
    q, features, (chunks, width, _) = tensors.q, features_of(problem, tensors), _widths(problem)
    plan, blocks = plan_tiles(q, tensors.cu_seqlens_q, problem.seq_q, 128)
    dq = allocate(q, q.shape)
    launch(
        wide_queries_kernel, (min(processors, blocks * problem.heads),), *operands,
        describe(dq, 64, width), workspace.statistics, workspace.peaks, workspace.has_peaks, workspace.blocks,
        problem.scale, plan, problem.batch, problem.heads, ceil_div(problem.seq_q, 128),
        1 if problem.right is None else 3 * processors, *features, chunks,
        variant=(problem.dtype, chunks, unused(features), workspace.peaks is None),
    )  # fmt: skip
    return dq


def _key_gradients(
    problem: Problem, tensors: Tensors, operands: tuple[Descriptor, ...], workspace: Workspace, processors: int
) -> tuple[Tensor, Tensor]:
    chunks, width, value_width = _widths(problem)
    k, statistics = tensors.k, workspace.statistics
    # Only Q and dO have to stay in L2. This is the width at which they and the dQ sums would take as much.
    members = heads_per_tile(problem, (problem.dim + problem.dim_v) // 4, processors)
    heads, features = problem.heads // members, features_of(problem, tensors)._replace(group=members)
    dk, dv = (allocate(x, (*x.shape[:-2], heads, x.shape[-1])) for x in (k, tensors.v))
    # At 192 and 128, dK and dV fit the registers together, with no room for a softcap's derivative or a copy.
    fit_together = value_width == 128 and problem.softcap is None and not COPIES_OPERANDS
    for wanted in (BOTH,) if fit_together else (DK, DV):
        plan, blocks = plan_tiles(k, tensors.cu_seqlens_k, problem.seq_k, 128)
        launch(
            wide_keys_kernel, (min(processors, blocks * heads),), *operands,
            Descriptor(statistics, statistics.shape, [1], [64], STATISTICS_LAYOUT), describe(dk, 64, width),
            describe(dv, 64, value_width // 2), workspace.peaks, workspace.has_peaks, workspace.blocks,
            heads // problem.kv_heads, problem.scale, plan, problem.batch, heads, ceil_div(problem.seq_k, 128),
            1 if problem.right is None else processors, *features, chunks, wanted.value,
            variant=(problem.dtype, chunks, wanted.value, unused(features), workspace.peaks is None),
        )  # fmt: skip
    if heads > problem.kv_heads:
        dk, dv = (sum_copies(x, problem.kv_heads) for x in (dk, dv))
    return dk, dv


def backward(
    problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None, processors: int
) -> Gradients:
    workspace, d_sinks = prepare(problem, tensors, saved, d_out, d_lse, 64, _widths(problem)[2], with_sums=False)
    operands = _operands(problem, tensors, d_out)
    dq = _query_gradient(problem, tensors, operands, workspace, processors)
    return Gradients(dq, *_key_gradients(problem, tensors, operands, workspace, processors), sinks=d_sinks)
