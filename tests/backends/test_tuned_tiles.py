"""The file of tuned tiles: which calls take them, and what a file that does not apply does."""

import json
import re

import pytest

pytest.importorskip("triton")

import attnhub
from attnhub.backends.common import tuned
from attnhub.backends.common.tiles import Tile, families, family_of
from attnhub.backends.triton.backend import TritonCuda
from attnhub.registry import files, versioned
from attnhub.registry.targets import target_of
from attnhub.registry.workloads import Workload
from attnhub.tuning.jobs import Job, launches_of
from tests.support.helpers import DEVICE

GPU = target_of(DEVICE).gpu
CALL = {"batch": 8, "seq": 1024, "heads": (8, 8), "dim": 128, "causal": True}
# As a user's file has them. No family has nine stages.
ENTRIES = """[
{"kind":{"bits":16,"dim":128,"dim_v":128,"features":["causal"]},
 "tiles":{"forward":[64,64,4,9,0,0],"dq":[128,32,8,9],"dkv":[32,64,4,9],"bias":[32,32,4,1]},
 "calls":[{"seq":4096,"heads":[8,8],"dim":128,"causal":true}],"searched":["forward"],"speedups":{"forward":1.2}},
{"kind":{"bits":16,"dim":128,"dim_v":128,"short":"both"},
 "tiles":{"forward":[64,64,4,9],"dq":[128,32,8,9],"dkv":[32,64,4,9],"bias":[32,32,4,1]}},
{"kind":{"cache":true,"bits":16,"dim":128,"dim_v":128,"features":["paged"],"short":"queries"},
 "tiles":{"decode":[16,32,4,9]}}
]"""


def text(**fields):
    head = {"format": 1, "gpu": GPU.model_dump(), "versions": tuned.versions()} | fields
    return f'{json.dumps(head)[:-1]}, "entries": {ENTRIES}}}\n'


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNHUB_TILES", str(path := tmp_path / "tiles.json"))
    path.write_text(text())
    return path


def probed():
    backend = TritonCuda()
    backend.probe(DEVICE)
    return backend


def are_tuned(backend, **fields):
    call = Workload(**CALL | fields)
    return {
        each.tile.stages == 9 for part in launches_of(Job(backend, call, not call.cache)) for each in part if each.tile
    }


def test_only_calls_of_its_kind_take_a_tile(file):
    backend, step = probed(), {"batch": 1, "seq": 1, "cache": 8192}
    alike = [{}, {"dtype": "float16", "heads": (6, 2), "seq": 777}, {"deterministic": True}, step | {"page": 16},
             {"seq": None, "batch": 1, "lengths": (5, 900)}, {"seq": 200, "causal": False}]  # fmt: skip
    others = [{"causal": False}, {"dim": 96}, {"dim_v": 64}, {"dtype": "float32"}, {"bias": True}, {"softcap": 9.0},
              {"dropout": 0.1}, {"window": (600, 0)}, {"seq": 200}, {"seq": 200, "seq_k": 1024}, step,
              step | {"page": 16, "seq": 200}, {"batch": 4096, "seq": 40, "causal": False}]  # fmt: skip
    assert [each for each in alike if are_tuned(backend, **each) != {True}] == []
    assert [each for each in others if are_tuned(backend, **each) != {False}] == []


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_from_windows_reads_as_a_clean_one(file, encoding, line_end):
    clean = probed().tuned
    file.write_bytes(text().replace("\n", line_end).encode(encoding))
    assert probed().tuned == clean and len(clean) == 3


WIDE = '"bits":32,"dim":256,"dim_v":128,"features"'


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (text()[:300], "not valid JSON"),
        (text(format=2), "its format is 2, and this attnhub reads format 1"),
        (text(gpu=GPU.model_dump() | {"name": "T4"}), "tuned on T4"),
        (text(versions=tuned.versions() | {"triton": "3.1.0"}), "stale, tuned with triton 3.1.0"),
        (text(versions=tuned.versions() | {"attnhub": "0.0.1"}), "stale, tuned with attnhub 0.0.1"),
        (text(family="nvida"), "family: 'nvida' is no family"),
        (text().replace("[16,32,4,9]", "[16,48,4,9]"), "entries.2.tiles.decode: [16, 48, 4, 9]: queries and keys must"),
        (text().replace("[16,32,4,9]", "[16,32,3,9]"), "warps must be a power of two"),
        (text().replace("[16,32,4,9]", "[16,32,4]"), "entries.2.tiles.decode."),
        (text().replace('"decode"', '"forward"'), "entries.2: give tiles for decode"),
        (text().replace("[128,32,8,9]", "[16,32,8,9]"), "entries.0: no backward tile may have more queries than dq's"),
        (text().replace('"bits":16,"dim":128,"dim_v":128,"features"', WIDE, 1), "Triton miscompiles float32"),
        (text().replace('["causal"]', '["casual"]'), "Did you mean 'causal'"),
        (text().replace('"short":"both"', '"features":["causal"]'), "entries 0 and 1 are both for 16-bit D128, causal"),
    ],
    ids=lambda value: value[:30] if value[0] != "{" else "",
)
def test_a_file_that_does_not_apply_gives_one_warning_and_no_tile(file, content, words):
    file.write_text(content)
    with pytest.warns(attnhub.RoutesWarning, match=f"{re.escape(str(file))}: .*{re.escape(words)}") as warned:
        backend = probed()
    assert (len(warned), backend.tuned, backend.family) == (1, {}, family_of(backend.architecture))


def test_a_file_may_start_from_another_family():
    table = tuned.TileTable(**json.loads(text(family="nvidia")))
    assert tuned.tiles_for(GPU, "sm_90", table)[0] is families()["nvidia"]
    with pytest.raises(ValueError, match="'hopper' is no family of tiles for sm_86"):
        tuned.starting_family("hopper", "sm_86")


def test_a_users_file_can_be_shipped_as_it_is_and_their_own_comes_first(file, tmp_path, monkeypatch):
    (tmp_path / "tuned").mkdir()
    earlier = text(versions=tuned.versions() | {"attnhub": "0.0.1"})
    (tmp_path / "tuned" / versioned.file_name("tiles", GPU)).write_text(earlier)
    monkeypatch.setattr(
        files, "shipped", lambda name, real=files.shipped: tmp_path / name if name == "tuned" else real(name)
    )
    own = json.loads(text().replace("[16,32,4,9]", "[16,128,4,9]"))
    file.write_text(json.dumps(own | {"entries": own["entries"][2:]}))
    found = probed().tuned
    assert len(found) == 3 and {"decode": Tile(16, 128, 4, 9)} in found.values()


def test_every_shipped_file_is_valid_and_named_for_its_gpu():
    """One that was not would be passed over in silence."""
    assert files.shipped("tuned").is_dir()
    for file in files.shipped("tuned").iterdir():
        if file.name.endswith(".json"):
            table = versioned.load(file, tuned.TileTable)
            assert (file.name, table.family) == (versioned.file_name("tiles", table.gpu), None)
