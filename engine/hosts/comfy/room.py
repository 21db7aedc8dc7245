"""Empties the pool whenever the host is short of memory, before it unloads any of the user's models.

The host has no callback for partial unloads, so this wraps `free_memory`, which every request for room goes through.
"""

import functools
from typing import Any

import comfy.model_management as management

from ...runtime import boundary
from ...runtime.engine import DEFAULT
from . import contract

_wrapper: Any = None


def watch() -> None:
    global _wrapper
    if _wrapper is not None or contract.problem(contract.ROOM):
        return
    original = management.free_memory

    @functools.wraps(original)
    def free_memory(memory_required: float, device: Any, *args: Any, **kwargs: Any) -> Any:
        boundary.harmlessly(_make_room, memory_required, device)
        return original(memory_required, device, *args, **kwargs)

    management.free_memory = _wrapper = free_memory


def _make_room(memory_required: float, device: Any) -> None:
    if device is not None and memory_required > management.get_free_memory(device):
        # Unload Models asks for more than any device has, and then every pool goes.
        DEFAULT.empty_pool(device if memory_required < 1e29 else None)
        if not management.is_device_cpu(device):
            DEFAULT.jobs.make_way()


def unwatch() -> None:
    """If another pack has wrapped the wrapper since, it has to stay. It then finds nothing to free."""
    global _wrapper
    if _wrapper is not None and management.free_memory is _wrapper:
        management.free_memory, _wrapper = _wrapper.__wrapped__, None
