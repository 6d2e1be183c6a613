"""Routing on every catalogued GPU, none of which need be present."""

import pytest
import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

import attnhub
from attnhub.registry.schema import Defect, matches
from attnhub.registry.specs import registry
from attnhub.registry.targets import catalogue, find_gpu
from tests.support.fakes import staged
from tests.support.helpers import meta_qkv, qkv

ARCHITECTURES = sorted({gpu.architecture for gpu in catalogue()})
BEFORE_TRITON = "sm_60", "sm_61", "sm_70"
DEFECTS = [limit for limit in registry().shared_limits if isinstance(limit, Defect)]


def meta(*shape, dtype=torch.float32, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


def explain(gpu, call="dense", batch=2, seq_q=256, seq_k=256, heads=8, kv_heads=None, head_dim=64, value_dim=None,
            dtype=torch.bfloat16, grad=False, equal_offsets=False, **keywords):  # fmt: skip
    shapes = (
        (seq_q, heads, head_dim),
        (seq_k, kv_heads or heads, head_dim),
        (seq_k, kv_heads or heads, value_dim or head_dim),
    )
    if call == "packed":
        shapes = [(batch * tokens, *rest) for tokens, *rest in shapes]
        offsets = meta(batch + 1, dtype=torch.int32)
        keywords |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets if equal_offsets else offsets.clone()}
        keywords |= {"max_seqlen_q": seq_q, "max_seqlen_k": seq_k}
    else:
        shapes = [(batch, *shape) for shape in shapes]
    if call == "cache":
        keywords["cache_lengths"] = meta(batch, dtype=torch.int32)
    return attnhub.explain(*(meta(*shape, dtype=dtype, grad=grad) for shape in shapes), gpu=gpu, **keywords)


@pytest.mark.parametrize(
    ("architecture", "texts"),
    [
        ("sm_70", ["Tesla V100-SXM2-16GB", "NVIDIA TITAN V"]),
        ("sm_75", ["t4", "Tesla T4", "NVIDIA TITAN RTX", "Quadro RTX 6000", "2080ti", "7.5"]),
        ("sm_80", ["A100", "NVIDIA A100-SXM4-80GB", "NVIDIA A100-PCIE-40GB MIG 1g.10gb", "a100_80gb", "compute_80"]),
        ("sm_86", ["a10", "NVIDIA A10G", "NVIDIA RTX A6000", "a4000", "NVIDIA GeForce RTX 3080 Ti Laptop GPU"]),
        ("sm_89", ["RTX 4090", "rtx4090", " 4090 ", "NVIDIA L40S", "NVIDIA RTX 6000 Ada Generation", "sm_89", "SM89"]),
        ("sm_90", ["h100", "H-100", "NVIDIA H100 80GB HBM3", "NVIDIA H200", "NVIDIA GH200 480GB", "sm_90a", "9.0a"]),
        ("sm_100", ["b200", "NVIDIA GB200", "10.0"]),
        ("sm_120", ["NVIDIA GeForce RTX 5090", "NVIDIA RTX PRO 6000 Blackwell Server Edition", "sm_120f"]),
        ("gfx90a", ["mi250", "AMD Instinct MI250X/MI250", "gfx90a:sramecc+:xnack-"]),
        ("gfx942", ["mi300x", "AMD Instinct MI300X VF", "MI 325X", "GFX942"]),
        ("gfx950", ["AMD Instinct MI355X", "mi350"]),
        ("gfx1100", ["AMD Radeon RX 7900 XTX", "7900xtx", "AMD Radeon PRO W7900 Dual Slot", "gfx1100"]),
        ("gfx1102", ["Radeon RX 7600", "AMD Radeon RX 7700S"]),
        ("gfx1201", ["AMD Radeon RX 9070 XT", "AMD Radeon AI PRO R9700"]),
        ("sm_61", ["NVIDIA GeForce GTX 1080 Ti", "Tesla P40"]),
        ("sm_75", ["NVIDIA GeForce GTX 1660 SUPER", "NVIDIA T400 4GB"]),
        ("sm_86", ["NVIDIA RTX A1000 Laptop GPU"]),
        ("sm_87", ["Orin", "Jetson AGX Orin"]),
        ("sm_89", ["NVIDIA RTX 4000 SFF Ada Generation"]),
        ("sm_110", ["NVIDIA Thor"]),
        ("sm_120", ["NVIDIA RTX PRO 2000 Blackwell"]),
        ("gfx1150", ["AMD Radeon 890M Graphics"]),
        ("gfx1151", ["AMD Radeon(TM) 8060S Graphics", "strix halo"]),
        ("mps", ["mps", "Apple M2 Ultra"]),
        ("xpu", ["xpu:0", "Intel Arc Pro A40", "Intel(R) Arc(TM) Pro A40 Graphics", "Intel(R) Arc(TM) B580 Graphics"]),
        ("cpu", ["cpu", "CPU"]),
    ],
)
def test_names_as_people_type_them_and_drivers_report_them(architecture, texts):
    assert {text: attnhub.capabilities(text).gpu.architecture for text in texts} == dict.fromkeys(texts, architecture)


