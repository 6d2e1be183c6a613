"""Each operator, and its derivative, means in a traced function what it means in torch."""

import re

import numpy as np
import pytest
import torch
from torch.nn import functional

import attnhub
from attnhub.functions.derivatives import with_derivatives
from attnhub.functions.evaluation import evaluate
from attnhub.functions.operators import NAMED
from attnhub.functions.tracing import trace_score
from tests.support.helpers import DEVICE, PORTABLE, ROOT, qkv

TABLE = torch.linspace(-2, 2, 12, device=DEVICE).view(3, 4)
FLAGS = torch.tensor([True, False, True], device=DEVICE)
NARROW = {dtype: (TABLE * 9).to(dtype) for dtype in (torch.int8, torch.int16, torch.int64, torch.half, torch.bfloat16)}

# Functions of a float x and of integers m and n, all of either sign. n is never 0.
EXPRESSIONS = {
    "arithmetic": lambda x, m, n: (2 - x) * x / n + 3 / (x * x + 1) - torch.add(m, x, alpha=2) + torch.sub(x, n) + (-x),
    "named arithmetic": lambda x, m, n: x.mul(m).div(n).true_divide(2).neg() + x.square() + (x.abs() + 1).reciprocal(),
    "floor division": lambda x, m, n: m // n + 100 * (m % n) + 1000 // n + m.floor_divide(7) + m.remainder(-7),
    "division by numbers": lambda x, m, n: sum(m * n // d + (m + n) // d + (m - n) % d for d in (1, -1, 3, -8)),
    "truncation": lambda x, m, n: torch.div(m, n, rounding_mode="trunc") + torch.div(x, 0.3, rounding_mode="floor"),
    "float remainder": lambda x, m, n: x % 0.75 + x % -1.5 + (m / 48).floor() + (m / 3).ceil(),
    "wide products": lambda x, m, n: (m * 100_003 * n * 100_019 + 2**40) % 1009,
    "bits": lambda x, m, n: (m & n) + (m | 5) + (m ^ n) + ~m + (m >> 2) + (m << 3) + 2 ** n.abs(),
    "named bits": lambda x, m, n: m.bitwise_and(n).bitwise_or(8).bitwise_xor(n).bitwise_not(),
    "powers": lambda x, m, n: x**3 + x.abs() ** 0.5 + (x.abs() + 1) ** -1.5 + 1.5**x + m**2 + x.pow(10.0) / 1e4,
    "roots": lambda x, m, n: (x * x + 1).sqrt() + (x * x + 2).rsqrt(),
    "roots of what is held at 0": lambda x, m, n: x.relu().sqrt() + x.clamp(min=0) ** 0.7 + x.relu().log().clamp(-1),
    "exponentials": lambda x, m, n: x.exp() + x.exp2() + x.abs().log() + x.abs().log2() + x.abs().log10(),
    "waves": lambda x, m, n: x.sin() + torch.cos(x) + x.tanh() + x.sigmoid() + x.erf() + x.abs().log1p(),
    "activations": lambda x, m, n: functional.relu(x) + functional.silu(x) + functional.softplus(x, 2.0, 3.0),
    "extremes": lambda x, m, n: torch.minimum(x, m) + torch.maximum(x, -x / 2) + torch.min(m, n) + m.max(n) + x.sign(),
    "clamps": lambda x, m, n: x.clamp(-1, 1) + x.clip(max=0.5) + m.clamp_min(3) + x.clamp_max(m),
    "comparisons": lambda x, m, n: sum(
        c * 2**at for at, c in enumerate([m < n, m <= n, x > m, m >= 0, m == n, m != 3, x.lt(0), m.ge(n), m.eq(2)])
    ),
    "logic": lambda x, m, n: (
        (torch.logical_or(m > 0, x < 0) & ~(n > 2) ^ m.logical_and(n)).int() + 2 * m.logical_xor(n).logical_not()
    ),
    "selection": lambda x, m, n: torch.where(m > 0, x, 2.0) + x.where(n > 0, m) + x.masked_fill(m == n, 7),
    "methods of a captured tensor": lambda x, m, n: TABLE[0, 0].where(m > 0, x) + FLAGS[0].where(m > 0, n > 0),
    "sizes": lambda x, m, n: x * TABLE[m % 3].size(-1) + TABLE[m % 3].shape[-1],
    "numpy's numbers": lambda x, m, n: x / np.sqrt(2) + m * np.int64(2) + m * np.True_,
    "conversions": lambda x, m, n: x.long() + (3 * x).int() + m.bool() + m.float() / 2 + m.to(x) + n.type_as(x).clone(),
    "constants": lambda x, m, n: torch.full_like(x, 3) + torch.ones_like(m) * x.new_full((), 0.5) + x.new_zeros(()),
    "detach": lambda x, m, n: x * x.detach(),
    "loads": lambda x, m, n: x * TABLE[m % 3, n % 4 - 4] + TABLE[1][m % 4] + FLAGS[(m + n) % 3] + TABLE[2, 1],
    "narrow loads": lambda x, m, n: sum(table[m % 3, (m + n) % 4].float() for table in NARROW.values()),
}  # fmt: skip
SIZE = 32


def as_score_mod(expression):
    return lambda score, b, h, i, j: expression(score, 3 * i - 40, torch.where(j < 9, j - 9, j - 8))


def truth_of(score_mod, scores):
    scores, indices = scores.double().requires_grad_(), torch.arange(SIZE, device=DEVICE)
    new = score_mod(scores, 0, 0, *torch.meshgrid(indices, indices, indexing="ij")).double()
    return new.detach(), torch.autograd.grad(new.sum(), scores)[0] if new.requires_grad else torch.zeros_like(new)


@pytest.fixture
def scores():
    return torch.randn(SIZE, SIZE, generator=torch.Generator().manual_seed(0)).to(DEVICE)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_in_plain_torch(name, scores):
    score_mod = as_score_mod(EXPRESSIONS[name])
    function, indices = trace_score(score_mod, scores), torch.arange(SIZE, device=DEVICE)
    program = with_derivatives(function.text)
    values = evaluate(program, function, (scores, None, None, indices[:, None], indices), torch.float64)
    for at, truth in zip(program.results, truth_of(score_mod, scores), strict=True):
        torch.testing.assert_close(values[at].expand_as(truth), truth)


@pytest.mark.skipif(not PORTABLE, reason="needs Triton")
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_in_triton(name, scores):
    from tests.support.function_kernel import apply_in_triton

    score_mod = as_score_mod(EXPRESSIONS[name])
    found = apply_in_triton(trace_score(score_mod, scores), scores)
    for got, truth in zip(found, truth_of(score_mod, scores), strict=True):
        torch.testing.assert_close(got, truth.float(), rtol=1e-5, atol=1e-5)


@pytest.mark.skipif(not PORTABLE, reason="needs Triton")
def test_division_by_a_number_is_exact_over_all_of_int32(scores):
    from tests.support.function_kernel import apply_in_triton

    x = torch.randint(1 - 2**31, 2**31, (SIZE, SIZE), generator=torch.Generator().manual_seed(0)).int().to(DEVICE)
    x[0, :4] = torch.tensor([2**31 - 1, 1 - 2**31, 0, -1])
    for divisor in 1, -1, 2, 7, -7, 641, 2**16, 2**16 + 1, 2**28 - 1, 1 - 2**28:
        quotients, rests = x // divisor, x % divisor

        def errors(score, b, h, i, j, divisor=divisor, quotients=quotients, rests=rests):
            return (x[i, j] // divisor != quotients[i, j]).int() + (x[i, j] % divisor != rests[i, j])

        assert not apply_in_triton(trace_score(errors, scores), scores)[0].any()


@pytest.mark.skipif(not PORTABLE, reason="needs Triton")
@pytest.mark.parametrize("curve", [torch.sin, torch.cos])
def test_sines_keep_float32s_accuracy_from_tiny_angles_to_a_million(curve, scores):
    from tests.support.function_kernel import apply_in_triton

    angles = scores * torch.logspace(-9, 6, SIZE, device=DEVICE)
    angles[0] = torch.arange(-16, 16) * torch.pi / 2
    angles[1, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    found = apply_in_triton(trace_score(lambda score, b, h, i, j: curve(score), angles), angles)[0]
    truth = curve(angles.double())
    torch.testing.assert_close(found.double(), truth, rtol=0, atol=5e-7, equal_nan=True)
    torch.testing.assert_close(found[2:, :12].double(), truth[2:, :12], rtol=5e-7, atol=0)
    assert not (found.abs() > 1).any()


def test_the_docs_list_every_operator():
    section = (ROOT / "docs" / "masks.md").read_text().split("### Operators")[1].split("\n#")[0]
    assert NAMED.keys() - set(re.findall(r"`(\w+)`", section)) == set()


def changes_an_alias(score, b, h, i, j):
    alias = score
    alias += j
    return score


def test_a_copy_may_change_in_place():
    def score_mod(score, b, h, i, j):
        copy = score.clone()
        copy *= 2
        return copy + score

    operands = qkv(device=DEVICE)
    expected = attnhub.attention(*operands, score_mod=lambda score, b, h, i, j: 3 * score)
    torch.testing.assert_close(attnhub.attention(*operands, score_mod=score_mod), expected)


def test_float64_is_never_rounded_unasked():
    times, operands = 1.7e9 + torch.arange(24, dtype=torch.float64), qkv(dtype=torch.float64)
    with pytest.raises(ValueError, match="the mask function reads a float64 tensor"):
        attnhub.block_mask(lambda b, h, i, j: times[j] <= times[i], (1, 1, 24, 24))
    found = attnhub.attention(*operands, score_mod=lambda s, b, h, i, j: s.double() - (times[i] - times[j]).abs())
    expected = attnhub.attention(*operands, bias=-(times[:, None] - times).abs()[None, None])
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (lambda s, b, h, i, j: s if i > j else -s, r"branches on a tensor.*torch\.where"),
        (lambda s, b, h, i, j: s + (0 < i < 4), r"branches on a tensor.*chained comparison"),
        (lambda s, b, h, i, j: torch.atan(s), r"uses the operator atan.*outside the function"),
        (lambda s, b, h, i, j: s.cumsum(0), "uses the operator cumsum"),
        (lambda s, b, h, i, j: s + float(i), "turns a tensor into a Python number"),
        (lambda s, b, h, i, j: s + [1, 2][h], "turns a tensor into a Python int"),
        (lambda s, b, h, i, j: s + TABLE[h], r"shape \(3, 4\) with 1 indices"),
        (lambda s, b, h, i, j: s + TABLE[h, :], "a slice"),
        (lambda s, b, h, i, j: s + TABLE[0, i / 2], r"with a float.*\.long\(\)"),
        (lambda s, b, h, i, j: s + sum(TABLE[h]), "iterates over a tensor"),
        (lambda s, b, h, i, j: s + torch.as_tensor(j), r"as torch\.tensor\(\) does"),
        (lambda s, b, h, i, j: s.__setitem__(i < j, 0), r"assigns to a part.*torch\.where"),
        (lambda s, b, h, i, j: round(s), "uses the operator __round__"),
        (changes_an_alias, "changes a value in place"),
        (lambda s, b, h, i, j: functional.relu(s, inplace=True) + s, "changes a value in place"),
        (torch.no_grad()(lambda s, b, h, i, j: s * 2), r"under no_grad.*\.detach"),
        (lambda s, b, h, i, j: s + TABLE.double()[0, j % 4], r"reads a float64 tensor.*\.float"),
        (lambda s, b, h, i, j: s + j.double(), "converts to float64"),
        (lambda s, b, h, i, j: s.max(), "max as a reduction"),
        (lambda s, b, h, i, j: s + i.to(torch.uint8), "converts to torch.uint8"),
        (lambda s, b, h, i, j: s + TABLE[0, j], "axis of size 4 with j, which runs up to 23"),
    ],
)
def test_what_cannot_be_run_is_named(score_mod, message):
    with pytest.raises(ValueError, match=f"score_mod .*{message}"):
        attnhub.attention(*qkv(device=DEVICE), score_mod=score_mod)
