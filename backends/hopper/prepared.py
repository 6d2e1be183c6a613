"""What the Hopper kernels' host code works out once for a problem. None of it depends on the problem's sizes."""

from attnhub.plugin import Problem

from ..common.access import Layouts, variable_stride
from ..common.launch import launcher_for, padded
from ..common.tiles import family_of
from ..functions.binder import binder_for
from .config import Configs


class Prepared:
    def __init__(self, problem: Problem, num_sms: int) -> None:
        self.configs = Configs(problem, num_sms)
        self.features = binder_for(problem, family_of("sm_90"))
        self.layouts = Layouts(problem, variable_stride)
        self.launcher = launcher_for(problem, self.features.fixed_traits)
        self.num_sms, self.group, self.width = num_sms, problem.heads // problem.kv_heads, padded(problem.dim)
        self.is_packed, self.needs_lse = problem.call == "packed", problem.needs_lse
