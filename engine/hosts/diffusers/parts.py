"""Finds the parts of a pipeline, and reads `ignores`."""

from collections.abc import Hashable, Iterable
from typing import Any

from torch import nn

from ...options import OptionError

# One `ignores` list may serve several pipelines, so these are known whether or not this one has them.
USUAL = (
    "text_encoder", "text_encoder_2", "text_encoder_3", "image_encoder", "unet", "transformer", "transformer_2",
    "controlnet", "vae.encoder", "vae.decoder",
)  # fmt: skip
_ONEDIFF_ONLY = ("image_processor", "fast_unet", "prior", "decoder", "vqgan.down_blocks", "vqgan.up_blocks")
_NEVER_COMPILED = ("safety_checker",)


def find(pipe: Any) -> dict[str, nn.Module]:
    """Each part by its path from the pipeline, such as `unet`, `vae.decoder` or `controlnet.nets.0`."""
    found: dict[str, nn.Module] = {}
    for name, component in list(vars(pipe).items()):
        if not isinstance(component, nn.Module) or name in _NEVER_COMPILED:
            continue
        children = component._modules
        halves = {f"{name}.{half}": module for half in ("encoder", "decoder") if (module := children.get(half))}
        if isinstance(nets := children.get("nets"), nn.ModuleList):
            found |= {f"{name}.nets.{index}": net for index, net in enumerate(nets)}
        elif halves and hasattr(type(component), "decode"):
            found |= halves
        else:
            found[name] = component
    return found


def check_pipeline(pipe: Any) -> None:
    if isinstance(pipe, nn.Module):
        raise OptionError(f"{type(pipe).__name__} is a torch module, not a pipeline. Use kiln.compile_module.")
    if isinstance(pipe, type) or not hasattr(pipe, "__dict__") or not find(pipe):
        raise OptionError(f"Kiln needs a loaded diffusers pipeline, and this {type(pipe).__name__} holds no models.")
    if not (type(pipe).__weakrefoffset__ and isinstance(pipe, Hashable)):
        raise OptionError(f"Kiln cannot keep track of a {type(pipe).__name__}. Use kiln.compile_module on its models.")


def is_ignored(name: str, ignores: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{prefix}.") for prefix in ignores)


def read_ignores(pipe: Any, ignores: Iterable[str] | None) -> tuple[str, ...]:
    if not isinstance(ignores, Iterable | None):
        raise OptionError(f'ignores is {ignores!r}. Give the names of parts, as in ignores=["vae"].')
    names = (ignores,) if isinstance(ignores, str) else tuple(() if ignores is None else ignores)
    known = list(dict.fromkeys((*find(pipe), *USUAL)))
    for name in names:
        if not isinstance(name, str) or not any(
            is_ignored(part, [name]) for part in (*known, *_ONEDIFF_ONLY, *_NEVER_COMPILED)
        ):
            raise OptionError(
                f"ignores names {name!r}, which is no part of a {type(pipe).__name__}. "
                f"Known names, whose prefixes such as 'vae' work too: {', '.join(known)}."
            )
    return names


def runs_once_per_image(name: str) -> bool:
    return name.endswith(".decoder") or "encoder" in name
