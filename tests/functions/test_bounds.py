"""A mask's bounds never claim what a score contradicts, and settle the blocks of the usual masks."""

import operator
from random import Random
from typing import get_args
from unittest import mock

import pytest
import torch

import attnhub
from attnhub.bench.suite import MaskName, mask_function
from attnhub.functions import evaluation
from attnhub.functions.bounds import with_bounds
from attnhub.functions.tracing import trace_mask
from tests.support.helpers import DEVICE, PORTABLE

CPU = torch.device("cpu")
REDUCTIONS = {"lowest": lambda x: x.amin(-1, keepdim=True), "highest": lambda x: x.amax(-1, keepdim=True)}
COMPARISONS = operator.lt, operator.le, operator.gt, operator.eq, operator.ne


def bounds_and_truth(function, blocks, size):
    """Whether each block keeps all and keeps some: by the bounds, and by each score."""
    traced, tokens = trace_mask(function, CPU)[0], torch.arange(blocks * size, dtype=torch.int32).view(blocks, size)
    program, zero = with_bounds(traced.text), torch.tensor(0, dtype=torch.int32)
    with mock.patch.dict(evaluation._OPERATORS, REDUCTIONS):
        values = evaluation.evaluate(program, traced, (None, zero, zero, tokens[:, None], tokens[None]))
    bounds = [values[at].expand(blocks, blocks, 1)[..., 0] for at in program.results]
    dense = attnhub.block_mask(function, (1, 1, tokens.numel(), tokens.numel()), device=CPU).to_dense()
    dense = dense.view(blocks, size, blocks, size)
    return bounds, [dense.all((1, 3)), dense.any((1, 3))]


def random_number(draw, depth):
    """A function of (i, j). Some of its values overflow int32, lie outside a table, or are NaN."""
    if not depth:
        n, table = draw.choice([1, 2, 3, 6, 9]), torch.tensor([draw.randint(-4, 4) for _ in range(12)])
        huge = (table * (2**29 - 1)).int()
        return draw.choice([
            lambda i, j: i // n - 4, lambda i, j: 3 - j // n, lambda i, j: table[i // 3], lambda i, j: table[j // n],
            lambda i, j: huge[i // 3], lambda i, j: huge[j // 2], lambda i, j: i - j, lambda i, j: (j > n).int(),
            lambda i, j: torch.where(j <= i, (i * j) % n, 0),
        ])  # fmt: skip
    x, y, test = random_number(draw, depth - 1), random_number(draw, depth - 1), random_test(draw, depth - 1)
    floats = torch.tensor([0.5, torch.nan, -2.0, torch.inf])
    join = draw.choice([
        operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.and_, torch.minimum,
        torch.maximum, lambda a, b: (a - b).abs(), lambda a, b: -(a + b), lambda a, b: (a * b).int(),
        lambda a, b: (floats[a] > b / 2).int(), lambda a, b: (a.float() - b).sign().int(),
    ])  # fmt: skip
    return draw.choice([*[lambda *at: join(x(*at), y(*at))] * 4, lambda *at: torch.where(test(*at), x(*at), y(*at))])


def random_test(draw, depth):
    x, y, compare = random_number(draw, depth), random_number(draw, 0), draw.choice(COMPARISONS)
    if not depth or draw.random() < 0.5:
        return lambda *at: compare(x(*at), y(*at))
    p, q, r = (random_test(draw, depth - 1) for _ in range(3))
    return draw.choice([
        lambda *at: p(*at) & ~q(*at), lambda *at: p(*at) | q(*at), lambda *at: p(*at) ^ q(*at),
        lambda *at: torch.where(p(*at), q(*at), r(*at)), lambda *at: p(*at) == q(*at), lambda *at: x(*at).bool(),
    ])  # fmt: skip


def test_no_score_contradicts_the_bounds():
    settled = 0
    for seed in range(300):
        test = random_test(Random(seed), 1 + seed % 2)
        bounds, truth = bounds_and_truth(lambda b, h, i, j, test=test: test(i, j), blocks=12, size=3)
        assert not (bounds[0] & ~truth[0]).any() and not (~bounds[1] & truth[1]).any(), seed
        settled += (bounds[0] == bounds[1]).float().mean() / 300
    assert settled > 0.3


@pytest.mark.parametrize("name", get_args(MaskName))
def test_few_full_or_empty_blocks_of_the_benchmarks_masks_are_left_open(name):
    bounds, truth = bounds_and_truth(mask_function(name, 1024, 1, CPU), blocks=64, size=16)
    assert ((bounds[0] != bounds[1]) & (truth[0] == truth[1])).float().mean() < 0.02


@pytest.mark.skipif(not PORTABLE, reason="needs Triton")
@pytest.mark.parametrize("name", ["documents", "streaming", "chosen_blocks"])
def test_the_kernel_tests_no_score_of_a_settled_block(name):
    from attnhub.backends.functions import codegen, summary

    mask = attnhub.block_mask(mask_function(name, 1100, 1, DEVICE), (1, 1, 1100, 1100), device=DEVICE)
    expected, stripes = mask.blocks.clone(), trace_mask(lambda b, h, i, j: (j & True).bool(), DEVICE)[0].text
    mask.blocks.zero_()
    with (
        mock.patch.object(summary, "mask_function", lambda text: codegen.mask_function(stripes)),
        mock.patch.object(summary, "_launcher", summary.Launcher()),
    ):
        summary.summarize(mask)  # any block that it tests now comes out as partial
    assert torch.equal(mask.blocks, expected)
