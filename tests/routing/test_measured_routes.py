"""Routing by a table of times. The backends here are stand-ins, and their times are made up."""

import json
import threading
import warnings

import pytest
import torch

import attnhub
from attnhub.api.explain import checked_call
from attnhub.bench.grid import default_grid
from attnhub.registry import files
from attnhub.registry.targets import resolve
from attnhub.registry.workloads import Workload, load_suite
from attnhub.routing import history, stored, tables
from attnhub.routing.conversion import problem_of, workload_of
from attnhub.routing.estimate import Estimator, coordinates
from attnhub.runtime import plan, plan_cache
from tests.support.helpers import ROOT, meta_qkv, qkv, run_python

CPU = torch.device("cpu")

# A table in format 1, as released. It must keep opening as it stands.
FORMAT_1 = """{"format": 1, "gpu": {"name": "CPU", "vendor": "other", "architecture": "cpu"}, "versions": %s, "points": [
{"call":{"batch":2,"seq":24,"heads":[4,4],"dim":32,"dtype":"float32"},"times":{"sdpa-chunked":{"forward":[10.0,10.0]},"sdpa-cpu":{"forward":[90.0,90.0]}}}
]}
"""  # noqa: E501


@pytest.fixture
def stage(stage, monkeypatch):
    return stage


@pytest.fixture
def routes(tmp_path, monkeypatch, stage):
    monkeypatch.setenv("ATTNHUB_ROUTES", str(tmp_path / "routes.json"))
    return tmp_path / "routes.json"


def point(seq, dropout=0.0, **times):
    """Each time is (forward, backward) on the device, and perhaps the host's."""
    call = Workload(batch=2, seq=seq, heads=(4, 4), dim=32, dtype="float32", dropout=dropout)
    passes = {
        name: {"forward": (forward, host[0] if host else 1), "backward": (backward, host[0] if host else 1)}
        for name, (forward, backward, *host) in times.items()
    }
    return stored.Point(call=call, times=passes)


def write(path, *points, **fields):
    content = {"gpu": resolve(CPU).gpu, "versions": tables.package_versions(), "points": list(points)} | fields
    stored.save(stored.RouteTable(**content), path)


def route(seq=24, grad=True, **keywords):
    with attnhub.record() as decisions:
        attnhub.attention(*qkv(seq=seq, grad=grad), **keywords)
    return decisions[0].forward, decisions[0].backward, decisions[0].basis


@pytest.fixture
def rivals(stage):
    return stage.add_backend("left"), stage.add_backend("right")


