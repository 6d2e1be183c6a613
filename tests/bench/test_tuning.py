"""What a user runs to see and improve routes: benchmark(), record(), the log, the profiler, and `attnhub tune`."""

import json
import logging
import re
import time

import pytest
import torch
from typer.testing import CliRunner

import attnhub
from attnhub.bench.tuner import WrongResult, distinct, measure
from attnhub.cli import app
from attnhub.plugin import Forward
from attnhub.registry.workloads import Workload
from attnhub.routing import stored
from attnhub.runtime import recording
from tests.support.fakes import forget_routing
from tests.support.helpers import ints, qkv, run_python

CPU = torch.device("cpu")


def slow_down(backend, method, seconds):
    run = getattr(backend, method)
    setattr(backend, method, lambda *arguments: time.sleep(seconds) or run(*arguments))


def test_benchmark_times_each_eligible_backend_and_says_why_not_the_others(stage):
    slow_down(stage.add_backend("slow"), "backward", 0.03)
    q, k, v = (x.transpose(1, 2) for x in qkv(grad=True))
    state = torch.get_rng_state()
    with torch.inference_mode():
        result = attnhub.benchmark(q, k, v, softcap=5.0, layout="bhsd")
    found = {(each.backend, each.mode): each for each in result.measurements}
    assert found["slow", "training"].ms > 30 > found["slow", "forward"].ms
    assert found["auto", "forward"].route == "slow"
    assert found["sdpa-chunked", "training"].error < 1e-5
    assert "softcap=5.0" in found["sdpa-cpu", "forward"].skipped
    assert "sdpa-chunked" in str(result) and "Sq24 Sk24 H4/4" in str(result)
    assert torch.equal(state, torch.get_rng_state())


def test_benchmark_takes_packed_and_cache_calls():
    q, k, v = qkv()
    offsets = ints(0, 5, 24)
    bounds = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": 19, "max_seqlen_k": 19}
    packed = attnhub.benchmark(q[0], k[0], v[0], **bounds, causal=True, backend="chunked")
    cached = attnhub.benchmark(q[:, :1], k, v, cache_lengths=ints(7, 20), backend="chunked")
    assert {each.mode for each in packed.measurements} == {"forward", "training"}
    assert all(each.error < 1e-5 for each in packed.measurements + cached.measurements)
    assert all(each.gbps > 0 for each in cached.measurements)


def test_a_timed_record_reports_each_distinct_call(stage, capsys):
    stage.add_backend("half-only", dtypes=("bfloat16",))
    stage.add_backend("missing", faults={"probe": ModuleNotFoundError("No module named 'missing'")})
    slow_down(stage.add_backend("slow"), "backward", 0.02)
    with attnhub.record(timed=True) as decisions:
        for _ in range(3):
            attnhub.attention(*qkv(grad=True), causal=True).sum().backward()
        attnhub.attention(*qkv(seq=9))
    report = capsys.readouterr().out
    assert len(decisions) == 4
    assert report.index("3 x dense float32 B2 Sq24") < report.index("1 x dense float32 B2 Sq9")
    assert float(re.search(r"backward: slow, ([\d.]+) ms", report)[1]) > 60
    assert "float32 rules out half-only" in report and "missing is not installed" in report


def test_an_untimed_record_prints_nothing(capsys):
    with attnhub.record() as decisions:
        attnhub.attention(*qkv())
    assert len(decisions) == 1 and capsys.readouterr().out == ""


def test_the_profiler_shows_ranges_by_backend():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        attnhub.attention(*qkv(grad=True), backend="chunked").sum().backward()
    assert {"attnhub sdpa-chunked forward", "attnhub sdpa-chunked backward"} <= {e.name for e in profile.events()}


def test_the_log_has_each_new_decision_once(monkeypatch, caplog):
    monkeypatch.setattr(recording, "_logged", set())
    with caplog.at_level(logging.INFO, "attnhub"):
        attnhub.attention(*qkv(seq=5))
        monkeypatch.setenv("ATTNHUB_LOG", "1")
        for seq in 5, 5, 6, 5:
            attnhub.attention(*qkv(seq=seq))
    assert [re.search(r"Sq\d", message)[0] for message in caplog.messages] == ["Sq5", "Sq6"]
    assert "forward: sdpa-cpu" in caplog.messages[0]


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_the_tuner_trusts_no_time_of_a_wrong_backend(stage, dropout):
    wrong = stage.add_backend("wrong")
    forward = wrong.forward
    wrong.forward = lambda *arguments: Forward(forward(*arguments).out * 1.1, forward(*arguments).lse)
    stage.add_backend("forward-only", backward=False)
    workload = Workload(seq=40, heads=(2, 1), dim=16, dtype="float32", dropout=dropout)
    point, faults = measure(workload, ["wrong", "forward-only", "sdpa-chunked"], CPU)
    assert {name: set(passes) for name, passes in point.times.items()} == {
        "forward-only": {"forward"},
        "sdpa-chunked": {"forward", "backward"},
    }
    assert [(fault.backend, fault.kind) for fault in faults] == [("wrong", WrongResult)]


