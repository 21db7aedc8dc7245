"""A bad index on a card ends the process's use of it, and a dry run works from guesses."""

import pytest
import torch

import kiln
from devkit.toys import Residual, Stack, counted, noise, seeded
from kiln.engine.ir import execute

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("nothing_cached")]


def test_a_dry_run_finds_values_without_the_card(monkeypatch):
    class Picking(Stack):
        def forward(self, x, step):
            x = self.blocks[0](x)
            rows = torch.arange(8, device=x.device)[step].nonzero()
            return self.blocks[1](x[: rows.max().item()] + rows.max())

    devices = []

    def noting(name, args, kwargs, call=execute.call):
        result = call(name, args, kwargs)
        if name == "aten.index.Tensor" and type(result) is torch.Tensor:
            devices.append(result.device.type)
        return result

    monkeypatch.setattr(execute, "call", noting)
    model = kiln.compile_module(seeded(Picking(Residual(), Residual())), options={"sizes": "per-resolution"})
    with counted() as rise:
        model(noise(4, 64), torch.tensor([1, 2, 3], device="cuda"))
    assert set(devices) == {"cpu"} and rise["graph_calls"] == 2
