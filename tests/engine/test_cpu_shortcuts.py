"""What a CPU does another way: fp8 by table, and verifying in strips."""

import random
import sys

import pytest
import torch
from torch import nn

import kiln
from devkit.meter import relative_error
from devkit.toys import DEVICE, Residual, counted, noise, seeded
from kiln.engine.backends.cpu import strips, widen

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu" or sys.platform == "win32", reason="for a CPU outside Windows")


@torch.library.custom_op("kiln_test::dequantise", mutates_args=())
def dequantise(weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return weight.to(dtype=scale.dtype) * scale


@pytest.fixture
def conversions(monkeypatch):
    with counted():
        kiln.compile_module(seeded(Residual()))(noise(4, 64))
    made, table = [], widen._table
    monkeypatch.setattr(widen, "_table", lambda *kinds: made.append(kinds) or table(*kinds))
    return made


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("wide", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("narrow", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_by_table_has_torchs_bits(conversions, narrow, wide, mode):
    with mode():
        weight = torch.arange(256).to(torch.uint8).repeat(301, 1)[1:].view(narrow)
        scale = torch.tensor(0.3, dtype=wide)

        def convert():
            return weight.to(dtype=wide), dequantise(weight, scale), weight.t().to(wide)

        expected = convert()
        with widen.ByTable():
            actual = convert()
    assert conversions == [(narrow, wide)] * 2
    for mine, theirs in zip(actual, expected, strict=True):
        assert mine.stride() == theirs.stride()
        assert torch.equal(mine.contiguous().view(torch.uint8), theirs.contiguous().view(torch.uint8))


@pytest.mark.parametrize("seed", range(8))
def test_a_convolution_in_strips_is_the_whole_one(seed, monkeypatch):
    rng, side = random.Random(seed), 1 + 2 * (seed % 4)
    layer = seeded(nn.Conv2d(4, 6, (side, 3), padding=(side // 2, rng.randint(0, 1)), groups=rng.choice([1, 2])))
    x = noise(rng.randint(1, 2), 4, rng.randint(9, 30), 8)
    expected, used, in_strips = layer(x), [], strips._in_strips
    monkeypatch.setattr(strips, "_STRIP_BYTES", rng.choice([1, 600]))
    monkeypatch.setattr(strips, "_in_strips", lambda *args: used.append(True) or in_strips(*args))
    with strips.InStrips():
        assert relative_error(layer(x), expected) < 1e-6
    assert used
