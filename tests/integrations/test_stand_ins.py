"""When `install()` makes flash_attn, flash_attn_interface and xformers importable, and when it leaves them alone."""

import importlib
import sys
from dataclasses import replace
from importlib import metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec

import pytest
import torch
from torch.testing import assert_close

import attnhub
from attnhub.integrations.hooks import stand_ins
from attnhub.registry import probing
from attnhub.registry.targets import resolve
from attnhub.routing.tables import package_versions

PACKAGES = "flash_attn", "flash_attn_3", "flash_attn_interface", "xformers"
ADAPTERS = [f"attnhub.backends.adapters.{name}" for name in ("fa2", "fa3", "xformers")]


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Writes files into the only folder in which the finder sees real packages, whatever this machine has."""

    def take_modules():
        return {
            name: sys.modules.pop(name)
            for name in list(sys.modules)
            if name.split(".")[0] in PACKAGES or name in ADAPTERS
        }

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        importlib.invalidate_caches()

    def find(_, name, path):
        return PathFinder.find_spec(name, [str(tmp_path)] if path is None else path)

    monkeypatch.setenv("KERNELS_CACHE", str(tmp_path))
    monkeypatch.setitem(sys.modules, "vllm", None)
    attnhub.uninstall()
    saved = take_modules()
    monkeypatch.setattr(stand_ins, "find_elsewhere", find)
    monkeypatch.syspath_prepend(tmp_path)
    yield write
    attnhub.uninstall()
    take_modules()
    sys.modules.update(saved)


needs_no_real_packages = pytest.mark.skipif(any(map(find_spec, PACKAGES)), reason="a real package is installed")


def test_every_module_has_the_names_of_its_namesake(site):
    attnhub.install()
    for name in stand_ins._MODULES:
        module, ours = importlib.import_module(name), importlib.import_module(f"attnhub.{name}")
        assert module.__name__ == name and ours.__name__ == f"attnhub.{name}"
        for public in getattr(ours, "__all__", ()):
            assert getattr(module, public) is getattr(ours, public)
    with pytest.raises(ModuleNotFoundError, match=r"flash_attn\.models"):
        importlib.import_module("flash_attn.models")


def test_version_checks_find_metadata_and_measured_routes_do_not(site):
    before = package_versions()
    attnhub.install()
    assert metadata.version("flash-attn") == metadata.version("flash_attn") == attnhub.flash_attn.__version__
    assert metadata.version("xformers") == attnhub.xformers.__version__
    assert "flash_attn_3" in metadata.packages_distributions()["flash_attn_interface"]
    assert package_versions() == before


@needs_no_real_packages
def test_uninstall_takes_them_away(site):
    attnhub.install()
    importlib.import_module("flash_attn.bert_padding")
    attnhub.uninstall()
    assert not any(map(find_spec, PACKAGES))
    with pytest.raises(metadata.PackageNotFoundError):
        metadata.version("flash_attn")


def test_a_working_package_is_never_shadowed(site):
    site({"flash_attn/__init__.py": "is_real = True", "flash_attn_interface.py": "is_real = True"})
    attnhub.install()
    for name in "flash_attn", "flash_attn_interface":
        module = importlib.import_module(name)
        assert module.is_real and not hasattr(module, "flash_attn_func")
        assert type(module.__loader__).__name__ == "SourceFileLoader"
    assert [found.name for found in stand_ins.stand_in_finder.find_distributions()] == ["xformers"]
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("flash_attn.bert_padding")


def test_flash_attention_3_is_left_alone_in_its_other_home(site):
    site({"flash_attn_3/flash_attn_interface.py": ""})
    attnhub.install()
    assert stand_ins.stand_in_finder.find_spec("flash_attn_interface", None) is None


def test_a_package_that_cannot_load_is_replaced_but_its_other_parts_stay(site):
    site({"flash_attn/__init__.py": "raise ImportError('undefined symbol')", "flash_attn/ops/norm.py": "works = True"})
    attnhub.install()
    with pytest.warns(UserWarning, match=r"flash_attn cannot load \(ImportError: undefined symbol\)"):
        from flash_attn import flash_attn_func
    from flash_attn.bert_padding import pad_input
    from flash_attn.ops.norm import works

    assert works and (flash_attn_func, pad_input) == (
        attnhub.flash_attn.flash_attn_func,
        attnhub.flash_attn.bert_padding.pad_input,
    )


@pytest.mark.parametrize("is_imported_first", [False, True])
@needs_no_real_packages
def test_flash_attention_4_shares_the_name(is_imported_first, site):
    site({"flash_attn/cute/__init__.py": "is_real = True"})
    if is_imported_first:
        importlib.import_module("flash_attn.cute")
    attnhub.install()
    import flash_attn.cute

    assert flash_attn.cute.is_real and flash_attn.flash_attn_func is attnhub.flash_attn.flash_attn_func


KERNELS = """
from types import SimpleNamespace as Names
fmha = Names(cutlass=Names(FwOp=Names(is_available=lambda: {})))
memory_efficient_attention = SwiGLU = "real"
"""


@pytest.mark.parametrize("ops", ["SwiGLU = 'real'", KERNELS.format(False)], ids=["no attention", "no kernels"])
def test_an_xformers_that_imports_but_cannot_attend_gets_attention(ops, site):
    site({"xformers/__init__.py": "", "xformers/ops/__init__.py": ops})
    attnhub.install()
    with pytest.warns(UserWarning, match="xformers.ops cannot load"):
        from xformers.ops import SwiGLU, memory_efficient_attention
    from xformers.ops.fmha.attn_bias import BlockDiagonalMask

    assert SwiGLU == "real" and memory_efficient_attention is attnhub.xformers.ops.memory_efficient_attention
    assert BlockDiagonalMask is attnhub.xformers.ops.fmha.BlockDiagonalMask


@needs_no_real_packages
def test_the_real_xformers_does_not_see_the_stand_in_for_flash_attn(site):
    look = "import importlib.util\nfound = importlib.util.find_spec('flash_attn')"
    site({"xformers/__init__.py": "", "xformers/ops/__init__.py": look + KERNELS.format(True)})
    attnhub.install()
    stand_in = importlib.import_module("flash_attn")
    ops = importlib.import_module("xformers.ops")
    assert ops.found is None and ops.memory_efficient_attention == "real"
    assert importlib.import_module("flash_attn") is stand_in


@pytest.mark.parametrize("backend", ["fa2", "fa3", "xformers"])
def test_a_probe_never_takes_a_stand_in_for_its_package(backend, site):
    attnhub.install()
    found = probing.installed.__wrapped__(backend, replace(resolve("h100"), device=torch.device("cpu")))
    assert found.backend is None and found.reason.startswith("not installed") and "stand-in" in found.reason


def test_nor_does_the_probe_of_a_plugin_that_imports_one_function(site):
    site({"wraps_flash_attn.py": "from flash_attn import flash_attn_func\nclass Adapter: pass"})
    attnhub.install()
    with pytest.raises(ModuleNotFoundError, match="flash_attn_func is attnhub's stand-in"):
        probing._refuse_stand_ins(importlib.import_module("wraps_flash_attn").Adapter)


@pytest.mark.parametrize("implementation", ["flash_attention_2", "flash_attention_3"])
def test_transformers_runs_flash_attention_on_a_stand_in(implementation, site, device, monkeypatch):
    transformers = pytest.importorskip("transformers")
    from transformers import modeling_flash_attention_utils
    from transformers.utils import import_utils

    import_utils.is_flash_attn_2_available(), import_utils.is_flash_attn_3_available()  # it remembers these answers
    monkeypatch.setattr(modeling_flash_attention_utils, "_loaded_implementation", None)
    if device.type == "cpu":  # it asks for a GPU, which the stand-ins do not need
        monkeypatch.setattr(import_utils, "is_torch_cuda_available", lambda: True)
    attnhub.install()
    tokens = torch.arange(18, device=device).view(2, 9)
    mask = torch.arange(9, device=device) >= torch.tensor([[0], [3]], device=device)

    def run(name):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=32, hidden_size=64, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
            num_key_value_heads=1,
        )  # fmt: skip
        model = transformers.AutoModel.from_config(config, attn_implementation=name, dtype=torch.float16)
        return model.to(device)(tokens, mask).last_hidden_state[mask]

    # A probe of flash-attn now would be remembered by the tests that follow.
    with attnhub.use_backend("sdpa"), attnhub.record() as decisions:
        assert_close(run(implementation), run("eager"), atol=2**-7, rtol=0)  # four steps of float16 at values near 2
    assert [decision.problem.call for decision in decisions] == ["packed"]
