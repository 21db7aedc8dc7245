"""comfy_kitchen's kernels stay in a graph, also where its functions launch them directly."""

import json

import pytest
import torch
from torch import nn

from devkit.meter import relative_error
from devkit.models import on_card
from devkit.toys import counted, noise


@pytest.fixture(autouse=True)
def host():
    on_card.start_host()
    from kiln.engine.hosts.comfy.host import HOST

    with torch.inference_mode():
        yield HOST


def traced(host, block, *args, **known):
    from kiln.engine.callouts.callees import Known
    from kiln.engine.trace import tracer

    trace = tracer.trace(host, block, args, {}, Known(**known))
    return [name for name, *_ in trace.program.ops if not name.startswith("aten.")], trace


class Narrowing(nn.Module):
    def __init__(self):
        import comfy.ops

        super().__init__()
        self.layer = comfy.ops.mixed_precision_ops({}, torch.bfloat16).Linear(128, 64, device="cpu")
        stored = {
            "weight": (noise(64, 128) * 30).to(torch.int8).cpu(),
            "weight_scale": torch.tensor(0.01),
            "bias": noise(64).cpu(),
            "comfy_quant": torch.tensor(list(json.dumps({"format": "int8_tensorwise"}).encode())).byte(),
        }
        self.layer.load_state_dict(stored, strict=False)

    def forward(self, x):
        import comfy.ops

        return comfy.ops.linear_input_act(self.layer, x * 2, "swiglu").tanh()


@pytest.mark.interpreted
def test_an_int8_layer_with_its_activation_is_one_operator(host):
    from comfy_kitchen import use_backend

    from kiln.engine.runtime.engine import Setup
    from kiln.engine.runtime.runner import Runner

    block, x = Narrowing().cuda(), noise(40, 256).bfloat16()
    names, trace = traced(host, block, x)
    assert names == ["comfy_kitchen.int8_linear.default"] and trace.is_newer
    assert "comfy_kitchen.int8_linear.default" not in traced(host, block, x, widens=False)[0]
    with use_backend("eager"):
        with counted() as rose, Runner(host, block, Setup()).step("40", x.device):
            result = block(x)
        assert relative_error(result, block(x)) < 1e-3
    assert (rose["graph_calls"], rose["eager_calls"], rose["call_outs"]) == (1, 0, 0)


def test_a_packs_own_int8_kernel_is_not_replaced(host, monkeypatch):
    import comfy_kitchen

    def int8_linear(x, weight, *args, **kwargs):
        return x[:, : len(weight)] + 1

    monkeypatch.setattr(comfy_kitchen, "int8_linear", int8_linear)
    assert traced(host, Narrowing().cuda(), noise(40, 256).bfloat16())[0] == []


def test_attention_in_two_stages_is_one_operator(host):
    import comfy_kitchen

    if not hasattr(comfy_kitchen, "prequantize_int8_attention"):
        pytest.skip("needs a newer comfy-kitchen, as `dev.py stack` installs")

    class Container:
        __slots__ = ("tensor",)

        def __init__(self, tensor):
            self.tensor = tensor

        def take(self):
            tensor, self.tensor = self.tensor, None
            return tensor

    class Attending(nn.Module):
        def forward(self, x):
            containers = [Container(x * number) for number in (1, 2, 3)]
            quantised = comfy_kitchen.prequantize_int8_attention(*(each.take() for each in containers), scale=0.5)
            return comfy_kitchen.int8_attention_from_prequantized(quantised)

    assert traced(host, Attending(), noise(1, 2, 40, 64).half())[0] == ["comfy_kitchen.int8_attention.default"]
