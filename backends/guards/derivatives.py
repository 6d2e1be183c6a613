"""The guards of tangents and second derivatives. Padding may hold NaN in a tangent wherever it may in the tensor."""

from collections.abc import Sequence

from torch import Tensor

from attnhub.call.faults import Fault
from attnhub.call.tangents import Tangents
from attnhub.plugin import Gradients, Problem, Tensors

from . import padding, plain
from .backend import device_checks
from .batch import Batch, Side


class Guarded:
    """The `tensors` and `directions` that a pass may read, and the marks that its results then need."""

    def __init__(self, problem: Problem, tensors: Tensors, directions: Sequence[Tangents]) -> None:
        self._checks = device_checks(tensors.q.device) or plain
        self._batch: Batch | None = None
        if tensors.cu_seqlens_q is not None and tensors.cu_seqlens_k is not None:
            queries = Side(
                tensors.cu_seqlens_q, problem.tokens_q, problem.seq_q, Fault.CU_SEQLENS_Q, Fault.MAX_SEQLEN_Q
            )
            keys = Side(tensors.cu_seqlens_k, problem.tokens_k, problem.seq_k, Fault.CU_SEQLENS_K, Fault.MAX_SEQLEN_K)
            self._batch = batch = self._checks.check_offsets(queries, keys, False)
            tensors = tensors._replace(cu_seqlens_q=batch.offsets_q, cu_seqlens_k=batch.offsets_k)
        self.tensors, self.directions = tensors, list(directions)
        if not (problem.finite_padding or problem.is_empty):
            self.tensors = _without_padding(problem, tensors)
            self.directions = [_direction_without_padding(problem, tensors, each) for each in directions]

    def tangents(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        if self._batch is not None:
            self._checks.mark(self._batch, (out,), lse)
            lse.masked_fill_(lse.isneginf(), 0)  # the mark of tokens outside the offsets, whose LSE never changes
        return out, lse

    def gradients(self, found: Gradients) -> Gradients:
        if self._batch is None:
            return found
        self._checks.mark(self._batch, found[:3], None)
        if found.sinks is not None:
            found.sinks.masked_fill_(self._batch.is_bad.any(), float("nan"))
        return found


def _without_padding(problem: Problem, tensors: Tensors) -> Tensors:
    if problem.call == "dense" and (count := padding.keys_behind_window(problem)):
        tensors = padding.with_first_keys_zeroed(tensors, count)
    return padding.with_unseen_keys_zeroed(problem, tensors, problem.key_range)


def _direction_without_padding(problem: Problem, tensors: Tensors, direction: Tangents) -> Tangents:
    _, k, v, _, _ = direction
    if k is None and v is None:
        return direction
    cleaned = _without_padding(
        problem, tensors._replace(k=tensors.k if k is None else k, v=tensors.v if v is None else v)
    )
    return direction._replace(k=None if k is None else cleaned.k, v=None if v is None else cleaned.v)
