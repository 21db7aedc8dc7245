"""Samples a trained model with and without Kiln. `python -m devkit.trained` draws the picture in the manual."""

from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont

from .meter import counting, relative_error
from .paths import ROOT, import_kiln

# By Jonathan Ho, Ajay Jain and Pieter Abbeel, under Apache-2.0.
MODEL = "google/ddpm-cifar10-32"
_IMAGES, _STEPS, _ZOOM = 4, 20, 4


def load() -> Any:
    """Raises OSError where the model can be neither found nor downloaded."""
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

    pipe = DDIMPipeline(UNet2DModel.from_pretrained(MODEL), DDIMScheduler.from_pretrained(MODEL))
    pipe.set_progress_bar_config(disable=True)
    return pipe


def sample(pipe: Any) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.from_numpy(pipe(_IMAGES, generator, num_inference_steps=_STEPS, output_type="np").images)


def picture(side: int) -> torch.Tensor:
    """Four of this model's images from the manual, between -1 and 1."""
    image = Image.open(ROOT / "docs" / "internals" / "trained.png").convert("RGB").crop((0, 28, 256, 284))
    pixels = torch.frombuffer(bytearray(image.resize((side, side)).tobytes()), dtype=torch.uint8)
    return pixels.view(1, side, side, 3).movedim(-1, 1) / 127.5 - 1


def levels(images: torch.Tensor) -> torch.Tensor:
    return (images * 255).round().to(torch.uint8)


def _side_by_side(pictures: dict[str, torch.Tensor]) -> Image.Image:
    side, gap = 2 * 32 * _ZOOM, 28
    sheet = Image.new("RGB", (2 * side + gap, side + gap), "white")
    for number, (title, images) in enumerate(pictures.items()):
        grid = levels(images).view(2, 2, 32, 32, 3).permute(0, 2, 1, 3, 4).reshape(64, 64, 3)
        left = number * (side + gap)
        sheet.paste(Image.fromarray(grid.numpy()).resize((side, side), Image.Resampling.NEAREST), (left, gap))
        ImageDraw.Draw(sheet).text((left, 4), title, "black", ImageFont.load_default(16))
    return sheet


def main() -> None:
    pipe = load()
    eager = sample(pipe)
    with counting() as rose:
        compiled = sample(import_kiln().compile_pipe(pipe))
    _side_by_side({"Without Kiln": eager, "With Kiln": compiled}).save(ROOT / "docs" / "internals" / "trained.png")
    changed = int((levels(compiled) != levels(eager)).sum())
    print(f"Relative L2 {relative_error(compiled, eager):.1e}; {changed} of {eager.numel()} 8-bit values differ")
    print(f"Graphs ran {rose['graph_calls']} of {rose['graph_calls'] + rose['eager_calls']} block calls")


if __name__ == "__main__":
    main()
