"""What Compile VAE, Compile CLIP and Compile ControlNet return.

Each is a marked copy of the same class, around the very same torch module. The object that was given stays as it was
for the workflow's other branches.
"""

from typing import Any

import comfy.controlnet

from ...errors import KilnError
from ...runtime.engine import Setup
from . import marks, methods
from .display import Display


def _copy(part: Any, method: str) -> Any:
    """A subclass that inherits the host's method would come back as the host's class, without its own behaviour."""
    copy = getattr(part, method)() if method in vars(type(part)) else None
    if type(copy) is not type(part) or copy is part:
        copy = object.__new__(type(part))
        for name, value in vars(part).items():
            vars(copy)[name] = value.copy() if type(value) in (dict, list) else value
    return copy


def _marked(part: Any, copy_method: str, wrappers: methods.Wrappers, setup: Setup, display: Display) -> Any:
    if not methods.wrap(type(part), wrappers):
        return display.left_alone(part, f"has none of the methods that Kiln speeds up ({', '.join(wrappers)})")
    methods.watch()
    copy = _copy(part, copy_method)
    marks.put(copy, marks.Mark(setup, display))
    # This stays if a pack takes the bare torch module, which carries no mark.
    display.show("No graphs have run yet.")
    return copy


def compile_vae(vae: Any, setup: Setup, display: Display) -> Any:
    if getattr(vae, "first_stage_model", ...) is None:
        raise KilnError("Compile VAE cannot use its input `vae`: this checkpoint has no VAE. Load one with Load VAE.")
    if marks.root_of(vae) is None:
        return display.left_alone(vae, "keeps no torch module where ComfyUI's VAE does")
    return _marked(vae, "clone", methods.VAE, setup, display)


def compile_clip(clip: Any, setup: Setup, display: Display) -> Any:
    if marks.root_of(clip) is None:
        return display.left_alone(clip, "keeps no torch module where ComfyUI's text encoder does")
    return _marked(clip, "clone", methods.CLIP, setup, display)


def compile_control_net(control_net: Any, setup: Setup, display: Display) -> Any:
    if marks.root_of(control_net) is None and not isinstance(control_net, comfy.controlnet.ControlLora):
        return display.left_alone(control_net, "has no model that runs at every step as a ControlNet's does")
    compiled = _marked(control_net, "copy", methods.CONTROL_NET, setup, display)
    compiled.previous_controlnet = getattr(control_net, "previous_controlnet", None)
    return compiled
