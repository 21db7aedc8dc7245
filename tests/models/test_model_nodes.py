"""Each mechanism by which the host's nodes change a MODEL takes effect, wherever Compile Model stands."""

import functools

import pytest
import torch

from devkit.meter import relative_error
from devkit.models import LORA_KINDS, load_case, lora_file, lora_weights
from devkit.models.checks import assert_differs, assert_matches, compiled, run_node
from devkit.models.weights import noise
from devkit.paths import MODELS

pytestmark = pytest.mark.interpreted


def node(name, **inputs):
    return lambda model, family: run_node(name, model=model, **inputs)


def lora(kind, name="LoraLoaderModelOnly", strength=1.0):
    def apply(model, family):
        return run_node(name, model=model, lora_name=lora_file(family, kind=kind).name, strength_model=strength)

    return apply


def other_lora(parts, **fixed):
    """The host's rarer kinds, on one layer. `parts` gives each tensor's shape from the layer's rows and columns."""

    def apply(model, family):
        layer = "diffusion_model.single_blocks.0.linear2"
        shapes = parts(*model.get_model_object(layer).weight.shape)
        weights = {f"{layer}.{name}": noise(name, shape, 0) / 20 for name, shape in shapes.items()}
        weights |= {f"{layer}.{name}": torch.tensor(value) for name, value in fixed.items()}
        return run_node("LoraModelLoader", model=model, lora=weights)

    return apply


def merge(name, **inputs):
    return lambda model, family: run_node(name, model1=model, model2=load_case(family, seed=1).model, **inputs)


def hypernetwork(model, family):
    file = MODELS / "hypernetworks" / "seeded.pt"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        layer = {"linear.weight": noise("weight", (768, 768), 0) / 28, "linear.bias": noise("bias", (768,), 0)}
        torch.save({768: [layer, layer]}, file)
    return run_node("HypernetworkLoader", model=model, hypernetwork_name=file.name)


def block_controlnet(model, family):
    """A model patch that runs between the blocks."""
    import comfy.model_patcher
    import comfy.ops
    from comfy_extras.nodes_model_patch import QwenImageBlockWiseControlNet

    from devkit.models import load_vae
    from devkit.models.weights import seeded_weights
    from devkit.pack import seeded_image

    network = QwenImageBlockWiseControlNet(num_layers=2, dim=256, operations=comfy.ops.manual_cast)
    network.load_state_dict(seeded_weights(network, 0))
    patch = comfy.model_patcher.ModelPatcher(network, model.load_device, model.offload_device)
    inputs = {"model_patch": patch, "vae": load_vae("wan"), "image": seeded_image()}
    return run_node("QwenImageDiffsynthControlnet", model=model, **inputs)


def tonemap(model, family):
    operation = run_node("LatentOperationTonemapReinhard")
    return run_node("LatentApplyOperationCFG", model=model, operation=operation)


def api(change):
    """A mechanism that the host offers to packs, or that only its heavy nodes use."""

    def apply(model, family):
        change(model := model.clone())
        return model

    return apply


def weight_wrapper(model):
    model.add_weight_wrapper("diffusion_model.single_blocks.0.linear2.weight", lambda weight: weight * 1.5)


def attention_override(model):
    def override(attend, q, *args, **kwargs):
        return attend(q * 2, *args, **kwargs)

    model.model_options["transformer_options"]["optimized_attention_override"] = override


def replaced_forward(path):
    def change(model):
        module = model.get_model_object(path)
        model.add_object_patch(f"{path}.forward", lambda *a, **k: type(module).forward(module, *a, **k) * 1.5)

    return change


def replaced_module(model):
    other = load_case("flux", seed=1).model.model.diffusion_model.single_blocks[0]
    model.add_object_patch("diffusion_model.single_blocks.0", other)


def module_hook(path):
    def change(model):
        from comfy.patcher_extension import PatcherInjection

        handles = []

        def inject(patcher):
            handles.append(patcher.get_model_object(path).register_forward_hook(lambda _, args, result: result * 1.5))

        def eject(patcher):
            while handles:
                handles.pop().remove()

        model.set_injections("hook", [PatcherInjection(inject, eject)])

    return change


def function_wrapper(model):
    model.set_model_unet_function_wrapper(lambda apply, a: apply(a["input"] * 1.1, a["timestep"], **a["c"]))


def block_wrapper(model):
    def wrap(args, extra):
        return {"img": extra["original_block"](args)["img"] * 1.5}

    model.set_model_patch_replace(wrap, "dit", "single_block", 0)


