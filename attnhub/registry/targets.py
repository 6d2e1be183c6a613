"""Where a call would run: a device of this machine, or a GPU known by name."""

import functools
import os
import re
from dataclasses import dataclass

import torch

from attnhub.call.errors import suggest
from attnhub.registry import files
from attnhub.registry.schema import Gpu

_CPU = Gpu(name="CPU", vendor="other", architecture="cpu")
_BY_DEVICE_TYPE = "mps", "xpu"  # on a machine without one, these name a GPU as an architecture does


@dataclass(frozen=True)
class Target:
    gpu: Gpu
    device: torch.device | None = None  # None for a named GPU, where everything counts as installed
    interprets: bool = False  # Triton's interpreter is on, and the device is the CPU


def resolve(gpu: torch.device | str | int | None) -> Target:
    if gpu is None:
        gpu = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if type(gpu) is int and gpu >= 0:
        gpu = f"cuda:{gpu}"
    if isinstance(gpu, str) and (found := re.fullmatch(r"(cuda|mps|xpu)(:\d{1,2})?", gpu.strip().lower())):
        gpu = torch.device(found[0])
    if isinstance(gpu, str):
        return Target(find_gpu(gpu))
    if not isinstance(gpu, torch.device):
        raise TypeError(f"gpu must be None, a torch device, its index or a name, but is {gpu!r}")
    if gpu.type in _BY_DEVICE_TYPE and not torch.get_device_module(gpu).is_available():
        return Target(find_gpu(gpu.type))
    if gpu.type != "cuda":
        return target_of(gpu)
    if (gpu.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"gpu is {gpu}, but this machine has {torch.cuda.device_count()} GPUs. Name one, as in 'h100'")
    return target_of(torch.device("cuda", torch.cuda.current_device()) if gpu.index is None else gpu)


@functools.cache
def target_of(device: torch.device) -> Target:
    if device.type == "cpu":
        return Target(_CPU, device, os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y"))
    if device.type != "cuda":
        return Target(_gpu(device.type, device.type), device)
    found = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Target(Gpu(name=found.name, vendor="amd", architecture=found.gcnArchName.split(":")[0]), device)
    return Target(Gpu(name=found.name, vendor="nvidia", architecture=f"sm_{found.major}{found.minor}"), device)


@functools.cache
def catalogue() -> tuple[Gpu, ...]:
    by_architecture = files.load(files.shipped("gpus.toml"), dict[str, list[str]])
    return tuple(_gpu(name, architecture) for architecture, names in by_architecture.items() for name in names)


def find_gpu(text: str) -> Gpu:
    """A GPU by architecture, or by name as people type it ("4090") or drivers report it ("NVIDIA A100-SXM4-80GB")."""
    plain = text.strip().lower()
    if plain == "cpu":
        return _CPU
    if plain in _BY_DEVICE_TYPE:
        return _gpu(plain, plain)
    if found := re.fullmatch(r"(?:sm|compute)[_ -]?([5-9]\d|1\d\d)[af]?|([5-9]|1\d)\.(\d)[af]?", plain):
        architecture = "sm_" + "".join(filter(None, found.groups()))
        return _gpu(architecture, architecture)
    if found := re.fullmatch(r"(gfx[0-9a-f]{3,4})(:.*)?", plain):
        return _gpu(found[1], found[1])
    words = _words(plain)
    fits = [gpu for gpu in catalogue() if _contains(words, _model_words(gpu))]
    if not fits:
        names = [gpu.name.lower() for gpu in catalogue()]
        raise ValueError(f"unknown GPU {text!r}.{suggest(plain, names)} An architecture also works: sm_89, gfx942, mps")
    return max(fits, key=lambda gpu: len(_model_words(gpu)))


def _gpu(name: str, architecture: str) -> Gpu:
    if architecture.startswith("gfx"):
        return Gpu(name=name, vendor="amd", architecture=architecture)
    return Gpu(name=name, vendor="nvidia" if architecture.startswith("sm_") else "other", architecture=architecture)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", name.lower().replace("(tm)", " "))


def _model_words(gpu: Gpu) -> list[str]:
    """The words of a name, less the prefix that people leave out."""
    return _words(gpu.name.removeprefix("RTX ").removeprefix("RX "))


def _contains(words: list[str], part: list[str]) -> bool:
    return any(words[at : at + len(part)] == part for at in range(len(words)))
