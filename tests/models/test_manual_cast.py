"""Weights that are stored in another type than the one in which the host computes."""

import weakref

import pytest
import torch

from devkit.models import load_case, with_lora
from devkit.models.checks import assert_differs, assert_matches, compiled

pytestmark = pytest.mark.interpreted


def test_manual_cast_stays_on_and_a_block_holds_its_weights_only_for_its_call(host, monkeypatch):
    import comfy.ops

    case = load_case("flux", dtype=torch.float16)
    assert case.model.model.manual_cast_dtype == torch.float32
    plain, expected = case.sample(), case.sample(with_lora(case.model))
    assert_differs(expected, plain)
    cast, handed_out, alive = comfy.ops.cast_bias_weight, [], []

    def watched(*args, **kwargs):
        result = cast(*args, **kwargs)
        handed_out.append(weakref.ref(result[0]))
        return result

    monkeypatch.setattr(comfy.ops, "cast_bias_weight", watched)
    network = case.model.model.diffusion_model
    for block in (*network.double_blocks, *network.single_blocks):
        block.register_forward_hook(lambda *_: alive.extend(ref for ref in handed_out if ref() is not None))
    model = compiled(case.model)
    assert_matches(lambda: case.sample(model), plain)
    assert assert_matches(lambda: case.sample(with_lora(model)), expected).compiles == 0
    assert handed_out and not alive
    assert network.single_blocks[0].linear1.weight.dtype == torch.float16
