"""What the portable kernels' host code works out once for a problem. None of it depends on the problem's sizes."""

from attnhub.plugin import Problem

from ..common.access import Layouts
from ..common.append import Appender
from ..common.launch import launcher_for, padded
from ..common.tiles import Family
from ..common.tuned import Kind, TileSet
from ..functions.binder import binder_for
from .config import Configs, InvariantConfigs, latent_columns


class Prepared:
    def __init__(self, problem: Problem, family: Family, num_sms: int, tuned: dict[Kind, TileSet]) -> None:
        configs = InvariantConfigs if problem.batch_invariant else Configs
        self.configs = configs(_with_features_for_functions(problem), family, num_sms, tuned)
        self.features = binder_for(problem, family)
        self.layouts = Layouts(problem)
        self.launcher = launcher_for(problem, self.features.fixed_traits)
        self.width, self.value_width = padded(problem.dim), padded(problem.dim_v)
        self.rest: int | None = None  # the columns of a latent key that follow its first `width`
        if problem.latent:
            self.width = latent_columns(problem)
            self.rest = padded(problem.dim - self.width) if problem.dim > self.width else 0
        self.group = problem.heads // problem.kv_heads
        self.is_packed, self.needs_lse = problem.call == "packed" or problem.packed_queries, problem.needs_lse
        self.appender = Appender(problem, self.layouts) if problem.appends else None


def _with_features_for_functions(problem: Problem) -> Problem:
    """A call with a function takes the tiles of the features that cost the same.

    Like dropout, it needs registers for each score. Like a mask tensor, the gradient of a tensor that it reads needs
    shared memory for each score, and above head dim 128 the other tiles leave none.
    """
    if problem.score_mod_grad and max(problem.dim, problem.dim_v) > 128:
        problem = problem._replace(mask_shape=(1, 1, 1, 1))
    return problem._replace(dropout_p=1.0) if problem.score_mod or problem.block_mask else problem
