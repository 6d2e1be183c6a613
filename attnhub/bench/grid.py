"""The tuner's default grid: a seeded sample of the shapes and features that models use."""

import itertools
from random import Random
from typing import Any

from attnhub.registry.workloads import Workload

_UNGROUPED, _GROUPED = (16, 16), (32, 8)
_LENGTHS = (128, 200, 256, 290, 384, 577, 720, 1024, 1500, 2048, 3000, 4096, 8192, 16384)
_FEATURES: tuple[dict[str, Any], ...] = (
    {"window": (255, 0)}, {"window": (1023, 0)}, {"window": (127, 0), "sinks": True}, {"softcap": 30.0},
    {"alibi": True}, {"dropout": 0.1}, {"deterministic": True}, {"bias": True, "causal": False},
    {"mask": True, "causal": False}, {"key_range": True}, {"dtype": "float32"},
)  # fmt: skip


def default_grid() -> list[Workload]:
    draw, grid = Random(0), []

    def add(seq: int, dim: int, tokens: int | None = None, **fields: Any) -> None:
        heads = fields.pop("heads", None) or draw.choice((_UNGROUPED, _UNGROUPED, _GROUPED))
        batch = max(1, (tokens or draw.choice((8192, 16384, 32768))) // seq)
        sizes: dict[str, Any] = {"batch": batch, "seq": seq}
        if fields.pop("packed", False):
            sizes = {"lengths": [seq, *(draw.randint(seq // 16, seq) for _ in range(min(batch, 48)))]}
        grid.append(Workload(heads=heads, dim=dim, **sizes, **fields))

    for dim, causal in itertools.product((64, 128), (False, True)):
        for seq in _LENGTHS:
            add(seq, dim, causal=causal)
        for seq, tokens in (64, 64), (512, 512), (1024, 1024), (2048, 2048), (4096, 4096):  # too few to fill a GPU
            add(seq, dim, tokens, causal=causal)
        for seq in 256, 1024, 4096:
            add(seq, dim, causal=causal, packed=True)
    for (dim, dim_v), causal, seq in itertools.product(
        ((32, None), (80, None), (96, None), (192, 128), (192, None), (256, None)), (False, True), (300, 1024, 4096)
    ):
        add(seq, dim, dim_v=dim_v, causal=causal)
    for dim, (seq, seq_k) in itertools.product((64, 128), ((4096, 77), (1024, 512), (128, 4096), (16, 8192))):
        add(seq, dim, 8 * seq, seq_k=seq_k, causal=seq < seq_k)
    for features, (dim, seq) in itertools.product(_FEATURES, ((64, 512), (64, 2048), (128, 1536), (128, 4096))):
        add(seq, dim, 2**21 // dim, **{"causal": True} | features)  # with less, a window times only the launch
    for features in {"softcap": 30.0}, {"window": (1023, 0)}, {"deterministic": True}, {"packed": True}:
        add(4096, 256, 8192, causal=True, **features)
    add(2048, 512, 2048, causal=True)
    for dim, seq_k in itertools.product((64, 80, 128), (200, 400)):
        add(3072, dim, 32768, seq_k=seq_k)
    for dim, seq, causal in (48, 1024, False), (48, 3072, False), (80, 2048, False), (80, 2048, True):
        add(seq, dim, causal=causal)
    for heads in _UNGROUPED, _GROUPED:  # grouping changes which backward pass wins these
        for seq, seq_k in (512, 4096), (1024, 8192), (2048, 16384):
            add(seq, 128, 4096, seq_k=seq_k, heads=heads, causal=True)
        for seq in 6144, 12288:
            add(seq, 128, 12288, heads=heads, causal=True, deterministic=True)
        add(6144, 256, 12288, heads=heads, causal=True, softcap=30.0)
    for dim, (batch, cache), page in itertools.product(
        (64, 128, 256), ((1, 16384), (8, 2048), (96, 2048)), (None, 256)
    ):
        grid.append(Workload(batch=batch, cache=cache, heads=_GROUPED, dim=dim, page=page, ragged=bool(page)))
    for dim, batch in itertools.product((64, 128), (20, 56, 160)):
        grid.append(Workload(batch=batch, cache=3072, heads=_GROUPED, dim=dim, page=64, ragged=True))
    for dim, seq, page in itertools.product((64, 128), (8, 64, 1024), (None, 16)):
        grid.append(Workload(batch=4, seq=seq, cache=4096, heads=_GROUPED, dim=dim, page=page))
    return grid + _short_and_lopsided()


def _short_and_lopsided() -> list[Workload]:
    """Calls with too few tiles along one axis to fill a GPU, or with tiles that are mostly empty."""
    fields: list[dict[str, Any]] = []
    for dim in 64, 128:
        fields += [
            {"dim": dim, "batch": 2048, "seq": 16},
            {"dim": dim, "batch": 512, "seq": 56},
            {"dim": dim, "batch": 1, "seq": 32, "seq_k": 32768},
            {"dim": dim, "batch": 3, "seq": 100, "seq_k": 12288},
            {"dim": dim, "batch": 2, "seq": 1, "seq_k": 4096, "heads": _GROUPED},
            {"dim": dim, "batch": 2, "seq": 12288, "seq_k": 60},
            {"dim": dim, "batch": 1, "seq": 24576, "seq_k": 256},
            {"dim": dim, "batch": 1, "seq": 49152, "seq_k": 640},
            {"dim": dim, "lengths": (6000, 90, 1800, 400, 3100, 700), "window": (96, 96)},
            {"dim": dim, "lengths": (9000, 300, 5000, 2500, 8000, 1200), "window": (256, 256)},
        ]
    fields += [{"dim": 32, "batch": 2**16 // seq, "seq": seq} for seq in (25, 64)]
    fields += [
        {"dim": dim, "batch": 2**16 // seq, "seq": seq, "bias": True} for dim, seq in ((32, 36), (32, 144), (64, 197))
    ]
    fields += [{"dim": 64, "batch": 2**14 // seq, "seq": seq, "dropout": 0.1} for seq in (96, 256)]
    fields += [{"dim": 64, "batch": 32, "seq": 160, "dropout": 0.1, "key_range": True}]
    return [Workload.model_validate({"heads": _UNGROUPED} | each) for each in fields]
