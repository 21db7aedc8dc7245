"""What the survey measures: a model, and a way to run it with three prompts and sizes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..models.weights import seeded

# Of each of the three runs. No two sizes of a run are equal, and none is one, or its graph would be a special case.
TOKENS = (11, 19, 27)
FRAMES = (2, 3, 5)
SIDES = ((8, 12), (12, 20), (20, 16))


class Subject(NamedTuple):
    part: Any  # a MODEL or a VAE
    run: Callable[[Any, int], torch.Tensor]  # takes the part or a compiled copy, and the number of the run


def seed(module: torch.nn.Module, buffers: Callable[[str], bool] = lambda name: False) -> None:
    """Seeds all parameters, and those buffers that the host leaves for a file to fill."""
    for name, tensor in module.named_parameters():
        tensor.copy_(seeded(name, tensor.shape, 0))
    for name, tensor in module.named_buffers():
        if tensor.is_floating_point() and buffers(name):
            tensor.copy_(seeded(name, tensor.shape, 0).abs() + 0.5)


def flat(*results: Any) -> torch.Tensor:
    parts = (part for each in results for part in (each.unbind() if each.is_nested else [each]))
    return torch.cat([part.flatten() for part in parts])