def spoil(backend, gradient):
    backward = backend.backward

    def spoilt(*arguments):
        gradients = backward(*arguments)
        return gradients._replace(**{gradient: getattr(gradients, gradient) * 1.1})

    backend.backward = spoilt


@pytest.mark.parametrize("gradient", "qkv")
@pytest.mark.parametrize("sizes", [{"seq": 200, "seq_k": 9}, {"lengths": (5, 150), "causal": True}])
def test_the_tuner_checks_all_three_gradients(stage, gradient, sizes):
    spoil(stage.add_backend("wrong"), gradient)
    point, faults = measure(Workload(**sizes, heads=(4, 2), dim=16), ["wrong", "sdpa-chunked"], CPU)
    assert set(point.times) == {"sdpa-chunked"}
    assert [(fault.backend, fault.kind) for fault in faults] == [("wrong", WrongResult)]
    assert f"the relative error of d{gradient} is 0." in faults[0].words


def test_the_tuner_finds_a_sum_that_leaves_early_queries_out(stage):
    wrong = stage.add_backend("wrong")
    backward = wrong.backward
    is_late = (torch.arange(400) >= 200)[:, None, None]
    wrong.backward = lambda problem, tensors, saved, d_out, d_lse: backward(
        problem, tensors, saved, d_out * is_late, d_lse
    )
    (fault,) = measure(Workload(seq=400, seq_k=9, heads=(2, 1), dim=16), ["wrong"], CPU).faults
    assert "error of dk" in fault.words


def test_the_tuner_finds_a_sum_kept_in_16_bits(stage):
    wrong = stage.add_backend("wrong")
    backward = wrong.backward

    def four_queries_at_a_time(problem, tensors, saved, d_out, d_lse):
        weights = (tensors.q[0, :, 0].float() @ tensors.k[0, :, 0].float().T * problem.scale).softmax(-1)
        dv = torch.zeros_like(tensors.v)
        for rows, d_rows in zip(weights.split(4), d_out[0, :, 0].float().split(4), strict=True):
            dv[0, :, 0] += rows.T @ d_rows
        return backward(problem, tensors, saved, d_out, d_lse)._replace(v=dv)

    wrong.backward = four_queries_at_a_time
    point, faults = measure(Workload(seq=4096, seq_k=9, heads=(1, 1), dim=16), ["wrong", "sdpa-chunked"], CPU)
    assert set(point.times) == {"sdpa-chunked"} and "error of dv" in faults[0].words


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("sizes", [{"seq": 2**15, "seq_k": 1}, {"seq": 300, "window": (0, 0)}])
def test_a_gradient_that_is_truly_zero_or_huge_makes_no_backend_wrong(dtype, sizes):
    point, faults = measure(Workload(**sizes, heads=(4, 1), dim=8, dtype=dtype), ["sdpa-chunked"], CPU)
    assert (set(point.times), faults) == ({"sdpa-chunked"}, [])


@pytest.mark.parametrize("gradient", "qkv")
def test_benchmark_reports_the_error_of_all_three_gradients(stage, gradient):
    spoil(stage.add_backend("wrong"), gradient)
    errors = {each.mode: each.error for each in attnhub.benchmark(*qkv(), backend="wrong").measurements}
    assert errors == pytest.approx({"forward": 0, "training": 0.1}, abs=1e-5)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the command measures the GPU if there is one")
def test_a_backend_that_was_wrong_gets_no_call_until_it_is_measured_right(stage, tmp_path, monkeypatch):
    def tune(*options):
        status = CliRunner().invoke(app, ["tune", "--calls", str(tmp_path / "calls.json"), *options]).exit_code
        forget_routing()
        return status

    def on_an_unmeasured_call(**keywords):
        return attnhub.explain(*qkv(1, 4096, 1, 256), softcap=5.0, **keywords)

    spoil(wrong := stage.add_backend("wrong"), "v")
    with attnhub.record(save=tmp_path / "calls.json"):
        attnhub.attention(*qkv())
    monkeypatch.setenv("ATTNHUB_ROUTES", str(tmp_path / "routes.json"))
    for options, status in (["--backend", "wrong"], 1), ([], 1), (["--backend", "sdpa"], 0):
        assert tune(*options) == status
        assert on_an_unmeasured_call().forward == "sdpa-chunked"
        assert on_an_unmeasured_call().rejected["wrong"] == [
            "`attnhub tune` found it wrong (on dense float32 B2 Sq24 Sk24 H4/4 D32, the relative error of dv is 0.1)"
        ]
    assert on_an_unmeasured_call(backend="wrong").forward == "wrong"
    del wrong.backward
    assert tune() == 0
    assert on_an_unmeasured_call().forward == "wrong"


