"""How to build one of the host's diffusion models, and sample it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..models.diffusion import host_config
from ..models.families import FAMILIES, Config, Family
from ..models.flops import uncounted
from ..models.weights import noise
from ..pack import seeded_conditioning
from .subject import FRAMES, SIDES, TOKENS, Subject, flat, seed

Shape = Sequence[int]
# Given the shape of the first latent and the prompt's length.
Extras = Callable[[Shape, int], Config]


@dataclass(frozen=True)
class Recipe:
    config: Config  # the unet_config
    text_width: int = 64
    pooled_width: int = 0
    extras: Extras = lambda shape, tokens: {}
    # The shapes of the latent's parts, given the one that its format suggests and the number of the run.
    latents: Callable[[Shape, int], list[Shape]] = lambda shape, run: [shape]
    scale: int = 1  # of the latent's sides
    # What the host reads from a checkpoint beside the network.
    state: Callable[[], dict[str, torch.Tensor]] = dict
    # The classes that have the same network and call, and differ in depth, width or what they make of their inputs.
    also: tuple[str, ...] = field(default=())

    def but(self, **config: Any) -> "Recipe":
        return replace(self, config=self.config | config, also=())

    def given(self, extras: Extras) -> "Recipe":
        return replace(self, extras=extras)

    def serving(self, *also: str) -> "Recipe":
        return replace(self, also=also)

    def build(self, host_class: str) -> Subject:
        import comfy.model_patcher

        config = host_config(Family(host_class, self.config, self.text_width))
        # Some classes lay their own widths over what was detected.
        config.unet_config.update(copy.deepcopy(self.config))
        model = config.get_model(self.state())
        stored = model.diffusion_model.state_dict().keys()
        seed(model.diffusion_model, buffers=lambda name: name in stored)
        # What a model does once for a prompt would outweigh a single small step.
        model.extra_conds = uncounted(model.extra_conds)
        cpu = torch.device("cpu")
        return Subject(comfy.model_patcher.ModelPatcher(model, cpu, cpu), self._sample)

    def _sample(self, model: Any, run: int) -> torch.Tensor:
        import comfy.sample
        from comfy.nested_tensor import NestedTensor

        form, (height, width) = model.model.latent_format, (self.scale * side for side in SIDES[run])
        sizes = {1: [height * width // 4], 2: [height, width], 3: [FRAMES[run], height, width]}[form.latent_dimensions]
        parts = [torch.zeros(tuple(shape)) for shape in self.latents([1, form.latent_channels, *sizes], run)]
        latent = NestedTensor(parts) if len(parts) > 1 else parts[0]
        prompt = seeded_conditioning(run, TOKENS[run], self.text_width, self.pooled_width)
        prompt[0][1].update(self.extras(parts[0].shape, TOKENS[run]))
        start = comfy.sample.prepare_noise(latent, run)
        return flat(
            comfy.sample.sample(
                model, start, 1, 1.0, "euler", "simple", prompt, prompt, latent, disable_pbar=True, seed=run
            )
        )


def known(family: str) -> Recipe:
    """The recipe that the tests have for it."""
    found = FAMILIES[family]
    recipe = Recipe(found.config, found.text_width, found.pooled_width)
    return recipe.given(lambda shape, tokens: found.extras(torch.Size(shape)) if found.extras else {})


def values(*shape: int) -> torch.Tensor:
    return noise("conditioning", shape, 0)


def masked(shape: Shape, tokens: int) -> Config:
    return {"attention_mask": torch.ones(1, tokens, dtype=torch.long)}


def token_ids(count: int) -> torch.Tensor:
    return torch.arange(count)[None] + 3
