"""Packed weights, attention kernels from outside torch and memory savers, on the card."""

import types

import pytest
import torch

import kiln
from devkit.matrix import wide
from devkit.meter import relative_error
from devkit.models import on_card, stacks
from devkit.models.adapters import with_lora
from devkit.models.checks import assert_matches, compiled
from devkit.toys import DEVICE, Residual, Stack, counted, noise, seeded


@pytest.mark.slow
def test_packed_weights_with_a_lora():
    with on_card.dynamic_vram():
        case = stacks.packed_case("wan", 4, torch.float16)
        case.model = with_lora(case.model)
        expected, bound = on_card.reference(case)
        assert not assert_matches(lambda: case.sample(compiled(case.model)), expected, tolerance=bound).call_outs


@pytest.mark.parametrize(("dynamic", "share"), [(True, 0), (True, 1), *wide((False, 0.5))])
def test_an_attention_override_between_pieces_whose_weights_are_cast(dynamic, share):
    with on_card.loaded("wan", torch.float16, dynamic=dynamic, share=share, lora=True) as case:
        case.model = stacks.with_attention_override(case.model)
        expected, bound = on_card.reference(case)
        assert assert_matches(lambda: case.sample(compiled(case.model)), expected, tolerance=bound).call_outs
        on_card.end_node()
        assert not on_card.leftovers(case.model)


def native_linear(x, weight, bias):
    product = x.float().cpu().numpy() @ weight.float().cpu().numpy().T
    return torch.from_numpy(product).to(x) + bias


def with_a_kernel(layer, x):
    import comfy.ops

    weight, bias, receipt = comfy.ops.cast_bias_weight(layer, x, offloadable=True)
    result = native_linear(x, weight, bias) + torch.nn.functional.linear(x, weight)
    comfy.ops.uncast_bias_weight(layer, weight, bias, receipt)
    return result


def with_state(layer, x):
    layer.calls = getattr(layer, "calls", 0) + 1
    return type(layer).forward(layer, x)


@pytest.mark.interpreted
@pytest.mark.parametrize("forward", [with_a_kernel, with_state])
def test_a_call_out_that_takes_or_casts_streamed_weights(forward):
    with on_card.loaded("wan", torch.float16, share=0, lora=True) as case:
        for path in ("diffusion_model.blocks.0.ffn.0", "diffusion_model.blocks.0.self_attn.k"):
            case.model.add_object_patch(f"{path}.forward", types.MethodType(forward, case.model.get_model_object(path)))
        expected, bound = on_card.reference(case)
        assert assert_matches(lambda: case.sample(compiled(case.model)), expected, tolerance=bound).call_outs


def test_a_call_out_is_made_at_every_step_of_a_replay():
    model, x, seen = seeded(Stack(Residual(), Residual())), noise(4, 64), []
    for block in model.blocks:
        block.norm.register_forward_hook(lambda _, args, y: seen.append(1) or y * (1 + len(seen) / 10))
    with counted() as rose:
        expected = [model(x) for _ in range(4)]
        seen.clear()
        kiln.compile_module(model, options={"mode": "reduce-overhead"})
        assert all(relative_error(model(x), each) < 1e-5 for each in expected)
    assert (rose["graph_calls"], rose["eager_calls"], rose["call_outs"], len(seen)) == (8, 0, 8, 8)


@pytest.mark.parametrize("saver", ["groups", "streams", "sequential"])
def test_weights_that_diffusers_keeps_in_ram(saver):
    import accelerate
    from diffusers.hooks import apply_group_offloading

    model, x = seeded(Stack(Residual(), Residual())), noise(4, 64)
    expected = model(x)
    if saver == "sequential":
        accelerate.cpu_offload(model.cpu(), DEVICE)
    else:
        apply_group_offloading(model.cpu(), DEVICE, offload_type="leaf_level", use_stream=saver == "streams")
    with counted() as rose:
        kiln.compile_module(model)
        assert all(relative_error(model(x), expected) < 1e-5 for _ in range(3))
    assert (rose["graph_calls"], rose["eager_calls"], rose["call_outs"]) == (6, 0, 0), kiln.report()
    assert not any(weight.is_cuda for weight in model.parameters())
