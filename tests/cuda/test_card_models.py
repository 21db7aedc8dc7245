"""Models, weight formats and ways of loading, each with eager's result and with graphs serving every block call."""

import copy
import itertools

import pytest
import torch

import kiln
from devkit import pipelines
from devkit.matrix import only, wide
from devkit.meter import counting, relative_error
from devkit.models import Case, controlnet_file, load_vae, model_file, on_card, with_lora
from devkit.models.checks import assert_matches, compiled, run_node
from devkit.models.weights import noise
from devkit.pack import seeded_image

# What the host makes of the room that it is given. It moves whole layers, and one of Wan's is a third of the model.
SHARES = {1: (0.99, 1), 0.5: (0.25, 0.9), 0: (0, 0.05)}
USUAL = [("flux", torch.float16, True, 0), ("sd15", torch.float16, False, 0.5), ("wan", torch.bfloat16, True, 1)]


def check(case, model=None):
    """Returns eager's latent, and the bound that Kiln's has met."""
    model = model or case.model
    expected, bound = on_card.reference(case, model)
    assert_matches(lambda: case.sample(compiled(model)), expected, tolerance=bound)
    assert not on_card.leftovers(model)
    return expected, bound


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype", "dynamic", "share"),
    only(USUAL, itertools.product(["flux", "sd15", "wan"], [torch.float16, torch.bfloat16], [True, False], SHARES)),
    ids=str,
)
def test_a_model_matches_with_any_share_of_its_weights_resident(family, dtype, dynamic, share):
    results = []
    for lora in (0, 2.0):
        with on_card.loaded(family, dtype, dynamic=dynamic, share=share, lora=lora) as case:
            results.append(check(case))
            low, high = SHARES[share]
            assert case.model.is_dynamic() == dynamic and low <= on_card.resident_share(case.model) <= high
    (plain, _), (patched, bound) = results
    assert relative_error(patched, plain) > 5 * bound


@pytest.mark.slow
@pytest.mark.parametrize(("dynamic", "share"), [(True, 0.5), *wide((False, 1), (False, 0))])
@pytest.mark.parametrize("family", ["flux_fp8_scaled", *wide("flux_int8", "flux_fp8")])
def test_quantised_weights_match_with_and_without_a_lora(family, dynamic, share):
    with on_card.loaded(family, dynamic=dynamic, share=share) as case:
        check_with_two_strengths(case)


@pytest.mark.wide
@pytest.mark.parametrize("dynamic", [True, False])
def test_fast_fp8_matches_with_and_without_a_lora(dynamic):
    with on_card.loaded("flux_fp8", dynamic=dynamic) as widened:
        import comfy.model_management
        import comfy.sd

        if not comfy.model_management.supports_fp8_compute():
            pytest.skip("this card has no fp8 arithmetic")
        options = {"dtype": torch.float8_e4m3fn, "fp8_optimizations": True}
        with torch.inference_mode():
            case = Case("flux_fp8", comfy.sd.load_diffusion_model(str(model_file("flux_fp8")), options))
        assert not torch.equal(case.sample(), widened.sample())
        check_with_two_strengths(case)


def check_with_two_strengths(case):
    results = [check(case), check(case, with_lora(case.model, 2.0))]
    with counting() as rose:
        results.append(check(case, with_lora(case.model, 1.0)))
    assert not rose["compiles"]
    for (one, _), (other, bound) in zip(results, results[1:], strict=False):
        assert relative_error(other, one) > 3 * bound
    layer = case.model.model.diffusion_model.single_blocks[0].linear1
    assert getattr(layer.weight, "_qdata", layer.weight).itemsize == 1


@pytest.mark.wide
def test_a_vae_matches():
    with on_card.dynamic_vram(), torch.inference_mode():
        vae, latent = load_vae("kl"), noise("latent", (1, 4, 4, 4), 0)
        expected = vae.decode(latent)
        bound = 2 * relative_error(vae.decode(on_card.jittered(latent, vae.vae_dtype)), expected)
        assert vae.patcher.is_dynamic() and bound < 0.05
        assert_matches(lambda: compiled(vae).decode(latent), expected, tolerance=bound)


@pytest.mark.wide
def test_a_controlnet_matches():
    with on_card.loaded("sd15", torch.float16) as case:

        def conditioned(control, **earlier):
            inputs = {"positive": case.conditioning(0), "negative": case.conditioning(1), "image": seeded_image()}
            inputs |= earlier
            pair = run_node("ControlNetApplyAdvanced", control_net=control, **inputs)
            return dict(zip(("positive", "negative"), pair, strict=True))

        control = run_node("ControlNetLoader", control_net_name=controlnet_file().name)
        expected, bound = on_card.reference(case, **conditioned(control))
        assert relative_error(expected, case.sample()) > 5 * bound
        assert_matches(lambda: case.sample(**conditioned(compiled(control))), expected, tolerance=bound)
        # The host then loads two patchers of one model together.
        expected, bound = on_card.reference(case, **conditioned(control, **conditioned(control)))
        chain = conditioned(compiled(control), **conditioned(control))
        assert_matches(lambda: case.sample(**chain), expected, tolerance=bound)


@pytest.mark.wide
def test_a_diffusers_pipeline_matches():
    eager = pipelines.build("flux").to("cuda")
    pipe = kiln.compile_pipe(copy.deepcopy(eager), ignores=["vae", "text_encoder", "text_encoder_2"])
    expected = pipelines.generate(eager)
    assert expected.is_cuda
    # cuDNN's float32 convolutions are TF32 by default, which rounds as half precision does.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_matches(lambda: pipelines.generate(pipe), pipelines.generate(eager))
