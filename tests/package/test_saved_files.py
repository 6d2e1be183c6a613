"""The files that users saved with an earlier release still load, and mean what they did.

tests/data/0.1/ was written by `tests.tools.save_user_files`, copied into a checkout of commit fe298df, on a CPU with
torch 2.11. Never write it again: if a test here fails, users' files have broken too. Give a new release a new folder.
"""

import json

import pytest
import torch

from attnhub.routing import stored
from tests.support.helpers import run_python
from tests.support.saved_programs import DROPOUT, FOLDER, PROGRAMS

WITHOUT_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}


def read(file):
    return json.loads(file.read_text())


def load_program(name):
    return torch.export.load(FOLDER / f"{name}.pt2").module()


def effects(program, name):
    """The results on seeded inputs, the gradients, and the inputs afterwards."""
    torch.manual_seed(1)
    inputs = PROGRAMS[name].example()
    results, learned = program(*inputs), [x for x in inputs if x.requires_grad]
    gradients = torch.autograd.grad(results, learned, [torch.randn(x.shape) for x in results]) if learned else ()
    return results, gradients, inputs


@pytest.mark.parametrize("name", ["dense", "packed", "read-cache", "append-to-cache"])
def test_an_exported_program_does_what_its_call_does(name):
    torch.testing.assert_close(effects(load_program(name), name), effects(PROGRAMS[name], name))


def test_an_exported_program_drops_weights_and_its_backward_pass_shares_the_mask():
    torch.manual_seed(1)
    program, (q, k, one_hot) = load_program("dropout"), PROGRAMS["dropout"].example()
    (out,), (again,) = program(q, k, one_hot), program(q, k, one_hot)
    is_kept, d_out = out != 0, torch.randn(out.shape)
    assert is_kept.float().mean().item() == pytest.approx(1 - DROPOUT, abs=0.06)
    assert not torch.equal(again != 0, is_kept)
    expected = (torch.einsum("bqhd,bkhd->bqhk", q, k) * q.shape[-1] ** -0.5).softmax(-1) * is_kept / (1 - DROPOUT)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, (q, k), d_out) for x in (out, expected)))


@pytest.mark.parametrize(("name", "kind"), [("calls.json", stored.SavedCalls), ("routes.json", stored.RouteTable)])
def test_no_field_is_lost(name, kind):
    loaded = stored.load(FOLDER / name, kind)
    assert loaded.model_dump(mode="json", exclude_unset=True) == read(FOLDER / name)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """The table that this release makes of the saved calls."""
    table = tmp_path_factory.mktemp("tuned") / "routes.json"
    run_python("-m", "attnhub", "tune", "--calls", FOLDER / "calls.json", "--output", table, env=WITHOUT_GPU)
    return read(table)


def test_every_saved_call_is_tuned_on_the_same_backends(tuned):
    def measured(table):
        points = table["points"]
        return {(str(p["call"]), name, pass_) for p in points for name in p["times"] for pass_ in p["times"][name]}

    assert [point["call"] for point in tuned["points"]] == read(FOLDER / "calls.json")["calls"]
    assert measured(tuned) >= measured(read(FOLDER / "routes.json"))  # a backend may have learnt more calls


def test_a_saved_table_routes_calls(tuned, tmp_path):
    table = read(FOLDER / "routes.json")
    # Another torch would rightly make it stale. Another attnhub must not.
    table["versions"] = tuned["versions"] | {"attnhub": table["versions"]["attnhub"]}
    (tmp_path / "routes.json").write_text(json.dumps(table))
    command = "attnhub explain --batch 2 --seq 64 --heads 4 --dim 32 --causal --grad --json"
    done = run_python("-m", *command.split(), env=WITHOUT_GPU | {"ATTNHUB_ROUTES": str(tmp_path / "routes.json")})
    decision = json.loads(done.stdout)
    assert (decision["basis"], decision["forward"], decision["backward"]) == ("measured", "sdpa-cpu", "sdpa-cpu")