@pytest.mark.usefixtures("rivals")
class TestRanking:
    def test_each_pass_takes_its_own_fastest(self, routes):
        write(routes, point(24, left=(10, 50), right=(20, 30)))
        assert route() == ("left", "right", "measured")

    def test_an_unmeasured_length_follows_the_nearest_measured_one(self, routes):
        write(routes, point(16, left=(10, 10), right=(20, 20)), point(256, left=(200, 200), right=(100, 100)))
        assert [route(seq)[0] for seq in (12, 27, 180, 300)] == ["left", "left", "right", "right"]

    def test_a_call_unlike_any_measured_one_keeps_the_default_order(self, routes):
        write(routes, point(24, left=(10, 10)))
        assert attnhub.explain(*meta_qkv(seq=65536, dim=256), gpu=CPU).basis == "default"

    def test_host_time_decides_a_small_call(self, routes):
        write(routes, point(24, left=(5, 5, 90), right=(20, 20, 30)))
        assert route()[:2] == ("right", "right")

    def test_host_time_counts_for_a_cache_call_unless_a_graph_captures_it(self, routes, monkeypatch):
        step = Workload(batch=2, cache=24, heads=(4, 4), dim=32, dtype="float32")
        write(routes, stored.Point(call=step, times={"left": {"forward": (5, 90)}, "right": {"forward": (20, 30)}}))
        q, k, v, keywords = step.make(CPU)
        with attnhub.record() as decisions:
            for is_capturing in False, True, False:
                monkeypatch.setattr(plan, "is_capturing", lambda device, answer=is_capturing: answer)
                attnhub.kvcache_attention(q, k, v, **keywords)
        assert [decision.forward for decision in decisions] == ["right", "left", "right"]

    def test_a_long_backward_pass_hides_the_host_time_before_it(self, routes):
        write(routes, point(24, left=(100, 900, 300), right=(150, 950, 50)))
        assert route(grad=False)[0] == "right"
        assert route()[0] == "left"

    @pytest.mark.parametrize(
        ("fields", "keywords"),
        [
            ({"softcap": 5.0}, {"softcap": 5.0}),
            ({"window": (3, 0)}, {"window": (3, 0)}),
            ({"sinks": True}, {"sinks": torch.zeros(4)}),
            ({"deterministic": True}, {"deterministic": True}),
        ],
    )
    def test_a_backend_never_measured_with_a_feature_does_not_win_on_an_estimate(self, routes, fields, keywords):
        plain, featured = point(24, left=(1, 1), right=(50, 50)), point(24, right=(60, 60))
        write(routes, plain, featured.model_copy(update={"call": featured.call.model_copy(update=fields)}))
        assert route() == ("left", "left", "measured")
        assert route(**keywords) == ("right", "right", "measured")
        assert route(**keywords, backend="-right") == ("left", "left", "default")

    def test_a_table_without_a_feature_says_nothing_of_it(self, routes):
        write(routes, point(24, left=(50, 50), right=(1, 1)))
        assert route(softcap=5.0) == ("left", "left", "default")

    def test_a_decision_says_by_how_much_the_others_lost(self, routes):
        write(routes, point(24, left=(1000, 1000), right=(2000, 3000)))
        assert str(attnhub.explain(*qkv(grad=True), backend="-triton")).splitlines()[1:5] == [
            "forward: left, backward: left (measured)",
            "outranked, with the estimated time against the chosen:",
            "  right: 2.00x forward, 3.00x backward",
            "  sdpa-cpu, sdpa-chunked: never measured on such a call",
        ]

    def test_a_forced_choice_stands(self, routes):
        write(routes, point(24, left=(10, 10), right=(99, 99)))
        assert route(backend="right") == route(backend="right,left") == ("right", "right", "forced")

    def test_dropout_takes_the_best_sum_with_or_without_gradients(self, routes):
        write(routes, point(24, 0.5, left=(10, 50), right=(20, 30)))
        assert route(dropout_p=0.5)[:2] == ("right", "right")
        assert route(dropout_p=0.5, grad=False)[0] == "right"

    def test_a_fast_backend_that_cannot_serve_is_passed_over(self, routes, stage):
        stage.add_backend("plain", features=(), dropout=None)
        write(routes, point(24, plain=(1, 1), left=(20, 20), right=(30, 30)))
        assert route()[0] == "plain" and route(causal=True)[0] == "left"

    def test_the_cost_of_a_new_shape_counts_in_part(self, routes, stage):
        stage.add_backend("learner", new_shape_us=40)
        write(routes, point(24, learner=(5, 5, 30), left=(5, 5, 45)), point(512, learner=(5, 5, 30), left=(5, 5, 55)))
        assert [route(seq, grad=False)[0] for seq in (24, 512)] == ["left", "learner"]

    def test_a_copy_counts(self, routes, stage):
        stage.add_backend("copier", copies_strided=True)
        write(routes, point(512, copier=(100, 100), left=(100.1, 100.1)))
        q, k, v = qkv(seq=512)
        assert attnhub.explain(q, k, v).forward == "copier"
        assert attnhub.explain(q.transpose(1, 2).contiguous().transpose(1, 2), k, v).forward == "left"


