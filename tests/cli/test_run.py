"""`attnhub run`. Most tests stop at the command that it would execute, since each process with torch takes seconds."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from attnhub.cli import main
from tests.support.helpers import ROOT, run_python

SCRIPT = """
import json, os, sys
early = "torch" in sys.modules

from flash_attn import flash_attn_func
from flash_attn_interface import flash_attn_func as flash_attn_3_func
import xformers.ops as xops
import torch
import attnhub

q = torch.randn(1, 9, 2, 8)
with attnhub.record() as decisions:
    outs = [
        flash_attn_func(q, q, q, causal=True),
        flash_attn_3_func(q, q, q, causal=True),
        xops.memory_efficient_attention(q, q, q, xops.LowerTriangularMask()),
    ]
    expected = torch.nn.functional.scaled_dot_product_attention(*[q.transpose(1, 2)] * 3, is_causal=True)
torch.testing.assert_close(outs, [expected.transpose(1, 2)] * 3)
print(json.dumps([early, len(decisions), __name__, sys.argv, sys.path[0]]))
sys.exit(7)
"""

RANK = """
import torch
import sys
assert "attnhub" in sys.modules
import attnhub

with attnhub.record() as decisions:
    torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 2, 9, 8))
print("calls:", len(decisions))
"""


class Executed(Exception):
    pass


@pytest.fixture
def would_execute(monkeypatch, tmp_path):
    """The command and the environment that `python OPTIONS attnhub run ARGUMENTS` ends in."""

    def execve(_, command, environment):
        raise Executed(command, environment)

    def run(*arguments, options=()):
        monkeypatch.setattr(sys, "argv", ["attnhub", "run", *arguments])
        monkeypatch.setattr(sys, "orig_argv", ["python", *options, *sys.argv])
        with pytest.raises(Executed) as caught:
            main()
        return caught.value.args

    monkeypatch.setattr(os, "execve", execve)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT)]))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.py").write_text(RANK)
    return run


def output_of(command, environment):
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.skipif(
    any(map(find_spec, ["flash_attn", "flash_attn_3", "flash_attn_interface", "xformers"])),
    reason="needs the stand-ins",
)
def test_a_script_for_three_missing_packages_runs_as_under_python(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    done = run_python("-m", "attnhub", "run", script, "--help", "-m", "a b", check=False)
    assert done.returncode == 7, done.stderr
    assert json.loads(done.stdout) == [False, 4, "__main__", [str(script), "--help", "-m", "a b"], str(tmp_path)]


@pytest.mark.parametrize(
    ("options", "arguments", "expected"),
    [
        ([], ["script.py", "-x", "--", "y"], ["script.py", "-x", "--", "y"]),
        ([], ["-m", "package.module", "--help", "-m"], ["-m", "package.module", "--help", "-m"]),
        (["-u", "-m"], ["script.py"], ["-u", "script.py"]),
        (["-W", "error", "-Bm"], ["script.py"], ["-W", "error", "-B", "script.py"]),
    ],
)
def test_arguments_and_pythons_options_are_passed_on(options, arguments, expected, would_execute):
    assert would_execute(*arguments, options=options)[0] == [sys.executable, *expected]


def test_a_launcher_is_run_by_name(would_execute):
    command, _ = would_execute("torchrun", "--nproc-per-node", "2", "script.py")
    assert os.path.basename(command[0]) == "torchrun" and command[1:] == ["--nproc-per-node", "2", "script.py"]


def test_a_missing_script_is_named(would_execute, capsys):
    with pytest.raises(SystemExit, match="2"):
        would_execute("missing.py")
    assert "missing.py is neither a file nor a command" in capsys.readouterr().err


def test_a_child_process_is_served_and_its_parent_never_loads_torch(would_execute, tmp_path):
    parent = "import subprocess, sys; subprocess.run([sys.executable, 'script.py']); print('torch' in sys.modules)"
    (tmp_path / "parent.py").write_text(parent)
    assert output_of(*would_execute("-m", "parent")).splitlines() == ["calls: 1", "False"]


def test_the_path_and_another_sitecustomize_are_as_under_python(would_execute, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customized')")
    (tmp_path / "show.py").write_text("import sys, sitecustomize; print(sys.path, sitecustomize.__file__)")
    command, environment = would_execute("show.py")
    printed = output_of(command, environment)
    assert printed == output_of(command, os.environ) and printed.count("customized") == 1
