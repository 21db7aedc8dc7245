"""`when: background` uses the graphs that are on disk, also where a refused block hides the rest of the model."""

import random

import pytest
import torch

import kiln
from devkit.compiler import until
from devkit.meter import relative_error
from devkit.toys import DEVICE, Residual, Stack, noise, seeded
from kiln.engine.capture.host import Host
from kiln.engine.options import Options
from kiln.engine.runtime.engine import Setup
from kiln.engine.runtime.run import Run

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
def sample(model, when):
    """Returns the run's summary."""
    run, x = Run(Host(), model, Setup(Options(when=when, sizes="per-resolution"))), noise(4, 64)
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
    assert (summary.graph_calls, summary.eager_calls, summary.loaded, summary.in_background) == (9, 3, 1, 0)


def test_a_graph_that_a_refused_block_has_hidden_is_not_waited_for():
    sample(seeded(Stack(Residual(), Residual())), "now")
    model = seeded(Stack(Residual(), Residual(), Branching(), Unheard()))
    first = sample(model, "background")
    assert (first.graph_calls, first.eager_calls, first.compiled, first.in_background) == (2, 10, 0, 1)
    until(lambda: not kiln.status()["compiling"], seconds=900)
    later = sample(model, "background")
    assert (later.graph_calls, later.eager_calls) == (9, 3)
