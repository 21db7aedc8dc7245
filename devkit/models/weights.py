"""Seeded weights, and the folder of files that hold them."""

import hashlib
import json
import math
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

from ..host import import_host
from ..paths import MODELS

Weights = dict[str, torch.Tensor]

REVISION = 1  # part of each file's name: raise it when this package's code changes what a file holds


def noise(name: str, shape: Sequence[int], seed: int) -> torch.Tensor:
    """Normal noise that depends on nothing but its arguments, and leaves the global generator alone."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return torch.randn(tuple(shape), generator=generator)


def seeded(name: str, shape: Sequence[int], seed: int) -> torch.Tensor:
    """A weight that keeps activations near unit scale. None is zero, or whole branches would vanish from a result."""
    values, leaf = noise(name, shape, seed), name.rpartition(".")[2]
    if leaf == "gamma" or (len(shape) == 1 and leaf in ("weight", "scale")):
        return values.mul_(0.1).add_(1)
    if len(shape) < 2:
        return values.mul_(0.1)
    return values.div_(math.sqrt(math.prod(shape[1:])))


def seeded_weights(module: torch.nn.Module, seed: int) -> Weights:
    """A state dict for `module`, in fp16 to halve the files. On a CPU the host loads it as fp32."""
    learned = {name for name, _ in module.named_parameters(remove_duplicate=False)} | {"pos_embed"}  # SD3's buffer
    return {
        name: seeded(name, tensor.shape, seed).half() if name in learned else tensor.clone()
        for name, tensor in module.state_dict().items()
    }


def prefixed(prefix: str, weights: Weights) -> Weights:
    return {prefix + name: tensor for name, tensor in weights.items()}


def cached_file(
    kind: str, name: str, recipe: object, build: Callable[[], Weights], metadata: dict[str, str] | None = None
) -> Path:
    """The file for `recipe` in the shared folder for `kind` of model, built if it is missing."""
    digest = hashlib.sha256(json.dumps([REVISION, recipe, metadata], sort_keys=True).encode()).hexdigest()
    file = MODELS / kind / f"{name}-{digest[:6]}.safetensors"
    if not file.exists():
        import_host()
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(f".{os.getpid()}.partial")
        try:
            # Under dynamic VRAM the host's layers have no weights until a file is loaded.
            with mock.patch("comfy.memory_management.aimdo_enabled", False):
                save_file(build(), partial, metadata)
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
    return file


def quantised(weights: Weights, form: str) -> Weights:
    """`weights` with the blocks' linear layers as "fp8", "fp8_scaled" or "int8", laid out as published files are."""
    if form == "fp8":
        return {name: tensor.to(torch.float8_e4m3fn) for name, tensor in weights.items()}
    result = dict(weights)
    for name, tensor in weights.items():
        if "blocks." not in name or not name.endswith(".weight") or tensor.ndim != 2:
            continue
        layer, values = name.removesuffix(".weight"), tensor.float()
        if form == "int8":
            host_format, scale = "int8_tensorwise", values.abs().max() / 127
            result[name] = (values / scale).round().to(torch.int8)
        else:
            host_format, scale = "float8_e4m3fn", values.abs().max() / 448
            result[name] = (values / scale).to(torch.float8_e4m3fn)
        result[f"{layer}.weight_scale"] = scale
        description = json.dumps({"format": host_format}).encode()
        result[f"{layer}.comfy_quant"] = torch.tensor(list(description), dtype=torch.uint8)
    return result
