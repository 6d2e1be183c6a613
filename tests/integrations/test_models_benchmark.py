"""The benchmark of whole models, at its smallest."""

import json
import runpy

import pytest
import torch

import attnhub
from tests.support.helpers import ROOT

pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "benchmarks" / "models.py"))


def test_each_chosen_row_is_timed_on_both_sides(script, tmp_path, capsys):
    names, path = ["llama-b1", "bert-128", "vit-b1", "vit-b64"], tmp_path / "out.json"
    script["main"](["llama-b1", "bert-128", "vit-b", "--tiny", "--seconds", "0", "--json", str(path)])
    rows = json.loads(path.read_text())["rows"]
    assert list(rows) == names
    for result in (row[lengths] for row in rows.values() for lengths in ("repeated", "new")):
        assert len(result["attnhub"]) == len(result["sdpa"]) == 3 and result["routes"]
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[2::2]] == names


@pytest.mark.parametrize("name", ["llama-b8", "bert-512", "vit-train"])
def test_only_one_side_calls_attnhub_and_new_lengths_never_repeat(script, name, device):
    attnhub.register_transformers()
    row = script["ROWS"][name]
    model, seen = script["build"](row.model, True, torch.device(device)), set()
    for variant in range(3):
        step = row.make_step(model, 2, 32, variant)
        with attnhub.record() as decisions:
            script["milliseconds"](model, row, "sdpa", step)
            assert not decisions
            script["milliseconds"](model, row, "attnhub", step)
        lengths = {decision.problem.seq_k for decision in decisions}
        assert lengths and not lengths & seen
        seen |= lengths


def test_an_unknown_row_is_refused(script, capsys):
    with pytest.raises(SystemExit):
        script["main"](["gpt", "--tiny"])
    assert "no row starts with 'gpt'" in capsys.readouterr().err
