"""Which back end serves a device."""

import torch

from .base import Backend
from .cpu.backend import CpuBackend
from .cuda.backend import CudaBackend
from .interpreter import Interpreter


def create(kind: str, device: torch.device) -> Backend:
    """`kind` is one of `settings.BACKENDS`. The CUDA back end says itself which other devices it cannot serve."""
    compiling = CpuBackend(device) if device.type == "cpu" else CudaBackend(device)
    return Interpreter(compiling) if kind == "interpreter" else compiling
