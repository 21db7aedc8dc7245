"""The estimate of the gain, on a clock that only the test moves, and what a benchmark makes of its times."""

import dataclasses
import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

import kiln
from devkit.toys import DEVICE, Residual, Stack, counted, noise, seeded
from kiln.engine.compile.supplier import Supplier
from kiln.engine.options import Options
from kiln.engine.report import estimate, payoff
from kiln.engine.report.gain import Gain
from kiln.engine.report.text import report
from kiln.engine.runtime import compare
from kiln.engine.runtime.engine import Engine, Setup
from kiln.engine.runtime.execution import Compiled
from kiln.engine.runtime.runner import Runner
from kiln.engine.trace.host import Host

pytestmark = pytest.mark.interpreted

STEPS = 20


class Wide(Residual):
    def forward(self, x):
        return super().forward(x).sin()


class Unheard(Residual):
    """No cache has its graph."""

    def __init__(self):
        super().__init__()
        self.offset = random.SystemRandom().random()

    def forward(self, x):
        return super().forward(x) + self.offset


@pytest.fixture
def rig(monkeypatch):
    """Each graph takes 1 s, and the host what `host` says for the block's class."""
    monkeypatch.delenv("KILN_AUDIT", raising=False)
    rig = SimpleNamespace(now=0.0, host={Residual: 2.0, Wide: 3.0}, host_calls=0, engine=Engine(), pace=1)
    rig.model = seeded(Stack(Residual(), Residual(), Residual(), Wide()))
    compute, call_block = Compiled.__call__, compare.call_block

    def graph(*args):
        rig.now += rig.pace
        return compute(*args)

    def host(module, *args):
        rig.now += rig.host[type(module)] * rig.pace
        rig.host_calls += 1
        return call_block(module, *args)

    backend = rig.engine.backend(DEVICE)
    monkeypatch.setattr(backend, "timestamp", lambda: rig.now)
    monkeypatch.setattr(backend, "elapsed", lambda stamps: [stamp - stamps[0] for stamp in stamps])
    monkeypatch.setattr(Compiled, "__call__", graph)
    monkeypatch.setattr(compare, "call_block", host)
    return rig


@torch.no_grad()
def sample(rig, steps=STEPS, outside=0, between=0, rows=2, skips=()):
    run, x = Runner(Host(), rig.model, Setup(engine=rig.engine)), noise(rows, 64)
    for number in range(steps):
        with run.step(str(rows), x.device):
            rig.now += outside * rig.pace
            if number not in skips:
                rig.result = rig.model(x)
        rig.now += between * rig.pace
    summary = run.finish()
    assert summary.graph_calls == 4 * (steps - len(skips)) and not summary.eager_calls
    return summary.gain


def expected(other=0, steps=STEPS, full_steps=STEPS):
    """The host takes 9 s for the blocks and the graphs 4 s. The audit adds 2 to 4 s to a run."""
    return pytest.approx((9 * full_steps + other * steps) / (4 * full_steps + other * steps + 3), rel=0.025)


@pytest.mark.parametrize("time", [{}, {"outside": 6}, {"between": 6}, {"outside": 20, "between": 30}], ids=str)
def test_the_second_image_has_a_figure_for_the_whole_step(rig, time):
    first, result = sample(rig, **time), rig.result
    assert first.state == "measuring" and first.speedup is None and "Still measuring" in str(first)
    second = sample(rig, **time)
    assert second.speedup == expected(sum(time.values())) and torch.equal(rig.result, result)
    assert second.saved_seconds == pytest.approx(5 * STEPS - 3, abs=1.5)
    assert str(second).startswith("Estimate: a step is about") and "Compiling cost" in str(second)
    assert rig.engine.status()["gains"] == [second.fields()] and str(second) in report(rig.engine.status())


def test_timing_the_host_spares_the_first_run_and_comes_to_an_end(rig):
    sample(rig)
    rig.engine, calls = Engine(), []
    for _ in range(4):
        before = rig.host_calls
        sample(rig)
        calls.append(rig.host_calls - before)
    # As after a restart. One call of each run is its audit.
    assert calls[0] == calls[-1] == 1 < calls[1] and rig.engine.stats.counters()["audits"] == 4


