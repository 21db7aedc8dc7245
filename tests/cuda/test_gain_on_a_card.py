"""The estimate of the gain, from a card's own clock."""

import pytest

import kiln
from devkit.toys import Residual, Stack, counted, noise, seeded
from kiln.engine.runtime.models import CALLS_PER_RUN

pytestmark = pytest.mark.mock_card


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_the_second_run_has_a_figure_and_steady_steps_wait_for_nothing(mode):
    from devkit.card import control

    model, x = kiln.compile_module(seeded(Stack(Residual(), Residual())), options={"mode": mode}), noise(6, 64)
    with counted() as rose, control.clock(lambda launch: 0.1 if launch.programs else 1):
        for _ in range(CALLS_PER_RUN + 10):
            model(x)
        before = control.counters()["syncs"]
        for _ in range(9):
            model(x)
        assert control.counters()["syncs"] == before
    assert rose["graph_calls"] == 2 * (CALLS_PER_RUN + 19) and not rose["eager_calls"]
    assert kiln.status()["gains"][-1]["state"] == "faster"
