"""Builders of API prompts for the seeded models. They build any model file that is missing."""

from collections.abc import Callable, Sequence
from typing import Any

from . import models

Node = dict[str, Any]
Prompt = dict[str, Node]


def node(class_type: str, **inputs: Any) -> Node:
    return {"class_type": class_type, "inputs": inputs}


def compile_model(**options: Any) -> Node:
    return node("KilnCompileModel", **options)


def lora(family: str, strength: float = 1.0, *, seed: int = 0, kind: str = "lora") -> Node:
    file = models.lora_file(family, seed=seed, kind=kind)
    return node("LoraLoaderModelOnly", lora_name=file.name, strength_model=strength)


def sampling(
    family: str,
    *chain: Node,
    seed: int = 0,
    steps: int = 2,
    sampler: str = "euler",
    scheduler: str = "simple",
    cfg: float | None = None,
    size: int | Sequence[int] = 64,
    batch: int = 1,
    frames: int | None = None,
    tokens: int | None = None,
    text_seed: int = 0,
    model_seed: int = 0,
    weight_dtype: str | None = None,
) -> Prompt:
    """UNETLoader -> each MODEL node of `chain` -> KSampler -> SaveLatent.

    The ids are loader, model_1, model_2 and so on, positive, negative, latent, sampler and save. `size` is in pixels:
    a side, or width and height. `frames` counts latent frames. None means the family's default.
    """
    recipe = models.FAMILIES[family]
    file = models.model_file(family, model_seed)
    weight_dtype = weight_dtype or ("fp8_e4m3fn" if recipe.quantisation == "fp8" else "default")
    prompt = {"loader": node("UNETLoader", unet_name=file.name, weight_dtype=weight_dtype)}
    model = ["loader", 0]
    for position, link in enumerate(chain, 1):
        prompt[f"model_{position}"] = node(link["class_type"], model=model, **link["inputs"])
        model = [f"model_{position}", 0]

    text = {"tokens": tokens or recipe.tokens, "width": recipe.text_width, "pooled_width": recipe.pooled_width}
    prompt["positive"] = node("SeededConditioning", seed=2 * text_seed, **text)
    prompt["negative"] = node("SeededConditioning", seed=2 * text_seed + 1, **text)

    # The sampler gives an empty latent the model's own number of channels.
    width, height = (size, size) if isinstance(size, int) else size
    if recipe.frames:
        length = 4 * (frames or recipe.frames) - 3
        prompt["latent"] = node("EmptyHunyuanLatentVideo", width=width, height=height, length=length, batch_size=batch)
    else:
        prompt["latent"] = node("EmptyLatentImage", width=width, height=height, batch_size=batch)

    prompt["sampler"] = node(
        "KSampler",
        model=model,
        positive=["positive", 0],
        negative=["negative", 0],
        latent_image=["latent", 0],
        seed=seed,
        steps=steps,
        cfg=recipe.cfg if cfg is None else cfg,
        sampler_name=sampler,
        scheduler=scheduler,
        denoise=1.0,
    )
    prompt["save"] = node("SaveLatent", samples=["sampler", 0], filename_prefix="latent")
    return prompt


def with_controlnet(
    prompt: Prompt, file_name: str, *chain: Node, strength: float = 1.0, start: float = 0.0, end: float = 1.0
) -> Prompt:
    """A `sampling` prompt with one more ControlNet, which first passes through the CONTROL_NET nodes of `chain`."""
    number = sum(entry["class_type"] == "ControlNetLoader" for entry in prompt.values())
    name = f"control{number}"
    sampler, size = prompt["sampler"]["inputs"], prompt["latent"]["inputs"]
    added = {
        f"{name}_0": node("ControlNetLoader", control_net_name=file_name),
        f"{name}_hint": node("SeededImage", seed=number, width=size["width"], height=size["height"]),
    }
    for position, link in enumerate(chain, 1):
        source = [f"{name}_{position - 1}", 0]
        added[f"{name}_{position}"] = node(link["class_type"], control_net=source, **link["inputs"])
    added[name] = node(
        "ControlNetApplyAdvanced",
        positive=sampler["positive"],
        negative=sampler["negative"],
        control_net=[f"{name}_{len(chain)}", 0],
        image=[f"{name}_hint", 0],
        strength=strength,
        start_percent=start,
        end_percent=end,
    )
    added["sampler"] = node("KSampler", **{**sampler, "positive": [name, 0], "negative": [name, 1]})
    return {**prompt, **added}


