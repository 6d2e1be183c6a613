"""Running our host code on meta tensors of many sizes and layouts, and noting each launch in place of making it."""

import collections
import contextlib
import functools
import random
from dataclasses import replace
from unittest import mock

import torch
import triton

from attnhub.api.explain import checked_call
from attnhub.api.masks import block_mask
from attnhub.backends.common.launch import Launcher
from attnhub.conformance.case import Case
from attnhub.functions.block_mask import BlockMask
from attnhub.functions.program import Function
from attnhub.plugin import Backend
from tests.support.compile_ahead import StubDriver, _inputs, launch_call, make_backend
from tests.support.stub_launches import plain

_STRIDED = {"q", "k", "v", "bias", "mask", "k_cache", "v_cache", "k_new", "v_new"}
_LENGTHS = [1, 2, 16, 17, 48, 100, 257, 512, 640, 1000, 2400, 4096]
_STEP = Case("cache", heads=1, dim=8, causal=True)
_STEPS = {
    "page_size": [None, 16, 256], "append": [False, True], "cache_starts": [False, True], "window": [None, (16, 0)],
    "packed_queries": [False, True],
}  # fmt: skip


@contextlib.contextmanager
def _noting():
    """Yields a list that receives (key, build, launch): what we look a binary up by, and what Triton would."""
    noted = []
    binder_of = functools.cache(lambda kernel: kernel.create_binder()[-1])

    def note(self, kernel, grid, arguments, device, variant, tile=None, warps=4, overlaps=False):
        build = str(binder_of(kernel)(*arguments)[1]), warps
        noted.append(((kernel.fn.__name__, self, kernel.fn, tile, variant), build, (grid, tile, plain(arguments))))

    with (
        mock.patch.object(triton.runtime.driver, "_active", StubDriver("sm_90")),
        mock.patch.object(Launcher, "launch", note),
    ):
        yield noted


def _relaid(x, draw, strided):
    """Mostly `x`, so that two calls often differ in one thing only. Otherwise at another address, or other strides."""
    if isinstance(x, BlockMask):
        return replace(x, function=_relaid(x.function, draw, True))
    if isinstance(x, Function):
        return replace(x, tensors=tuple(_relaid(each, draw, True) for each in x.tensors))
    if x is None or draw.random() < 0.85:
        return x
    strides = list(x.stride())
    if strided and draw.random() < 0.7:
        at = draw.randrange(x.ndim)
        strides[at] = draw.choice([0, 1, 17, strides[at] + 8, strides[at] + 16, 2 * strides[at], 2**31, 2**31 + 8])
    offset = 0 if strides != list(x.stride()) else draw.choice([1, 2, 8])
    return x.new_empty(2**50).as_strided(x.shape, strides, offset)


class _Relaying(Backend):
    """Passes calls on with tensors in other layouts, and without what a Problem does not promise."""

    def __init__(self, prepare, seed):
        self._prepare, self._draw = prepare, random.Random(seed)

    def _relaid(self, tensors):
        draw = self._draw
        found = {name: _relaid(x, draw, name in _STRIDED) for name, x in tensors._asdict().items()}
        if found.get("key_start") is not None and draw.random() < 0.3:
            found[draw.choice(["key_start", "key_end"])] = None
        if found.get("rotary_cos") is not None and draw.random() < 0.3:
            half, dtype = draw.choice([8, 16]), draw.choice([tensors.q.dtype, torch.float32])
            found["rotary_cos"] = found["rotary_sin"] = tensors.q.new_empty(len(tensors.rotary_cos), half, dtype=dtype)
        return type(tensors)(**found)

    def forward(self, problem, tensors):
        return self._prepare(problem).forward(problem, self._relaid(tensors))

    def cache(self, problem, tensors):
        return self._prepare(problem).cache(problem, self._relaid(tensors))

    def backward(self, problem, tensors, saved, d_out, d_lse):
        out, lse, d_lse = (
            _relaid(x, self._draw, False) for x in (saved.out, saved.lse, self._draw.choice([d_lse, None]))
        )
        saved, d_out = saved._replace(out=out, lse=lse), _relaid(d_out, self._draw, True)
        return self._prepare(problem).backward(problem, self._relaid(tensors), saved, d_out, d_lse)


def _resized(case, draw):
    batch, queries, keys = draw.choice([1, 2, 3, 70]), draw.choice(_LENGTHS), draw.choice(_LENGTHS)
    if case.call == "cache":
        queries = draw.choice([1, 1, 2, 40])
    case = replace(case, queries=(queries,) * batch, keys=(keys,) * batch)
    return replace(
        case, alibi=case.alibi and draw.choice(["h", "bh"]), bias=case.bias and draw.choice(["hqk", "bhqk", "k", "qk"]),
        scale=case.scale and draw.choice([0.3, 1.0, -1.0]),
    )  # fmt: skip


