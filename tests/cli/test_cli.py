"""The `attnhub` command. Most tests call it in this process; verify's need plugins, and so processes of their own."""

import json
import sys
from typing import NamedTuple

import pytest
import torch

import attnhub
from attnhub.cli import bench, main
from attnhub.conformance.worker import QUICK_CASES
from attnhub.registry.specs import registry
from tests.support.helpers import meta_qkv, run_python

WORKLOADS = """
"[red]tiny[/red]" = { batch = 2, seq = 16, heads = [4, 2], dim = 8, causal = true, dtype = "float32" }
capped = { seq = 16, heads = [1, 1], dim = 8, softcap = 5.0, sinks = true, dtype = "float32" }
step = { batch = 3, cache = 32, heads = [4, 2], dim = 8, page = 4, dtype = "float32" }
"""


class Result(NamedTuple):
    status: int
    out: str
    errors: str

    def json(self):
        assert self.status == 0, self.errors
        return json.loads(self.out)


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    (tmp_path / "layers.toml").write_text(WORKLOADS)
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["attnhub", *line.split()])
        with pytest.raises(SystemExit) as stopped:
            main()
        return Result(stopped.value.code or 0, *capsys.readouterr())

    return run


def test_the_module_runs_as_a_program():
    printed = json.loads(run_python("-m", "attnhub", "info", "--gpu", "RTX 4090", "--json").stdout)
    assert printed == attnhub.capabilities("RTX 4090").model_dump(mode="json")


def test_help_lists_the_commands(command):
    status, out, _ = command("--help")
    assert status == 0
    assert all(name in out for name in ("info", "explain", "bench", "verify"))


def test_the_version(command):
    assert command("--version") == (0, f"attnhub {attnhub.__version__}\n", "")


@pytest.mark.parametrize("gpu", [None, "h100", "mi300x"])
def test_info_prints_the_capabilities(command, gpu):
    line, expected = "info" if gpu is None else f"info --gpu {gpu}", attnhub.capabilities(gpu)
    assert command(line) == (0, f"{expected}\n", "")
    assert command(f"{line} --json").json()["backends"].keys() == registry().specs.keys()


def test_explain_prints_the_decision(command):
    q, k, v = meta_qkv(2, 512, 8, 64, torch.float16, kv_heads=2, grad=True)
    expected = attnhub.explain(q, k, v, causal=True, window=(100, 0), gpu="a100")
    line = "explain --gpu a100 --batch 2 --seq 512 --heads 8 --kv-heads 2 --dim 64 --dtype fp16"
    line += " --causal --window 100 0 --grad"
    assert command(line) == (0, f"{expected}\n", "")
    assert command(f"{line} --json").json() == {
        "forward": expected.forward, "backward": expected.backward, "basis": expected.basis,
        "outranked": expected.outranked, "rejected": expected.rejected,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"call": "dense", "seq_q": 4096, "dtype": torch.bfloat16, "right": None, "grad": False}),
        ("--seq 5 --seq-k 9 --head-dim 48 --dim-v 24", {"seq_q": 5, "seq_k": 9, "dim": 48, "dim_v": 24}),
        ("--window -1 7 --softcap 30 --dropout 0.25", {"left": None, "right": 7, "softcap": 30, "dropout_p": 0.25}),
        ("--alibi --key-range --deterministic", {"alibi": True, "key_range": True, "deterministic": True}),
        ("--seq 8 --bias --mask", {"bias_shape": (1, 32, 8, 8), "mask_shape": (1, 1, 8, 8), "bias_grad": False}),
        ("--bias --sinks --lse --backward", {"bias_grad": True, "sinks_grad": True, "lse_grad": True}),
        ("--packed --batch 3 --seq 10", {"call": "packed", "batch": 3, "tokens_q": 30}),
        ("--cache 64", {"call": "cache", "seq_q": 1, "seq_k": 64, "finite_cache": False}),
        ("--cache 64 --seq 4 --page 16 --finite-cache", {"seq_q": 4, "page_size": 16, "finite_cache": True}),
    ],
)
def test_every_flag_of_explain_reaches_the_call(command, monkeypatch, flags, expected):
    decisions, explain = [], attnhub.explain
    monkeypatch.setattr(attnhub, "explain", lambda *a, **k: decisions.append(explain(*a, **k)) or decisions[0])
    assert command(f"explain --gpu h100 {flags}").status == 0
    assert {name: getattr(decisions[0].problem, name) for name in expected} == expected


