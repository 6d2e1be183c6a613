"""record(save=) and `attnhub tune` write where `open` would, refuse a bad path first, and keep what they finished."""

import json
import os
import signal
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

import attnhub
from attnhub.cli import main, tune
from attnhub.registry import files
from attnhub.registry.targets import resolve
from attnhub.registry.workloads import Workload
from attnhub.routing import stored, tables
from attnhub.runtime import timing_report as timings
from tests.support.helpers import ints, qkv, run_python

on_a_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the command measures the GPU if there is one")
unprivileged = pytest.mark.skipif(os.geteuid() == 0, reason="root may write anything")


def workload(seq):
    return Workload(batch=2, seq=seq, heads=(4, 4), dim=32, dtype="float32")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    stored.save(stored.SavedCalls(calls=[workload(seq) for seq in (4, 8, 12)]), Path("home/given.json"))


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*options, calls="~/given.json"):
        monkeypatch.setattr(sys, "argv", ["attnhub", "tune", "--backend", "chunked", "--calls", calls, *options])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code or 0, capsys.readouterr().err

    return run


def record_to(path):
    with attnhub.record(save=path):
        for seq in 4, 8, 12:
            attnhub.attention(*qkv(seq=seq))


@pytest.fixture(params=["record", pytest.param("tune", marks=on_a_cpu)])
def save_to(request, command):
    def tune_to(path):
        assert command("--output", path)[0] == 0

    return record_to if request.param == "record" else tune_to


def lengths_in(text):
    content = json.loads(text)
    return [call["seq"] for call in content.get("calls") or [point["call"] for point in content["points"]]]


def lengths_at(path):
    return lengths_in(Path(path).read_text())


class TestPaths:
    @pytest.mark.parametrize(
        ("given", "meant"),
        [("~/new.json", "home/new.json"), ("~new.json", "~new.json"), ("a/b/c", "a/b/c"), ("n" * 255, "n" * 255)],
        ids=["home", "no user's home", "missing folders", "the longest name"],
    )
    def test_where_a_path_leads(self, save_to, given, meant):
        save_to(given)
        assert lengths_at(meant) == [4, 8, 12]
        assert {str(file) for file in Path().rglob("*") if file.is_file()} == {"home/given.json", meant}

    @pytest.mark.parametrize("mask", [0o077, 0o002])
    def test_a_new_file_follows_the_umask(self, save_to, mask):
        previous = os.umask(mask)
        try:
            save_to("new")
        finally:
            os.umask(previous)
        assert stat.S_IMODE(os.stat("new").st_mode) == 0o666 & ~mask

    def test_an_old_file_keeps_its_permissions(self, save_to):
        Path("old").write_text("earlier")
        os.chmod("old", 0o640)
        save_to("old")
        assert (stat.S_IMODE(os.stat("old").st_mode), lengths_at("old")) == (0o640, [4, 8, 12])

    @pytest.mark.parametrize("kind", ["symbolic", "dangling", "hard"])
    def test_a_link_is_written_through(self, save_to, kind):
        if kind != "dangling":
            Path("real").write_text("earlier")
        (os.link if kind == "hard" else os.symlink)("real", "link")
        save_to("link")
        assert os.path.samefile("link", "real") and lengths_at("real") == [4, 8, 12]

    def test_a_pipe_gets_the_file_once_and_stays_a_pipe(self, save_to):
        os.mkfifo("pipe")
        reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
        save_to("pipe")
        with open(reader) as stream:
            assert lengths_in(stream.read()) == [4, 8, 12]
        assert Path("pipe").is_fifo()

    def test_a_descriptor_is_written_to(self, save_to):
        reader, writer = os.pipe()
        save_to(f"/dev/fd/{writer}")
        os.close(writer)
        with open(reader) as stream:
            assert lengths_in(stream.read()) == [4, 8, 12]

    def test_a_pipe_is_read(self):
        os.mkfifo("pipe")
        with ThreadPoolExecutor(1) as pool:
            pool.submit(record_to, "pipe")
            assert stored.load(Path("pipe"), stored.SavedCalls).calls == [workload(seq) for seq in (4, 8, 12)]


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("home", "Is a directory"),
        ("absent/", "Is a directory"),
        ("home/given.json/new", "Not a directory"),
        ("loop", "Too many levels of symbolic links"),
        ("n" * 256, "File name too long"),
        pytest.param("locked/new", "Permission denied", marks=unprivileged),
        pytest.param("read-only", "Permission denied", marks=unprivileged),
    ],
    ids=lambda text: text[:20],
)
class TestBadPaths:
    @pytest.fixture(autouse=True)
    def obstacles(self, folder):
        os.symlink("loop", "loop")
        os.mkdir("locked", 0o555)
        Path("read-only").touch(0o444)

    def test_record_raises_before_its_block(self, path, words):
        with pytest.raises(OSError, match=words), attnhub.record(save=path):
            pytest.fail("the block ran")

    def test_tune_says_so_in_one_line_before_it_measures(self, command, monkeypatch, path, words):
        monkeypatch.setattr(tune, "measure", lambda *_: pytest.fail("it measured"))
        status, errors = command("--output", path)
        assert (status, errors.count("\n")) == (2, 1)
        assert errors.endswith(f"{path}: {words}\n")


