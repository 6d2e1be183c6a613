"""The error of a large call against float64, on a sample that the oracle can afford."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnhub.call.problem import Problem
from attnhub.conformance.oracle import reference
from attnhub.registry.workloads import Call

_ROWS = 128
_SCORES_AT_ONCE = 2**23

_Index = tuple[int | slice, ...]


class Part(NamedTuple):
    at: _Index
    truth: Tensor


@dataclass(frozen=True)
class Sample:
    """One sequence's last key head and its query heads.

    Of the output and dq it holds the last rows, which see the most keys. dk and dv are summed over every row, since a
    long sum is where they go wrong.
    """

    parts: dict[str, Part]  # the output, and then dq, dk and dv if there are gradients

    def errors(self, out: Tensor, gradients: Sequence[Tensor] = ()) -> dict[str, float]:
        """Of the output, and of dq, dk and dv if they are given: each relative to its largest true value."""
        sizes = {name: float(part.truth.abs().max()) if part.truth.numel() else 0 for name, part in self.parts.items()}
        errors = {}
        for (name, (index, truth)), x in zip(self.parts.items(), (out, *gradients), strict=False):
            # Where each query sees one key, dq and dk are 0, and a kernel leaves the rounding of terms like dv's.
            size = sizes[name] if sizes[name] > 1e-12 else sizes.get("dv", 0)
            errors[name] = float((x.detach()[index] - truth).abs().max()) / max(size, 1e-6) if truth.numel() else 0.0
        return errors

    def error(self, out: Tensor, gradients: Sequence[Tensor] = ()) -> float:
        """The largest of the errors, or NaN."""
        return float(torch.tensor([*self.errors(out, gradients).values()], dtype=torch.float64, device="cpu").max())


def sample_truth(problem: Problem, call: Call, d_out: Tensor | None) -> Sample | None:
    """None where the truth would depend on a dropout or tree mask, or on a cache that the call changes."""
    if problem.dropout_p or problem.appends or problem.tree_mask or problem.is_empty:
        return None
    q, k, v = (x.detach() for x in call[:3])
    if call.keywords.get("layout") == "bhsd":
        transposed = Call(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), call.keywords | {"layout": "bshd"})
        sample = sample_truth(problem, transposed, None if d_out is None else d_out.transpose(1, 2))
        assert sample is not None
        parts = sample.parts.items()
        return Sample({name: Part((at[0], at[2], at[1]), truth.transpose(0, 1)) for name, (at, truth) in parts})

    last, heads = problem.batch - 1, slice(problem.heads - problem.heads // problem.kv_heads, None)
    queries: _Index = (last, slice(None), heads)
    last_rows: _Index = (last, slice(-_ROWS, None), heads)
    keys: _Index = (last, slice(None), slice(-1, None))
    if problem.call == "packed":
        last = int(call.keywords["cu_seqlens_q"].diff().argmax())
        keys = (slice(*call.keywords["cu_seqlens_k"][last : last + 2].tolist()), slice(-1, None))
    if problem.call == "packed" or problem.packed_queries:
        start, end = call.keywords["cu_seqlens_q"][last : last + 2].tolist()
        queries, last_rows = (slice(start, end), heads), (slice(max(start, end - _ROWS), end), heads)
    keywords = _keywords_of_sequence(problem, call.keywords, last, heads)
    k, v = (x[keys][None].double() if problem.page_size is None else x[:, :, -1:].double() for x in (k, v))

    seq_q = len(q[queries])
    of_last_rows = _at_rows(problem, keywords, slice(max(seq_q - _ROWS, 0), seq_q))
    out = reference(q[last_rows][None].double(), k, v, **of_last_rows)[0][0].detach()
    if d_out is None:
        return Sample({"the output": Part(last_rows, out)})
    dq, dk, dv = _gradients(problem, q[queries][None].double(), k, v, d_out[queries][None].double(), keywords)
    gradients = {"dq": Part(last_rows, dq[0, -_ROWS:]), "dk": Part(keys, dk[0]), "dv": Part(keys, dv[0])}
    return Sample({"the output": Part(last_rows, out), **gradients})


def _keywords_of_sequence(problem: Problem, given: dict[str, Any], sequence: int, heads: slice) -> dict[str, Any]:
    """Those of a call on one sequence and some heads. Unless the call is packed, the sequence is the last."""
    keywords = {name: x for name, x in given.items() if x is not None and not name.startswith(("cu_", "max_"))}
    if problem.score_mod:
        keywords["score_mod"] = _shifted(keywords["score_mod"], sequence, heads.start, 0)
    for name in ({"bias"} if problem.block_mask else {"bias", "mask"}) & keywords.keys():
        x = keywords[name].detach()
        keywords[name] = x[(None,) * (4 - x.ndim)].expand(-1, problem.heads, problem.seq_q, -1)[-1:, heads]
    for name in {"alibi_slopes", "sinks"} & keywords.keys():
        keywords[name] = keywords[name].expand(problem.batch, -1)[sequence, heads].detach()
    if problem.latent and len(scales := {"k_scale", "v_scale"} & keywords.keys()) == 1:  # it serves for both
        keywords["k_scale"] = keywords["v_scale"] = keywords[scales.pop()]
    for name in {"k_scale", "v_scale"} & keywords.keys():
        keywords[name] = keywords[name].expand(problem.batch, problem.kv_heads)[-1:, -1:]
    for name in {"cache_lengths", "cache_starts", "page_table"} & keywords.keys():
        keywords[name] = keywords[name][sequence:] if isinstance(keywords[name], Tensor) else keywords[name]
    if "key_range" in keywords:
        keywords["key_range"] = [None if side is None else side[sequence:] for side in keywords["key_range"]]
    return keywords


def _shifted(score_mod: Callable[..., Any], sequence: int, head: int, query: int) -> Callable[..., Any]:
    """For a part of the call that starts at these."""
    return lambda score, b, h, i, j: score_mod(score, b + sequence, h + head, i + query, j)


def _at_rows(problem: Problem, keywords: dict[str, Any], rows: slice) -> dict[str, Any]:
    """The sample's keywords, with the bias, the mask and the score function of these rows alone."""
    found = {name: keywords[name][:, :, rows] for name in ("bias", "mask") if isinstance(keywords.get(name), Tensor)}
    if problem.block_mask:
        batch, heads, group = problem.batch, problem.heads, problem.heads // problem.kv_heads
        spans = slice(batch - 1, batch), slice(heads - group, heads), rows, slice(0, problem.seq_k)
        found["mask"] = keywords["mask"].part(*spans)
    if problem.score_mod:
        found["score_mod"] = _shifted(keywords["score_mod"], 0, 0, rows.start)
    return keywords | found


