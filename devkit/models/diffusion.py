"""Turn a recipe into a file or a ModelPatcher."""

import copy
import json
from pathlib import Path
from typing import Any

import torch

from ..host import import_host
from .encoders import clip_l_weights, vae_weights
from .families import FAMILIES, Family
from .weights import Weights, cached_file, prefixed, quantised, seeded_weights


def host_config(recipe: Family, dtype: torch.dtype = torch.float32) -> Any:
    """What the host's detection would have made of a file."""
    import_host()
    import comfy.supported_models

    config = getattr(comfy.supported_models, recipe.host_class)(copy.deepcopy(recipe.config))
    config.set_inference_dtype(dtype, None)
    return config


def empty_network(family: str) -> torch.nn.Module:
    """The network, for its names and shapes. Its weights are never touched, so they take no real memory."""
    return host_config(FAMILIES[family], torch.float16).get_model({}, device=torch.device("cpu")).diffusion_model


def model_weights(family: str, seed: int) -> Weights:
    weights, form = seeded_weights(empty_network(family), seed), FAMILIES[family].quantisation
    return quantised(weights, form) if form else weights


def model_file(family: str, seed: int = 0) -> Path:
    """A file for UNETLoader."""
    recipe = FAMILIES[family]
    if not recipe.has_file:
        raise ValueError(f"The host detects {family} only at full width. Use load_model() in this process.")
    metadata = {"config": json.dumps({"transformer": recipe.config})} if recipe.config_in_file else None
    name = f"{family}-{seed}"
    return cached_file("diffusion_models", name, recipe.config, lambda: model_weights(family, seed), metadata)


def checkpoint_file(family: str = "sd15", seed: int = 0) -> Path:
    """A file for CheckpointLoaderSimple: a model of the SD1.5 kind, with CLIP-L and the KL VAE."""
    if not FAMILIES[family].host_class.startswith("SD15"):
        raise ValueError(f"{family} is not of the SD1.5 kind. Use model_file().")

    def build() -> Weights:
        return (
            prefixed("model.diffusion_model.", model_weights(family, seed))
            | prefixed("cond_stage_model.transformer.", clip_l_weights(seed))
            | prefixed("first_stage_model.", vae_weights("kl_full" if family.endswith("_full") else "kl", seed))
        )

    return cached_file("checkpoints", f"{family}-{seed}", FAMILIES[family].config, build)


def load_model(family: str, seed: int = 0, dtype: torch.dtype | None = None) -> Any:
    """A new ModelPatcher that shares nothing with any other. It comes from the stock loader where there is a file."""
    import_host()
    import comfy.model_management
    import comfy.model_patcher
    import comfy.sd

    recipe = FAMILIES[family]
    if recipe.quantisation == "fp8":
        dtype = dtype or torch.float8_e4m3fn  # unless asked, the host widens plain fp8 when it loads on a CPU
    if recipe.has_file:
        return comfy.sd.load_diffusion_model(str(model_file(family, seed)), {"dtype": dtype} if dtype else {})
    model = host_config(recipe, dtype or torch.float32).get_model({})
    model.diffusion_model.load_state_dict(seeded_weights(model.diffusion_model, seed))
    devices = comfy.model_management.get_torch_device(), comfy.model_management.unet_offload_device()
    return comfy.model_patcher.ModelPatcher(model, *devices)