@pytest.mark.usefixtures("rivals")
class TestPlanning:
    @pytest.fixture(autouse=True)
    def planner(self, routes, stage):
        backend = stage.add_backend("planner", plan_ms=1.0)
        write(routes, *(point(24, rate, planner=(110, 110), left=(130, 130)) for rate in (0.0, 0.5)))
        return backend

    def test_a_repeated_shape_moves_over(self):
        assert "to plan this shape" in attnhub.explain(*qkv()).rejected["planner"][0]
        assert [route(grad=False)[0] for _ in range(4)] == ["left", "left", "planner", "planner"]
        assert attnhub.explain(*qkv()).forward == "planner"

    def test_a_shape_that_has_moved_stays_when_its_plan_is_evicted(self):
        assert [route(grad=False)[0] for _ in range(history.REPEATS)][-1] == "planner"
        plan_cache.clear()
        assert route(grad=False)[0] == "planner"

    def test_compiled_training_counts_only_its_forward_passes(self):
        torch.compiler.reset()
        attend = torch.compile(attnhub.attention, fullgraph=True, backend="aot_eager")
        with attnhub.record() as decisions:
            for _ in range(history.REPEATS):
                attend(*qkv(grad=True)).sum().backward()
        assert [decision.forward for decision in decisions] == ["left", "left", "planner"]

    def test_each_near_length_counts_its_own_calls_whether_recorded_or_not(self, planner):
        for seq in 33, 34, 35, 36, 34, 35:
            attnhub.attention(*qkv(seq=seq))
        assert "forward" not in planner.calls
        attnhub.attention(*qkv(seq=34))
        assert planner.calls.count("forward") == 1
        assert [route(seq, grad=False)[0] for seq in (33, 34, 35)] == ["left", "planner", "planner"]
        assert "Sq35" in str(attnhub.explain(*qkv(seq=35)))

    def test_a_failure_on_the_call_before_the_move_is_not_laid_on_the_planner(self, rivals):
        attnhub.attention(*qkv())
        rivals[0].faults["forward"] = RuntimeError("no kernel image")
        with pytest.warns(attnhub.BackendFailureWarning, match="^left failed"):
            attnhub.attention(*qkv())

    def test_changing_lengths_plan_only_the_first_few(self):
        routes = [{route(seq, grad=False)[0] for _ in range(8)} for seq in range(20, 30)]
        assert routes == [{"left", "planner"}] * history.FREE_PLANS + [{"left"}] * (10 - history.FREE_PLANS)

    def test_a_shape_that_stays_earns_its_plan(self):
        for seq in range(20, 20 + history.FREE_PLANS):
            for _ in range(history.REPEATS):
                route(seq, grad=False)
        found = [route(24, grad=False)[0] for _ in range(60)]
        assert set(found[:45]) == {"left"} and set(found[55:]) == {"planner"}  # 20 us a call against 1 ms

    @pytest.mark.parametrize("keywords", [{"dropout_p": 0.5}, {"deterministic": True}])
    def test_history_never_moves_a_dropout_or_deterministic_call(self, keywords):
        assert {route(**keywords)[:2] for _ in range(80)} == {("left", "left")}

    def test_forced_it_runs_at_once(self):
        assert route(backend="planner")[0] == "planner"


def with_versions(text):
    return text % json.dumps(tables.package_versions() | {"attnhub": "0.0.1"})


