"""The examples and the training benchmark, at their smallest."""

import json
import runpy

import pytest
import torch

from tests.support.helpers import ROOT

pytest.importorskip("transformers")


def load(path):
    return runpy.run_path(str(ROOT / path))


def test_ci_runs_the_readmes_test_command():
    command = 'pip install -e ".[dev]" && pytest -n auto'
    assert command in (ROOT / "README.md").read_text() and command in (ROOT / ".ci" / "run").read_text()


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_the_derivatives_benchmark_compares_equal_tangents():
    rows = load("benchmarks/derivatives.py")["main"](["--tokens", "32", "--heads", "1", "--dims", "16"])
    assert [row["difference"] < 2**-6 and row["ms"].keys() == {"attnhub", "math"} for row in rows] == [True, True]


def test_packed_finetuning_learns():
    losses = load("examples/packed_finetuning.py")["main"](["--tiny", "--steps", "12", "--learning-rate", "3e-3"])
    assert losses[-1] < losses[0] / 2


def test_paged_decoding_gives_the_tokens_of_generate(device):
    example = load("examples/paged_decoding.py")
    model = example["tiny_model"]().to(device)
    prompts = [[5], list(range(14)), list(range(40, 73))]  # two of them cross into a new page
    expected = [
        model.generate(torch.tensor([prompt], device=device), max_new_tokens=16, do_sample=False)[0, len(prompt) :]
        for prompt in prompts
    ]
    assert example["generate"](model, prompts, 16) == [tokens.tolist() for tokens in expected]


def test_paged_decoding_prints_a_line_for_each_prompt(capsys):
    load("examples/paged_decoding.py")["main"](["--tiny", "--new-tokens", "3", "one", "and two"])
    assert [len(json.loads(line)) for line in capsys.readouterr().out.splitlines()] == [3, 3]


def benchmark_rows(benchmark, tmp_path, *arguments):
    benchmark["main"](["--tiny", "--steps", "2", "--runs", "2", "--json", str(tmp_path / "out.json"), *arguments])
    models = json.loads((tmp_path / "out.json").read_text())["models"]
    return models, {(name, row["implementation"]): row for name, model in models.items() for row in model["rows"]}


@pytest.fixture
def benchmark_script(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # so that what the script sets is undone
    return load("benchmarks/training_step.py")


def test_the_training_benchmark_compares_like_with_like(benchmark_script, tmp_path, capsys):
    models, rows = benchmark_rows(benchmark_script, tmp_path, "--implementations", "attnhub", "sdpa", "eager")
    assert list(models) == ["qwen2-7b", "gemma-2-9b", "gpt-oss"]
    failed = {key for key, row in rows.items() if row["failure"]}
    assert failed - {("gemma-2-9b", "sdpa")} == {("gpt-oss", "sdpa")}
    for name, model in models.items():
        assert model["deterministic_losses_identical"] is True
        assert (len(model["tokens"]), len(rows[name, "attnhub"]["ms"])) == (4, 2)
        assert model["tokens"][0] != model["tokens"][1] and model["tokens"][:2] != model["tokens"][2:]
        assert rows[name, "attnhub"]["losses"] == pytest.approx(rows[name, "eager"]["losses"], abs=0.01)
    # Newer releases of transformers refuse what older ones got wrong.
    assert ("gemma-2-9b", "sdpa") in failed or rows["gemma-2-9b", "sdpa"]["notes"] == ["drops the softcap"]
    assert "failed: ValueError" in capsys.readouterr().out
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_training_benchmark_notices_documents_that_see_each_other(benchmark_script, tmp_path, monkeypatch):
    def without_packing(self, batch):
        return batch | {"attention_mask": torch.ones_like(batch["input_ids"])}

    monkeypatch.setattr(benchmark_script["Trainer"], "inputs", without_packing)
    _, rows = benchmark_rows(benchmark_script, tmp_path, "--models", "qwen2-7b", "--implementations", "sdpa")
    assert rows["qwen2-7b", "sdpa"]["failure"] == "RuntimeError: documents attend to each other"