@pytest.mark.parametrize("text", ["TITAN Xp", "RTX 6000", "GTX 780M", "Tesla K80", "RX 6800", "A10000", "sm_10"])
def test_a_gpu_that_is_not_catalogued_is_never_guessed(text):
    with pytest.raises(ValueError, match="unknown GPU"):
        attnhub.capabilities(text)


@pytest.mark.parametrize("gpu", catalogue(), ids=lambda gpu: gpu.name)
def test_every_catalogued_gpu_trains_and_decodes_on_a_fused_kernel(gpu):
    assert find_gpu(gpu.name) == gpu
    statuses = attnhub.capabilities(gpu.name).backends
    training = explain(gpu.name, dtype=torch.float16, causal=True, kv_heads=2, grad=True)
    decoding = explain(gpu.name, "cache", seq_q=1, dtype=torch.float16, kv_heads=2)
    for name in training.forward, training.backward, decoding.forward:
        assert statuses[name].available
    assert explain(gpu.name, dtype=torch.float16).forward != "sdpa-chunked"
    assert ("sdpa-chunked" in (training.forward, training.backward)) == (gpu.architecture == "mps")
    assert (decoding.forward == "sdpa-chunked") == (gpu.architecture in BEFORE_TRITON)


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        ("cpu", "sdpa-cpu"),
        ("t4", "sdpa-efficient"),
        ("a100", "fa2"),
        ("rtx 4090", "fa2"),
        ("b200", "fa4"),
        ("rtx 5090", "fa2"),
        ("mi300x", "fa2-rocm"),
        ("rx 7900 xtx", "triton-rocm"),
        ("sm_61", "sdpa-efficient"),
        ("gfx1030", "sdpa-chunked"),
    ],
)
def test_the_default_for_plain_training(gpu, expected):
    decision = explain(gpu, dtype=torch.float16, causal=True, grad=True)
    assert (decision.forward, decision.backward, decision.basis) == (expected, expected, "default")


@pytest.mark.parametrize("gpu", ["rtx 5090", "b200", "mi300x"])
@pytest.mark.parametrize("backend", ["fa3", "triton-hopper"])
def test_hopper_kernels_are_never_offered_to_other_cards(backend, gpu):
    with pytest.raises(attnhub.UnsupportedError, match=f"{backend}: runs on .*; not on"):
        explain(gpu, backend=backend)


DEMANDING = [
    {"kv_heads": 2, "causal": True, "grad": True},
    {"seq_q": 300, "window": (9, 400), "dropout_p": 0.013, "softcap": 5.0, "scale": -1.0, "grad": True},
    {"bias": meta(1, 8, 1, 256, grad=True), "mask": meta(2, 1, 256, 1, dtype=torch.bool), "return_lse": True},
    {"call": "packed", "sinks": meta(8, grad=True), "alibi_slopes": meta(8), "deterministic": True, "value_dim": 7},
    {"call": "cache", "seq_q": 3, "page_table": meta(2, 5, dtype=torch.int32), "sinks": meta(8), "window": (5, 0)},
    {"batch": 70_000, "seq_q": 1, "seq_k": 128, "grad": True},
]


@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if name not in (*BEFORE_TRITON, "mps", "xpu")])
def test_nothing_up_to_head_dim_512_reaches_the_fallback(architecture):
    """Except where even the smallest backward tile overflows shared memory."""
    widest = {"sm_75": (256, 128)} | dict.fromkeys(("sm_86", "sm_89", "sm_120", "sm_121"), (512, 256))
    for dtype in torch.float16, torch.bfloat16, torch.float32:
        limit = widest.get(architecture, (512, 512))[dtype == torch.float32]
        for head_dim in (dim for dim in (1, 20, 64, 128, 136, 256, 511, 512) if dim <= limit):
            for call in DEMANDING:
                decision = explain(architecture, dtype=dtype, head_dim=head_dim, **call)
                assert "sdpa-chunked" not in (decision.forward, decision.backward), str(decision)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_fallback_takes_the_rest(architecture):
    assert explain(architecture, dtype=torch.float64).forward == "sdpa-chunked"
    assert explain(architecture, head_dim=513, softcap=5.0, grad=True).backward == "sdpa-chunked"


