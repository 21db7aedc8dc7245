"""The audit: one block call of each run goes to both the graph and the host."""

import logging
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import kiln
from devkit.toys import Residual, Stack, counted, noise, seeded
from kiln.engine.guard.outside import Outside
from kiln.engine.runtime.engine import DEFAULT, Setup
from kiln.engine.runtime.models import CALLS_PER_RUN, AuditSchedule
from kiln.engine.runtime.runner import Runner
from kiln.engine.trace.host import Host

pytestmark = pytest.mark.interpreted

OFFSETS = {}


class Shifted(Residual):
    def forward(self, x):
        return super().forward(x) + OFFSETS["shift"]


class InPlace(Residual):
    def forward(self, x):
        x += self.layer(x).tanh()
        return x


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    monkeypatch.delenv("KILN_AUDIT", raising=False)
    OFFSETS["shift"] = 1
    kiln.free_cache()
    yield
    kiln.free_cache()


@pytest.fixture
def _blind(monkeypatch):
    monkeypatch.setattr(Outside, "_guard_entries", lambda *args: None)


def model_of(*kinds):
    return seeded(Stack(*(kind() for kind in kinds)))


def sample(model, steps=3):
    """One run, as a sampler makes it."""
    run, x = Runner(Host(), model, Setup()), noise(2, 64)
    for _ in range(steps):
        with run.step("64", x.device):
            result = model(x.clone())
    return result, str(run.finish())


@pytest.mark.parametrize(("policy", "audits"), [("", 1), ("off", 0), ("all", 12), (" ALL ", 12)])
def test_an_audit_that_passes_changes_no_bit(monkeypatch, policy, audits):
    model = model_of(Residual, InPlace, Shifted, InPlace)
    monkeypatch.setenv("KILN_AUDIT", "off")
    with torch.no_grad():
        expected, _ = sample(model)
    monkeypatch.setenv("KILN_AUDIT", policy)
    for _ in range(6):
        with counted() as rise:
            assert torch.equal(sample(model)[0], expected)
        assert [rise[name] for name in ("audits", "audit_failures", "graph_calls", "eager_calls")] == [audits, 0, 12, 0]


@pytest.mark.usefixtures("_blind")
@pytest.mark.parametrize("earlier_runs", [1, 2, 3])
def test_a_stale_graph_is_caught_within_two_rounds_of_the_graphs(caplog, earlier_runs):
    model = model_of(Residual, Residual, Residual, InPlace, Residual, Shifted)
    with torch.no_grad():
        for _ in range(earlier_runs):
            stale, _ = sample(model)
        OFFSETS["shift"] = 2
        expected = model(noise(2, 64))
    with counted() as rise, caplog.at_level(logging.ERROR, "kiln"):
        runs = [sample(model) for _ in range(2 * 3 - 1)]
    assert rise["audit_failures"] == 1
    caught = next(number for number, (_, text) in enumerate(runs) if "audit" in text)
    assert all(torch.equal(result, stale) for result, _ in runs[:caught])
    for result, text in runs[caught:]:
        torch.testing.assert_close(result, expected)
        assert "blocks.5" in text and "Earlier steps or images may be affected" in text
    assert "Earlier steps or images may be affected" in caplog.text
    assert kiln.status()["fallbacks"][-1]["code"] == "audit"
    assert "Shifted" not in {row["block"] for row in kiln.status()["graphs"]}
    assert rise["graph_calls"] >= 5 * 3 * 5


@pytest.mark.usefixtures("_blind")
@pytest.mark.parametrize("on_failure", ["fall back", "stop"])
def test_calls_make_a_run_where_no_image_ends(on_failure):
    model, x = kiln.compile_module(model_of(Shifted), options={"on_failure": on_failure}), noise(2, 64)
    with counted() as rise:
        for _ in range(3 * CALLS_PER_RUN):
            model(x)
    assert (rise["audits"], rise["graph_calls"]) == (3, 3 * CALLS_PER_RUN)
    OFFSETS["shift"] = 2
    stops = pytest.raises(kiln.KilnError, match="Earlier steps or images may be affected")
    with counted() as rise, stops if on_failure == "stop" else nullcontext():
        assert torch.equal(model(x), Stack.forward(model, x))
    assert (rise["audit_failures"], rise["graph_calls"]) == (1, 0)


def test_hooks_on_a_block_run_once_for_an_audited_call(monkeypatch):
    monkeypatch.setenv("KILN_AUDIT", "all")
    model, seen = model_of(Residual, Residual), []
    model.blocks[0].register_forward_hook(lambda *_: seen.append(1))
    with counted() as rise:
        sample(model, steps=4)
    assert (len(seen), rise["graph_calls"]) == (4, 8) and rise["audits"] >= 7


def test_an_audit_without_memory_is_left_out(monkeypatch):
    model = model_of(Residual, Residual)
    with torch.no_grad():
        expected, _ = sample(model)

    def no_memory(program):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(DEFAULT.backend(expected.device), "reference_scope", no_memory)
    with counted() as rise:
        assert torch.equal(sample(model)[0], expected)
    assert (rise["audits"], rise["graph_calls"], rise["fallbacks"]) == (0, 6, 0)


def test_every_graph_and_block_gets_its_turn_also_when_two_halves_alternate():
    halves = [[("a", "0"), ("a", "1"), ("b", "2"), ("a", "3")], [("c", "4"), ("c", "5")]]
    turns, audited = AuditSchedule(), []
    for number in range(12):
        turns.begin_run()
        taken = [call for call in halves[number % 2] * 3 if turns.takes(*call)]
        assert len(taken) == 1
        audited += taken
    assert set(audited) == {*halves[0], *halves[1]}
    rounds = zip(audited[::4], audited[2::4], strict=True)
    assert all({first[0], second[0]} == {"a", "b"} for first, second in rounds)


def test_an_unknown_policy_is_named(monkeypatch):
    monkeypatch.setenv("KILN_AUDIT", "often")
    with pytest.raises(kiln.KilnError, match="KILN_AUDIT is 'often'"):
        kiln.compile_module(nn.Linear(2, 2))
