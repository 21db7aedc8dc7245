"""Seeded LoRAs and ControlNets."""

import math
from pathlib import Path
from typing import Any

import torch

from .diffusion import empty_network, host_config
from .families import FAMILIES
from .weights import Weights, cached_file, noise, seeded, seeded_weights

LORA_KINDS = ("lora", "loha", "lokr", "dora")
RANK = 4
SCALE = 0.2  # of a weight's own size: far above any test's tolerance, yet the model stays well behaved


def lora_weights(module: torch.nn.Module, prefix: str, seed: int = 0, kind: str = "lora") -> Weights:
    """A LoRA for each linear layer of any module, and for "lora" each 2D convolution too.

    `prefix` is "diffusion_model." for a diffusion model's network and "text_encoders." for a text encoder.
    """
    if kind not in LORA_KINDS:
        raise ValueError(f"Unknown kind of LoRA {kind!r}. Choose from {', '.join(LORA_KINDS)}.")
    weights = {}
    for name, layer in module.named_modules():
        if hasattr(layer, "in_features") or (kind == "lora" and isinstance(layer, torch.nn.Conv2d)):
            for part, tensor in _factors(name, layer.weight.shape, seed, kind).items():
                weights[f"{prefix}{name}.{part}"] = tensor
    return weights


def _factors(layer: str, shape: torch.Size, seed: int, kind: str) -> Weights:
    def factor(part: str, *size: int, scale: float = 1.0) -> Weights:
        return {part: seeded(f"{layer}.{part}", size, seed) * scale}

    rows, columns, *kernel = shape
    if kind == "loha":
        first = factor("hada_w1_a", rows, RANK, scale=SCALE) | factor("hada_w1_b", RANK, columns)
        return first | factor("hada_w2_a", rows, RANK) | factor("hada_w2_b", RANK, columns, scale=math.sqrt(columns))
    if kind == "lokr":
        split = math.gcd(rows, columns, RANK)
        return factor("lokr_w1", split, split, scale=SCALE) | factor("lokr_w2", rows // split, columns // split)
    weights = factor("lora_up.weight", rows, RANK, *[1] * len(kernel), scale=SCALE)
    weights |= factor("lora_down.weight", RANK, columns, *kernel)
    if kind == "dora":
        weights["dora_scale"] = 1 + 0.1 * noise(f"{layer}.dora_scale", (rows, 1), seed)
    return weights


def lora_file(family: str, seed: int = 0, kind: str = "lora") -> Path:
    """A file for LoraLoader or LoraLoaderModelOnly."""

    def build() -> Weights:
        return lora_weights(empty_network(family), "diffusion_model.", seed, kind)

    return cached_file("loras", f"{family}-{kind}-{seed}", FAMILIES[family].config, build)


def with_lora(model: Any, strength: float = 1.0, seed: int = 0, kind: str = "lora") -> Any:
    """A clone of any ModelPatcher with a LoRA, added as the stock node adds it."""
    import comfy.sd

    weights = lora_weights(model.model.diffusion_model, "diffusion_model.", seed, kind)
    return comfy.sd.load_lora_for_models(model, None, weights, strength, 0)[0]


def _controlnet_weights(family: str, seed: int) -> Weights:
    from comfy.cldm.cldm import ControlNet

    config = host_config(FAMILIES[family], torch.float16).unet_config
    del config["out_channels"]
    return seeded_weights(ControlNet(hint_channels=3, **config), seed)


def controlnet_file(family: str = "sd15", seed: int = 0) -> Path:
    """A file for ControlNetLoader that fits a UNet family: "sd15", "sdxl" or their full sizes."""
    config = FAMILIES[family].config
    # A negative seed, or it would repeat the weights of the UNet's layers of the same names.
    return cached_file("controlnet", f"{family}-{seed}", config, lambda: _controlnet_weights(family, -1 - seed))


def control_lora_file(family: str = "sd15", seed: int = 0) -> Path:
    """A ControlLora, for ControlNetLoader: low-rank changes to the UNet's own layers, and whole layers for the rest."""

    def build() -> Weights:
        borrowed = empty_network(family).state_dict()
        weights = {"lora_controlnet": torch.zeros(1)}  # the host looks for this name only
        for name, tensor in _controlnet_weights(family, -1 - seed).items():
            if name not in borrowed:
                weights[name] = tensor
            elif tensor.ndim > 1:
                layer = name.removesuffix(".weight")
                weights[f"{layer}.up"], weights[f"{layer}.down"] = _factors(layer, tensor.shape, seed, "lora").values()
        return weights

    return cached_file("controlnet", f"{family}-lora-{seed}", FAMILIES[family].config, build)
