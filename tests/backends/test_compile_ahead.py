"""Our kernels compile for GPUs that are not here, fit their shared memory, and use their matrix units.

A kernel that needs too much shared memory still compiles, and fails only at its launch.
"""

import itertools
import re
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from attnhub.backends.common.tiles import families, family_of
from attnhub.conformance.suite import CASES
from attnhub.registry.specs import registry
from tests.support import compile_ahead
from tests.support.compile_ahead import SHARED_MEMORY, VARIANTS, declared_passes, portable_backend, problem_of
from tests.support.helpers import exhaustive_unless
from tests.support.long_cases import LONG_CASES

TENSOR_MEMORY_COLUMNS = 512
# Each family's target with the least shared memory.
TIGHTEST = {"hopper": ["sm_90"], "nvidia": ["sm_86"], "cdna": ["gfx942"], "small": ["sm_75"], "rdna": ["gfx1100"]}
# Blackwell's matrix units and tensor memory take a path through the compiler that none of those does.
BUILT_WHOLE = {"sm_100", *itertools.chain(*TIGHTEST.values())}
# These families differ from one of those in a few tiles.
DERIVED = {"a100": ["sm_80"], "b200": ["sm_100"], "rtx50": ["sm_120"], "cdna4": ["gfx950"], "rdna4": ["gfx1201"]}

BARE, STEP = VARIANTS["bare"]
FEATURED, PAGED_STEP = VARIANTS["featured"]
WITH_PRODUCTS = {"forward_kernel", "dq_kernel", "dkv_kernel", "decode_kernel"}


def assert_fit(kernels, architecture):
    assert [k for k in kernels if k["shared"] > SHARED_MEMORY[architecture] * 1024] == []
    assert [k for k in kernels if k["tensor_memory"] > TENSOR_MEMORY_COLUMNS] == []


@pytest.mark.parametrize(("variant", "dtype", "dim"), [("bare", torch.bfloat16, 128), ("featured", torch.float16, 64)])
@pytest.mark.parametrize("architecture", [exhaustive_unless(name in BUILT_WHOLE, name) for name in SHARED_MEMORY])
def test_portable_kernels_compile(compiler, architecture, variant, dtype, dim):
    name, kernels = portable_backend(architecture), []
    for case in VARIANTS[variant]:
        kernels += compiler(compile_ahead.build, name, architecture, replace(case, dtype=dtype, dim=dim))
    expected = WITH_PRODUCTS | ({"bias_gradient_kernel"} if variant == "featured" else set())
    assert {k["kernel"] for k in kernels} >= expected
    assert_fit(kernels, architecture)
    if architecture != "sm_75":  # Triton does not use Turing's tensor cores
        assert [k for k in kernels if k["kernel"] in expected and not k["matrix"]] == []


@pytest.mark.parametrize("architecture", [name for name in SHARED_MEMORY if name not in BUILT_WHOLE])
def test_the_other_targets_build_a_forward_pass(compiler, architecture):
    case = replace(BARE, dim=128, grad=False)
    [kernel] = compiler(compile_ahead.build, portable_backend(architecture), architecture, case)
    assert_fit([kernel], architecture)
    assert kernel["matrix"]


@pytest.mark.parametrize("architecture", ["sm_86", "sm_90", "gfx942"])
def test_a_latent_fp8_cache_compiles_with_and_without_fp8_arithmetic(compiler, architecture):
    case = replace(CASES["latent"], cache_dtype=torch.float8_e4m3fn, tree=True)
    kernels = compiler(compile_ahead.build, portable_backend(architecture), architecture, case)
    assert [k["kernel"] for k in kernels] == ["append_kernel", "decode_kernel"]
    assert_fit(kernels, architecture)


LATENT = replace(CASES["latent-many-heads"], cache_dtype=None)
SERVING = {
    "latent": replace(LATENT, tree=True, softcap=30.0, sinks=True),
    "latent-scores": replace(LATENT, score_mod="table", alibi="h", window=(50, 0), page_size=None),
    "drafts": replace(PAGED_STEP, queries=(9,), dim=128),
    "fp8": replace(PAGED_STEP, dim=128, cache_dtype=torch.float8_e4m3fn),
    "paged-prefill": replace(PAGED_STEP, queries=(200,), dim=128),
}