def test_a_call_that_the_chosen_backend_refuses_exits_with_its_reasons(command):
    status, out, errors = command("explain --gpu a100 --backend fa2 --dim 512")
    assert (status, out) == (1, "")
    assert "fa2: does not support head dim 512" in errors


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("info --gpu h1000x", "'h1000x'"),
        ("explain --heads 8 --kv-heads 3", "the options: the 3 key/value heads must divide the 8 query heads"),
        ("explain --dtype bflaot16", "Did you mean 'bfloat16'"),
        ("explain --seq 0", "seq: Input should be greater than 0"),
        ("explain --cache 0", "cache: Input should be greater than 0"),
        ("explain --packed --batch -1", "batch: Input should be greater than 0"),
        ("explain --packed --batch 2000000000", "--packed takes at most"),
        ("explain --packed --cache 64", "does not go with --cache"),
        ("explain --batch 99999999999999999999", "batch: Input should be less than"),
        ("explain --batch 2000000000 --seq 2000000000", "cannot make inputs"),
        ("explain --dropout 1", "dropout: Input should be less than 1"),
        ("explain --softcap nan", "softcap: Input should be a finite number"),
        ("explain --window -2 0", "window.0: "),
        ("explain --page 16", "page does not go with"),
        ("explain --finite-cache", "--finite-cache needs --cache"),
        ("explain --cache 64 --grad", "--grad does not go with --cache"),
        ("explain --backend fa33", "Did you mean 'fa3'"),
        ("bench --backend fa33", "Did you mean 'fa3'"),
        ("bench --workloads absent.toml", "absent.toml: No such file"),
        ("bench --workloads layers.toml stepp", "Did you mean 'step'"),
        ("bench --workloads ~nobody.toml", "~nobody.toml: No such file"),
        ("tune --backend fa3,-fa3", "leaves nothing to measure"),
        ("verify --backend fa33", "Did you mean 'fa3'"),
    ],
)
def test_bad_input_gets_one_clear_line(command, line, words):
    status, out, errors = command(line)
    assert (status, out, errors.count("\n")) == (2, "", 1)
    assert errors.startswith("attnhub: ")
    assert words in errors


@pytest.mark.parametrize(
    ("line", "words"), [("explain --seq many", "seq"), ("bnech", "bnech"), ("info --gpus", "gpus")]
)
def test_a_malformed_command_line_names_the_word(command, line, words):
    status, out, errors = command(line)
    assert (status, out) == (2, "")
    assert words in errors


BENCH = "bench --workloads layers.toml --rounds 1 --backend auto --backend sdpa-chunked --backend fa2-rocm"


