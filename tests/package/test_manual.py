"""The README and the docs are true to the code: their programs run, and their commands, signatures and links exist."""

import inspect
import re
import shlex
import types

import pytest
import torch
import typer.main

import attnhub
from attnhub.cli import app
from tests.support.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, *languages):
    return [text for language, text in FENCE.findall(page.read_text()) if language in languages]


def pages_with(*languages):
    return [pytest.param(page, id=page.stem) for page in PAGES if blocks(page, *languages)]


def a_model_and_its_inputs(monkeypatch):
    q, k, v = torch.randn(3, 2, 4, 4, 8, requires_grad=True)

    def model(batch):
        return types.SimpleNamespace(loss=torch.nn.functional.scaled_dot_product_attention(*batch).sum())

    return {"attnhub": attnhub, "torch": torch, "q": q, "k": k, "v": v, "model": model, "batch": (q, k, v)}


def one_rank(monkeypatch):
    for name, value in {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_PORT": 0}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    return {}


def tiny_pretrained_models(monkeypatch):
    transformers, diffusers = pytest.importorskip("transformers"), pytest.importorskip("diffusers")
    from diffusers.models import attention_dispatch

    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    transformers.LlamaForCausalLM(config).save_pretrained("HuggingFaceTB/SmolLM2-135M")  # a folder hides the hub's
    transformer = diffusers.FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2, axes_dims_rope=(4, 4, 8)
    )
    registry = attention_dispatch._AttentionBackendRegistry
    monkeypatch.setattr(registry, "_active_backend", registry._active_backend)  # a model sets it for the process
    return {"prompts": [[3, 4, 5], [6]], "pipeline": types.SimpleNamespace(transformer=transformer)}


# What a page leaves to its reader. Any other page must run as it stands.
GIVEN = {
    "migrating": a_model_and_its_inputs,
    "routing": a_model_and_its_inputs,
    "tuning": a_model_and_its_inputs,
    "distributed": one_rank,
    "transformers": tiny_pretrained_models,
}


# The blocks of plugins.md are the files of a package, which registry/test_plugins.py installs.
@pytest.mark.parametrize("page", [page for page in pages_with("python") if page.id != "plugins"])
def test_a_pages_programs_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names = GIVEN[page.stem](monkeypatch) if page.stem in GIVEN else {}
    try:
        for number, block in enumerate(blocks(page, "python"), 1):
            exec(compile(block, f"{page.name}, block {number}", "exec"), names)
    finally:
        attnhub.uninstall()
    assert "out" not in names or names["out"].isfinite().all()


@pytest.mark.parametrize("page", pages_with("console", "sh"))
def test_commands_have_the_options_and_files_shown(page):
    commands = typer.main.get_command(app).commands
    for line in "".join(blocks(page, "console", "sh")).splitlines():
        for part in line.removeprefix("$ ").split(" && "):
            words = (
                shlex.split(part, comments=True) if line.startswith(("$", "attnhub ", "python ", "torchrun ")) else []
            )
            if words[:1] == ["attnhub"] and words[1] != "run":
                known = {name for option in commands[words[1]].params for name in option.opts + option.secondary_opts}
                assert {word for word in words if word.startswith("--")} <= known, line
            for script in filter(re.compile(r"(benchmarks|examples)/.*\.py").fullmatch, words):
                source = (ROOT / script).read_text()
                assert all(f'"{word}"' in source for word in words[words.index(script) :] if word.startswith("--")), (
                    line
                )


@pytest.mark.parametrize("block", blocks(ROOT / "docs" / "api.md", "text"), ids=lambda block: block.split("(")[0])
def test_signatures_are_the_functions_own(block):
    names = {}
    exec(f"def shown({block.strip().partition('(')[2].replace(', *, ...', '')}: pass", names)
    shown, real = (
        [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]
        for function in (names["shown"], getattr(attnhub, block.split("(")[0]))
    )
    assert shown == (real[: len(shown)] if "..." in block else real)


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_one_table_has_every_environment_variable():
    sources = [file for package in ("attnhub", "backends") for file in (ROOT / package).rglob("*.py")]
    used = {name for file in sources for name in re.findall(r"\bATTNHUB_[A-Z_]+", file.read_text())}
    assert used == set(
        re.findall(r"^\| `(ATTNHUB_\w+)`", (ROOT / "docs" / "troubleshooting.md").read_text(), re.MULTILINE)
    )
