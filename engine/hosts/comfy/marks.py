"""The mark that a compile node leaves on a VAE, a text encoder or a ControlNet.

It is plain data. A method on the instance would stay bound to the old object in every copy that a pack makes.
"""

from dataclasses import dataclass, field
from typing import Any

import torch

from ...runtime.engine import Setup
from .display import Display

_KEY = "kiln"
_PATCHERS = ("patcher", "control_model_wrapped")


@dataclass(eq=False)
class Mark:
    setup: Setup
    display: Display
    # The threads and models that are inside a run.
    active: set[tuple[int, torch.nn.Module]] = field(default_factory=set)

    def __deepcopy__(self, memo: Any) -> "Mark":
        return self


def put(part: Any, mark: Mark) -> None:
    """On the object, for plain copies, and on a clone of its patcher, which a pack takes along to load the weights."""
    vars(part)[_KEY] = mark
    for name in _PATCHERS:
        if hasattr(patcher := vars(part).get(name), "set_attachments"):
            vars(part)[name] = clone = patcher.clone()  # type: ignore[union-attr]
            clone.set_attachments(_KEY, mark)


def of(part: Any) -> Mark | None:
    attributes = vars(part)
    tables = (attributes, *(getattr(attributes.get(name), "attachments", {}) for name in _PATCHERS))
    return next((mark for table in tables if isinstance(mark := table.get(_KEY), Mark)), None)


def hand_on(part: Any, copy: Any) -> None:
    if mark := of(part):
        vars(copy)[_KEY] = mark


def root_of(part: Any) -> torch.nn.Module | None:
    """The torch module behind a MODEL, VAE, CLIP or CONTROL_NET. A ControlLora has one only while it runs."""
    model = getattr(part, "model", None)
    candidates = [getattr(model, "diffusion_model", None)]
    candidates += [getattr(part, name, None) for name in ("first_stage_model", "cond_stage_model", "control_model")]
    return next((candidate for candidate in candidates if isinstance(candidate, torch.nn.Module)), None)
