"""Quantised and offloaded weights in diffusers leave no block to the host."""

import accelerate
import diffusers
import peft
import pytest
import torch

import kiln
from devkit.meter import relative_error
from devkit.toys import DEVICE, counted, noise, seeded

pytestmark = pytest.mark.interpreted


def swap_layers(model, make):
    for path, layer in list(model.named_modules()):
        if type(layer) is torch.nn.Linear and "blocks" in path:
            model.set_submodule(path, make(layer))


def gguf_layer(layer):
    import gguf
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    kind = gguf.GGMLQuantizationType.Q5_0
    made = GGUFLinear(layer.in_features, layer.out_features, compute_dtype=torch.float32)
    data = torch.from_numpy(gguf.quants.quantize(layer.weight.cpu().numpy(), kind)).to(DEVICE)
    made.weight, made.bias = GGUFParameter(data, quant_type=kind), layer.bias
    return made


def nf4_layer(layer):
    from bitsandbytes.nn import Linear4bit

    made = Linear4bit(layer.in_features, layer.out_features, compute_dtype=torch.float32, quant_type="nf4")
    made.load_state_dict(layer.state_dict())
    return made.to(DEVICE).eval()


def torchao_int8(model):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig())


SAVERS = {
    "gguf": lambda model: swap_layers(model, gguf_layer),
    "nf4": lambda model: swap_layers(model, nf4_layer),
    "torchao": torchao_int8,
    "layerwise casting": lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
    "leaf offload": lambda model: model.enable_group_offload(DEVICE, offload_type="leaf_level"),
    "block offload": lambda model: model.enable_group_offload(DEVICE, num_blocks_per_group=2),
    "sequential offload": lambda model: accelerate.cpu_offload(model, DEVICE),
}


def flux():
    sizes = {"attention_head_dim": 32, "num_attention_heads": 2, "axes_dims_rope": (8, 12, 12), "in_channels": 16}
    sizes |= {"num_layers": 1, "num_single_layers": 2, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    return seeded(diffusers.FluxTransformer2DModel(**sizes))


@pytest.mark.parametrize("has_lora", [False, True], ids=["plain", "lora"])
@pytest.mark.parametrize("saver", SAVERS)
def test_every_block_is_served_and_the_weights_stay_as_they_are_stored(saver, has_lora):
    model, is_quantised = flux(), saver in ("gguf", "nf4", "torchao")
    if is_quantised:
        SAVERS[saver](model)
    if has_lora:
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
    if not is_quantised:
        SAVERS[saver](model)
    inputs = noise(1, 16, 16), noise(1, 8, 32), noise(1, 32), noise(1).abs(), noise(16, 3), noise(8, 3)
    with counted() as rose:
        expected = model.eval()(*inputs)[0]
        stored = [(type(weight), weight.dtype, weight.device) for weight in model.parameters()]
        kiln.compile_module(model)
        for _ in range(3):
            assert relative_error(model(*inputs)[0], expected) < 1e-4
    assert rose["graph_calls"] >= 9 and not rose["eager_calls"], kiln.report()
    assert saver == "nf4" or not rose["call_outs"]
    assert stored == [(type(weight), weight.dtype, weight.device) for weight in model.parameters()]