def output_block_patch(model):
    """What FreeU does, which acts only on levels wider than the small UNet's one."""
    model.set_model_output_block_patch(lambda hidden, skipped, options: (hidden * 1.2, skipped * 0.8))


def trained_lora_in_bypass(model, family):
    weights = lora_weights(model.model.diffusion_model.single_blocks[0], "diffusion_model.single_blocks.0.")
    return run_node("LoraModelLoader", model=model, lora=weights, bypass=True)


WINDOW = {"start_percent": 0.2, "end_percent": 0.7}
LAYERS = {"double_layers": "1", "single_layers": "0"}
GUIDED = {"cfg": 3.0}

# Name -> family, the change, and settings for the sampler. These leave every block call to a graph.
COMPILED = {
    **{kind: ("flux", lora(kind), {}) for kind in LORA_KINDS},
    "lora on convolutions": ("sd15", lora("lora"), {}),
    "oft": ("flux", other_lora(lambda rows, columns: {"oft_blocks": (4, rows // 4, rows // 4)}), {}),
    "boft": ("flux", other_lora(lambda rows, columns: {"oft_blocks": (2, rows // 8, 8, 8)}, alpha=8.0), {}),
    "glora": (
        "flux",
        other_lora(lambda r, c: {"a1.weight": (c, 4), "a2.weight": (4, c), "b1.weight": (r, 4), "b2.weight": (4, c)}),
        {},
    ),
    "weight difference": ("flux", other_lora(lambda rows, columns: {"diff": (rows, columns), "diff_b": (rows,)}), {}),
    "merge": ("flux", merge("ModelMergeSimple", ratio=0.5), {}),
    "merge by block": ("sd15", merge("ModelMergeBlocks", middle=0.3), {}),
    "merge by subtraction": ("flux", merge("ModelMergeSubtract", multiplier=0.5), {}),
    "attention multiply": ("sd15", node("UNetCrossAttentionMultiply", v=2.0), {}),
    "weight wrapper": ("flux", api(weight_wrapper), {}),
    "replaced module": ("flux", api(replaced_module), {}),
    "model sampling": ("flux", node("ModelSamplingFlux", max_shift=3.0), {}),
    "cfg function": ("sd15", node("RescaleCFG"), {}),
    "pre-cfg function": ("sd15", node("APG", eta=0.5), {}),
    "latent operation": ("sd15", tonemap, {}),
    "post-cfg function": ("sd15", node("CFGZeroStar"), {}),
    "predict-noise wrapper": ("sd15", node("CFGOverride", cfg=2.0, **WINDOW), {}),
    "model function wrapper": ("flux", api(function_wrapper), {}),
    "output block patch": ("sd15", api(output_block_patch), {}),
    "block wrapper": ("flux", api(block_wrapper), {}),
    "hook on a block": ("flux", api(module_hook("diffusion_model.single_blocks.0")), {}),
    "skip layer guidance": ("flux", node("SkipLayerGuidanceDiT", **LAYERS, **WINDOW), {}),
    "cond batch function": ("wan", node("SkipLayerGuidanceDiTSimple", **LAYERS, **WINDOW), {}),
    "rope options": ("wan", node("ScaleROPE", scale_x=3.0), {}),
    "easycache": ("flux", node("EasyCache", reuse_threshold=3.0), {"steps": 8}),
    "lazycache": ("flux", node("LazyCache", reuse_threshold=3.0), {"steps": 8}),
    "context windows": ("wan", node("ContextWindowsManual", context_length=2, context_overlap=1, dim=2), {"frames": 3}),
    "input block patch": (
        "sd15",
        node("PatchModelAddDownscale", block_number=1, downscale_method="bicubic", upscale_method="bicubic"),
        {},
    ),
    "model patch between blocks": ("qwen_image", block_controlnet, {}),
}

# These put foreign code inside a block, or replace the `forward` of one.
COMPILED |= {
    **{f"bypass {kind}": ("flux", lora(kind, "LoraLoaderBypassModelOnly"), {}) for kind in ("lora", "lokr")},
    "bypass in one block": ("flux", trained_lora_in_bypass, {}),
    "hypernetwork": ("sd15", hypernetwork, {}),
    "token merging": ("sd15", node("TomePatchModel"), {}),
    "perturbed attention": ("sd15", node("PerturbedAttentionGuidance"), {}),
    "self-attention guidance": ("sd15", node("SelfAttentionGuidance"), {}),
    "attention output patch": ("sd15", node("NAGuidance"), {}),
    "attention override": ("flux", api(attention_override), {}),
    "forward of a block": ("flux", api(replaced_forward("diffusion_model.single_blocks.0")), {}),
    "forward of a layer": ("flux", api(replaced_forward("diffusion_model.single_blocks.0.linear2")), {}),
    "hook on a layer": ("flux", api(module_hook("diffusion_model.single_blocks.0.linear2")), {}),
}
SLOW = {"bypass lora", "bypass lokr", "context windows", "input block patch", "model patch between blocks"}
SLOW |= {"cond batch function", "token merging", "perturbed attention", "self-attention guidance"}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in COMPILED])
def test_a_change_takes_effect_before_and_after_compile_model_and_goes_again(host, name):
    family, change, settings = COMPILED[name]
    case = load_case(family)
    sample = functools.partial(case.sample, **{"steps": 3, **settings})
    plain, expected = sample(), sample(change(case.model, family))
    assert_differs(expected, plain)

    model = compiled(case.model)
    assert_matches(lambda: sample(model), plain)
    for changed in (change(model, family), compiled(change(case.model, family))):
        assert_matches(functools.partial(sample, changed), expected)
    assert assert_matches(lambda: sample(model), plain).compiles == 0
    assert torch.equal(sample(), plain)


@pytest.mark.parametrize(
    "loader", ["LoraLoaderModelOnly", pytest.param("LoraLoaderBypassModelOnly", marks=pytest.mark.wide)]
)
@pytest.mark.interpreted(False)
def test_another_lora_or_strength_compiles_nothing(host, loader):
    case = load_case("flux")
    model = compiled(case.model)
    previous = case.sample(lora("lora", loader, 0.9)(model, "flux"))
    for seed, strength in ((0, 0.4), (1, 0.4), (1, 1.0), (1, -0.5)):
        inputs = {"lora_name": lora_file("flux", seed).name, "strength_model": strength}
        expected = case.sample(run_node(loader, model=case.model, **inputs))
        assert_differs(expected, previous)
        run = functools.partial(case.sample, run_node(loader, model=model, **inputs))
        done = assert_matches(run, expected, whole=loader == "LoraLoaderModelOnly")
        assert done.compiles == done.disk_loads == 0
        previous = expected


def test_a_hook_lora_follows_its_keyframes_and_its_conditioning(host):
    """The host writes these into the weights between the batches of one step."""
    case = load_case("flux")

    def sample(model, later):
        hooks = run_node("CreateHookLora", lora_name=lora_file("flux").name)
        keyframes = run_node("CreateHookKeyframe")
        keyframes = run_node("CreateHookKeyframe", strength_mult=later, start_percent=0.3, prev_hook_kf=keyframes)
        hooks = run_node("SetHookKeyframes", hooks=hooks, hook_kf=keyframes)
        positive = run_node(
            "ConditioningSetProperties", cond_NEW=case.conditioning(), set_cond_area="default", hooks=hooks
        )
        return case.sample(model, positive=positive, steps=3, **GUIDED)

    expected = sample(case.model, 0.2)
    assert_differs(expected, sample(case.model, 1.0))
    model = compiled(case.model)
    assert_matches(lambda: case.sample(model), case.sample())
    assert assert_matches(lambda: sample(model, 0.2), expected).compiles == 0
    assert_matches(lambda: case.sample(model), case.sample())


def test_a_denoise_mask_function_takes_effect(host):
    case = load_case("sd15")
    latent = {"samples": noise("latent", (1, 4, 8, 8), 0), "noise_mask": torch.linspace(0, 1, 64).reshape(1, 1, 8, 8)}
    inputs = {"positive": case.conditioning(0), "negative": case.conditioning(1), "latent_image": latent, "steps": 3}

    def sample(model):
        return run_node("KSampler", model=model, sampler_name="euler", scheduler="simple", cfg=4.0, **inputs)["samples"]

    expected = sample(run_node("DifferentialDiffusion", model=case.model))
    assert_differs(expected, sample(case.model))
    assert_matches(lambda: sample(run_node("DifferentialDiffusion", model=compiled(case.model))), expected)


@pytest.mark.slow
def test_another_compute_dtype_takes_effect(host):
    """Two ways of rounding in bfloat16 lie about as far from each other as each does from float32."""
    case = load_case("flux")
    model, plain = compiled(case.model), case.sample()
    assert_matches(lambda: case.sample(model), plain)
    expected = case.sample(run_node("ModelComputeDtype", model=case.model, dtype="bf16"))
    assert_differs(expected, plain)
    changed = run_node("ModelComputeDtype", model=model, dtype="bf16")
    assert_matches(lambda: case.sample(changed), expected, tolerance=2 * relative_error(expected, plain))
    assert_differs(case.sample(changed), plain)
    assert_matches(lambda: case.sample(model), plain)
