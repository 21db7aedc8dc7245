"""What several nodes share."""

from collections.abc import Callable
from typing import Any

from comfy_api.latest import io

from ..engine.errors import KilnError
from ..engine.options import CHOICES

CATEGORY = "kiln"

TOOLTIPS = {
    "mode": "default suits most. reduce-overhead replays CUDA graphs, which helps small models and sizes. "
    "max-autotune tries more kernels and takes much longer to compile.",
    "sizes": "auto: the first resolution gets its own graphs, and those for all others are built afterwards. "
    "per-resolution: each gets its own. any-size: one set from the start.",
    "when": "now: wait for the compiler. background: do not wait. New graphs take over in a later run. "
    "never: use only graphs that are saved or cached.",
    "on_failure": "fall back: the host runs a block that fails to compile. stop: that is an error.",
    "precision": "exact: the same image, up to rounding. int8: large layers multiply in eight bits where that is "
    "faster on your device and the error is small. The image changes a little.",
}


def option_inputs(has_precision: bool = True) -> list[Any]:
    return [
        io.Combo.Input(name, options=list(choices), default=choices[0], optional=True, tooltip=TOOLTIPS[name])
        for name, choices in CHOICES.items()
        if has_precision or name != "precision"
    ]


def validated(check: Callable[[Any], object], value: Any) -> bool | str:
    """For `validate_inputs`, which is given None for a value that comes over a link. `checked` refuses other types."""
    try:
        if isinstance(value, str):
            check(value)
    except KilnError as error:
        return str(error)
    return True


def shown(node: Any, text: str, *outputs: Any) -> io.NodeOutput:
    """Puts text on the node and into the prompt's history."""
    from ..engine.hosts.comfy.display import Display

    Display.of(node.hidden.unique_id).show(text)
    return io.NodeOutput(*outputs, ui={"text": [text]})