@pytest.mark.parametrize(
    ("backend", "call", "words"),
    [
        ("fa2", {"dtype": torch.float32}, "float32"),
        ("fa2", {"head_dim": 264}, "head dim 264"),
        ("fa2", {"head_dim": 20}, "head dim 20 (only 8 to 256, a multiple of 8)"),
        ("fa2", {"value_dim": 32}, "value dim 32 with head dim 64"),
        ("fa2", {"scale": -0.5}, "scale=-0.5"),
        ("fa2", {"softcap": 30.0, "dropout_p": 0.25}, "softcap=30.0, dropout_p=0.25"),
        ("fa2", {"dropout_p": 0.01}, "dropout_p=0.01: it would apply 0.0117"),
        ("fa2", {"batch": 65536, "seq_q": 4, "seq_k": 4, "heads": 1}, "batch 65536"),
        ("fa2", {"call": "cache", "seq_k": 16, "page_table": meta(2, 5, dtype=torch.int32)}, "page size 16"),
        ("fa3", {"call": "cache"}, "finite_cache=False"),
        ("fa3", {"mask": meta(2, 1, 1, 256, dtype=torch.bool)}, "mask of shape (2, 1, 1, 256)"),
        ("sdpa-cudnn", {"window": (7, 0)}, "window=(7, 0)"),
        ("sdpa-cudnn", {"causal": True, "seq_q": 100}, "100 queries with 256 keys"),
        ("sdpa-cudnn", {"dropout_p": 0.1}, "dropout_p=0.1"),
        ("sdpa-cudnn", {"bias": meta(1, 1, 256, 256)}, "float32 bias with bfloat16 q"),
        ("sdpa-flash", {"deterministic": True, "grad": True}, "backward: deterministic=True"),
    ],
)
def test_a_reason_quotes_the_offending_value(backend, call, words):
    assert words in "; ".join(explain("a100", **call).rejected[backend])


@pytest.mark.parametrize(
    ("backend", "call"),
    [
        ("fa2", {"batch": 65535, "seq_q": 4, "seq_k": 4, "heads": 1}),
        ("fa2", {"dropout_p": 0.1}),
        ("fa3", {"call": "cache", "finite_cache": True}),
        ("sdpa-cudnn", {"dropout_p": 0.125}),
        ("sdpa-cudnn", {"window": (255, 0)}),
        ("sdpa-flash", {"deterministic": True}),
    ],
)
def test_the_other_side_of_a_limit_is_served(backend, call):
    assert explain("a100", **call, backend=backend).forward == backend


def test_only_auto_avoids_a_large_expanded_copy():
    call = {"seq_q": 4096, "seq_k": 4096, "mask": meta(2, 1, 1, 4096, dtype=torch.bool)}
    assert "sdpa-efficient" not in explain("a100", **call).rejected
    call["bias"] = meta(1, 8, 4096, 1, dtype=torch.bfloat16)
    assert "large expanded copy" in explain("a100", **call).rejected["sdpa-efficient"][0]
    assert explain("a100", **call, backend="sdpa-efficient").forward == "sdpa-efficient"


def test_meta_tensors_stand_for_this_machine(device):
    assert attnhub.explain(*meta_qkv()) == attnhub.explain(*meta_qkv(), gpu=device)


TRAITS = {
    "causal": {"causal": True},
    "window": {"window": (1, 0), "seq_k": 255},
    "dropout": {"dropout_p": 0.25},
    "softcap": {"softcap": 30.0},
    "gqa": {"kv_heads": 1},
    "value_dim": {"value_dim": 32},
    "mask": {"mask": meta(1, 1, 1, 1, dtype=torch.bool)},
    "bias": {"bias": meta(1, 1, 1, 1, dtype=torch.bfloat16)},
    "sinks": {"sinks": meta(8)},
    "paged": {"page_table": meta(2, 5, dtype=torch.int32)},
    "alibi": {"alibi_slopes": meta(8)},
    "deterministic": {"deterministic": True},
    "returned_lse": {"return_lse": "detached"},
    "needed_lse": {"return_lse": "detached"},
    "unequal_lengths": {"equal_offsets": False, "seq_k": 384},
}


def sized(size, value):
    """Arguments of `explain` that give one of the sizes in the defects' conditions this value."""
    if size == "scores":
        return {"batch": 1, "heads": 1, "seq_q": 1, "seq_k": value}
    if size == "extra_queries":
        return {"seq_q": 256 + value, "seq_k": 256}
    return {"head_dim" if size == "widest_dim" else size: value}