def _run(prepare, case, seed, layouts):
    """One size, in several layouts and with either setting of TF32."""
    draw, backend, matmul = random.Random(seed), _Relaying(prepare, seed), torch.backends.cuda.matmul
    with mock.patch.object(torch, "randn", lambda shape, **_: torch.empty(shape, device="meta")):
        inputs = _inputs(_resized(case, draw))
    precision = matmul.fp32_precision
    try:
        for _ in range(layouts):
            matmul.fp32_precision = draw.choice(["ieee", "tf32"])
            launch_call(backend, inputs.q, inputs.k, inputs.v, inputs.keywords, case.grad)
    finally:
        matmul.fp32_precision = precision


def _builds_by_key(noted):
    """For each kernel, how many builds Triton would choose under each of our keys."""
    builds, counts = collections.defaultdict(set), collections.defaultdict(list)
    for key, build, _ in noted:
        builds[key].add(build)
    for key, own in builds.items():
        counts[key[0]].append(len(own))
    return dict(counts)


def builds_of_each_variant(name, case, sizes, layouts):
    backend = make_backend(name, "sm_90")
    with _noting() as noted:
        for seed in range(sizes):
            _run(backend.prepare, case, seed, layouts)
    return _builds_by_key(noted)


def builds_of_each_variant_of_the_guards(calls):
    from attnhub.backends.guards import kernels
    from attnhub.backends.guards.batch import Side
    from attnhub.call.faults import Fault

    draw = random.Random(0)

    def side(batch):
        offsets = _relaid(torch.empty(batch + 1, dtype=torch.int32, device="meta"), draw, False)
        return Side(offsets, draw.choice(_LENGTHS), draw.choice(_LENGTHS), *draw.sample(list(Fault), 2))

    with _noting() as noted:
        for _ in range(calls):
            count = draw.choice([1, 2, 16])
            batch = kernels.check_offsets(side(count), draw.choice([None, side(count)]), draw.random() < 0.5)
            shape, dtype = (draw.choice(_LENGTHS), draw.choice([1, 16]), 8), draw.choice([torch.half, torch.float])
            results = [_relaid(torch.empty(shape, dtype=dtype, device="meta"), draw, False) for _ in range(3)]
            lse = _relaid(torch.empty(shape[:2], device="meta"), draw, False)
            kernels.mark(batch, results[: draw.choice([1, 3])], draw.choice([None, lse]))
            step = replace(_resized(_STEP, draw), **{name: draw.choice(values) for name, values in _STEPS.items()})
            with mock.patch.object(torch, "randn", lambda shape, **_: torch.empty(shape, device="meta")):
                inputs = _inputs(step)
            problem, tensors, _ = checked_call(inputs.q, inputs.k, inputs.v, inputs.keywords)
            tensors = type(tensors)(*(_relaid(x, draw, False) for x in tensors))
            kernels.check_cache(problem, tensors, draw.choice([None, batch.is_bad]), draw.choice([-2, 2**31 - 2]))
    return _builds_by_key(noted)


def launches_prepared_afresh_and_once(name, case, calls):
    """The launches of the same calls, when each is prepared for itself, and when the first of its kind prepared it."""
    backend, first, found = make_backend(name, "sm_90"), {}, []

    def prepare_once(problem):
        sizes = dict.fromkeys(["batch", "seq_q", "seq_k", "tokens_q", "tokens_k", "equal_lengths"])
        kind = problem._replace(**sizes, bias_shape=bool(problem.bias_shape), mask_shape=bool(problem.mask_shape))
        return first.setdefault(kind, backend.prepare(problem))

    for prepare in backend.prepare, prepare_once:
        with _noting() as noted:
            for seed in range(calls):
                _run(prepare, case, seed, 1)
        found.append([repr(launch) for _, _, launch in noted])
    return *found, len(first)


def builds_of_closures(lengths):
    """How many builds each kernel needs, when every length comes with new closures of the same code."""
    backend, builds = make_backend("triton-cuda", "sm_90"), collections.defaultdict(set)
    with _noting() as noted:
        for step, seq in enumerate(lengths, 1):
            q = torch.empty(8, seq, 8, 64, dtype=torch.half, device="meta", requires_grad=True)
            ids, table = q.new_empty(seq, dtype=torch.long), q.new_empty(8, step, requires_grad=True)
            mask = block_mask(lambda b, h, i, j: (ids[i] == ids[j]) & (i - j < 8 * step), (1, 1, seq, seq))  # noqa: B023
            keywords = {"mask": mask, "score_mod": lambda s, b, h, i, j: s / step + table[h, (i - j) % step]}  # noqa: B023
            launch_call(backend, q, q, q, keywords)
    for (name, _, _, tile, _), build, _ in noted:
        builds[name].add((tile, build))
    return {name: len(own) for name, own in builds.items()}