def test_bench_reports_times_speeds_and_errors_that_agree(command):
    rows = command(f"{BENCH} --json").json()["results"]
    found = {(row["workload"], row["mode"], row["backend"]): row for row in rows}
    flops, cache_bytes = 2 * 4 * (16 * 17 // 2) * 2 * (8 + 8), 3 * 32 * 2 * (8 + 8) * 4
    for backend in "auto", "sdpa-chunked":
        for mode, factor in ("forward", 1), ("training", 3.5):
            row = found["[red]tiny[/red]", mode, backend]
            assert row["tflops"] * 1e12 * row["ms"] / 1e3 == pytest.approx(flops * factor)
        row = found["step", "forward", backend]
        assert row["gbps"] * 1e9 * row["ms"] / 1e3 == pytest.approx(cache_bytes)
    assert len(rows) == 3 * 5
    for row in rows:
        if row["backend"] == "fa2-rocm":
            assert row["ms"] is None
            assert row["skipped"].startswith("fa2-rocm: ")
        else:
            assert 0 < row["error"] < 1e-5
    assert found["capped", "forward", "auto"]["route"] in registry().specs


def test_bench_prints_a_table_for_each_workload_that_is_named(command):
    status, out, _ = command(f"{BENCH} [red]tiny[/red] step")
    assert status == 0
    assert "[red]tiny[/red]" in out
    assert "capped" not in out
    assert (out.count("TFLOP/s"), out.count("GB/s")) == (4, 2)
    assert out.count("Not timed in every pass (--json says why): fa2-rocm") == 2


def test_bench_reads_and_draws_under_the_home_folder(command, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    (home := tmp_path / "home").mkdir()
    (tmp_path / "layers.toml").rename(home / "layers.toml")
    monkeypatch.setenv("HOME", str(home))
    assert command("bench --workloads=~/layers.toml --rounds 1 --backend auto --plot=~/bench.PNG step").status == 0
    assert (home / "bench.PNG").read_bytes().startswith(b"\x89PNG")


def test_bench_refuses_a_folder_for_its_picture_before_it_measures(command, tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "bench.png").mkdir()
    assert command(f"{BENCH} --plot bench.png") == (2, "", "attnhub: bench.png: Is a directory\n")


def test_a_bench_that_is_stopped_reports_what_it_finished_and_keeps_an_earlier_picture(command, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    compare = bench.compare

    def stopped_at_the_cache(call, *arguments):
        if "cache_lengths" in call.keywords:
            raise KeyboardInterrupt
        return compare(call, *arguments)

    monkeypatch.setattr(bench, "compare", stopped_at_the_cache)
    (tmp_path / "bench.svg").write_text("earlier")
    status, out, _ = command(f"{BENCH} --json --plot bench.svg")
    assert status == 130
    assert {row["workload"] for row in json.loads(out)["results"]} == {"[red]tiny[/red]", "capped"}
    assert (tmp_path / "bench.svg").read_text() == "earlier"


PLUGINS = """
import os, subprocess, sys, time
from attnhub.backends.chunked.backend import Chunked

class Right(Chunked):
    def forward(self, problem, tensors):
        print("a kernel's chatter", end="")
        if problem.call == "packed":
            self.misbehave()
        return super().forward(problem, tensors)

    def misbehave(self):
        pass

class Wrong(Right):
    def backward(self, *arguments):
        gradients = super().backward(*arguments)
        return gradients._replace(k=gradients.k * 1.2)

class Raises(Right):
    def misbehave(self):
        raise RuntimeError("no kernel image")

class Crashes(Right):
    def misbehave(self):
        print("last words", flush=True)
        os.kill(os.getpid(), 9)

class Quits(Right):
    def misbehave(self):
        sys.exit(0)

class Hangs(Right):
    def forward(self, problem, tensors):
        # Like a stuck compiler: it talks, makes no progress, and outlives the worker until nobody listens.
        subprocess.run([sys.executable, "-uc", "import time\\nwhile True: print('working'); time.sleep(0.1)"])

def __getattr__(name):
    if name not in NAMES:
        raise AttributeError(name)
    return {
        "name": name, "summary": name, "adapter": f"suspects:{name.title()}", "architectures": ["*"],
        "calls": ["dense", "packed"], "dtypes": ["bfloat16"], "head_dim": {"min": 64, "max": 64},
        "features": ["gqa", "causal"],
    }
"""
NAMES = ["right", "wrong", "raises", "crashes", "quits", "hangs"]


@pytest.fixture(scope="module")
def verify(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    (folder / "suspects.py").write_text(f"NAMES = {NAMES}\n{PLUGINS}")
    (info := folder / "suspects-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: suspects\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[attnhub.backends]\n" + "".join(f"{n} = suspects:{n}\n" for n in NAMES))
    return lambda line: run_python("-m", "attnhub", "verify", *line.split(), path=[folder], check=False, timeout=300)


def test_verify_passes_a_right_backend(verify):
    done = verify("--backend right --json")
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["machine"]["torch"] == torch.__version__
    assert report["backends"].keys() == {"right"}
    counts = report["backends"]["right"]["counts"]
    assert counts["passed"] >= 3
    assert sum(counts.values()) == len(QUICK_CASES)
    assert report["backends"]["right"]["findings"] == []


def test_verify_reports_wrong_results_errors_and_crashes(verify):
    done = verify("--backend wrong,raises,crashes,quits")
    assert done.returncode == 1
    assert done.stdout.count("FAULTY") == 4
    for words in (
        "- wrong, case gqa, wrong: dk is off by",
        "- raises, case packed-causal, failed: RuntimeError: no kernel image",
        "- crashes, case packed-causal, crashed: exit status -9.",
        "last words",
        "- quits, case packed-causal, crashed: exit status 0.",
        "To avoid: ATTNHUB_BACKEND=-wrong",
    ):
        assert words in done.stdout


def test_verify_reports_a_hang(verify):
    done = verify("--backend hangs --timeout 2 --json")
    assert done.returncode == 1
    findings = json.loads(done.stdout)["backends"]["hangs"]["findings"]
    assert findings == [{"case": "gqa", "kind": "hung", "detail": "no progress for 2 s"}]


def test_verify_says_why_there_is_nothing_to_verify(command):
    name, status = next(
        item for item in attnhub.capabilities().backends.items() if "rocm" in item[0] and not item[1].available
    )
    result = command(f"verify --backend {name}")
    assert result.status == 1
    assert f"{name}: {status.reason}" in result.errors