def edges(span):
    """A value in the span, and values just outside each of its conditions."""
    start, step = (span.max, -1) if span.min is None and span.max else (span.min or 200, 1)
    inside = next(value for value in range(start, start + 1000 * step, step) if value in span)
    outside = [bound + step for bound, step in ((span.min, -1), (span.max, 1)) if bound is not None]
    outside += [inside + 1] if span.multiple_of > 1 else []
    outside += [-(-inside // span.not_multiple_of) * span.not_multiple_of] if span.not_multiple_of else []
    return inside, outside


def call_with(defect, without=None):
    call = {"call": (defect.calls or ("dense",))[0], "grad": "forward" not in defect.passes, "equal_offsets": True}
    call |= {"dtype": getattr(torch, defect.dtypes[0])} if defect.dtypes else {}
    for trait in set(defect.has) - {without}:
        call |= {"window": (1, 1)} if trait == "window" and "causal" in defect.lacks else TRAITS[trait]
    for size, span in defect.sizes.items():
        call |= {} if size == without else sized(size, edges(span)[0])
    return call


def version_edges(defect):
    """Versions next to each bound: those that are affected, and those that are not."""

    def step(version, by):
        if version.pre:
            return f"{version.base_version}{version.pre[0]}{version.pre[1] + by}"
        *leading, last = version.release
        if by > 0:
            return f"{version}.1"
        return ".".join(map(str, (*leading, last - 1, 99))) if last else step(Version(".".join(map(str, leading))), by)

    affected, spared = [], []
    for bound in SpecifierSet(defect.versions):
        at = Version(bound.version)
        below, above = step(at, -1), step(at, 1)
        inside, outside = {"<": (below, at), "<=": (at, above), ">=": (at, below), ">": (above, at)}[bound.operator]
        affected.append(f"{inside}+local")
        spared.append(str(outside))
    return affected or ["1.0", "999"], spared


@pytest.mark.parametrize(
    ("defect", "backend"),
    [(defect, backend) for defect in DEFECTS for backend in defect.backends],
    ids=lambda value: value if isinstance(value, str) else value.because[:30],
)
def test_a_defect_applies_within_its_bounds_and_not_outside(defect, backend, tmp_path):
    spec = registry().specs[backend]
    possible = [name for name in ARCHITECTURES if matches(name, spec.architectures)]
    architecture = next(name for name in possible if matches(name, defect.architectures))
    (affected, spared), call = version_edges(defect), call_with(defect)

    with staged(tmp_path) as stage:
        stand_in = stage.add_backend(backend, **spec.model_dump(exclude={"adapter"}))

        def applies(call=call, version=affected[0], architecture=architecture):
            stand_in.version = version
            stage.pretend_gpu(architecture)
            try:
                explain(torch.device("cpu"), **call, backend=backend)
            except attnhub.UnsupportedError as error:
                return f"known defect, {defect.because} ({defect.source})" in str(error)
            return False

        assert all(applies(version=version) for version in affected)
        assert defect.affects("not a version")
        assert not any(applies(version=version) for version in spared)
        assert not any(applies(architecture=name) for name in possible if not matches(name, defect.architectures))
        assert not any(applies(call_with(defect, without=trait)) for trait in defect.has)
        assert not any(applies(call | TRAITS[trait]) for trait in defect.lacks)
        for size, span in defect.sizes.items():
            assert not any(applies(call | sized(size, value)) for value in edges(span)[1])
        if call["grad"]:
            assert not applies(call | {"grad": False})


def test_a_named_gpu_shows_the_defects_without_a_fix_and_not_the_fixed_ones():
    rejected = explain("a100", seq_q=300, window=(1, 100)).rejected
    assert "known defect" in rejected["fa2"][0] and "issues/895" in rejected["fa2"][0]
    assert "sdpa-cudnn" not in explain("a100", dropout_p=0.25).rejected


@pytest.mark.parametrize("backend", ["sdpa-cudnn", "sdpa-efficient", "xformers"])
def test_a_bias_that_could_be_huge_reaches_pytorchs_kernels_only_by_name(backend):
    def explain(dtype, **keywords):
        return attnhub.explain(*meta_qkv(dtype=dtype), bias=meta(2, 8, 1024, 1024, dtype=dtype), gpu="h100", **keywords)

    assert "finfo.min" in explain(torch.bfloat16).rejected[backend][0]
    assert explain(torch.bfloat16, backend=backend).forward == backend
    assert "finfo.min" not in str(explain(torch.float16))


def test_a_backend_that_cannot_prepare_a_call_passes_it_on(stage):
    broken = stage.add_backend("broken", {"prepare": RuntimeError("no such tile")})
    with pytest.warns(attnhub.BackendFailureWarning, match="no such tile"), attnhub.record() as decisions:
        attnhub.attention(*qkv())
    assert [decision.forward for decision in decisions] == ["sdpa-cpu"] and "forward" not in broken.calls
