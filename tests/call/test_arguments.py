"""Every argument is declared in the table, and reaches the key, the problem, the ops and the backend from there."""

import inspect
import shutil
from unittest import mock

import pytest
import torch

import attnhub
from attnhub.api.explain import checked_call
from attnhub.call.arguments import SCALARS, SCALARS_OF, TENSORS, TENSORS_OF, TUPLE_OF
from tests.support.fakes import ALL_FEATURES
from tests.support.helpers import ROOT, ints, qkv, run_python

FUNCTIONS = {"dense": attnhub.attention, "packed": attnhub.varlen_attention, "cache": attnhub.kvcache_attention}
OUTSIDE_THE_TABLE = {"backend", "layout", "max_seqlen_q", "max_seqlen_k"}
NEW = {"k_new": torch.ones(2, 4, 4, 32), "v_new": torch.ones(2, 4, 4, 32)}
ROTARY = {"rotary_cos": torch.ones(9, 4), "rotary_sin": torch.ones(9, 4)}
FP8 = {name: torch.ones(2, 9, 4, 32).to(torch.float8_e4m3fn) for name in ("k_cache", "v_cache")}
# For each optional argument, what the call needs beside it, and keywords that put it to use.
USES = {
    "causal": ({"causal": False}, {"causal": True}),
    "window": ({}, {"window": (1, 0)}),
    "return_lse": ({}, {"return_lse": True}),
    "scale": ({}, {"scale": 2.0}),
    "softcap": ({}, {"softcap": 2.0}),
    "dropout_p": ({}, {"dropout_p": 0.5}),
    "deterministic": ({}, {"deterministic": True}),
    "finite_padding": ({}, {"finite_padding": True}),
    "batch_invariant": ({}, {"batch_invariant": True}),
    "allow_int8": ({}, {"allow_int8": True}),
    "k_scale": ({}, FP8 | {"k_scale": torch.ones(())}),
    "v_scale": ({}, FP8 | {"v_scale": torch.ones(())}),
    "tree_mask": ({}, {"tree_mask": torch.ones(2, 4, 4).bool()}),
    "finite_cache": ({}, {"finite_cache": True}),
    "rotary_interleaved": (NEW | ROTARY, {"rotary_interleaved": True}),
    "bias": ({}, {"bias": torch.ones(1, 1, 1, 9)}),
    "sinks": ({}, {"sinks": torch.ones(4)}),
    "alibi_slopes": ({}, {"alibi_slopes": torch.ones(4)}),
    "mask": ({}, {"mask": torch.ones(1, 1, 1, 9).bool()}),
    "block_mask": ({}, {"mask": attnhub.block_mask(lambda b, h, i, j: j <= i, (1, 1, 4, 9), device="cpu")}),
    "score_mod": ({}, {"score_mod": lambda score, b, h, i, j: 2 * score}),
    "key_start": ({}, {"key_range": (ints(1, 1), None)}),
    "key_end": ({}, {"key_range": (None, ints(5, 5))}),
    "cu_seqlens_q": ({}, {"q": torch.ones(8, 4, 32), "cu_seqlens_q": ints(0, 4, 8)}),
    "cache_starts": ({}, {"cache_starts": ints(1, 1)}),
    "page_table": ({}, {"page_table": ints(1, 0)[:, None]}),
    "k_new": ({}, NEW),
    "v_new": ({}, NEW),
    "rotary_cos": (NEW, ROTARY),
    "rotary_sin": (NEW, ROTARY),
}
OPTIONAL = [
    pytest.param(kind, row, id=f"{kind}-{row.name}")
    for row in (*SCALARS, *TENSORS)
    for kind in row.calls
    if kind not in getattr(row, "required_by", ())
]


def plain_call(kind):
    q, k, v = qkv(2, 4, keys=9)
    if kind == "packed":
        sizes = {"cu_seqlens_q": ints(0, 4), "cu_seqlens_k": ints(0, 9), "max_seqlen_q": 4, "max_seqlen_k": 9}
        return {"q": q[0], "k": k[0], "v": v[0], **sizes}
    return {"q": q, "k": k, "v": v} if kind == "dense" else {"q": q, "k_cache": k, "v_cache": v, "cache_lengths": 5}


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_a_signature_has_the_arguments_and_the_defaults_of_the_table(kind):
    parameters = inspect.signature(FUNCTIONS[kind]).parameters
    keyword_of = {"key_start": "key_range", "key_end": "key_range", "block_mask": "mask"}
    tensors = {keyword_of.get(row.name, row.name) for _, row in TENSORS_OF[kind]}
    assert parameters.keys() - OUTSIDE_THE_TABLE == tensors | {row.name for row in SCALARS_OF[kind]}
    defaults = {row.name: row.default for row in SCALARS_OF[kind]} | ({"causal": True} if kind == "cache" else {})
    assert {name: parameters[name].default for name in defaults} == defaults