@pytest.mark.parametrize("name", SERVING)
def test_hoppers_serving_tiles_fit(compiler, name):
    [(_, shared)] = compiler(compile_ahead.allocate, "sm_90", SERVING[name])
    assert shared <= SHARED_MEMORY["sm_90"] * 1024


def test_an_fp8_cache_without_scales_compiles(compiler):
    assert compiler(compile_ahead.build_without_scales, CASES["fp8-e5m2"]) == ["append_kernel", "decode_kernel"]


@pytest.mark.parametrize("dim", [64, 128, 256, 512])
@pytest.mark.parametrize("architecture", [exhaustive_unless(name == "sm_86", name) for name in SHARED_MEMORY])
def test_batch_invariant_tiles_fit(compiler, architecture, dim):
    for case in VARIANTS["invariant"]:
        [(_, shared)] = compiler(compile_ahead.allocate, architecture, replace(case, dim=dim, grad=False))
        assert shared <= SHARED_MEMORY[architecture] * 1024


@pytest.mark.parametrize("architecture", ["sm_75", "gfx942"])
def test_the_guards_compile(compiler, architecture):
    built = [compiler(compile_ahead.build_guards, architecture, CASES[name]) for name in ("packed", "cache-everything")]
    assert built == [{"offsets_kernel", "mark_kernel"}, {"offsets_kernel", "cache_kernel", "mark_kernel"}]


def test_every_target_that_a_spec_calls_compiled_is_compiled_here():
    for name in "triton-cuda", "triton-rocm":
        evidence = registry().specs[name].evidence
        claimed = {*evidence.compiled, *evidence.run} - {"cpu"}
        assert claimed == {architecture for architecture in SHARED_MEMORY if portable_backend(architecture) == name}


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "gfx942"])
def test_the_probe_builds_its_kernel(compiler, architecture):
    assert compiler(compile_ahead.try_toolchain, architecture) == (None, "")


def test_the_probe_gives_one_line_for_a_gpu_that_triton_does_not_know(compiler):
    """Our real kernels would abort the process there."""
    reason, printed = compiler(compile_ahead.try_toolchain, "sm_199")
    assert re.fullmatch(r"Triton \S+ cannot build for sm_199: .{,80}sm_199.{,80}", reason)
    assert printed == ""


def test_rows_are_compiled_where_memory_is_tightest():
    for name, family in families().items():
        members = [architecture for architecture in SHARED_MEMORY if family_of(architecture) is family]
        [tightest] = (TIGHTEST | DERIVED)[name]
        assert tightest in members
        assert SHARED_MEMORY[tightest] == min(map(SHARED_MEMORY.get, members)) == family.shared_kib


def heaviest_cases(family, row):
    """For each dtype and head dim at which the row is the tightest, the calls that load the most through it."""
    without_scores = replace(FEATURED, bias=None, mask=None)
    dense = [FEATURED, without_scores, replace(without_scores, dropout_p=0.0)]
    dense += [replace(FEATURED, window=(200, 0)), replace(BARE, queries=(256,))]
    # Paging doubles a step's stages, and halves a prefill chunk's, which takes the forward tile.
    cache = [PAGED_STEP, replace(STEP, queries=(200,))]
    if row.paged_few:
        cache.append(replace(PAGED_STEP, queries=(1, 1), keys=(1024, 1024)))
    dims = [dim for dim in (64, 128, 256, 512) if dim <= row.dim]
    for dtype in torch.bfloat16, torch.float32:
        for dim in reversed(dims):
            reaching = [
                [c for c in (replace(c, dtype=dtype, dim=dim) for c in cases) if family.tiles_for(problem_of(c)) is row]
                for cases in (dense, cache)
            ]
            yield reaching[0][:1] + reaching[1]


ROWS = [
    pytest.param(
        architecture, row, id=f"{architecture}-{'-'.join([*sorted(row.when), str(row.dim)])}",
        marks=[pytest.mark.exhaustive] if name in DERIVED else [],
    )
    for name, family in families().items()
    for architecture in (TIGHTEST | DERIVED)[name]
    for row in family.tiles
    if name in TIGHTEST or not any(row in families()[other].tiles for other in TIGHTEST)
]  # fmt: skip


