"""The hooks with which diffusers and accelerate bring a layer's weights to its device and type for one call.

A graph needs all of its block's weights at once. So each layer's hooks are run before the graph, and undone after it.
"""

import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...trace.host import Onload

_GROUP = "diffusers.hooks.group_offloading.GroupOffloadingHook"
_TRACKER = "diffusers.hooks.group_offloading.LayerExecutionTrackerHook"
_CASTING = "diffusers.hooks.layerwise_casting.LayerwiseCastingHook"
_LORA_CASTING = "diffusers.hooks.layerwise_casting.PeftInputAutocastDisableHook"
_ALIGN = "accelerate.hooks.AlignDevicesHook"


def _name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def _hooks(layer: nn.Module) -> list[Any] | None:
    """Those that its `forward` consists of, outermost first. None if there is more to it."""
    forward, hooks = vars(layer).get("forward"), []
    while not isinstance(forward, types.MethodType):
        function = getattr(forward, "func", None)
        if not isinstance(function, types.FunctionType) or function.__code__.co_name != "new_forward":
            return None
        home = function.__globals__["__name__"]
        if home == "accelerate.hooks":
            hooks.append(layer._hf_hook)
            forward = layer._old_forward
        elif home == "diffusers.hooks.hooks" and function.__closure__:
            reference = function.__closure__[0].cell_contents
            hooks.append(getattr(reference.pre_forward, "__self__", None))
            forward = reference.original_forward or reference.forward
        else:
            return None
    return hooks if forward == types.MethodType(type(layer).forward, layer) else None


def _is_local(hook: Any, layer: nn.Module) -> bool:
    """Whether it acts on nothing but the layer's own tensors, arguments and settings."""
    kind, children = _name(hook), list(layer.modules())[1:]
    if kind == _GROUP:
        group = hook.group
        is_leader = group.offload_leader is layer and group.onload_leader is layer
        return is_leader and not hook.config.exclude_kwargs and group.modules in ([], [] if children else [layer])
    if kind == _ALIGN:
        return not (hook.io_same_device or hook.skip_keys or (hook.offload and hook.place_submodules and children))
    if kind == _LORA_CASTING:
        return not any(hasattr(child, "adapter_layer_names") for child in children)
    return kind == _TRACKER or (kind == _CASTING and not children)


def onload(layer: nn.Module) -> Onload | None:
    hooks = _hooks(layer)
    if not hooks or not all(_is_local(hook, layer) for hook in hooks):
        return None
    kinds = dict(zip(map(_name, hooks), hooks, strict=True))
    device = (
        kinds[_GROUP].group.onload_device if _GROUP in kinds else getattr(kinds.get(_ALIGN), "execution_device", None)
    )
    names = tuple(name for name, tensor in (layer._parameters | layer._buffers).items() if tensor is not None)
    settings = (("cast_input_dtype_enabled", False),) if _LORA_CASTING in kinds else ()
    return Onload(names, None if device is None else torch.device(device), settings)


@contextmanager
def onloaded(layer: nn.Module, names: tuple[str, ...]) -> Iterator[tuple[torch.Tensor, ...]]:
    entered = []
    try:
        for hook in _hooks(layer) or ():
            hook.pre_forward(layer)
            entered.append(hook)
        tensors = (getattr(layer, name) for name in names)
        # The hooks put other data into the same parameter.
        yield tuple(tensor.data if type(tensor) is nn.Parameter else tensor for tensor in tensors)
    finally:
        for hook in reversed(entered):
            hook.post_forward(layer, None)
