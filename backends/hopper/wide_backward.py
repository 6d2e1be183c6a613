"""The backward pass for head dims above 128, where the registers cannot hold all that one kernel would need.

dQ has a kernel of its own, which computes the scores again. Nothing is added in memory, so it is always deterministic.
"""

from torch import Tensor

from attnhub.plugin import Forward, Gradients, Problem, Tensors

from ..common.access import new_like
from ..common.splits import new_parts, sum_splits
from .compat import COPIES_OPERANDS
from .config import BACKWARD_ROWS
from .descriptors import describe
from .prepared import Prepared
from .schedule import make_schedule
from .wide_keys import BOTH, DK, DV, wide_keys_kernel
from .wide_queries import wide_queries_kernel
from .workspace import preprocess


def backward(
    prepared: Prepared, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
) -> Gradients:
    q, k, v = tensors.q, tensors.k, tensors.v
    config = prepared.configs.backward(problem, tensors.block_mask)
    launch, device = prepared.launcher.launch, q.get_device()
    _, chunks, width, value_width = config.tile
    features, variant = bound = prepared.features.bind(problem, tensors)
    workspace, d_sinks = preprocess(prepared, problem, tensors, bound, saved, d_out, d_lse, config.tile)
    operands = (
        describe(q, 64, width), describe(k, 64, width), describe(v, 64, value_width), describe(d_out, 64, value_width),
    )  # fmt: skip
    shared = features, workspace.peaks, workspace.has_peaks, workspace.blocks

    dq = new_like(q)
    dq_config, counter = prepared.configs.wide_queries, workspace.counter(0)
    grid, schedule = make_schedule(prepared, problem, tensors, bound, dq_config, (BACKWARD_ROWS, 64), False, counter)
    arguments = *operands, describe(dq, 64, width), workspace.statistics, *shared, *schedule, chunks
    launch(wide_queries_kernel, grid, arguments, device, variant)

    dk, dv = new_parts(k, config.splits, k.dtype), new_parts(v, config.splits, v.dtype)
    results = describe(dk, 64, width), describe(dv, 64, value_width // 2)
    descriptors = *operands, workspace.describe_statistics(), *results
    # At 192 and 128, dK and dV fit the registers together, with no room for a derivative of the scores or a copy.
    fit_together = value_width == 128 and not (problem.softcap or problem.score_mod or COPIES_OPERANDS)
    for wanted in (BOTH.value,) if fit_together else (DK.value, DV.value):
        counter = workspace.counter(wanted)
        grid, schedule = make_schedule(prepared, problem, tensors, bound, config, (64, BACKWARD_ROWS), True, counter)
        arguments = *descriptors, *shared, config.splits, *schedule, chunks, wanted
        launch(wide_keys_kernel, grid, arguments, device, (variant, wanted))
    dk, dv = sum_splits(prepared.launcher, (dk, dv), (k, v), config.splits)
    return Gradients(dq, dk, dv, None, d_sinks)
