"""Runs every diffusion model through graphs while the switch is on, and changes neither a patcher nor the prompt.

Whatever the loader and the sampler, the host's code needs a patcher's `pre_run` before it can call the model.
"""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import comfy.sampler_helpers
import torch

from ...errors import KilnError
from ...report.stats import log
from ...runtime import boundary
from ...runtime.engine import Setup
from . import block_room, methods, model_calls, workflow
from .board import SWITCH
from .boards import executing_node
from .display import Display
from .model import ModelWrapper, can_patch, wrapper_of
from .switch import Switch

_PATCHER = "comfy.model_patcher:ModelPatcher"


class _Auto:
    def __init__(self, switch: Switch, prompt: Callable[[], workflow.Prompt]) -> None:
        self._switch, self._prompt = switch, prompt

    def _applies(self, patcher: Any) -> bool:
        """A node wins, and training is left alone."""
        is_on = self._switch.choice.on and not self._switch.is_suspended and not torch.is_grad_enabled()
        return is_on and can_patch(patcher) and hasattr(type(patcher.model), "apply_model") and not wrapper_of(patcher)

    def _names(self, patcher: Any) -> Iterator[str]:
        """The model's own and its file's. Where the loader has noted no file, any before the sampler may be it."""
        yield type(patcher.model.diffusion_model).__name__
        _, arguments, *_ = getattr(patcher, "cached_patcher_init", None) or (None, ())
        if arguments and isinstance(arguments[0], str):
            yield os.path.basename(arguments[0])
            return
        sampler = str(executing_node()).partition(".")[0]
        for node in workflow.nodes_that_run(self._prompt(), [sampler], through_results=False).values():
            yield from (value for value in node.get("inputs", {}).values() if isinstance(value, str) and "." in value)

    def _skipped(self, patcher: Any) -> str | None:
        choice = self._switch.choice
        return choice.skipped(self._names(patcher)) if choice.skip else None

    def prepare_sampling(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        needs_room: list[bool] = []
        boundary.harmlessly(lambda: needs_room.append(self._applies(args[0]) and not self._skipped(args[0])))
        return block_room.prepare_sampling(function, *args, **kwargs) if any(needs_room) else function(*args, **kwargs)

    def pre_run(self, method: Callable[..., Any], patcher: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = method(patcher, *args, **kwargs)
        boundary.harmlessly(self._begin, patcher)
        return result

    def _begin(self, patcher: Any) -> None:
        if not self._applies(patcher) or model_calls.has_begun(patcher.model):
            return
        # Also if it is exempt: a result from the host's cache would still be said to be so when it no longer is.
        self._switch.has_served = True
        display, model = Display(SWITCH, source=executing_node()), id(patcher.model.diffusion_model)
        if name := self._skipped(patcher):
            model_calls.begin(patcher, None)
            display.show(f"{name} is left to ComfyUI, as Kiln's settings ask.", model=model, label="a model is exempt")
            return
        try:
            setup = Setup(self._switch.choice.options)
        except KilnError as error:
            log.warning("Kiln: %s", error)
            display.show(str(error), model=model, label="a variable is wrong")
            return
        ModelWrapper(setup, display).pre_run(patcher)


def _cleanup(method: Callable[..., Any], patcher: Any, /, *args: Any, **kwargs: Any) -> Any:
    boundary.harmlessly(model_calls.cleanup, patcher)
    return method(patcher, *args, **kwargs)


def watch(switch: Switch, prompt: Callable[[], workflow.Prompt]) -> None:
    auto, original = _Auto(switch, prompt), comfy.sampler_helpers.prepare_sampling
    methods.watch({_PATCHER: {"pre_run": auto.pre_run, "cleanup": _cleanup}})
    if not hasattr(original, "kiln"):
        wrapped = functools.wraps(original)(functools.partial(auto.prepare_sampling, original))
        comfy.sampler_helpers.prepare_sampling = vars(wrapped)["kiln"] = wrapped


def unwatch() -> None:
    """If another pack has wrapped a wrapper since, it has to stay. It then finds the switch off."""
    methods.unwatch({_PATCHER: dict.fromkeys(("pre_run", "cleanup"), _cleanup)})
    wrapped = comfy.sampler_helpers.prepare_sampling
    if vars(wrapped).get("kiln") is wrapped:
        comfy.sampler_helpers.prepare_sampling = wrapped.__wrapped__
