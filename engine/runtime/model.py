"""What Kiln knows about a model across runs, and what one compile node or call asks for."""

import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import settings
from ..compiler.jobs import Job
from ..options import Options


@dataclass(frozen=True)
class Setup:
    options: Options = field(default_factory=Options)
    # Graphs from a saved file, by name. Their signature has been checked.
    saved: Mapping[str, bytes] = field(default_factory=dict)

    def __post_init__(self) -> None:
        settings.check()


@dataclass
class ModelState:
    # One call at a time, since the blocks' `forward` is swapped for its length.
    lock: "threading.RLock" = field(default_factory=threading.RLock)
    # The graphs that have served this model, for saving, and the devices that they run on.
    used: dict[str, torch.device] = field(default_factory=dict)
    # What graph files have brought for it.
    saved: dict[str, bytes] = field(default_factory=dict)
    # For `when: background`: the jobs that each kind of run is waiting for.
    awaited: dict[Any, list[Job]] = field(default_factory=dict)


_states: weakref.WeakKeyDictionary[torch.nn.Module, ModelState] = weakref.WeakKeyDictionary()


def state_of(root: torch.nn.Module) -> ModelState:
    return _states.get(root) or _states.setdefault(root, ModelState())


def forget_background_jobs() -> None:
    """They hold their graphs, and stand as proof that a kind of run need not wait."""
    for state in list(_states.values()):
        state.awaited.clear()
