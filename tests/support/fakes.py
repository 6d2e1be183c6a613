"""Stand-in backends, packages and GPUs. They test routing and the hub, never a real backend."""

import contextlib
import importlib
import sys
import textwrap
from typing import get_args

import pytest
import torch

from attnhub.backends.chunked.backend import Chunked
from attnhub.plugin import Found
from attnhub.registry import probing, targets
from attnhub.registry.specs import fallback, registry
from attnhub.registry.vocabulary import Feature
from attnhub.routing import choice, history, ranking, tables
from attnhub.runtime import dropout, plan_cache

_THIRD_PARTIES = (
    "flash_attn",
    "flash_attn_interface",
    "flash_attn_3",
    "flash_attn_config",
    "xformers",
    "vllm",
    "_attnhub_vllm_flash_attn",
)
_ADAPTERS = (
    "attnhub.backends.adapters.fa2",
    "attnhub.backends.adapters.fa3",
    "attnhub.backends.adapters.fa4",
    "attnhub.backends.adapters.xformers",
)

ALL_FEATURES = get_args(Feature)


class Fake(Chunked):
    """The fallback's arithmetic under another name, with a dropout mask of its own. `faults` are raised by method."""

    def __init__(self, faults):
        self.faults, self.calls, self.version = faults, [], "1.0"

    def _enter(self, method, tensors=None):
        self.calls.append(method)
        if method in self.faults:
            raise self.faults[method]
        return tensors if getattr(tensors, "seed", None) is None else tensors._replace(seed=tensors.seed.flip(0))

    def probe(self, device):
        self._enter("probe")
        return Found(self.version)

    def prepare(self, problem):
        if "prepare" in self.faults:
            raise self.faults["prepare"]
        return self

    def forward(self, problem, tensors):
        return super().forward(problem, self._enter("forward", tensors))

    def backward(self, problem, tensors, *rest):
        return super().backward(problem, self._enter("backward", tensors), *rest)

    def cache(self, problem, tensors):
        return super().cache(problem, self._enter("cache", tensors))


class Stage:
    def __init__(self, patch, folder):
        self._patch, self._folder = patch, folder

    def add_backend(self, name, /, faults=None, **fields):
        """A backend that declares everything and ranks first on the CPU, unless `fields` say otherwise."""
        backend, factory = Fake(faults or {}), "make_" + name.replace("-", "_")
        self._patch.setattr(sys.modules[__name__], factory, lambda: backend, raising=False)
        spec = fallback().model_dump() | {
            "name": name, "adapter": f"{__name__}:{factory}", "aliases": (), "fallback": False,
            "outranks": ("sdpa-cpu",), "features": ALL_FEATURES, **fields,
        }  # fmt: skip
        self._patch.setitem(registry().specs, name, type(fallback())(**spec))
        forget_routing()
        return backend

    def pretend_gpu(self, name):
        """Route CPU tensors as if they lay on this GPU."""
        self._patch.setattr(targets, "target_of", lambda device: targets.Target(targets.find_gpu(name), device))
        forget_routing()

    def install(self, files):
        """Make these sources, by path, the only copies of the third-party packages."""
        for path, source in files.items():
            (self._folder / path).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / path).write_text(textwrap.dedent(source))
        self._patch.syspath_prepend(self._folder)
        self._patch.setenv("KERNELS_CACHE", str(self._folder / "hub"))
        for name in _third_party_modules():
            self._patch.delitem(sys.modules, name)
        provided = {path.split("/")[0].removesuffix(".py") for path in files}
        for name in set(_THIRD_PARTIES) - provided:
            self._patch.setitem(sys.modules, name, None)
        importlib.invalidate_caches()
        forget_routing()


@contextlib.contextmanager
def staged(folder):
    before = set(_third_party_modules())
    forget_routing()
    with pytest.MonkeyPatch.context() as patch:
        yield Stage(patch, folder)
    for name in set(_third_party_modules()) - before:
        del sys.modules[name]
    forget_routing()


def forget_routing():
    """As in a new process, but for the capability files."""
    history.forget()
    dropout.forget()
    plan_cache.clear()
    for cached in probing.declared, probing.installed, choice.parse, ranking.default_order, tables._measurements:
        cached.cache_clear()


def _third_party_modules():
    return [name for name in sys.modules if name.split(".")[0] in _THIRD_PARTIES or name in _ADAPTERS]


class Wrapped(torch.Tensor):
    """A tensor subclass without memory of its own, like the result of an asynchronous collective."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return op(*(x.inner if isinstance(x, cls) else x for x in args), **kwargs or {})
