"""`torch.compile` on each of a model's repeated blocks. This folder is also a node pack."""

from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch


def torch_settings() -> dict[str, Any]:
    from comfy_extras.nodes_torch_compile import skip_torch_compile_dict

    return {"backend": "inductor", "options": {"guard_filter_fn": skip_torch_compile_dict}, "dynamic": False}


def compiled_on_blocks(model: Any) -> Any:
    """Blocks keep their class, by which a UNet picks their arguments, and the other contenders get them back."""
    from comfy.patcher_extension import WrappersMP

    torch._dynamo.config.recompile_limit = 256
    blocks = repeated_blocks(model.model.diffusion_model)
    forwards = {block: torch.compile(block.forward, **torch_settings()) for block in blocks}

    def apply_model(executor: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for block, forward in forwards.items():
                stack.enter_context(patch.object(block, "forward", forward))
            return executor(*args, **kwargs)

    model = model.clone()
    model.add_wrapper(WrappersMP.APPLY_MODEL, apply_model)
    return model


def repeated_blocks(root: torch.nn.Module) -> list[torch.nn.Module]:
    found: dict[str, torch.nn.Module] = {}
    for name, module in root.named_modules():
        if type(module).__name__.endswith("Block") and not name.startswith(tuple(f"{key}." for key in found)):
            found[name] = module
    return list(found.values())


class TorchCompileBlocks:
    CATEGORY, FUNCTION, RETURN_TYPES = "benchmarks", "patch", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:  # noqa: N802
        return {"required": {"model": ("MODEL",)}}

    def patch(self, model: Any) -> tuple[Any]:
        # As the stock node does.
        return (compiled_on_blocks(model.clone(disable_dynamic=True)),)


NODE_CLASS_MAPPINGS = {"TorchCompileBlocks": TorchCompileBlocks}
