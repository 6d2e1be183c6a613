"""ATTNHUB_CHECK=1 names a backend that is wrong, and is silent about those that are right."""

from dataclasses import replace

import pytest
import torch

import attnhub
from attnhub.api.explain import function_for
from attnhub.conformance.case import Case, Inputs
from tests.support.fakes import staged
from tests.support.helpers import BACKENDS, only, qkv

CHECKED = [name for name in BACKENDS if name != "sdpa-chunked"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
TRAINING = Case(queries=(40, 40), heads=4, kv_heads=2, dim=32, bias="hqk", sinks=True, return_lse=True)
APPENDS = {
    "dense": Case("cache", (2, 2, 2), (20, -1, 7), dim=32, causal=True, append=True, rotary="halves"),
    "paged": Case("cache", (5, 3, 1), (14, -1, 7), dim=32, causal=True, append=True, page_size=4, packed_queries=True),
}


@pytest.fixture(autouse=True)
def checking(monkeypatch):
    monkeypatch.setenv("ATTNHUB_CHECK", "1")


@pytest.fixture
def suspect(tmp_path):
    with staged(tmp_path) as stage:
        yield stage.add_backend("suspect")


def spoil(backend, method, field, change):
    honest = getattr(backend, method)

    def spoilt(*arguments):
        result = honest(*arguments)
        return result._replace(**{field: change(getattr(result, field).clone())})

    setattr(backend, method, spoilt)


def nudge(x):
    """One value off by a quarter of the largest."""
    x[(0,) * x.ndim] += x.nan_to_num(0, 0, 0).abs().max() / 4
    return x


def run(inputs, backend, d_out=None):
    """Both passes. Returns the output and the gradients."""
    operands = [inputs.q, inputs.k, inputs.v]
    leaves = [x for x in (*operands, inputs.keywords.get("bias"), inputs.keywords.get("sinks")) if x is not None]
    for x in leaves:
        x.requires_grad_(inputs.case.call != "cache")
    with attnhub.record() as decisions:
        out, _ = function_for(inputs.keywords)(*operands, **inputs.keywords, backend=only(backend))
    assert decisions[0].forward == backend
    if inputs.case.call == "cache":
        return [out]
    return [out, *torch.autograd.grad(out, leaves, inputs.random(*out.shape) if d_out is None else d_out)]


def run_on_cpu(case):
    return run(Inputs(case, torch.device("cpu")), "suspect")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("method", "field", "words"),
    [
        ("forward", "out", "output"),
        ("forward", "lse", "LSE"),
        *[("backward", name, f"gradient of {name}") for name in ("q", "k", "v", "bias", "sinks")],
    ],
)
def test_one_wrong_value_names_the_backend_and_the_call(suspect, method, field, words, dtype):
    case = replace(TRAINING, dtype=dtype)
    run_on_cpu(case)
    spoil(suspect, method, field, nudge)
    call = f"dense {str(dtype)[6:]} B2 Sq40 Sk40 H4/2 D32"
    with pytest.raises(
        RuntimeError, match=rf"suspect disagrees .* the {words} of this call \({call}.*: 1 of .*=-suspect"
    ):
        run_on_cpu(case)


@pytest.mark.parametrize("setting", ["", "0", "false"])
def test_nothing_is_compared_unless_asked(suspect, monkeypatch, setting):
    right = run_on_cpu(TRAINING)[0]
    monkeypatch.setenv("ATTNHUB_CHECK", setting)
    spoil(suspect, "forward", "out", nudge)
    assert (run_on_cpu(TRAINING)[0] != right).sum() == 1


@pytest.mark.parametrize(
    ("method", "case"), [("forward", Case("packed", (9, 0, 30), tail=3)), *[("cache", c) for c in APPENDS.values()]]
)
def test_packed_and_cache_calls_are_compared(suspect, method, case):
    run_on_cpu(case)
    spoil(suspect, method, "out", nudge)
    with pytest.raises(RuntimeError, match=rf"suspect disagrees .* output of this call \({case.call}"):
        run_on_cpu(case)


@pytest.mark.parametrize("case", APPENDS.values(), ids=APPENDS)
@pytest.mark.parametrize(("cache", "words"), [("k_cache", "keys"), ("v_cache", "values")])
def test_a_right_output_does_not_hide_a_forgotten_append(suspect, case, cache, words):
    honest = suspect.cache
    suspect.cache = lambda problem, tensors: honest(
        problem, tensors._replace(**{cache: getattr(tensors, cache).clone()})
    )
    with pytest.raises(RuntimeError, match=f"suspect disagrees .* appended {words}"):
        run_on_cpu(case)


