"""What an operator does outside the block happens once for each call, whatever Kiln checks."""

import copy

import pytest
import torch
from torch import nn

import kiln
from devkit.scripted import scripted
from devkit.toys import DEVICE, Stack, counted, last_reason, noise

pytestmark = pytest.mark.interpreted


@pytest.fixture(autouse=True)
def audited(monkeypatch):
    monkeypatch.setenv("KILN_AUDIT", "all")


class Functional(nn.InstanceNorm1d):
    def forward(self, x):
        return nn.functional.batch_norm(x, self.running_mean, self.running_var, training=self.training)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("norm", [nn.InstanceNorm1d, nn.BatchNorm1d, Functional])
def test_running_statistics_are_updated_once(norm, training):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.norm = nn.Conv1d(4, 4, 1), norm(4, track_running_stats=True)

        def forward(self, x):
            return self.norm(self.layer(x))

    model, x = Stack(Block(), Block()).to(DEVICE).train(training), noise(2, 4, 16) + 3
    fast = kiln.compile_module(copy.deepcopy(model))
    with counted() as rose:
        for _ in range(3):
            torch.testing.assert_close(fast(x), model(x))
    torch.testing.assert_close(list(fast.buffers()), list(model.buffers()))
    assert rose["graph_calls"] and bool(rose["eager_calls"]) == training


def test_an_operator_that_is_called_for_its_effect_is_called_once():
    source = """
    SEEN = []
    @torch.library.custom_op(f'{__name__}::note', mutates_args=())
    def note(x: torch.Tensor) -> None: SEEN.append(1)
    note.register_fake(lambda x: None)
    class Block(Base):
        def forward(self, x):
            note(x)
            return self.layer(x)
    """
    with scripted(source) as script, counted() as rose:
        for _ in range(3):
            kiln.compile_module(script.model)(noise(4, 8))
    assert len(script.module.SEEN) == 6 and rose["graph_calls"] == 6 and "must not be repeated" in last_reason()