@pytest.mark.parametrize(("architecture", "row"), ROWS)
def test_every_row_of_tiles_fits(compiler, architecture, row):
    family, name, covered, needs = family_of(architecture), portable_backend(architecture), set(), {}
    for cases in heaviest_cases(family, row):
        for case in cases:
            # A narrower head needs less, so it matters only for a pass that is refused at the wider one.
            passes = {(case.dtype, case.call, case.queries, p) for p in declared_passes(name, architecture, case)}
            if passes <= covered:
                continue
            covered |= passes
            for tf32 in {False, case.dtype == torch.float32 and family.float32 != "ieee"}:
                for kernel, shared in compiler(compile_ahead.allocate, architecture, case, tf32):
                    key = kernel, case.dtype, case.dim, case.queries, tf32
                    needs[key] = max(shared, needs.get(key, 0))
    assert {key[0] for key in needs} >= {"forward_kernel"}, "no call reaches this row"
    assert {key: shared for key, shared in needs.items() if shared > SHARED_MEMORY[architecture] * 1024} == {}


@pytest.mark.exhaustive
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_100", "sm_120", "gfx942", "gfx950", "gfx1201"])
def test_the_usual_forward_tiles_do_not_spill(compiler, architecture, dim):
    case = replace(BARE, dim=dim, grad=False)
    assert [k["spill"] for k in compiler(compile_ahead.build, portable_backend(architecture), architecture, case)] == [
        0
    ]


@pytest.mark.parametrize("architecture", ["sm_86", "gfx942"])
def test_stopping_the_compiler_early_reports_what_a_whole_build_uses(compiler, architecture):
    case = replace(STEP, dim=32)
    early = compiler(compile_ahead.allocate, architecture, case)
    whole = compiler(compile_ahead.build, portable_backend(architecture), architecture, case)
    assert early == [(k["kernel"], k["shared"]) for k in whole if k["kernel"] == "decode_kernel"]
    assert early[0][1] > 0


@pytest.mark.parametrize("batch", [1, 256])
def test_shared_memory_alone_keeps_paged_decoding_to_two_programs_an_sm(compiler, batch):
    """Registers cannot be relied on for that: torch.compile swaps in another ptxas, which uses fewer."""
    case = replace(STEP, queries=(1,) * batch, keys=(1024,) * batch, dim=128, page_size=16)
    [(_, shared)] = compiler(compile_ahead.allocate, "sm_90", case)
    assert SHARED_MEMORY["sm_90"] * 1024 // shared == 2


@pytest.mark.parametrize(("length", "scores"), [(1024, "bias"), (1001, "bias"), (1001, "mask")])
def test_a_bias_or_mask_of_any_length_leaves_one_softmax_and_overlapping_products(compiler, length, scores):
    case = replace(BARE, queries=(length,), **{scores: "qk"})
    assert compiler(compile_ahead.forward_flaws, case) == (False, 2)  # a maximum and a sum


# The bytes of stack that each kernel may spill to, by the wider head dim: the most that Triton 3.6 or 3.9 takes. Any
# other kernel may spill nothing.
SPILLS = {
    "forward_kernel": {64: 24, 192: 64, 256: 104},
    "backward_kernel": {64: 96, 128: 40},
    "wide_queries_kernel": {256: 40},
    "wide_keys_kernel": {192: 72, 256: 72},
}
SPILLS_WITH_SOFTCAP = {
    "forward_kernel": {128: 56, 256: 152},
    "backward_kernel": {128: 200},
    "wide_queries_kernel": {256: 56},
    "wide_keys_kernel": {256: 80},
}


def assert_hopper_builds_well(compiler, case):
    kernels = compiler(compile_ahead.build, "triton-hopper", "sm_90", case)
    assert_fit(kernels, "sm_90")
    budgets, widest = SPILLS_WITH_SOFTCAP if case.softcap else SPILLS, max(case.dim, case.dim_v or 0)
    assert [k for k in kernels if k["spill"] > budgets.get(k["kernel"], {}).get(widest, 0)] == []
    products = [k for k in kernels if "serialised" in k]
    assert [k for k in products if k["matrix"] != "wgmma.mma_async" or k["serialised"]] == []
    assert [k for k in products if k["idle_barriers"]] == []
    return [k["kernel"] for k in products]


