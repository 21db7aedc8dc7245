"""A node pack for tests. Its seeded inputs spare a workflow the text encoder and the image file."""

import sys
from typing import Any

import torch

SEED = ("INT", {"default": 0, "min": 0, "max": 2**32})
SIZE = ("INT", {"default": 64, "min": 0, "max": 16384})


def seeded_conditioning(seed: int, tokens: int, width: int, pooled_width: int) -> list[list[Any]]:
    generator = torch.Generator().manual_seed(seed)
    text = torch.randn(1, tokens, width, generator=generator)
    pooled = torch.randn(1, pooled_width, generator=generator) if pooled_width else None
    return [[text, {"pooled_output": pooled}]]


def seeded_image(seed: int = 0, width: int = 64, height: int = 64, batch: int = 1) -> torch.Tensor:
    return torch.rand(batch, height, width, 3, generator=torch.Generator().manual_seed(seed))


class SeededConditioning:
    CATEGORY = "devkit"
    FUNCTION = "make"
    RETURN_TYPES = ("CONDITIONING",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"seed": SEED, "tokens": SIZE, "width": SIZE, "pooled_width": SIZE}}

    def make(self, **inputs: int) -> tuple[Any]:
        return (seeded_conditioning(**inputs),)


class SeededImage:
    CATEGORY = "devkit"
    FUNCTION = "make"
    RETURN_TYPES = ("IMAGE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"seed": SEED, "width": SIZE, "height": SIZE}, "optional": {"batch": SIZE}}

    def make(self, **inputs: int) -> tuple[torch.Tensor]:
        return (seeded_image(**inputs),)


class OwnSampler:
    """Calls the model without the host's guider and wrappers, as some packs do."""

    CATEGORY = "devkit"
    FUNCTION = "sample"
    RETURN_TYPES = ("LATENT",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",), "positive": ("CONDITIONING",), "seed": SEED}}

    def sample(self, model: Any, positive: Any, seed: int) -> tuple[dict[str, Any]]:
        import comfy.model_management

        comfy.model_management.load_models_gpu([model])
        x = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(seed))
        model.pre_run()
        assert model.model.apply_model.__self__ is model.model
        for sigma in (2.0, 1.0):
            x = model.model.apply_model(x, torch.tensor([sigma]), None, positive[0][0])
        return ({"samples": x},)


class Residue:
    """Gives the engine's modules that are loaded, and the host's functions that are Kiln's now."""

    CATEGORY = "devkit"
    FUNCTION = "look"
    RETURN_TYPES = ()
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"seed": SEED}, "optional": {"model": ("MODEL",)}}

    def look(self, seed: int, model: Any = None) -> dict[str, Any]:
        modules = [module for name, module in list(sys.modules.items()) if name.startswith("comfy.")]
        classes = [value for module in modules for value in list(vars(module).values()) if isinstance(value, type)]

        def is_kilns(value: Any) -> bool:
            function = getattr(value, "func", value) if type(value).__name__ == "partial" else value
            function = function.__func__ if type(function).__name__ == "method" else function
            is_function = type(function).__name__ == "function"
            return ".engine." in str(function.__globals__.get("__name__") if is_function else type(function).__module__)

        owners = [*modules, *classes, *([model, model.model] if model else [])]
        wrapped = {name for owner in owners for name, value in list(vars(owner).items()) if is_kilns(value)}
        imported = [name for name in list(sys.modules) if ".engine.runtime" in name or ".engine.trace" in name]
        return {"ui": {"wrapped": sorted(wrapped), "imported": imported}}


NODE_CLASS_MAPPINGS = {kind.__name__: kind for kind in (SeededConditioning, SeededImage, OwnSampler, Residue)}