@pytest.mark.parametrize(
    ("field", "change"),
    [("out", lambda x: x.index_fill(1, torch.tensor(3), torch.nan)), ("lse", lambda x: x.nan_to_num(neginf=0.0))],
    ids=["NaN from finite inputs", "a finite LSE for an empty row"],
)
def test_wrong_non_finite_values_are_found(suspect, field, change):
    spoil(suspect, "forward", field, change)
    with pytest.raises(RuntimeError, match="suspect disagrees"):
        run_on_cpu(replace(TRAINING, sinks=False))


@pytest.mark.parametrize("change", [torch.nan_to_num, nudge], ids=["scrubs it", "is wrong elsewhere"])
def test_nan_in_the_inputs_is_no_excuse(suspect, change):
    q, k, v = qkv()
    q[1, 5] = torch.nan
    spoil(suspect, "forward", "out", change)
    with pytest.raises(RuntimeError, match="suspect disagrees"):
        attnhub.attention(q, k, v, backend="suspect")


def test_a_huge_lse_in_one_row_does_not_excuse_the_others(suspect):
    bias = torch.zeros(1, 1, 24, 24).index_fill(2, torch.tensor(7), -1e30)
    spoil(suspect, "forward", "lse", lambda lse: lse + 0.1)
    with pytest.raises(RuntimeError, match=r"suspect disagrees .* LSE"):
        attnhub.attention(*qkv(), bias=bias, return_lse=True, backend="suspect")


def test_the_gradients_of_a_row_hidden_with_the_lowest_number_raise_an_alarm(monkeypatch):
    monkeypatch.setattr("attnhub.backends.adapters.sdpa_cpu.large_lse_bound", lambda _: None)  # the bare kernel
    bias = torch.zeros(1, 1, 24, 24).index_fill(2, torch.tensor(7), torch.finfo(torch.float32).min)
    out = attnhub.attention(*qkv(grad=True), bias=bias, backend="sdpa-cpu")
    out[:, 8:].sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match=r"sdpa-cpu disagrees .* gradient"):
        out.sum().backward()


def test_a_plugins_own_dropout_mask_is_no_fault_but_its_lse_is_still_compared(suspect):
    case = replace(TRAINING, dropout_p=0.5)
    assert all(x.isfinite().all() for x in run_on_cpu(case))
    spoil(suspect, "forward", "lse", nudge)
    with pytest.raises(RuntimeError, match=r"suspect disagrees .* LSE"):
        run_on_cpu(case)


def nan_key(x):
    x.k[0, 30, 0, 3] = torch.nan


def infinite_value(x):
    x.v[0, 30, 0, 3] = torch.inf


def equal_values(x):
    """dq and dk cancel to 0."""
    x.v[:] = 30 * x.v[:, :1]


def equal_keys(x):
    """dq cancels to 0."""
    x.k[:] = 3 * x.k[:, :1]


def opposite_values(x):
    """The output all but cancels."""
    x.q /= 100
    x.v[:, 1::2] = -x.v[:, ::2]


def peaked_scores(x):
    x.q *= 50


def loss_scale(x):
    """The gradients of the scores overflow float16."""
    x.v *= 30
    return x.random(*x.q.shape) * 8192


def run_if_supported(inputs, backend, d_out=None):
    try:
        return run(inputs, backend, d_out)
    except attnhub.UnsupportedError as refusal:
        assert refusal.__cause__ is None
        pytest.skip(f"{backend} does not declare this call")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "prepare", [nan_key, infinite_value, equal_values, equal_keys, opposite_values, peaked_scores, loss_scale]
)
@pytest.mark.parametrize("backend", CHECKED)
def test_awkward_inputs_raise_no_false_alarm(backend, prepare, dtype, device):
    inputs = Inputs(Case(queries=(40,), heads=1, dtype=dtype, causal=prepare is not opposite_values), device)
    out = run_if_supported(inputs, backend, prepare(inputs))[0]
    assert bool(out.isfinite().all()) == (prepare not in (nan_key, infinite_value))


@pytest.mark.parametrize(
    "case",
    [
        Case(queries=(60,), keys=(1,)),
        Case(queries=(30,), keys=(10,), causal=True),
        Case(queries=(40,), dropout_p=0.25),
        Case("packed", (9, 0, 30), tail=3, causal=True),
        replace(TRAINING, queries=(20,), dtype=torch.float32, bias_dtype=torch.bfloat16),
        *APPENDS.values(),
    ],
    ids=["one key", "empty rows", "dropout", "packed", "narrow bias", *APPENDS],
)
@pytest.mark.parametrize("backend", CHECKED)
def test_features_raise_no_false_alarm(backend, case, device):
    assert all(x.isfinite().all() for x in run_if_supported(Inputs(case, device), backend))