def test_every_field_of_the_tensors_has_a_row():
    assert {*TUPLE_OF["dense"]._fields, *TUPLE_OF["cache"]._fields} - {"seed"} == {row.name for row in TENSORS}


@pytest.mark.parametrize("through_the_op", [False, True])
@pytest.mark.parametrize(("kind", "row"), OPTIONAL)
def test_an_argument_reaches_the_backend_after_a_call_without_it(kind, row, through_the_op, stage):
    backend, (needs, use) = stage.add_backend("fake"), USES[row.name]
    without, method = plain_call(kind) | needs, "cache" if kind == "cache" else "forward"
    with (
        mock.patch.object(backend, method, wraps=getattr(backend, method)) as run,
        torch.autograd.forward_ad.dual_level() if through_the_op else torch.no_grad(),
    ):
        for arguments in without, without | use:
            FUNCTIONS[kind](**arguments, backend="fake")
    before, after = (call.args[0]._replace(traced=False) for call in run.call_args_list)
    assert before != after
    operands = [arguments.pop(name) for name in list(arguments)[:3]]
    if row.name != "window":  # the guards cut off the keys behind it
        assert after == checked_call(*operands, arguments)[0]
    if hasattr(row, "convert"):
        assert getattr(run.call_args.args[1], row.name) is not None


@pytest.mark.parametrize(("kind", "row"), [each for each in OPTIONAL if each.values[1].feature])
def test_a_backend_that_does_not_declare_an_arguments_feature_is_refused(kind, row, stage):
    features = [name for name in ALL_FEATURES if name != row.feature.name]
    stage.add_backend("fake", features=features, dropout="seeded" if "dropout" in features else None)
    needs, use = USES[row.name]
    FUNCTIONS[kind](**plain_call(kind) | needs, backend="fake")
    with pytest.raises(attnhub.UnsupportedError, match="does not support"):
        FUNCTIONS[kind](**plain_call(kind) | needs | use, backend="fake")


EDITS = {
    "api/attention.py": [
        ("    key_range: Sequence", "    temperature: float | None = None,\n    key_range: Sequence"),
        ("        allow_int8,\n", "        allow_int8, temperature,\n"),
    ],
    "call/arguments.py": [
        (
            '    Scalar("finite_cache"',
            '    Scalar("temperature", DENSE, scalars.optional_number, None, Feature("temperature", "temperature", '
            '"temperature={}"), "float?"),\n    Scalar("finite_cache"',
        )
    ],
    "call/problem.py": [("needs a gradient\n", "needs a gradient\n    temperature: float | None = None\n")],
}  # fmt: skip
USE_THE_NEW_ARGUMENT = """
import sys, pytest, torch
sys.path.insert(0, sys.argv[1])
import attnhub
from attnhub.registry.specs import fallback, registry

q = torch.randn(1, 4, 2, 8, requires_grad=True)
with pytest.raises(attnhub.UnsupportedError, match="does not support temperature=0.0"):
    attnhub.attention(q, q, q, temperature=0.0)
spec = fallback().model_dump()
registry().specs["sdpa-chunked"] = type(fallback())(**spec | {"features": [*spec["features"], "temperature"]})
with attnhub.record() as decisions, torch.autograd.forward_ad.dual_level():  # which goes through the ops
    for temperature in 2, None:
        attnhub.attention(q, q, q, temperature=temperature).sum().backward()
print([decision.problem.temperature for decision in decisions])
"""


def test_a_new_scalar_takes_three_files(tmp_path):
    """The steps of docs/architecture.md, on a copy."""
    for folder in "attnhub", "backends", "configs":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for name, edits in EDITS.items():
        file = tmp_path / "attnhub" / name
        for old, new in edits:
            assert file.read_text().count(old) == 1
            file.write_text(file.read_text().replace(old, new))
    assert run_python("-c", USE_THE_NEW_ARGUMENT, tmp_path).stdout.strip() == "[2.0, None]"