class TestRecord:
    @pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, torch.OutOfMemoryError])
    def test_a_block_that_is_ended_early_saves_and_reports_its_calls(self, error, capsys):
        with pytest.raises(error), attnhub.record(save="calls.json", timed=True):
            attnhub.attention(*qkv(seq=5))
            raise error
        assert stored.load(Path("calls.json"), stored.SavedCalls).calls == [workload(5)]
        assert "1 x dense float32 B2 Sq5" in capsys.readouterr().out

    def test_a_block_that_fails_before_any_call_leaves_an_earlier_file(self):
        with pytest.raises(KeyError), attnhub.record(save="~/given.json"):
            raise KeyError
        assert lengths_at("home/given.json") == [4, 8, 12]

    def test_the_path_is_that_at_the_start_of_the_block(self, tmp_path):
        with attnhub.record(save="calls.json"):
            os.chdir("home")
            attnhub.attention(*qkv(seq=5))
        assert lengths_at(tmp_path / "calls.json") == [5]

    @staticmethod
    def record_packed_steps(count):
        """Only one runs: a CPU would take minutes over them all."""
        with attnhub.record(save="calls.json") as decisions:
            attnhub.varlen_attention(*(x[0] for x in qkv()), ints(0, 24), ints(0, 24), 24, 24)
            first = decisions.pop()
            for longest in range(100, 100 + count):
                sizes = {"batch": 2000, "seq_q": longest, "seq_k": longest, "tokens_q": 50_000, "tokens_k": 50_000}
                decisions.append(replace(first, problem=first.problem._replace(**sizes)))
        return [
            (len(call.lengths), max(call.lengths)) for call in stored.load(Path("calls.json"), stored.SavedCalls).calls
        ]

    def test_a_long_packed_run_opens_again_whole(self):
        assert self.record_packed_steps(1500) == [(2000, longest) for longest in range(100, 1600)]
        assert os.path.getsize("calls.json") > files.MAX_BYTES

    def test_a_still_longer_run_keeps_the_calls_that_the_tuner_would_measure(self, monkeypatch):
        monkeypatch.setattr(timings, "_THINNED_ABOVE_BYTES", 100_000)
        assert self.record_packed_steps(29) == [(2000, longest) for longest in (104, 112, 120, 128)]


STOPPED = """
import os, sys
from attnhub.cli import main, tune

measure = tune.measure

def stopped_at_the_third(workload, *arguments):
    if workload.seq == 12:
        os.kill(os.getpid(), int(os.environ["SIGNAL"]))
    return measure(workload, *arguments)

tune.measure = stopped_at_the_third
main()
"""