def test_a_machine_that_slows_down_changes_the_time_saved_and_not_the_speed_up(rig):
    sample(rig), sample(rig)
    rig.pace = 3
    gain = sample(rig)
    assert gain.speedup == expected() and gain.saved_seconds == pytest.approx(3 * (5 * STEPS - 3), abs=4)


def test_steps_that_a_cache_skips_gain_nothing(rig):
    sample(rig)
    assert sample(rig, outside=2, skips=range(3, STEPS, 2)).speedup == expected(2, full_steps=11)


def test_a_second_image_of_another_size_has_a_figure_too(rig):
    sample(rig)
    assert sample(rig, rows=3).speedup == pytest.approx(9 / 4, rel=0.05)
    assert sample(rig, rows=5, steps=4).state == "measuring"


def test_a_model_that_runs_once_for_each_image_has_a_figure_the_second_time(rig, monkeypatch, tmp_path):
    # Each of its graphs is verified, in its only call.
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    assert sample(rig, steps=1).state == "measuring"
    gain = sample(rig, steps=1, outside=1)
    # Here the audit is a large part of the run.
    assert 10 / 9 <= gain.speedup <= 10 / 7 and "a run is about" in str(gain)


@pytest.mark.parametrize(("host", "state"), [(1.0, "tie"), (1.04, "tie"), (0.5, "slower")])
def test_no_gain_is_called_that(rig, host, state):
    rig.host = dict.fromkeys(rig.host, host)
    gain = sample(rig) and sample(rig)
    assert gain.state == state and "no gain" in str(gain) and "saves" not in str(gain)
    assert "can do without Kiln" in report(rig.engine.status())


def test_a_run_that_loads_freed_graphs_again_counts_that(rig, monkeypatch):
    graph_for = Supplier.graph_for

    def slowly(*args):
        rig.now += 100
        return graph_for(*args)

    monkeypatch.setattr(Supplier, "graph_for", slowly)
    assert sample(rig).reload_seconds is None and sample(rig).state == "faster"
    rig.engine.free()
    gain, text = sample(rig), report(rig.engine.status())
    assert gain.reload_seconds == 200 and gain.saved_seconds == pytest.approx(5 * STEPS - 203, abs=3)
    assert "no gain in this run" in str(gain) and "had been freed" in text and "do without" not in text
    assert sample(rig).state == "faster"


@torch.no_grad()
def test_a_run_with_graphs_still_to_be_built_gives_no_verdict(rig):
    sample(rig), sample(rig)
    rig.model = seeded(Stack(*rig.model.blocks, Unheard()))
    run, x = Runner(Host(), rig.model, Setup(Options(when="background"), engine=rig.engine)), noise(2, 64)
    for _ in range(STEPS):
        with run.step("2", x.device):
            rig.now += 500
            rig.model(x)
    summary, text = run.finish(), report(rig.engine.status())
    assert summary.graph_calls and summary.eager_calls and summary.gain.state == "waiting"
    assert "Still measuring" in text and "do without" not in text and "outside graphs" not in text


def test_auditing_every_call_is_no_gain_and_auditing_none_gives_no_figure(rig, monkeypatch):
    monkeypatch.setenv("KILN_AUDIT", "all")
    assert sample(rig) and sample(rig).state == "slower"
    monkeypatch.setenv("KILN_AUDIT", "off")
    before = rig.host_calls
    assert "KILN_AUDIT is off" in str(sample(rig)) and rig.host_calls == before


def test_a_failure_in_measuring_costs_no_image(rig, monkeypatch):
    def fail(*args):
        raise torch.OutOfMemoryError("out of memory")

    sample(rig)
    result = rig.result
    monkeypatch.setattr(compare.Comparison, "time_reference", fail)
    assert sample(rig).state == "tie" and torch.equal(rig.result, result)
    monkeypatch.setattr(estimate, "step_seconds", fail)
    assert sample(rig) is None and torch.equal(rig.result, result)


