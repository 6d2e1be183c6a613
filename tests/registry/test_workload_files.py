"""Workload files, as people and their editors write them."""

import pickle
import re

import pytest
import torch

from attnhub.cli.output import print_table
from attnhub.registry import files
from attnhub.registry.workloads import Workload, load_suite

TEXT = """# Two layers, in µs
small = { batch = 2, seq = 16, heads = [4, 2], dim = 8, causal = true, dtype = "float32" }

[step]
cache = 32
heads = [4, 4]
dim = 8
page = 4
"""
SUITE = {
    "small": Workload(batch=2, seq=16, heads=(4, 2), dim=8, causal=True, dtype="float32"),
    "step": Workload(cache=32, heads=(4, 4), dim=8, page=4),
}
CPU = torch.device("cpu")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "my layers (2).toml"


def load(file, content, names=()):
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_suite(file, CPU, list(names))


def refusal(file, content, names=()):
    with pytest.raises(ValueError, match=f"^{re.escape(str(file))}") as caught:
        load(file, content, names)
    assert str(caught.value).isprintable()  # one line, with no control codes
    return str(caught.value)


SPELLINGS = {
    "plain": TEXT,
    "BOM": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "UTF-16, big-endian": ("\ufeff" + TEXT).encode("utf-16-be"),
    "CRLF": TEXT.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    "no last line end": TEXT.rstrip(),
    "spaces round lines": TEXT.replace("\n", " \t\n  "),
    "no-break spaces": TEXT.replace(" ", "\u00a0"),
    "spaces in a name": TEXT.replace("small", '" small "'),
    "spaces in a dtype": TEXT.replace('"float32"', '" Float32 "'),
    "a short dtype": TEXT.replace("float32", "fp32"),
    "torch's dtype": TEXT.replace("float32", "torch.float32"),
    "quoted numbers": TEXT.replace("= 16", '= "16"'),
}


@pytest.mark.parametrize("content", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_reads_the_same(file, content):
    assert load(file, content) == SUITE


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("causal", "casual", "small.casual: unknown field. Did you mean 'causal'"),
        ("causal", "CAUSAL", "small.CAUSAL: unknown field. Did you mean 'causal'"),
        ("heads = [4, 2]", "head = [4, 2]", "small.head: unknown field. Did you mean 'heads'"),
        ("float32", "flaot32", "small.dtype: 'flaot32' is not allowed. Did you mean 'float32'"),
        ("float32", "int", "small.dtype: 'int' is not allowed. Use 'float16'"),
        ("seq = 16", "seq = 0", "small.seq: Input should be greater than 0, but is 0"),
        ("seq = 16", "seq = 16.5", "small.seq: Input should be a valid integer"),
        ("seq = 16", 'seq = "4k"', "but is '4k'"),
        ("seq = 16", "seq = 99999999999", "small.seq: Input should be less than 2147483648"),
        ("seq = 16, ", "", "small: give seq for a dense call"),
        ("seq = 16", "lengths = [3, 4, 5]", "small: batch is 2, but lengths has 3 sequences"),
        ("seq = 16", "seq = 16, page = 4", "small: page does not go with seq"),
        ("[4, 2]", "4", "small.heads: Input should be a list, but is 4"),
        ("[4, 2]", "[4, 3]", "small: the 3 key/value heads must divide the 4 query heads"),
        ("causal = true", "softcap = true", "small.softcap: must be a number, but is true"),
        ("causal = true", "softcap = inf", "small.softcap: Input should be a finite number"),
        ("causal = true", "dropout = 10", "small.dropout: Input should be less than 1, but is 10"),
        ("causal = true", "window = [true, 0]", "small.window.0: must be a number"),
        ("cache = 32", "cache = true", "step.cache: must be a number, but is true"),
        ("dim = 8\n", "", "step.dim: Field required"),
        ("small", "llama3.1", 'A name with a dot needs quotes: "llama3.1"'),
        ("small = { batch = 2", '"small[1]" = { batch = -2', "small[1].batch: "),
        ("small", '"step "', "two workloads are named 'step'"),
        ("[step]\n", "", "cache: Input should be a table of fields, but is 32"),
        ("true", "True", "not valid TOML: Invalid value (at line 2, column "),
        ("page = 4", "page: 4", "(at line 8, column 5): page: 4"),
        ("# Two", "```toml\n# Two", "(at line 1, column 1): ```toml"),
        ("= 32", "= " + "9" * 5000, "not valid TOML"),
        ("= 32", "= " + "[" * 5000, "not valid TOML"),
        (TEXT, "# nothing\n", "holds no workload"),
    ],
    ids=lambda text: text[:30],
)
def test_an_error_names_the_file_the_field_and_the_fix(file, old, new, words):
    assert old in TEXT
    assert words in refusal(file, TEXT.replace(old, new))