@on_a_cpu
class TestTune:
    @staticmethod
    def write_earlier(**fields):
        times = {"sdpa-cpu": {"forward": (7.0, 7.0)}, "sdpa-chunked": {"forward": (1e9, 1e9)}}
        points = [stored.Point(call=workload(seq), times=times) for seq in (8, 99)]
        content = {"gpu": resolve(None).gpu, "versions": tables.package_versions(), "points": points}
        stored.save(stored.RouteTable(**content | fields), Path("routes.json"))

    @pytest.fixture
    def interrupted(self, command):
        def run(output, at=12):
            def measure(workload, *arguments, measure=tune.measure):
                if workload.seq == at:
                    raise KeyboardInterrupt
                return measure(workload, *arguments)

            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(tune, "measure", measure)
                return command("--output", output)

        return run

    @pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGKILL", -9)])
    def test_a_stopped_run_adds_its_finished_points_to_the_earlier_table(self, tmp_path, name, status):
        self.write_earlier()
        options = "--backend", "chunked", "--calls", "~/given.json", "--output", tmp_path / "routes.json"
        # A shell starts a background job with SIGINT ignored.
        script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler){STOPPED}"
        done = run_python("-c", script, "tune", *options, env={"SIGNAL": str(signal.Signals[name].value)}, check=False)
        assert done.returncode == status
        assert name == "SIGKILL" or "Stopped after 2 of 3 calls, which are kept in" in done.stderr
        times = {point.call.seq: point.times for point in tables.own_table(Path("routes.json"), resolve(None)).points}
        assert times.keys() == {4, 8, 99}
        assert times[8]["sdpa-chunked"]["forward"][0] < 1e9 == times[99]["sdpa-chunked"]["forward"][0]
        assert times[8]["sdpa-cpu"] == {"forward": (7.0, 7.0)}

    def test_a_table_that_does_not_apply_here_is_replaced_only_by_a_complete_one(self, command, interrupted):
        self.write_earlier(versions={"torch": "2.0.0"})
        earlier = Path("routes.json").read_bytes()
        assert interrupted("routes.json")[1].endswith("routes.json.partial\n")
        assert (Path("routes.json").read_bytes(), lengths_at("routes.json.partial")) == (earlier, [4, 8])
        assert command("--output", "routes.json")[0] == 0
        assert lengths_at("routes.json") == [4, 8, 12] and not Path("routes.json.partial").exists()

    @pytest.mark.parametrize(
        ("options", "again"), [([], [12]), (["--fresh"], [4, 8, 12]), (["--backend", "auto"], [4, 8, 12])]
    )
    @pytest.mark.parametrize("versions", [{}, {"versions": {"torch": "2.0.0"}}], ids=["in the table", "beside it"])
    def test_a_stopped_run_is_resumed(self, command, interrupted, monkeypatch, versions, options, again):
        self.write_earlier(**versions)
        interrupted("routes.json")
        monkeypatch.setattr(tune, "measure", measure := mock.Mock(wraps=tune.measure))
        assert command("--output", "routes.json", *options)[0] == 0
        assert [call.args[0].seq for call in measure.call_args_list] == again
        table = tables.own_table(Path("routes.json"), resolve(None))
        assert [point.call.seq for point in table.points] == [4, 8, 12] and table.unfinished is None
        assert table.points[1].times.get("sdpa-cpu") != {"forward": (7.0, 7.0)}  # the earlier table's

    def test_a_complete_run_replaces_the_earlier_table(self, command):
        self.write_earlier()
        assert command("--output", "routes.json")[0] == 0
        assert lengths_at("routes.json") == [4, 8, 12]

    def test_a_run_that_is_stopped_at_once_writes_nothing(self, interrupted):
        assert interrupted("routes.json", at=4)[0] == 130
        assert os.listdir() == ["home"]

    def test_a_stopped_run_hands_a_pipe_what_it_has(self, interrupted):
        reader, writer = os.pipe()
        interrupted(f"/dev/fd/{writer}")
        os.close(writer)
        with open(reader) as stream:
            assert lengths_in(stream.read()) == [4, 8]

    def test_a_call_too_large_to_make_is_skipped(self, command):
        huge = Workload(batch=10**9, seq=10**9, heads=(8, 8), dim=64)
        stored.save(stored.SavedCalls(calls=[workload(4), huge, workload(8)]), Path("calls.json"))
        status, errors = command("--output", "routes.json", calls="calls.json")
        assert (status, lengths_at("routes.json")) == (0, [4, 8])
        assert "Sq1000000000 Sk1000000000 H8/8 D64: skipped: " in errors

    @pytest.mark.parametrize("output", ["home/given.json", "symbolic", "hard", None])
    def test_the_calls_are_never_overwritten(self, command, monkeypatch, output):
        os.symlink("home/given.json", "symbolic")
        os.link("home/given.json", "hard")
        monkeypatch.setenv("ATTNHUB_ROUTES", "~/given.json")
        status, errors = command(*(["--output", output] if output else []))
        assert (status, errors.count("\n")) == (2, 1) and "would overwrite the calls" in errors
        assert len(stored.load(Path("home/given.json"), stored.SavedCalls).calls) == 3