@torch.enable_grad()
def _gradients(
    problem: Problem, q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, keywords: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """Of one sequence, a block of rows at a time: all of its scores at once may not fit in memory."""
    (_, seq_q, heads, _), seq_k = q.shape, k.shape[1]
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    totals = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
    step = max(_ROWS, _SCORES_AT_ONCE // (heads * max(seq_k, 1)))
    for start in range(0, seq_q, step):
        rows = slice(start, min(start + step, seq_q))
        positions = torch.arange(seq_k - seq_q, seq_k, device=q.device)[rows]
        out = reference(q[:, rows], k, v, **_keywords_of_rows(problem, keywords, rows, positions, seq_k))[0]
        for total, part in zip(totals, torch.autograd.grad(out, (q, k, v), d_out[:, rows]), strict=True):
            total += part
    return totals


def _keywords_of_rows(
    problem: Problem, keywords: dict[str, Any], rows: slice, positions: Tensor, seq_k: int
) -> dict[str, Any]:
    """The oracle would take these rows for the last, so what depends on their positions becomes a mask and a bias."""
    keywords = _at_rows(problem, keywords, rows)
    ahead = (torch.arange(seq_k, device=positions.device) - positions[:, None])[None, None]
    mask = torch.ones_like(ahead, dtype=torch.bool)
    if problem.left is not None:
        mask &= ahead >= -problem.left
    if problem.right is not None:
        mask &= ahead <= problem.right
    if "mask" in keywords:
        mask = mask & keywords["mask"]
    bias = keywords.get("bias")
    if "alibi_slopes" in keywords:
        alibi = -keywords["alibi_slopes"].double()[:, None, None] * ahead.abs()
        bias = alibi if bias is None else bias + alibi
    return keywords | {"causal": False, "window": None, "alibi_slopes": None, "mask": mask, "bias": bias}