def two_models(first: Sequence[Node] = (), second: Sequence[Node] = (), seed: int = 0, model_seed: int = 1) -> Prompt:
    """A guider with a Flux for each prompt, each through its chain. The second's ids end in `_b`."""
    prompt, other = sampling("flux", *first), sampling("flux", *second, model_seed=model_seed)
    other, inputs = renamed(other, lambda name: f"{name}_b"), prompt["sampler"]["inputs"]
    texts = {name: inputs[name] for name in ("model", "positive", "negative")}
    parts = {
        "guider": node("DualModelGuider", model_negative=other["sampler_b"]["inputs"]["model"], cfg=3.0, **texts),
        "noise": node("RandomNoise", noise_seed=seed),
        "sigmas": node("BasicScheduler", model=["loader", 0], scheduler="simple", steps=2, denoise=1.0),
        "euler": node("KSamplerSelect", sampler_name="euler"),
    }
    links = {name: [name, 0] for name in ("guider", "noise", "sigmas")}
    parts["sampler"] = node("SamplerCustomAdvanced", sampler=["euler", 0], latent_image=["latent", 0], **links)
    return prompt | parts | {name: each for name, each in other.items() if name.startswith(("loader", "model"))}


def without(prompt: Prompt, node_id: str, through: str = "model") -> Prompt:
    """The prompt as the front end sends it with one node bypassed: its users get its input `through`."""
    source = prompt[node_id]["inputs"][through]
    return {
        name: {**entry, "inputs": {key: source if v == [node_id, 0] else v for key, v in entry["inputs"].items()}}
        for name, entry in prompt.items()
        if name != node_id
    }


def all_parts(seed: int = 0, steps: int = 3, text: str = "a teapot", **options: Any) -> Prompt:
    """A picture from the small SD1.5, with the compile nodes `model`, `vae`, `clip` and `control`."""
    prompt = sampling("sd15", seed=seed, steps=steps)
    prompt["loader"] = node("CheckpointLoaderSimple", ckpt_name=models.checkpoint_file("sd15").name)
    prompt["model"] = node("KilnCompileModel", model=["loader", 0], **options)
    prompt["clip"] = node("KilnCompileCLIP", clip=["loader", 1], **options)
    prompt["vae"] = node("KilnCompileVAE", vae=["loader", 2], **options)
    prompt["positive"] = node("CLIPTextEncode", clip=["clip", 0], text=text)
    prompt["negative"] = node("CLIPTextEncode", clip=["clip", 0], text=f"not {text}")
    prompt["sampler"]["inputs"]["model"] = ["model", 0]
    prompt["decode"] = node("VAEDecode", samples=["sampler", 0], vae=["vae", 0])
    prompt["save"] = node("PreviewImage", images=["decode", 0])
    prompt = with_controlnet(prompt, models.controlnet_file("sd15").name, node("KilnCompileControlNet", **options))
    return renamed(prompt, lambda name: "control" if name == "control0_1" else name)


def renamed(prompt: Prompt, new_id: Callable[[str], str]) -> Prompt:
    def moved(value: Any) -> Any:
        return [new_id(value[0]), value[1]] if isinstance(value, list) else value

    return {
        new_id(name): {**entry, "inputs": {key: moved(value) for key, value in entry["inputs"].items()}}
        for name, entry in prompt.items()
    }
