"""The options that every compile node and Python function takes."""

from dataclasses import dataclass
from typing import ClassVar

from .errors import KilnError

CHOICES = {
    "mode": ("default", "reduce-overhead", "max-autotune"),
    "sizes": ("auto", "per-resolution", "any-size"),
    "when": ("now", "background", "never"),
    "on_failure": ("fall back", "stop"),
    "precision": ("exact", "int8"),
}


class OptionError(KilnError, ValueError):
    """An option has a value that Kiln does not know."""


@dataclass(frozen=True)
class Options:
    mode: str = "default"
    sizes: str = "auto"
    when: str = "now"
    on_failure: str = "fall back"
    precision: str = "exact"
    tries_replay: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if not isinstance(value, str) or value not in choices:
                raise OptionError(f"Kiln has no {name} {value!r}. Choose one of: {', '.join(choices)}.")

    @property
    def autotune(self) -> bool:
        return self.mode == "max-autotune"


class WithoutReplay(Options):
    """For torch's `max-autotune-no-cudagraphs`."""

    tries_replay = False
