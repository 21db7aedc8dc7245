"""Runs a marked ControlNet through graphs, from its `pre_run` to its `cleanup`.

For that time `get_control` is wrapped on the instance, because that is where some packs put their own.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ...runtime import boundary
from . import marks
from .model import Runners, resolution_of


def _set(target: Any, name: str, value: Any) -> None:
    """None uncovers the class's own."""
    if value is None:
        vars(target).pop(name, None)
    else:
        vars(target)[name] = value


@contextmanager
def _replaced(target: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(target).get(name)
    _set(target, name, value)
    try:
        yield
    finally:
        _set(target, name, before)


class _GetControl:
    def __init__(self, control: Any, mark: marks.Mark) -> None:
        self.mark, self.covered = mark, vars(control).get("get_control")
        self.runs = Runners(mark.setup, mark.display)
        self._control, self._get_control = control, control.get_control

    def __call__(self, x_noisy: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        control, model = self._control, marks.root_of(self._control)
        if model is None:
            return self._get_control(x_noisy, *args, **kwargs)
        own, latent_format = vars(model).get("forward"), getattr(control, "latent_format", None)
        scale = getattr(latent_format, "spacial_downscale_ratio", 8)

        def forward(*args: Any, **kwargs: Any) -> Any:
            place = resolution_of(x_noisy.shape, scale), x_noisy.device
            with _replaced(model, "forward", own):
                return self.runs.step(model, lambda _: place, lambda: model.forward(*args, **kwargs))

        with ExitStack() as stack:
            stack.enter_context(_replaced(model, "forward", forward))
            # The earlier ControlNets of a chain run inside this call, and may be the same model without the node.
            if (previous := control.previous_controlnet) is not None:
                outside = _replaced(model, "forward", own)(previous.get_control)
                stack.enter_context(_replaced(previous, "get_control", outside))
            return self._get_control(x_noisy, *args, **kwargs)

    def __deepcopy__(self, memo: Any) -> "_GetControl":
        # The copy's `pre_run` takes it off.
        return self


def _take_off(control: Any) -> _GetControl | None:
    wrapper = vars(control).get("get_control")
    if not isinstance(wrapper, _GetControl):
        return None
    _set(control, "get_control", wrapper.covered)
    return wrapper


def pre_run(method: Callable[..., Any], control: Any, /, *args: Any, **kwargs: Any) -> Any:
    # The host skips `cleanup` when sampling fails.
    _take_off(control)
    result = method(control, *args, **kwargs)
    if (mark := marks.of(control)) and not isinstance(control.get_control, _GetControl):
        _set(control, "get_control", _GetControl(control, mark))
    return result


def cleanup(method: Callable[..., Any], control: Any, /, *args: Any, **kwargs: Any) -> Any:
    if wrapper := _take_off(control):
        boundary.harmlessly(wrapper.runs.finish, True, "ControlNet")
        if not wrapper.runs:
            wrapper.mark.display.show("No graphs ran, because the sampler did not call this ControlNet's model.")
    return method(control, *args, **kwargs)


def copy_to(method: Callable[..., Any], control: Any, /, c: Any, *args: Any, **kwargs: Any) -> Any:
    marks.hand_on(control, c)
    return method(control, c, *args, **kwargs)
