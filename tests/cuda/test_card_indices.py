"""On a GPU a bad index fails as it does in eager, and a good one waits for nothing."""

import copy

import pytest
import torch
import torch.nn.functional as F

import kiln
from devkit.meter import relative_error
from devkit.toys import DEVICE, Residual, counted, noise, seeded


class Gathers(Residual):
    def forward(self, x, rows, wrapped):
        x = super().forward(x)
        return x.index_select(0, rows) + x[wrapped] + F.one_hot(rows, 64)


# A real card would be of no more use to the process.
@pytest.mark.mock_card
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_negative_index_is_asserted_on_the_card_and_nothing_waits(mode, monkeypatch):
    from devkit.card import control

    eager, x, good = seeded(Gathers()), noise(8, 64), torch.tensor([0, 7, 3], device=DEVICE)
    model, bad, verdicts = kiln.compile_module(copy.deepcopy(eager), options={"mode": mode}), good - 1, []
    with counted() as rose:
        for _ in range(5):
            model(x, good, bad)
        before = control.counters()["syncs"]
        result = model(x, good, bad)
        assert control.counters()["syncs"] == before
        assert relative_error(result, eager(x, good, bad)) < 1e-5
        monkeypatch.setattr(
            "kiln.engine.backends.index_check.assert_async", lambda verdict, text: verdicts.append(verdict)
        )
        model(x, bad.clone(), bad)
    assert (rose["graph_calls"], rose["eager_calls"]) == (7, 0)
    assert [(verdict.is_cuda, bool(verdict)) for verdict in verdicts] == [(True, False)] * 2