def test_another_encoding_is_named_as_the_cause(file):
    assert "line 3 is not UTF-8" in refusal(file, ("\n\n" + TEXT).encode("cp1252"))


def test_workloads_are_chosen_by_name(file):
    assert list(load(file, TEXT, ["step", "small"])) == ["step", "small"]
    assert "no workload 'smal'. Did you mean 'small'?" in refusal(file, TEXT, ["smal"])


@pytest.mark.parametrize(("name", "words"), [("absent.toml", "No such file"), ("", "Is a directory")])
def test_an_unreadable_path_is_named(tmp_path, name, words):
    with pytest.raises(ValueError, match=f"{re.escape(str(tmp_path / name))}: {words}"):
        load_suite(tmp_path / name, CPU, [])


def test_the_size_limit_is_exact_and_the_rest_is_never_read(file):
    padded = TEXT.encode().ljust(files.MAX_BYTES, b"\n")
    file.write_bytes(padded)
    assert files.read_text(file).rstrip() == TEXT.rstrip()
    assert "larger than the limit of 4 MiB" in refusal(file, padded + b"\n")
    with file.open("wb") as stream:
        stream.truncate(2**40)  # sparse, and more than memory holds
    with pytest.raises(ValueError, match="larger than the limit"):
        load_suite(file, CPU, [])


class Toucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_file_is_data_and_never_code(file, tmp_path):
    touched = tmp_path / "touched"
    code = f"open({str(touched)!r}, 'w')"
    for content in pickle.dumps(Toucher(touched)), pickle.dumps(Toucher(touched), 0), code:
        refusal(file, content)
    for field in "16", '"float32"':
        refusal(file, TEXT.replace(field, f'"{code}"'))
    assert not touched.exists()


def test_control_codes_in_a_file_never_reach_the_terminal(file):
    name = r'"\u001b[2J\n"'
    assert r"\x1b[2J\n.seq" in refusal(file, TEXT.replace("small", name).replace("= 16", "= 0"))
    assert r"small.\x1b[2J\n: unknown field" in refusal(file, TEXT.replace("causal", name))
    assert r"It has: \x1b[2J, step" in refusal(file, TEXT.replace("small", name), ["other"])
    assert r"\x1b[2J" in refusal(file, "\x1b[2J")


def test_tables_print_text_literally(capsys):
    print_table("[bold]title[/x] :smile:", ["name"], [["[red]a[/red] :zap: \x1b[2J\n模型"]])
    printed = capsys.readouterr().out
    assert "[bold]title[/x] :smile:" in printed
    assert r"[red]a[/red] :zap: \x1b[2J\n模型" in printed


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_shipped_suites_describe_well_formed_calls(device):
    from attnhub.api.explain import checked_call

    for workload in load_suite(None, torch.device(device), []).values():
        problem = checked_call(*workload.make(torch.device("meta")))[0]
        assert (problem.heads, problem.kv_heads, problem.dim) == (*workload.heads, workload.dim)


def test_inputs_too_large_to_make_are_a_clear_error():
    with pytest.raises(ValueError, match="cannot make inputs for batch = 1000000000, seq = 1000000000"):
        Workload(batch=10**9, seq=10**9, heads=(8, 8), dim=64).make(CPU)
