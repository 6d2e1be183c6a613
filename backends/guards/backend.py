"""A backend within the guards that its capability file does not waive."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from attnhub.call.faults import REPORTED_LENGTH, Fault
from attnhub.plugin import Backend, CacheTensors, Forward, Gradients, Problem, Tensors
from attnhub.registry.schema import BackendSpec

from ..common.acceleration import triton_works
from . import padding, plain
from .batch import Batch, Side

_REFUSED = -2  # in place of the length of a bad sequence. Being negative, it is idle to a backend


def guard(backend: Backend, spec: BackendSpec, problem: Problem, device: torch.device) -> Backend:
    """`backend` for calls like this one, with as little round it as they need."""
    may_have_nan = not (problem.finite_padding or problem.is_empty)
    if problem.call == "dense":
        zeroes_key_range = problem.key_range and "nonfinite_key_range" not in spec.tolerates
        needs_guard = may_have_nan and (zeroes_key_range or problem.mask_shape or problem.left is not None)
        return _DenseGuard(backend, zeroes_key_range, _copier(problem, device)) if needs_guard else backend
    checks = device_checks(device)
    if problem.call == "cache" and not problem.packed_queries:
        return _CacheGuard(backend, spec, checks) if checks and problem.batch else backend
    copies = may_have_nan and problem.call == "packed"
    if checks or (copies and (spec.reads_neighbours or (problem.left is not None and not problem.equal_lengths))):
        return _PackedGuard(backend, spec, checks or plain, problem.deterministic, copies)
    return _CheckedOffsets(backend)


@functools.cache
def device_checks(device: torch.device) -> ModuleType | None:
    """kernels.py or plain.py. None where the host has checked the values already."""
    if device.type != "cuda":
        return None
    if not triton_works(device):
        return plain
    from . import kernels

    return kernels


def _copier(problem: Problem, device: torch.device) -> Callable[[Problem, Tensors, bool], Tensors]:
    fits_a_tile = 0 < problem.dim <= 512 and 0 < problem.dim_v <= 512
    if problem.mask_shape and fits_a_tile and device.type == "cuda" and triton_works(device):
        from .unseen_keys import with_unseen_keys_zeroed

        return with_unseen_keys_zeroed
    return padding.with_unseen_keys_zeroed


class _DenseGuard(Backend):
    def __init__(
        self, backend: Backend, zeroes_key_range: bool, copier: Callable[[Problem, Tensors, bool], Tensors]
    ) -> None:
        self._backend, self._zeroes_key_range, self._copier = backend, zeroes_key_range, copier

    def forward(self, problem: Problem, tensors: Tensors) -> Forward:
        return self._backend.forward(*self._without_padding(problem, tensors))

    def backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        shorter, tensors = self._without_padding(problem, tensors)
        gradients = self._backend.backward(shorter, tensors, saved, d_out, d_lse)
        count = problem.seq_k - shorter.seq_k
        return padding.with_first_keys(gradients, problem, count) if count else gradients

    def _without_padding(self, problem: Problem, tensors: Tensors) -> tuple[Problem, Tensors]:
        count = padding.keys_behind_window(problem)
        # Functions, the dropout mask and batch-invariant tiles count keys from the first, so for them all must stay.
        if count and (problem.block_mask or problem.score_mod or problem.dropout_p or problem.batch_invariant):
            tensors = padding.with_first_keys_zeroed(tensors, count)
        elif count:
            problem, tensors = padding.without_first_keys(problem, tensors, count)
        return problem, self._copier(problem, tensors, self._zeroes_key_range)


class _CacheGuard(Backend):
    def __init__(self, backend: Backend, spec: BackendSpec, checks: ModuleType) -> None:
        self._backend, self._checks, self._checks_itself = backend, checks, "bad_cache_indices" in spec.tolerates

    def cache(self, problem: Problem, tensors: CacheTensors) -> Forward:
        if self._checks_itself:
            if problem.page_size and problem.appends:  # a shared slot must be found before any is written
                lengths = self._checks.check_cache(problem, tensors, None, REPORTED_LENGTH)
                tensors = tensors._replace(cache_lengths=lengths)
            return self._backend.cache(problem, tensors)
        lengths = self._checks.check_cache(problem, tensors, None, _REFUSED)
        out, lse, _ = self._backend.cache(problem, tensors._replace(cache_lengths=lengths))
        is_refused = (lengths == _REFUSED)[:, None, None]
        out.masked_fill_(is_refused[..., None], torch.nan)
        return Forward(out, None if lse is None else lse.masked_fill_(is_refused, torch.nan))


class _PackedGuard(Backend):
    def __init__(
        self, backend: Backend, spec: BackendSpec, checks: ModuleType, is_deterministic: bool, copies: bool
    ) -> None:
        self._backend, self._checks, self._copies = backend, checks, copies
        self._needs_finite_neighbours = copies and spec.reads_neighbours
        self._shortens = (
            "long_deterministic_sequences" if is_deterministic else "long_sequences"
        ) not in spec.tolerates

    def forward(self, problem: Problem, tensors: Tensors) -> Forward:
        batch, tensors = self._checked(problem, tensors)
        return self._marked(self._backend.forward(problem, tensors), batch)

    def backward(
        self, problem: Problem, tensors: Tensors, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        batch, tensors = self._checked(problem, tensors)
        if self._needs_finite_neighbours:
            q, d_out = padding.finite_copies(batch, batch.offsets_q, tensors.q, d_out)
            tensors = tensors._replace(q=q)
        dq, dk, dv, _, d_sinks = found = self._backend.backward(problem, tensors, saved, d_out, d_lse)
        dq, dk, dv = dq.contiguous(), dk.contiguous(), dv.contiguous()
        self._checks.mark(batch, (dq, dk, dv), None)
        gradients = Gradients(dq, dk, dv, sinks=_summed_over(batch, d_sinks))
        if problem.score_mod_grad:
            return gradients.with_score_mod(tuple(_summed_over(batch, x) for x in found.score_mod))
        return gradients

    def cache(self, problem: Problem, tensors: CacheTensors) -> Forward:
        batch = self._checks.check_offsets(_queries(problem, tensors), None, self._shortens)
        tensors = tensors._replace(cu_seqlens_q=batch.offsets_q)
        if problem.batch:
            tensors = tensors._replace(cache_lengths=self._checks.check_cache(problem, tensors, batch.is_bad, _REFUSED))
        return self._marked(self._backend.cache(problem, tensors), batch)

    def _checked(self, problem: Problem, tensors: Tensors) -> tuple[Batch, Tensors]:
        assert tensors.cu_seqlens_k is not None
        queries = _queries(problem, tensors)
        if problem.equal_lengths:  # the backend relies on that, so the checked offsets must be one tensor too
            if problem.tokens_k < queries.tokens:
                queries = queries._replace(tokens=problem.tokens_k, bad_offsets=Fault.CU_SEQLENS_K)
            if problem.seq_k < queries.longest:
                queries = queries._replace(longest=problem.seq_k, too_long=Fault.MAX_SEQLEN_K)
            batch = self._checks.check_offsets(queries, None, self._shortens)
        else:
            keys = Side(tensors.cu_seqlens_k, problem.tokens_k, problem.seq_k, Fault.CU_SEQLENS_K, Fault.MAX_SEQLEN_K)
            batch = self._checks.check_offsets(queries, keys, self._shortens)
        tensors = tensors._replace(cu_seqlens_q=batch.offsets_q, cu_seqlens_k=batch.offsets_k)
        if self._copies:
            tensors = padding.with_unseen_keys_zeroed(problem, tensors, by_key_range=False)
        if self._needs_finite_neighbours:
            k, v = padding.finite_copies(batch, batch.offsets_k, tensors.k, tensors.v)
            tensors = tensors._replace(k=k, v=v)
        return batch, tensors

    def _marked(self, result: Forward, batch: Batch) -> Forward:
        out, lse = result.out.contiguous(), None if result.lse is None else result.lse.contiguous()
        self._checks.mark(batch, (out,), lse)
        return Forward(out, lse, result.rng_state)


def _summed_over(batch: Batch, gradient: Tensor | None) -> Tensor | None:
    """One that all sequences add to is NaN if any is bad."""
    return None if gradient is None else gradient.where(~batch.is_bad.any(), torch.nan)


def _queries(problem: Problem, tensors: Any) -> Side:
    return Side(tensors.cu_seqlens_q, problem.tokens_q, problem.seq_q, Fault.CU_SEQLENS_Q, Fault.MAX_SEQLEN_Q)


class _CheckedOffsets(Backend):
    """For offsets that the host has checked. All that is left is to fill the tokens outside them."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def forward(self, problem: Problem, tensors: Any) -> Forward:
        result = (self._backend.cache if problem.call == "cache" else self._backend.forward)(problem, tensors)
        for span in _outside(tensors.cu_seqlens_q, problem.tokens_q):
            result.out[span] = 0
            if result.lse is not None:
                result.lse[:, span] = -torch.inf
        return result

    cache = forward

    def backward(
        self, problem: Problem, tensors: Any, saved: Forward, d_out: Tensor, d_lse: Tensor | None
    ) -> Gradients:
        gradients = self._backend.backward(problem, tensors, saved, d_out, d_lse)
        for x, offsets in zip(gradients, (tensors.cu_seqlens_q, *[tensors.cu_seqlens_k] * 2), strict=False):
            assert x is not None
            for span in _outside(offsets, len(x)):
                x[span] = 0
        return gradients


def _outside(offsets: Tensor, tokens: int) -> Sequence[slice]:
    ends = offsets.tolist()
    return (slice(ends[0]), slice(ends[-1], None)) if ends[0] or ends[-1] < tokens else ()
