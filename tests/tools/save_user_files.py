"""Write one of each file that users keep: exported programs, saved calls, and the routes tuned for those on a CPU.

    CUDA_VISIBLE_DEVICES= python -m tests.tools.save_user_files FOLDER

It uses only public names, so it runs on any release. Use the oldest torch that attnhub supports.
"""

import subprocess
import sys
from pathlib import Path

import torch

import attnhub
from tests.support.saved_programs import PROGRAMS


def export(module, file):
    program = torch.export.export(module, module.example())
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this checkout's path
    torch.export.save(program, file)


def make_calls():
    for module in PROGRAMS.values():
        module(*module.example())
    q, k = torch.randn(2, 2, 64, 4, 32, dtype=torch.bfloat16)
    attnhub.attention(q, k, k, causal=True)


def main(folder):
    folder.mkdir(parents=True)  # a release's files are never made again
    torch.manual_seed(0)
    for name, module in PROGRAMS.items():
        export(module, folder / f"{name}.pt2")
    with attnhub.record(save=folder / "calls.json"):
        make_calls()
    files = "--calls", folder / "calls.json", "--output", folder / "routes.json"
    subprocess.run([sys.executable, "-m", "attnhub", "tune", "--no-tiles", *files], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