@pytest.mark.parametrize("dress", [str, lambda text: "\ufeff" + text, lambda text: " " + text.replace("\n", " \r\n")])
def test_format_1_opens_whichever_attnhub_wrote_it(routes, dress):
    routes.write_bytes(dress(with_versions(FORMAT_1)).encode())
    with warnings.catch_warnings(action="error"):
        assert route(grad=False) == ("sdpa-chunked", None, "measured")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: text[:150], "not valid JSON"),
        (lambda text: "", "not valid JSON"),
        (lambda text: "[1]", "its format is None"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "its format is 2"),
        (lambda text: text.replace('"CPU"', '"H100"'), "measured on H100"),
        (lambda text: text.replace(str(torch.__version__), "2.0.0"), "stale, measured with torch 2.0.0"),
        (lambda text: text.replace('"heads"', '"haeds"'), "Did you mean 'heads'"),
        (lambda text: text.replace('"sdpa-cpu"', '"sdpa-cpo"'), "Did you mean 'sdpa-cpu'"),
        (lambda text: text.replace("10.0,", "-1,"), "greater than 0"),
        (lambda text: text.replace("10.0,", "NaN,"), "points.0.times"),
        (lambda text: text[: text.index("\n")] + "]}", "holds no times"),
    ],
)
def test_a_bad_table_gives_one_warning_and_the_shipped_routes(routes, spoil, words):
    routes.write_text(spoil(with_versions(FORMAT_1)))
    with pytest.warns(attnhub.RoutesWarning, match=words) as caught:
        found = {route(seq, grad=False) for seq in (24, 25, 26)}
    assert found == {("sdpa-cpu", None, "default")}
    assert len(caught) == 1 and str(routes) in str(caught[0].message)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("~routes.json", "No such file"),
        ("~nobody-at-all/routes.json", "No such file"),
        (".", "Is a directory"),
        ("x" * 5000, "name too long"),
        ("checkpoint.pt", "larger than the limit of 256 MiB"),
    ],
    ids=lambda text: text[:30],
)
def test_a_variable_that_names_no_table_gives_one_warning(stage, monkeypatch, tmp_path, name, words):
    monkeypatch.chdir(tmp_path)
    with open("checkpoint.pt", "wb") as stream:
        stream.truncate(2**40)  # sparse
    monkeypatch.setenv("ATTNHUB_ROUTES", name)
    with pytest.warns(attnhub.RoutesWarning, match=words) as caught:
        assert {route(seq, grad=False) for seq in (24, 25, 99)} == {("sdpa-cpu", None, "default")}
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("variable", "value"), [("ATTNHUB_ROUTES", "~/cache/attnhub/routes-cpu.json"), ("XDG_CACHE_HOME", "~/cache")]
)
def test_a_variable_may_start_at_the_home_folder(stage, monkeypatch, tmp_path, variable, value):
    (tmp_path / "cache" / "attnhub").mkdir(parents=True)
    (tmp_path / "cache" / "attnhub" / "routes-cpu.json").write_text(with_versions(FORMAT_1))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(variable, value)
    assert route(grad=False) == ("sdpa-chunked", None, "measured")


def test_effects_that_were_measured_apart_add_up():
    def measured(time, **features):
        call = Workload(batch=2, seq=256, heads=(4, 4), dim=32, **features)
        return stored.Point(call=call, times={"left": {"forward": (time, 1)}})

    points = [measured(100), measured(200, alibi=True), measured(200, softcap=5.0)]
    table = stored.RouteTable(gpu=resolve(CPU).gpu, versions={}, points=points)
    both = problem_of(measured(1, alibi=True, softcap=5.0).call)
    assert 300 < Estimator(table, reach=1e9).estimate(both)["left", "forward"].device_us <= 400


def test_readers_never_see_half_a_table(routes):
    points = [point(seq, left=(1, 1)) for seq in range(1, 300)]
    write(routes, *points)
    done, sizes = threading.Event(), []

    def read():
        while not done.is_set():
            try:
                sizes.append(len(json.loads(routes.read_text())["points"]))
            except ValueError:
                sizes.append(None)

    readers = [threading.Thread(target=read) for _ in range(8)]
    for reader in readers:
        reader.start()
    for count in (10, 299) * 5:
        write(routes, *points[:count])
    done.set()
    for reader in readers:
        reader.join()
    assert set(sizes) <= {10, 299} and sizes
    assert [file.name for file in routes.parent.iterdir()] == ["routes.json"]


@pytest.mark.parametrize("name", load_suite(None, torch.device("cuda"), []))
def test_a_workload_and_its_real_call_lie_at_one_point(name):
    workload = load_suite(None, torch.device("cuda"), [])[name]
    real = checked_call(*workload.make(torch.device("meta")))[0]
    assert coordinates(problem_of(workload)) == pytest.approx(coordinates(real))
    assert coordinates(problem_of(workload_of(real))) == pytest.approx(coordinates(real), abs=0.01)


