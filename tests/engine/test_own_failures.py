"""Whatever Kiln's own code raises, the result is the host's, there is a reason, and nothing is left on the model."""

import copy
import json
import re
import subprocess
import sys
from itertools import product

import pytest
import torch

import kiln
from devkit import stages
from devkit.paths import ROOT
from devkit.toys import Residual, Stack, counted, noise, seeded
from kiln.engine import self_test

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("nothing_cached")]


class Patched(Residual):
    def forward(self, x, patch):
        x += patch(self.layer(self.norm(x))).tanh()
        return x


class Counter:
    calls = 0

    def __call__(self, y):
        self.calls += 1
        return y * self.calls


def halve(y):
    return y / 2


REACHED = [each for each in stages.FUNCTIONS if not each.endswith("Measuring.finish")]
REACHED_AGAIN = [each for each in REACHED if not each.endswith("with_index_check")]


@pytest.mark.parametrize(("function", "after"), [*product(REACHED, [0]), *product(REACHED_AGAIN, [1])])
def test_a_fault_at_any_stage_costs_only_speed(function, after, caplog):
    model, hooks = seeded(Stack(Patched(), Patched())), (sys.gettrace(), sys.getprofile())
    fast, mine, theirs = copy.deepcopy(model), Counter(), Counter()
    with stages.failing(function, after) as raised, torch.no_grad():
        kiln.compile_module(fast)
        for rows, patches in ((4, (halve, halve)), (5, (mine, theirs))):
            for step in range(5):
                actual = fast(x := noise(rows, 64, seed=step), patches[0])
                torch.testing.assert_close(actual, model(noise(rows, 64, seed=step), patches[1]))
                assert actual is x
    assert raised and mine.calls == theirs.calls and stages.WORDS in caplog.text
    assert not stages.residue(fast) and hooks == (sys.gettrace(), sys.getprofile())
    kiln.free_cache()
    with counted() as rose:
        fast(noise(4, 64), halve)
    assert (rose["graph_calls"], rose["eager_calls"]) == (2, 0)


@pytest.mark.parametrize("function", ["trace.blocks:BlockFinder.of_model", "guard.guard:Guard.__init__"])
def test_the_status_has_the_reason_and_stop_raises(function):
    model = seeded(Stack(Residual(), Residual()))
    with stages.failing(function), torch.no_grad():
        kiln.compile_module(model)(noise(4, 64))
        assert kiln.status()["fallbacks"][-1]["code"] == "internal" and stages.WORDS in kiln.report()
        with pytest.raises(kiln.KilnError, match=f"{stages.WORDS}.*on_failure"):
            kiln.compile_module(model, options={"on_failure": "stop"})(noise(4, 64))


def test_a_report_that_fails_costs_nothing():
    model = kiln.compile_module(seeded(Stack(Residual(), Residual())))
    with stages.failing("report.stats:Stats.record_fallback") as raised, stages.failing("ir.flags:current"):
        with torch.no_grad():
            assert torch.equal(model(noise(4, 64)), model.forward(noise(4, 64))) and raised


def test_the_models_own_error_is_not_taken_for_kilns_and_the_model_runs_once():
    model, calls = kiln.compile_module(seeded(Stack(Residual(), Residual()))), []
    model.blocks[1].register_forward_pre_hook(lambda *_: calls.append(1) or {}["mine"])
    with stages.failing("compile.supplier:Supplier.end_step"), torch.no_grad(), pytest.raises(KeyError, match="mine"):
        model(noise(4, 64))
    assert calls == [1]


def test_the_self_test_passes_here_and_finds_a_guard_that_is_blind(monkeypatch):
    assert self_test.problem.__wrapped__(always=True) is None
    monkeypatch.setattr("kiln.engine.guard.outside.Outside._guard_entries", lambda *_: None)
    monkeypatch.setattr(self_test, "is_tested", lambda: False)
    assert "wrong result after another global" in self_test.problem.__wrapped__()


_MOVED = """
import json, logging, sys, torch
from devkit.paths import import_kiln
exec(sys.argv[1])
logging.basicConfig()
kiln, model, x = import_kiln(), torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.SiLU()), torch.ones(4, 8)
with torch.no_grad():
    expected = model(x)
    assert torch.equal(kiln.compile_module(model)(x), expected)
    assert torch.equal(model(x), expected)
kiln.free_cache(), kiln.report(), kiln.uncompile_module(model)
print(json.dumps(kiln.status()["fallbacks"]))
"""


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("del torch._library.custom_ops.OPDEFS; torch.__version__ = '9.0.0'", "self-test failed on torch 9.0"),
        ("torch._C._get_fp32_precision_getter = None", "Kiln itself failed"),
        ("del torch._C._dynamo.guards.TensorGuards", "self-test failed.*TensorGuards"),
    ],
)
def test_a_name_that_torch_has_moved_gives_one_warning(change, words):
    done = subprocess.run([sys.executable, "-c", _MOVED, change], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (fallback,) = json.loads(done.stdout)
    assert done.stderr.count("WARNING:kiln") == 1 and "Traceback" not in done.stderr
    assert re.search(words, fallback["reason"])
