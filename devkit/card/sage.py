"""The host's `--use-sage-attention` on a card that only counts."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from . import control


@torch.compiler.disable
def sageattn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> torch.Tensor:
    """One launch, by address and so beyond a trace. The package makes several."""
    result = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    assert all(control.owns(each.data_ptr()) for each in (q, k, v))
    control.count(b"native", 1)
    return result


@contextmanager
def in_flux() -> Iterator[None]:
    attention = importlib.import_module("comfy.ldm.modules.attention")
    with (
        mock.patch.object(attention, "sageattn", sageattn, create=True),
        mock.patch("comfy.ldm.flux.math.optimized_attention", attention.attention_sage),
    ):
        yield
