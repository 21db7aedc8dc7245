"""All that the survey has a row for."""

import functools
from collections.abc import Callable

import torch

from ..host import import_host
from . import images, others, vaes, videos
from .subject import Subject

RECIPES = images.RECIPES | videos.RECIPES | others.RECIPES
NO_RECIPE = "no recipe"


def rows() -> dict[str, Callable[[], Subject] | str]:
    """By name, how to build it, or else why it is not built. The host's own list decides which models there are."""
    import_host()
    import comfy.supported_models

    notes = {name: f"the same network and call as {first}" for first, each in RECIPES.items() for name in each.also}
    notes |= dict.fromkeys(others.NEVER_SAMPLED, "not a diffusion model: no sampler runs it")
    found: dict[str, Callable[[], Subject] | str] = {}
    for name in (each.__name__ for each in comfy.supported_models.models):
        found[name] = functools.partial(RECIPES[name].build, name) if name in RECIPES else notes.get(name, NO_RECIPE)
    found |= {f"vae:{name}": each.build for name, each in vaes.VAES.items()}
    return found | {f"vae:{name}": note for name, note in vaes.WITHOUT_RECIPE.items()}


def build(row: Callable[[], Subject]) -> Subject:
    with torch.inference_mode():  # as the host's loader nodes do
        return row()
