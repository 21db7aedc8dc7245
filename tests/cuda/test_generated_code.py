"""What Inductor is asked to write for a card. Nothing is built."""

import re

import pytest
import torch
from torch import nn

from kiln.engine.backends.cuda.build import settings_for
from kiln.engine.backends.inductor import FxGraph
from kiln.engine.trace import tracer
from kiln.engine.trace.host import Host


def code_for(block, *shape, **settings):
    with torch.no_grad():
        x = torch.empty(shape, dtype=torch.half, device="cuda")
        program = tracer.trace(Host(), block.cuda().half(), (x,), {}).program
        return (fx := FxGraph(program)).lower(settings_for(program, fx, False) | settings)[0]


@pytest.mark.parametrize(("side", "cudnn", "converts"), [(64, True, True), (8, True, False), (64, False, False)])
def test_weights_become_channels_last_only_for_large_images_and_cudnn(side, cudnn, converts):
    block = nn.Sequential(nn.SiLU(), nn.Conv2d(128, 128, 3, padding=1, bias=False))
    with torch.backends.cudnn.flags(enabled=cudnn):
        code = code_for(block, 1, 128, side, side)
    assert bool(re.search(r"empty_strided_cuda\(\(128, 128, 3, 3\)", code)) == converts


@pytest.mark.parametrize(("rows", "is_tuned"), [(4096, True), (16, False)])
def test_large_pointwise_kernels_are_tuned(rows, is_tuned):
    assert ("'autotune_pointwise': True" in code_for(nn.Tanh(), rows, 256)) == is_tuned


@pytest.mark.mock_card
def test_max_autotune_keeps_the_graphs_code_and_not_that_of_a_product_which_it_has_timed(monkeypatch):
    monkeypatch.setattr("torch._inductor.runtime.benchmarking.benchmarker.benchmark", lambda *_, **__: 1.0)
    block = nn.Sequential(nn.Linear(4096, 16, bias=False), nn.Tanh())
    few = {"test_configs.max_mm_configs": 1, "triton.num_decompose_k_splits": 1}
    assert "tanh" in code_for(block, 16, 4096, max_autotune=True, **few)
