"""Sample any family in this process, through the host's real sampler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..pack import seeded_conditioning
from .diffusion import load_model
from .families import FAMILIES

AUDIO_FRAMES = 20


@dataclass
class Case:
    """A model and inputs that fit it. The inputs are what `prompts.sampling` makes, plus the family's extras."""

    family: str
    model: Any  # a ModelPatcher

    def latent(self, size: int | Sequence[int] = 64, batch: int | None = None, frames: int | None = None) -> Any:
        """An empty latent. `size` is a side, or width and height, in pixels. `frames` counts latent frames."""
        from comfy.nested_tensor import NestedTensor

        recipe, form = FAMILIES[self.family], self.model.model.latent_format
        batch = batch or (3 if self.family.startswith("svd") else 1)
        if form.latent_dimensions == 1:
            return torch.zeros(batch, form.latent_channels, frames or AUDIO_FRAMES)
        width, height = (size, size) if isinstance(size, int) else size
        time = [frames or recipe.frames] if recipe.frames else []
        scale = form.spacial_downscale_ratio
        samples = torch.zeros(batch, form.latent_channels, *time, height // scale, width // scale)
        if recipe.host_class == "LTXAV":
            return NestedTensor([samples, torch.zeros(batch, 8, AUDIO_FRAMES, 16)])
        return samples

    def conditioning(self, seed: int = 0, tokens: int | None = None, latent: Any = None) -> list[list[Any]]:
        """CONDITIONING. By default `sample` uses seed 0 for the positive one and 1 for the negative."""
        recipe = FAMILIES[self.family]
        result = seeded_conditioning(seed, tokens or recipe.tokens, recipe.text_width, recipe.pooled_width)
        if recipe.extras:
            result[0][1].update(recipe.extras((self.latent() if latent is None else latent).shape))
        return result

    def sample(
        self,
        model: Any = None,
        *,
        seed: int = 0,
        steps: int = 2,
        sampler: str = "euler",
        scheduler: str = "simple",
        cfg: float | None = None,
        size: int | Sequence[int] = 64,
        batch: int | None = None,
        frames: int | None = None,
        tokens: int | None = None,
        text_seed: int = 0,
        positive: Any = None,
        negative: Any = None,
        latent: Any = None,
        callback: Callable[..., None] | None = None,
    ) -> torch.Tensor:
        """Sample `model`, a patched clone of this case's model, or by default the plain one.

        A latent of video and audio comes back flattened into one tensor.
        """
        import comfy.sample

        latent = self.latent(size, batch, frames) if latent is None else latent
        with torch.inference_mode():  # as on the host's worker thread
            result = comfy.sample.sample(
                model or self.model,
                comfy.sample.prepare_noise(latent, seed),
                steps,
                FAMILIES[self.family].cfg if cfg is None else cfg,
                sampler,
                scheduler,
                positive or self.conditioning(2 * text_seed, tokens, latent),
                negative or self.conditioning(2 * text_seed + 1, tokens, latent),
                latent,
                callback=callback,
                disable_pbar=True,
                seed=seed,
            )
        return torch.cat([part.flatten(1) for part in result.unbind()], dim=1) if result.is_nested else result


def load_case(family: str, seed: int = 0, dtype: torch.dtype | None = None) -> Case:
    with torch.inference_mode():  # the host's loader nodes run under it too, so weights are inference tensors
        return Case(family, load_model(family, seed, dtype))