@pytest.mark.skipif(torch.cuda.is_available(), reason="the command measures the GPU if there is one")
def test_a_backend_that_is_wrong_on_one_call_keeps_no_time_on_any(stage, tmp_path):
    wrong = stage.add_backend("wrong")
    forward = wrong.forward
    wrong.forward = lambda problem, tensors: forward(problem._replace(right=None), tensors)
    with attnhub.record(save=tmp_path / "calls.json"):
        for causal in False, True:
            attnhub.attention(*qkv(), causal=causal)
    paths = "--calls", str(tmp_path / "calls.json"), "--output", str(tmp_path / "routes.json")
    result = CliRunner().invoke(app, ["tune", *paths])
    assert result.exit_code == 1 and "ATTNHUB_BACKEND=-wrong" in result.output
    points = stored.load(tmp_path / "routes.json", stored.RouteTable).points
    assert [set(point.times) for point in points] == [{"sdpa-cpu", "sdpa-chunked"}] * 2


def test_a_recorded_decoding_loop_is_tuned_at_a_few_of_its_lengths():
    steps = [Workload(cache=length, heads=(4, 4), dim=32) for length in range(1025, 2049)]
    assert [workload.cache for workload in distinct(steps)] == list(range(1152, 2049, 128))


def test_packed_steps_and_growing_masks_are_tuned_at_a_few_of_their_sizes():
    packed = [Workload(lengths=(1,) * count, heads=(4, 4), dim=32) for count in range(129, 257)]
    masked = [Workload(seq=1, seq_k=count, mask=True, heads=(4, 4), dim=32) for count in range(129, 257)]
    assert [len(workload.lengths) for workload in distinct(packed)] == list(range(144, 257, 16))
    assert [workload.seq_k for workload in distinct(masked)] == list(range(144, 257, 16))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the command measures the GPU if there is one")
def test_recorded_calls_are_tuned_and_then_routed_by_measurement(tmp_path):
    q, k, v = qkv()
    with attnhub.record(save=tmp_path / "calls.json"):
        for _ in range(2):
            attnhub.attention(q, k, v, causal=True)
        attnhub.kvcache_attention(q[:, :1], k, v, cache_lengths=9)
        attnhub.attention(q[:0], k[:0], v[:0])
    assert len(stored.load(tmp_path / "calls.json", stored.SavedCalls).calls) == 2

    env = {"XDG_CACHE_HOME": str(tmp_path)}
    run_python("-m", "attnhub", "tune", "--calls", tmp_path / "calls.json", env=env)
    table = json.loads((tmp_path / "attnhub" / "routes-cpu.json").read_text())
    assert (table["format"], table["gpu"]["name"], table["versions"]["torch"]) == (1, "CPU", torch.__version__)
    shape = "--batch 2 --seq 24 --heads 4 --dim 32 --dtype float32 --causal --json".split()  # noqa: SIM905
    assert json.loads(run_python("-m", "attnhub", "explain", *shape, env=env).stdout)["basis"] == "measured"


def test_saved_calls_of_format_1_open(tmp_path):
    (tmp_path / "calls.json").write_text('{"format": 1, "calls": [\n{"lengths":[9,4],"heads":[4,2],"dim":32}\n]}\n')
    expected = Workload(lengths=(9, 4), heads=(4, 2), dim=32)
    assert stored.load(tmp_path / "calls.json", stored.SavedCalls).calls == [expected]


def test_bench_draws_a_picture(tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "suite.toml").write_text('tiny = { seq = 32, heads = [2, 2], dim = 16, dtype = "float32" }')
    options = "--workloads", tmp_path / "suite.toml", "--backend", "auto", "--backend", "chunked", "--rounds", "1"
    run_python("-m", "attnhub", "bench", *options, "--plot", tmp_path / "bench.svg")
    picture = (tmp_path / "bench.svg").read_text()
    assert "tiny" in picture and "chunked" in picture
