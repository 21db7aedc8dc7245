"""A node pack of seeded inputs, so that a test workflow needs no text encoder and no image file."""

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


NODE_CLASS_MAPPINGS = {"SeededConditioning": SeededConditioning, "SeededImage": SeededImage}
