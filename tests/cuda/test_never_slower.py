"""A graph that loses to the host on the mock card's clock is set aside."""

import copy
import itertools
import time

import pytest
import torch

import kiln
from devkit.meter import relative_error
from devkit.models import on_card
from devkit.models.checks import assert_matches, compiled
from devkit.toys import Residual, Stack, counted, last_reason, noise, seeded
from kiln.engine.backends.cuda.backend import CudaBackend
from kiln.engine.runtime.compare import Comparison
from kiln.engine.runtime.models import CALLS_PER_RUN

pytestmark = pytest.mark.mock_card


@pytest.fixture(autouse=True)
def is_on(monkeypatch):
    monkeypatch.delenv("KILN_DISABLE")


def clock(triton):
    from devkit.card import control

    return control.clock(lambda launch: triton() if launch.programs else 1)


def runs(count, triton, mode="default"):
    """The calls that the host took in each run."""
    model, x, eager = seeded(Stack(Residual(), Residual())), noise(4, 64), []
    fast = kiln.compile_module(copy.deepcopy(model), options={"mode": mode})
    with clock(triton):
        for _ in range(count):
            with counted() as rose:
                assert all(relative_error(fast(x), model(x)) < 1e-5 for _ in range(CALLS_PER_RUN))
            assert rose["graph_calls"] + rose["eager_calls"] == 2 * CALLS_PER_RUN
            eager.append(rose["eager_calls"])
    return eager


@pytest.mark.parametrize("cost", [0.1, 1.6], ids=["faster", "a little slower"])
def test_a_graph_that_is_not_clearly_slower_stays(cost):
    assert runs(2, lambda: cost) == [0, 0]


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_slower_graph_is_set_aside_from_the_next_run_on_and_stays_so(mode):
    calls = itertools.count()
    # It would win again after the first run.
    assert runs(3, lambda: 20 if next(calls) < 60 else 0.1, mode) == [0, 2 * CALLS_PER_RUN, 2 * CALLS_PER_RUN]
    assert "slower than the host" in last_reason() and "slower than the host" in kiln.report()


def test_noise_sets_nothing_aside(monkeypatch):
    repeats = []
    time_again = Comparison.time_candidate
    monkeypatch.setattr(Comparison, "time_candidate", lambda self: repeats.append(1) or time_again(self))
    # Each audit and three of its repeats are disturbed.
    assert runs(3, lambda: 0.1 if len(repeats) % 4 == 0 and repeats else 20) == [0, 0, 0] and len(repeats) >= 4


def test_times_on_a_busy_device_set_nothing_aside(monkeypatch):
    monkeypatch.setattr(CudaBackend, "taken_by_others", lambda _: time.perf_counter() / 2)
    assert runs(2, lambda: 20) == [0, 0]


def test_it_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("KILN_DISABLE", "never-slower")
    assert runs(2, lambda: 20) == [0, 0]


def test_an_image_ends_with_the_graphs_that_it_began_with(monkeypatch):
    with on_card.loaded("flux", torch.float16) as case:
        (expected, bound), fast = on_card.reference(case), compiled(case.model)
        with clock(lambda: 100):
            monkeypatch.setenv("KILN_AUDIT", "all")
            assert_matches(lambda: case.sample(fast), expected, tolerance=bound)
            monkeypatch.delenv("KILN_AUDIT")
            done = assert_matches(lambda: case.sample(fast), expected, whole=False, tolerance=bound)
        assert done.eager_calls and all("slower" in reason for reason in done.reasons.values())