# With the pairs that the training tests build, these are each width of keys and of values, and the most unequal pairs.
USUAL_WIDTHS = {(64, 64), (64, 256), (96, 128), (256, 64)}
WIDTHS = itertools.product([64, 96, 128, 192, 256], [64, 128, 256])


@pytest.mark.parametrize(("dim", "dim_v"), [exhaustive_unless(pair in USUAL_WIDTHS, *pair) for pair in WIDTHS])
def test_every_width_of_hoppers_forward(compiler, dim, dim_v):
    case = replace(BARE, dim=dim, dim_v=dim_v, grad=False)
    assert assert_hopper_builds_well(compiler, case) == ["forward_kernel"]


@pytest.mark.parametrize("name", ["full", "narrow-long", "images", "images-128", "images-padded", "packed-full"])
def test_hoppers_forward_with_three_consumers(compiler, name):
    assert assert_hopper_builds_well(compiler, replace(LONG_CASES[name], grad=False)) == ["forward_kernel"]


@pytest.mark.parametrize(
    ("variant", "dim", "dim_v"),
    [
        ("short", 64, 64),
        ("causal", 128, 128),
        ("causal", 192, 128),
        ("causal", 256, 256),
        ("deterministic", 64, 64),
        ("windowed", 128, 128),
        ("packed", 128, 128),  # windowed and deterministic too
        ("packed", 256, 256),
    ],
)
def test_hoppers_training_kernels(compiler, variant, dim, dim_v):
    case = replace(VARIANTS[variant][0], dim=dim, dim_v=dim_v)
    forward, *backward = assert_hopper_builds_well(compiler, case)
    assert forward == "forward_kernel"
    assert bool(backward) == ("backward" in declared_passes("triton-hopper", "sm_90", case))


HOPPER_SERVING = {
    "step": replace(STEP, dim=40, dim_v=24),
    "chunk": replace(PAGED_STEP, queries=(200,), dim=128, page_size=12, packed_queries=True),
    "latent": replace(LATENT, sinks=True),
    "fp8": replace(PAGED_STEP, dim=256, cache_dtype=torch.float8_e4m3fn),
    "wide-chunk": replace(STEP, queries=(200,), dim=256),
    "unequal-chunk": replace(STEP, queries=(200,), dim=192, dim_v=128, page_size=1),
    "narrow-latent": replace(LATENT, dim=320, dim_v=256),
    "narrow-fp8": replace(STEP, dim=48, dim_v=128, cache_dtype=torch.float8_e4m3fnuz),
}


@pytest.mark.parametrize("name", [exhaustive_unless(at < 4, name) for at, name in enumerate(HOPPER_SERVING)])
def test_hoppers_cache_kernel(compiler, name):
    kernels = compiler(compile_ahead.build, "triton-hopper", "sm_90", HOPPER_SERVING[name])
    assert_fit(kernels, "sm_90")
    attention, merge = kernels[-2:]
    assert (attention["kernel"], merge["kernel"]) == ("cache_kernel", "merge_pieces_kernel")
    assert attention["spill"] <= 256 and not attention["serialised"] and not attention["idle_barriers"]


@pytest.mark.parametrize(
    ("dim", "spill"), [(128, 256), exhaustive_unless(False, 64, 416), exhaustive_unless(False, 256, 320)]
)
def test_hoppers_kernels_with_a_mask_and_a_score_function(compiler, dim, spill):
    case = replace(BARE, dim=dim, block_mask="documents", score_mod="huge")
    kernels = compiler(compile_ahead.build, "triton-hopper", "sm_90", case)
    assert_fit(kernels, "sm_90")
    products = [k for k in kernels if "serialised" in k]
    assert len(products) == (2 if dim <= 128 else 4)
    assert [k for k in products if k["spill"] > spill or k["serialised"] or k["idle_barriers"]] == []