class TestShippedTable:
    @pytest.fixture
    def table(self):
        return stored.load(files.shipped("routes") / "sm_90.json", stored.RouteTable)

    def test_it_covers_the_grid(self, table):
        assert [point.call for point in table.points] == default_grid()

    def test_only_hopper_uses_it(self):
        bases = {gpu: attnhub.explain(*meta_qkv(), gpu=gpu).basis for gpu in ("h100", "a100", "b200", "mi300x")}
        assert bases == {"h100": "measured", "a100": "default", "b200": "default", "mi300x": "default"}

    @pytest.mark.parametrize("dim", [64, 128, 256])
    def test_softcap_goes_to_backends_that_were_measured_with_it(self, table, dim):
        measured = {name for point in table.points if point.call.softcap for name in point.times}
        decision = attnhub.explain(*meta_qkv(1, 4096, 32, dim, grad=True), causal=True, softcap=50.0, gpu="h100")
        assert {decision.forward, decision.backward} <= measured and decision.basis == "measured"

    @pytest.mark.parametrize(("seq", "dim"), [(8192, 128), (8192, 256), (16384, 64), (24576, 128)])
    def test_a_long_mask_tensor_goes_to_the_kernels_that_skip_its_tiles(self, seq, dim):
        mask = torch.empty(1, 1, seq, seq, dtype=torch.bool, device="meta")
        decision = attnhub.explain(*meta_qkv(1, seq, 12, dim, grad=True), mask=mask, gpu="h100")
        assert (decision.forward, decision.backward) == ("triton-hopper",) * 2

    def test_the_unseen_shapes_are_unseen(self):
        seen = {*default_grid(), *load_suite(None, torch.device("cuda"), []).values()}
        unseen = load_suite(ROOT / "benchmarks" / "unseen-shapes.toml", CPU, [])
        assert len(unseen) == 20 and not seen & set(unseen.values())

    def test_a_measured_call_keeps_its_times(self, table):
        estimator = Estimator(table, reach=1e9)
        for point in table.points[::7]:
            estimates = estimator.estimate(problem_of(point.call))
            for name, own in point.times.items():
                assert estimates[name, "forward"].device_us == pytest.approx(own["forward"][0], rel=0.02)

    def test_a_call_left_out_of_it_is_still_routed_well(self, table):
        ratios = []
        for at, left_out in enumerate(table.points):
            others = table.model_copy(update={"points": table.points[:at] + table.points[at + 1 :]})
            estimates = Estimator(others, reach=1e9).estimate(problem_of(left_out.call))
            for pass_ in "forward", "backward":
                times = {name: own[pass_][0] for name, own in left_out.times.items() if pass_ in own}
                if times:
                    ratios.append(min(times.values()) / times[min(times, key=lambda name: estimates[name, pass_])])
        assert sum(ratios) / len(ratios) > 0.985


def test_import_adds_under_a_quarter_of_a_second():
    script = "import time, torch; began = time.process_time(); import attnhub; print(time.process_time() - began)"
    assert min(float(run_python("-c", script).stdout) for _ in range(2)) < 0.25


@pytest.mark.parametrize(
    ("score_mod", "dim", "routes"),
    [
        (lambda s, b, h, i, j: s * torch.tanh(i / 9) - torch.log(1 + (i - j).abs()), 64, ("hopper", "hopper")),
        (lambda s, b, h, i, j: 20 * torch.tanh(s / 20), 128, ("cuda", "hopper")),
        (lambda s, b, h, i, j: s + torch.cos((i - j) / 50), 64, ("cuda", "cuda")),
    ],
)
def test_hopper_leaves_costly_score_functions_to_the_portable_kernels(score_mod, dim, routes):
    decision = attnhub.explain(*meta_qkv(dim=dim, grad=True), score_mod=score_mod, gpu="H100")
    assert (decision.forward, decision.backward) == tuple(f"triton-{name}" for name in routes)


def test_a_few_queries_over_many_keys_get_a_kernel_that_splits_them():
    training = attnhub.explain(*meta_qkv(4, 64, 16, 64, keys=16384, grad=True), gpu="H100")
    assert training.forward in ("triton-cuda", "fa2", "sdpa-flash")
    decision = attnhub.explain(*meta_qkv(2, 48, 8, 128, keys=30000), backend="-fa2,-fa3,-fa4,-sdpa", gpu="H100")
    assert decision.forward == "triton-cuda"
