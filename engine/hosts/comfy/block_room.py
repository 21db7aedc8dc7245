"""Asks the host for room for one block's weights. It plans for one layer's, but a graph needs all of them at once."""

from contextlib import suppress
from typing import Any

import comfy.model_management as management
import torch

from ...runtime.engine import DEFAULT
from . import contract, overlap


def prepare_sampling(executor: Any, patcher: Any, *args: Any, **kwargs: Any) -> Any:
    """A PREPARE_SAMPLING wrapper. The estimate is raised only while the host loads the models."""
    if contract.problem(contract.ROOM):
        return executor(patcher, *args, **kwargs)
    model = patcher.model
    estimate, previous = model.memory_required, vars(model).get("memory_required")

    def memory_required(*args: Any, **kwargs: Any) -> float:
        activations: float = estimate(*args, **kwargs)
        # If the blocks cannot be found, the run will meet the same error and report it.
        with suppress(Exception):
            return activations + needed(patcher, activations)
        return activations

    model.memory_required = memory_required
    try:
        return executor(patcher, *args, **kwargs)
    finally:
        if vars(model).get("memory_required") is memory_required:
            del model.memory_required
            if previous is not None:
                model.memory_required = previous


def needed(patcher: Any, activations: float) -> int:
    """Bytes for the largest block and the next on its way. Zero if weights are used where and as they are stored."""
    model = patcher.model
    dtype = patcher.object_patches.get("manual_cast_dtype") or model.manual_cast_dtype
    free = management.get_free_memory(patcher.load_device) + patcher.loaded_size()
    reserved = max(management.minimum_inference_memory(), activations + management.extra_reserved_memory())
    moved = patcher.model_size() + reserved > free
    if not (dtype or moved or patcher.weight_wrapper_patches):
        return 0
    width = (dtype or model.get_dtype()).itemsize
    is_patched, overlaps = patcher.patches or patcher.weight_wrapper_patches, moved and overlap.is_wanted()

    def size(module: torch.nn.Module | None) -> int:
        if module is None:
            return 0
        converted = sum(weight.numel() for weight in module.parameters()) * width
        stored = management.module_size(module)
        # What a stream has brought stays until the graph has run, beside its converted or patched copy.
        is_copied = moved and (converted != stored or is_patched)
        return int((converted + stored if is_copied else max(converted, stored)) + (stored if overlaps else 0))

    return max((size(block.module()) for block in DEFAULT.blocks.of_model(model.diffusion_model)), default=0)
