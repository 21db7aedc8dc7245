"""Small torch modules and checks for tests of the engine itself. They need no host."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

import kiln

from .meter import counting

# The CUDA tests set this, and so does `dev.py gpu-check` to run the engine's tests on a GPU.
DEVICE = torch.device(torch.empty(0, device=os.environ.get("KILN_TEST_DEVICE", "cpu")).device)


def noise(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def seeded(module: nn.Module, seed: int = 0) -> Any:
    module = module.to(DEVICE).eval().requires_grad_(False)
    for number, weight in enumerate(module.parameters()):
        values = noise(*weight.shape, seed=1000 * seed + number)
        weight.copy_(values / weight[0].numel() ** 0.5 if weight.dim() > 1 else 1 + values / 10)
    return module


class Residual(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.norm, self.layer = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layer(self.norm(x)).tanh()


class Stack(nn.Module):
    """A model whose blocks all get the same further arguments."""

    def __init__(self, *blocks: nn.Module) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x: Tensor, *args: Any) -> Tensor:
        for block in self.blocks:
            x = block(x, *args)
        return x


@contextmanager
def counted() -> Iterator[dict[str, int]]:
    """As `counting`, with gradients off."""
    with torch.no_grad(), counting() as rose:
        yield rose


def last_reason() -> str:
    return str(kiln.status()["fallbacks"][-1]["reason"])
