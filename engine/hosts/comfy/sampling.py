"""Short sampling runs of Kiln's own, for Warm Up and Benchmark."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import comfy.sample
import torch

from ...errors import KilnError, first_line, is_out_of_memory
from ...options import Options
from ...runtime.engine import Setup
from . import model as kiln_model
from .display import Display
from .host import HOST


def check(patcher: Any) -> None:
    if not kiln_model.can_patch(patcher):
        raise KilnError(
            f"Kiln cannot sample with the input `model`: this {type(patcher).__name__} {kiln_model.NOT_A_MODEL}. "
            "Connect the MODEL of one of ComfyUI's loaders."
        )


@contextmanager
def _naming(inputs: str) -> Iterator[None]:
    """Inputs that are each of the right kind may still not fit the model, and only sampling shows that."""
    try:
        yield
    except Exception as error:
        if isinstance(error, KilnError) or HOST.is_cancel(error) or is_out_of_memory(error):
            raise
        raise KilnError(
            f"ComfyUI could not sample `model` with {inputs} ({first_line(error)}). "
            "Connect inputs that a KSampler can use with this model."
        ) from error


def with_options(patcher: Any, display: Display, otherwise: Options | None = None, **changes: str) -> Any:
    """A compiled clone, with the options of the Compile Model before it if there is one."""
    wrapper = kiln_model.wrapper_of(patcher)
    setup = wrapper.setup if wrapper else Setup(otherwise or Options())
    setup = dataclasses.replace(setup, options=dataclasses.replace(setup.options, **changes))
    return kiln_model.patch(patcher.clone(), setup, display)


def _each(latent: Any, change: Callable[[int, torch.Tensor], torch.Tensor]) -> Any:
    """Audio-video models take several latents in one, the video first."""
    if getattr(latent, "is_nested", False):
        return type(latent)([change(index, part) for index, part in enumerate(latent.unbind())])
    return change(0, latent)


@_naming("this `latent`")
def empty_latent(patcher: Any, latent: dict[str, Any], size: tuple[int, int] | None = None) -> Any:
    """Zeros with the batch and frames of `latent`, in the model's own channels, and of `size` in pixels if given."""
    samples = _each(latent["samples"], lambda _, part: torch.zeros_like(part))
    samples = comfy.sample.fix_empty_latent_channels(patcher, samples, latent.get("downscale_ratio_spacial"))
    if size is None:
        return samples
    scale = kiln_model.pixels_per_latent(patcher.model)

    def resized(index: int, part: torch.Tensor) -> torch.Tensor:
        if index == 0 and part.dim() < 4:
            raise KilnError("This `latent` has no width and height, so there are no resolutions to warm up.")
        return part if index else part.new_zeros(*part.shape[:-2], max(size[1] // scale, 1), max(size[0] // scale, 1))

    return _each(samples, resized)


@_naming("these inputs: `positive`, `negative`, `latent`")
def sample(patcher: Any, positive: Any, negative: Any, latent: Any, steps: int, seed: int = 0) -> torch.Tensor:
    """With a negative prompt both are run, as with any CFG above 1. The noise comes from a generator of its own."""
    generator = torch.Generator().manual_seed(seed)
    noise = _each(latent, lambda _, part: torch.randn(part.shape, generator=generator))
    cfg, negative = (1.0, positive) if negative is None else (2.0, negative)
    result = comfy.sample.sample(
        patcher, noise, steps, cfg, "euler", "simple", positive, negative, latent, disable_pbar=True, seed=seed
    )
    first: torch.Tensor = result.unbind()[0] if getattr(result, "is_nested", False) else result
    return first
