"""Compile VAE, Compile ControlNet and Compile CLIP."""

import pytest
import torch

from devkit.matrix import only, wide
from devkit.models import control_lora_file, controlnet_file, load_case, load_text_encoder, load_vae, lora_weights
from devkit.models.checks import assert_differs, assert_matches, compiled, counting, run_node
from devkit.models.flops import flops_outside_graphs
from devkit.models.weights import noise, seeded_weights
from devkit.pack import seeded_image

pytestmark = pytest.mark.interpreted


def check_part(part, use, record):
    """The compiled part matches, and the one that it was made from goes on as if nothing had happened."""
    with torch.inference_mode():
        expected, kind = use(part), type(part)
        fast = compiled(part)
        assert_matches(lambda: use(fast), expected)
        share = 1 - flops_outside_graphs(lambda: use(fast)) / flops_outside_graphs(lambda: use(part))
        record("share", share)
        with counting() as after:
            assert torch.equal(use(part), expected)
    assert type(part) is kind and after.graph_calls == after.eager_calls == 0
    return share


def video_vae():
    """Wan's, with two levels in place of four: each level needs graphs for the first frame and for later ones."""
    from comfy.ldm.wan.vae import WanVAE

    vae, network = load_vae("wan"), WanVAE(16, 16, dim_mult=[1, 1], num_res_blocks=1, temperal_downsample=[True])
    network.load_state_dict(seeded_weights(network, 0))
    vae.first_stage_model = network.eval()
    vae.patcher = type(vae.patcher)(network, vae.device, vae.device)
    vae.upscale_ratio, vae.upscale_index_formula = (lambda frames: 2 * frames - 1, 2, 2), (2, 2, 2)
    return vae


def image_vae():
    return load_vae("kl")


VAE_USES = {
    "decode": (image_vae, lambda vae: vae.decode(noise("latent", (1, 4, 8, 8), 0))),
    "encode": (image_vae, lambda vae: vae.encode(seeded_image())),
    # One tile for each image and pass, of the sizes above. The video is cut into two tiles.
    "tiled decode": (image_vae, lambda vae: vae.decode_tiled(noise("latent", (2, 4, 8, 8), 0), 16, 16, 2)),
    "tiled encode": (image_vae, lambda vae: vae.encode_tiled(seeded_image(batch=2), 128, 128, 16)),
    "video decode": (video_vae, lambda vae: vae.decode(noise("latent", (1, 16, 3, 4, 4), 0))),
    "video encode": (video_vae, lambda vae: vae.encode(seeded_image(0, 8, 8, 5))),
    "tiled video decode": (video_vae, lambda vae: vae.decode_tiled(noise("latent", (1, 16, 3, 4, 8), 0), 4, 4, 0)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", only(("decode", "encode", "video decode"), VAE_USES))
def test_a_compiled_vae_matches_and_leaves_the_original_alone(host, name, record_property):
    load, use = VAE_USES[name]
    # The host runs the last convolution of Wan's VAE itself, and in so shallow a network that is up to 8%.
    assert check_part(load(), use, record_property) >= (0.9 if load is video_vae else 0.95)


def encode(clip, text="a kiln full of (glazed:1.2) pots"):
    return run_node("CLIPTextEncode", clip=clip, text=text)[0][0]


@pytest.mark.parametrize("name", ["clip", "t5", "llm"])
def test_a_compiled_text_encoder_matches_and_leaves_the_original_alone(host, name, record_property):
    assert check_part(load_text_encoder(name), encode, record_property) >= 0.95


def test_a_lora_and_clip_skip_take_effect_before_and_after_compile_clip(host):
    import comfy.sd

    clip = load_text_encoder("clip")
    weights = lora_weights(clip.cond_stage_model, "text_encoders.")
    changes = [
        lambda clip: comfy.sd.load_lora_for_models(None, clip, weights, 0, 1.0)[1],
        lambda clip: run_node("CLIPSetLastLayer", clip=clip, stop_at_clip_layer=-2),
    ]
    plain, fast = encode(clip), compiled(clip)
    assert_matches(lambda: encode(fast), plain)
    for change in changes:
        expected = encode(change(clip))
        assert_differs(expected, plain)
        for changed in (change(fast), compiled(change(clip))):
            assert assert_matches(lambda: encode(changed), expected).compiles == 0  # noqa: B023
    assert_matches(lambda: encode(fast), plain)


def load_controlnet(file):
    return run_node("ControlNetLoader", control_net_name=file.name)


def controlled(case, *controls, model=None):
    """Each control is a ControlNet with its start and end."""
    positive, negative = case.conditioning(0), case.conditioning(1)
    for number, (control, start, end) in enumerate(controls):
        inputs = {"image": seeded_image(number), "strength": 0.8, "start_percent": start, "end_percent": end}
        positive, negative = run_node(
            "ControlNetApplyAdvanced", positive=positive, negative=negative, control_net=control, **inputs
        )
    return case.sample(model, positive=positive, negative=negative, steps=4)


@pytest.mark.parametrize("file", [controlnet_file, *wide(control_lora_file)])
def test_a_compiled_controlnet_matches_and_leaves_the_original_alone(host, file):
    case = load_case("sd15")
    control = load_controlnet(file())
    assert_differs(controlled(case, (control, 0, 1)), case.sample(steps=4))
    check_part(control, lambda control: controlled(case, (control, 0, 1)), lambda *_: None)


@pytest.mark.wide
def test_chained_controlnets_keep_their_start_and_end(host):
    case = load_case("sd15")
    first, second = load_controlnet(controlnet_file()), load_controlnet(controlnet_file(seed=1))
    expected = controlled(case, (first, 0, 0.6), (second, 0.3, 1))
    assert_differs(expected, controlled(case, (first, 0, 1), (second, 0.3, 1)))
    assert_differs(expected, controlled(case, (first, 0, 0.6), (second, 0, 1)))

    def check(first, second, model=None):
        return assert_matches(lambda: controlled(case, (first, 0, 0.6), (second, 0.3, 1), model=model), expected)

    only_first, only_second = check(compiled(first), second), check(first, compiled(second))
    both = check(compiled(first), compiled(second))
    assert both.graph_calls == only_first.graph_calls + only_second.graph_calls
    assert only_second.compiles == 0
    assert check(compiled(first), compiled(second), compiled(case.model)).graph_calls > both.graph_calls
    # One ControlNet twice in a chain.
    twice = compiled(first)
    expected = controlled(case, (first, 0, 0.6), (first, 0.3, 1))
    check(twice, twice)


@pytest.mark.wide
@pytest.mark.interpreted(False)
def test_a_vae_and_a_text_encoder_match_in_compiled_code(host, record_property):
    test_a_compiled_vae_matches_and_leaves_the_original_alone(host, "decode", record_property)
    test_a_compiled_text_encoder_matches_and_leaves_the_original_alone(host, "clip", record_property)
