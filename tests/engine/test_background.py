"""`when: background` never waits, and uses each graph that is on disk."""

import copy
import gc
import random
import weakref

import pytest
import torch

import kiln
from devkit import jobs
from devkit.meter import relative_error
from devkit.toys import DEVICE, Residual, Stack, counted, noise, seeded
from kiln.engine.backends.interpreter import Interpreter
from kiln.engine.options import Options
from kiln.engine.runtime.engine import DEFAULT, Setup
from kiln.engine.runtime.runner import Runner
from kiln.engine.store.cache import Cache
from kiln.engine.trace.host import Host

pytestmark = pytest.mark.interpreted


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(64)

    def forward(self, x):
        return self.norm(x) * (2 if x.sum() > 0 else 3)


class Unheard(Residual):
    """No cache has its graph."""

    def __init__(self):
        super().__init__()
        self.offset = random.SystemRandom().random()

    def forward(self, x):
        return super().forward(x) + self.offset


@torch.no_grad()
def sample(model, when, sizes="per-resolution"):
    """Returns the run's summary."""
    run, x = Runner(Host(), model, Setup(Options(when=when, sizes=sizes))), noise(4, 64)
    for _ in range(3):
        with run.step("4", DEVICE):
            result = model(x)
        assert relative_error(result, model(x)) < 1e-5
    return run.finish()


@pytest.mark.parametrize("place", [0, 1, 3])
def test_graphs_on_disk_serve_the_first_run_beside_a_refused_block(place):
    blocks = [Residual() for _ in range(3)]
    model = seeded(Stack(*blocks[:place], Branching(), *blocks[place:]))
    sample(model, "now")
    kiln.free_cache()
    summary = sample(model, "background")
    assert (summary.graph_calls, summary.eager_calls, summary.loaded, len(summary.background)) == (9, 3, 1, 0)


def test_only_the_blocks_that_lack_a_graph_go_to_the_host_and_the_model_is_not_walked(monkeypatch):
    sample(seeded(Stack(Residual(), Residual())), "now")
    monkeypatch.setattr("kiln.engine.compile.look_ahead.dry_run", lambda *_: pytest.fail("it traced the whole model"))
    monkeypatch.setenv("KILN_PREBUILD", "1")
    model = seeded(Stack(Unheard(), Residual(), Branching(), Residual()))
    first = sample(model, "background")
    assert (first.graph_calls, first.eager_calls, first.compiled, len(first.background)) == (6, 6, 0, 1)
    jobs.pause()
    later = sample(model, "background")
    assert (later.graph_calls, later.eager_calls) == (9, 3)


def test_tracing_for_building_ahead_is_spread_over_the_runs(monkeypatch, tmp_path):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("KILN_PREBUILD", "1")
    monkeypatch.setattr("kiln.engine.compile.ahead._BACKGROUND_S", 1e-9)
    monkeypatch.setattr(DEFAULT.graphs, "_first_shapes", {})
    kiln.free_cache()
    model, built = seeded(Stack(Residual(), Unheard())), []
    for _ in range(4):
        with counted() as rose:
            sample(model, "background", "auto")
        built.append((rose["compiles"], rose["prebuilds"], rose["graph_calls"]))
    assert built == [(2, 0, 0), (0, 1, 6), (0, 1, 6), (0, 0, 6)]


def test_a_failed_build_that_a_save_has_waited_for_does_not_keep_the_model(monkeypatch):
    monkeypatch.setattr(Interpreter, "build", lambda *_: 1 / 0)
    model = seeded(Stack(Unheard()))
    assert len(sample(model, "background").background) == 1
    assert kiln.wait_until_built()
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None


@pytest.mark.interpreted(False)
@pytest.mark.parametrize("cache_works", [True, False])
def test_a_module_runs_at_once_and_its_graph_takes_over(cache_works, monkeypatch, caplog):
    if not cache_works:
        monkeypatch.setattr(Cache, "write", lambda *_: None)
    eager, x = seeded(Stack(Unheard())), noise(4, 64)
    model = kiln.compile_module(copy.deepcopy(eager), options={"when": "background"})
    with counted() as first:
        assert torch.equal(model(x), eager(x))
    assert "Graphs take over in a later run." in caplog.text
    jobs.pause()
    with counted() as later:
        assert relative_error(model(x), eager(x)) < 1e-5
    assert (first["compiles"], first["eager_calls"], later["graph_calls"], later["eager_calls"]) == (0, 1, 1, 0)
