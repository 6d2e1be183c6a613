"""The base of a backend that does all its work through `prepare`."""

from torch import Tensor

from attnhub.plugin import Backend, CacheTensors, Forward, Gradients, Problem, Tensors


class PreparingBackend(Backend):
    """Called directly, it prepares for that one call."""

    def prepare(self, problem: Problem) -> Backend:
        raise NotImplementedError

    def forward(self, problem: Problem, tensors: Tensors) -> Forward:
        return self.prepare(problem).forward(problem, tensors)

    def backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        return self.prepare(problem).backward(problem, tensors, saved, d_out, d_lse)

    def cache(self, problem: Problem, tensors: CacheTensors) -> Forward:
        return self.prepare(problem).cache(problem, tensors)
