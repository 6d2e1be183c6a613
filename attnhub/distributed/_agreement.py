"""Making sure that all ranks make the same call before any data moves, since a mismatch would hang or corrupt."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from attnhub.call.arguments import SCALARS
from attnhub.call.check_values import checking_requested
from attnhub.call.errors import UnsupportedError
from attnhub.call.inputs import Options, Tensors
from attnhub.distributed._ranks import Ranks

_REPORT_BYTES = 2048
_FAULT_CHARACTERS = 300  # JSON spends at most 6 bytes on an ASCII character
_FAULTS = {kind.__name__: kind for kind in (ValueError, TypeError, UnsupportedError, NotImplementedError)}


@contextlib.contextmanager
def agreement(function: str, ranks: Ranks, like: object) -> Iterator[dict[str, Any]]:
    """Every rank raises if the block raises on any, or if the terms that they put in the dict differ."""
    terms: dict[str, Any] = {"the function": function}
    try:
        yield terms
    except Exception as error:
        fault = str(error).encode("ascii", "replace").decode()[:_FAULT_CHARACTERS]
        _exchange({"fault": fault, "kind": type(error).__name__}, ranks, like)
        raise
    reports = _exchange({name: str(value) for name, value in terms.items()}, ranks, like)
    for rank, report in enumerate(reports):
        if "fault" in report:
            raise _FAULTS.get(report["kind"], RuntimeError)(f"rank {rank} cannot make this call: {report['fault']}")
    for name, first in reports[0].items():
        for rank, report in enumerate(reports):
            if report.get(name) != first:
                raise ValueError(
                    f"all ranks must agree on {name}, but rank 0 has {first} and rank {rank} has {report.get(name)}"
                )


def terms_of(tensors: Tensors, options: Options) -> dict[str, Any]:
    """What the ranks of an attention call must share. Their backends may differ."""
    return {
        **{f"the shape of {name}": tuple(x.shape) for name, x in zip("qkv", tensors[:3], strict=True)},
        "the dtype": tensors.q.dtype,
        "the device type": tensors.q.device.type,
        "causal and window": (options["left"], options["right"]),
        **{row.name: options[row.name] for row in SCALARS if row.name in options and row.name != "deterministic"},
        "the use of sinks": tensors.sinks is not None,
        "the shape of alibi_slopes": None if tensors.alibi_slopes is None else tuple(tensors.alibi_slopes.shape),
        "the use of key_range": (tensors.key_start is not None, tensors.key_end is not None),
        "which of q, k and v need gradients": [options["grad"] and x.requires_grad for x in tensors[:3]],
        "whether sinks needs a gradient": options["sinks_grad"],
    }


def compare_values(q: Tensor, tensors: Tensors, ranks: Ranks) -> Tensor:
    """Returns `q` if all ranks have the same sinks, slopes and key range. Their shapes must have been agreed on.

    A difference raises on the CPU. On a GPU it turns `q` to NaN, since to read the outcome would be to wait for it.
    """
    shared = {
        "sinks": tensors.sinks, "alibi_slopes": tensors.alibi_slopes, "the start of key_range": tensors.key_start,
        "the end of key_range": tensors.key_end,
    }  # fmt: skip
    values = {name: x.detach().flatten().double() for name, x in shared.items() if x is not None and x.numel()}
    if ranks.size == 1 or not values:
        return q
    own = torch.cat(list(values.values())).view(torch.int64)  # as bits, NaN equals itself
    everyone = own.new_empty((ranks.size, len(own)))
    dist.all_gather(list(everyone), own, group=ranks.group)
    differs = (everyone != own).any(0)
    if not _may_read(differs):
        return q.masked_fill(differs.any(), torch.nan)
    for name, part in zip(values, differs.split([len(x) for x in values.values()]), strict=True):
        if part.any():
            raise ValueError(f"all ranks must agree on {name}: each passes that of the whole sequence and of all heads")
    return q


def _may_read(x: Tensor) -> bool:
    return x.is_cpu or checking_requested(x.device)


def _exchange(report: dict[str, str], ranks: Ranks, like: object) -> list[dict[str, str]]:
    """A report has a fixed size, so this is the same collective whatever each rank was asked to do."""
    if ranks.size == 1:
        return [report]
    text = bytearray(json.dumps(report).encode().ljust(_REPORT_BYTES))
    own = torch.frombuffer(text, dtype=torch.uint8).to(_report_device(ranks, like))
    everyone = own.new_empty((ranks.size, _REPORT_BYTES))
    dist.all_gather(list(everyone), own, group=ranks.group)
    return [json.loads(row.tobytes()) for row in everyone.cpu().numpy()]


def _report_device(ranks: Ranks, like: object) -> torch.device:
    """The CPU if the group can use it: then nothing waits for the GPU."""
    kinds = [pair.split(":")[0] for pair in dist.get_backend_config(ranks.group).split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    return like.device if isinstance(like, Tensor) and like.device.type in kinds else torch.device(kinds[0])