def test_the_cost_of_compiling_is_that_of_the_graphs_whenever_they_were_built(rig):
    first = sample(rig, steps=1)
    graphs = {entry.graph for cache in rig.engine.entries.every() for entry in cache.with_graphs()}
    assert len(graphs) == 2 and first.compile_seconds == sum(graph.artifact.seconds for graph in graphs) > 0
    older = graphs.pop()
    older.artifact = older.artifact._replace(seconds=None)
    assert "What compiling cost is unknown" in str(sample(rig))
    rig.engine = Engine()
    assert sample(rig).compile_seconds == first.compile_seconds and not rig.engine.stats.counters()["compiles"]


def test_a_compiled_module_has_its_gain_in_the_report():
    class Endless(Stack):
        pass

    model, x = kiln.compile_module(seeded(Endless(Residual(), Wide()))), noise(2, 64)

    def gain_after(calls):
        with counted() as rose:
            for _ in range(calls):
                model(x)
        assert rose["graph_calls"] == 2 * calls
        return next(Gain(**row) for row in kiln.status()["gains"] if row["model"] == "Endless")

    assert gain_after(STEPS).state == "measuring"
    gain = gain_after(STEPS)
    assert gain.speedup > 0 and gain.calls == 2 * STEPS and f"Endless at 64: {gain}" in kiln.report()


def test_a_replayed_step_is_set_against_one_that_went_block_by_block():
    by_blocks = estimate.StepTimes(Counter(a=2), seconds=5, in_blocks=4, calls=[("a", 2), ("a", 2)])
    steps = [by_blocks, *[estimate.StepTimes(seconds=1, is_replayed=True)] * 3]
    assert estimate.step_seconds(steps, {"a": 1.5}.get) == (2, 7)
    # An audit of the replay counts against Kiln.
    steps[1] = dataclasses.replace(steps[1], seconds=6)
    assert estimate.step_seconds(steps, {"a": 1.5}.get) == (3.25, 7)


def test_the_share_of_a_step_in_graphs_leaves_the_audit_out(rig):
    assert sample(rig, outside=12).in_graphs == 0.25
    assert [row["in_graphs"] for row in rig.engine.status()["shares"]] == [0.25]
    assert "spends 75% of its time outside graphs" in report(rig.engine.status())


def test_the_report_follows_a_users_questions_and_its_advice_fits(rig):
    sample(rig), sample(rig)
    text = report(rig.engine.status())
    titles = [line for line in text.splitlines() if line[:1].isalpha()]
    assert titles == ["The gain:", "What limits the gain:", "What to do:", "Details:"]
    for each in (text, report(Engine().status())):
        assert "`after`" not in each and "node" not in each and ("GPU" not in each or DEVICE.type != "cpu")


@pytest.mark.parametrize(
    ("eager", "kiln", "verdict"),
    [
        ((10, 10.2, 16), (5, 5.1, 7), "faster"),
        ((10, 10, 10), (9.7, 9.7, 9.7), "tie"),
        ((10, 12, 14), (9, 10, 11), "measuring"),
        ((9, 10, 11), (10, 12, 14), "measuring"),
        ((7, 10, 14), (7, 10, 14), "measuring"),
        ((14, 14, 14), (10, 10, 15), "measuring"),
        ((14, 14, 14, 15), (10, 10, 15, 10), "faster"),
        ((5, 5, 5), (6, 6, 6), "slower"),
    ],
)
def test_a_benchmark_tells_a_tie_from_noise(eager, kiln, verdict):
    assert payoff.verdict(eager, kiln) == verdict
    assert ("after" in payoff.pays_off(eager, kiln, {"a": 1}, 4)) == (verdict == "faster")
    assert ("cannot tell" in payoff.pays_off(eager, kiln, {"a": 1}, 4)) == (verdict == "measuring")


def test_the_payoff_takes_what_the_graphs_cost_when_they_were_built():
    costs, times = {"a": 40.0, "b": 31.0}, ((10, 10, 10), (4, 4, 4))
    assert payoff.pays_off(*times, costs, 4) == "after 12 images of 4 steps"
    assert payoff.compile_time(costs, 0) == "71 s for 2 graphs, already paid before this benchmark"
    assert payoff.compile_time(costs, 2) == "71 s for 2 graphs, paid during this benchmark"
    older = costs | {"c": None}
    assert payoff.compile_time(older, 0).startswith("unknown") and payoff.pays_off(*times, older, 4).startswith(
        "unknown"
    )
