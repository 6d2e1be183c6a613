"""The error of a large call against float64, on a sample that the oracle can afford."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attnhub._problem import Problem
from attnhub.bench.workloads import Call
from attnhub.conformance.oracle import reference

_ROWS = 128


@dataclass(frozen=True)
class Sample:
    """The last rows of the last sequence, for the query heads of the last key head. They see the most keys."""

    index: tuple[int | slice, ...]  # into q, the output or their gradients
    out: Tensor
    dq: Tensor | None

    def error(self, out: Tensor, dq: Tensor | None) -> float:
        """The larger of the two errors, each relative to the largest true value."""
        pairs = [(out, self.out)] + ([] if dq is None or self.dq is None else [(dq, self.dq)])
        errors = [
            (x.detach()[self.index] - truth).abs().max() / truth.abs().max().clamp(min=1e-6) for x, truth in pairs
        ]
        return float(torch.stack(errors).max())


def sample_truth(problem: Problem, call: Call, d_out: Tensor | None) -> Sample | None:
    """None where the truth would depend on a dropout mask, or on a cache that the call changes."""
    if problem.dropout_p or problem.appends or problem.packed_queries or problem.is_empty:
        return None
    q, k, v, keywords = call
    if keywords.get("layout") == "bhsd":
        transposed = Call(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), keywords | {"layout": "bshd"})
        sample = sample_truth(problem, transposed, None if d_out is None else d_out.transpose(1, 2))
        assert sample is not None
        (sequence, tokens, group), dq = sample.index, None if sample.dq is None else sample.dq.transpose(0, 1)
        return Sample((sequence, group, tokens), sample.out.transpose(0, 1), dq)
    last, heads = problem.batch - 1, slice(problem.heads - problem.heads // problem.kv_heads, None)
    keywords = {name: x for name, x in keywords.items() if x is not None and not name.startswith(("cu_", "max_"))}
    if problem.call == "packed":
        last = int(call.keywords["cu_seqlens_q"].diff().argmax())
        (start, end), key_span = (call.keywords[f"cu_seqlens_{side}"][last : last + 2].tolist() for side in "qk")
        index: tuple[int | slice, ...] = (slice(max(start, end - _ROWS), end), heads)
        k, v = k[None, slice(*key_span)], v[None, slice(*key_span)]
    else:
        index = (last, slice(-_ROWS, None), heads)
        if problem.page_size is None:
            k, v = k[last:], v[last:]

    for name in {"bias", "mask"} & keywords.keys():
        x = keywords[name]
        keywords[name] = x[-1:, heads if x.shape[1] > 1 else slice(None), -_ROWS:].detach()
    for name in {"alibi_slopes", "sinks"} & keywords.keys():
        keywords[name] = keywords[name].expand(problem.batch, -1)[last, heads].detach()
    for name in {"cache_lengths", "cache_starts", "page_table"} & keywords.keys():
        keywords[name] = keywords[name][last:] if isinstance(keywords[name], Tensor) else keywords[name]
    if "key_range" in keywords:
        keywords["key_range"] = [None if side is None else side[last:] for side in keywords["key_range"]]

    with torch.enable_grad():
        rows = q.detach()[index].double().requires_grad_(d_out is not None)
        out = reference(rows[None], k.detach()[:, :, -1:].double(), v.detach()[:, :, -1:].double(), **keywords)[0][0]
        dq = None if d_out is None else torch.autograd.grad(out, rows, d_out[index].double())[0]
    return Sample(index, out.detach(), dq)
