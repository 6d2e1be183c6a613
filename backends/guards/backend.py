"""A backend with the guards that its capability file does not waive."""

import functools
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from attnhub.call.faults import REPORTED_LENGTH, Fault
from attnhub.plugin import Backend, CacheTensors, Forward, Gradients, Problem, Tensors
from attnhub.registry.schema import Record

from ..support.acceleration import triton_works
from . import padding, plain
from .batch import Batch, Side

_REFUSED = -2  # in place of the length of a bad sequence. Being negative, it is idle to a backend


@functools.cache
def device_checks(device: torch.device) -> ModuleType | None:
    """kernels.py or plain.py. None where the host has checked the values already."""
    if device.type != "cuda":
        return None
    if not triton_works(device):
        return plain
    from . import kernels

    return kernels


class Guarded(Backend):
    def __init__(self, backend: Backend, record: Record) -> None:
        self._backend, self._tolerates, self._reads_neighbours = backend, record.tolerates, record.reads_neighbours

    def forward(self, problem: Problem, tensors: Tensors) -> Forward:
        if problem.call == "dense":
            return self._backend.forward(*self._dense_call(problem, tensors))
        batch, tensors = self._packed_call(problem, tensors)
        return _marked(self._backend.forward(problem, tensors), batch)

    def backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        if problem.call == "dense":
            shorter, tensors = self._dense_call(problem, tensors)
            gradients = self._backend.backward(shorter, tensors, saved, d_out, d_lse)
            count = problem.seq_k - shorter.seq_k
            return padding.with_first_keys(gradients, problem, count) if count else gradients
        batch, tensors = self._packed_call(problem, tensors)
        if self._needs_finite_neighbours(problem):
            q, d_out = padding.finite_copies(batch, batch.offsets_q, tensors.q, d_out)
            tensors = tensors._replace(q=q)
        dq, dk, dv, _, d_sinks = self._backend.backward(problem, tensors, saved, d_out, d_lse)
        dq, dk, dv = dq.contiguous(), dk.contiguous(), dv.contiguous()
        _mark(batch, (dq, dk, dv), None)
        return Gradients(dq, dk, dv, sinks=None if d_sinks is None else d_sinks.where(~batch.is_bad.any(), torch.nan))

    def cache(self, problem: Problem, tensors: CacheTensors) -> Forward:
        checks = device_checks(tensors.q.device) if problem.batch else None
        if tensors.cu_seqlens_q is not None:
            batch = self._check_offsets(problem, _queries(problem, tensors.cu_seqlens_q), None)
            tensors = tensors._replace(cu_seqlens_q=batch.offsets_q)
            if checks:
                tensors = tensors._replace(cache_lengths=checks.check_cache(problem, tensors, batch.is_bad, _REFUSED))
            return _marked(self._backend.cache(problem, tensors), batch)
        if checks and "bad_cache_indices" not in self._tolerates:
            lengths = checks.check_cache(problem, tensors, None, _REFUSED)
            out, lse, _ = self._backend.cache(problem, tensors._replace(cache_lengths=lengths))
            is_refused = (lengths == _REFUSED)[:, None, None]
            out.masked_fill_(is_refused[..., None], torch.nan)
            return Forward(out, None if lse is None else lse.masked_fill_(is_refused, torch.nan))
        if checks and problem.page_size and problem.appends:  # a shared slot must be found before any is written
            tensors = tensors._replace(cache_lengths=checks.check_cache(problem, tensors, None, REPORTED_LENGTH))
        return self._backend.cache(problem, tensors)

    def _dense_call(self, problem: Problem, tensors: Tensors) -> tuple[Problem, Tensors]:
        if problem.finite_padding or problem.is_empty:
            return problem, tensors
        if count := padding.keys_behind_window(problem):
            problem, tensors = padding.without_first_keys(problem, tensors, count)
        by_key_range = problem.key_range and "nonfinite_key_range" not in self._tolerates
        return problem, padding.with_unseen_keys_zeroed(problem, tensors, by_key_range)

    def _packed_call(self, problem: Problem, tensors: Tensors) -> tuple[Batch, Tensors]:
        assert tensors.cu_seqlens_q is not None and tensors.cu_seqlens_k is not None
        queries = _queries(problem, tensors.cu_seqlens_q)
        keys = Side(tensors.cu_seqlens_k, problem.tokens_k, problem.seq_k, Fault.CU_SEQLENS_K, Fault.MAX_SEQLEN_K)
        if problem.equal_lengths:  # the backend relies on that, so the checked offsets must be one tensor too
            fewer, shorter = (keys if keys[at] < queries[at] else queries for at in (1, 2))
            both = Side(queries.offsets, fewer.tokens, shorter.longest, fewer.bad_offsets, shorter.too_long)
            batch = self._check_offsets(problem, both, None)
        else:
            batch = self._check_offsets(problem, queries, keys)
        tensors = tensors._replace(cu_seqlens_q=batch.offsets_q, cu_seqlens_k=batch.offsets_k)
        if not (problem.finite_padding or problem.is_empty):
            tensors = padding.with_unseen_keys_zeroed(problem, tensors, by_key_range=False)
        if self._needs_finite_neighbours(problem):
            k, v = padding.finite_copies(batch, batch.offsets_k, tensors.k, tensors.v)
            tensors = tensors._replace(k=k, v=v)
        return batch, tensors

    def _needs_finite_neighbours(self, problem: Problem) -> bool:
        return self._reads_neighbours and not (problem.finite_padding or problem.is_empty)

    def _check_offsets(self, problem: Problem, queries: Side, keys: Side | None) -> Batch:
        offsets = queries.offsets
        if checks := device_checks(offsets.device):
            needed = "long_deterministic_sequences" if problem.deterministic else "long_sequences"
            return checks.check_offsets(queries, keys, needed not in self._tolerates)
        return Batch(offsets, (keys or queries).offsets, offsets.new_zeros(len(offsets) + 1, dtype=torch.bool))


def _queries(problem: Problem, offsets: Tensor) -> Side:
    return Side(offsets, problem.tokens_q, problem.seq_q, Fault.CU_SEQLENS_Q, Fault.MAX_SEQLEN_Q)


def _mark(batch: Batch, results: Sequence[Tensor], lse: Tensor | None) -> None:
    (device_checks(batch.is_bad.device) or plain).mark(batch, results, lse)


def _marked(result: Forward, batch: Batch) -> Forward:
    out, lse = result.out.contiguous(), None if result.lse is None else result.lse.contiguous()
    _mark(batch, (out,), lse)
    return Forward(out, lse, result.rng_state)
