"""Empties the pool whenever the host is short of memory, before it unloads any of the user's models.

The host has no callback for partial unloads, so this wraps `free_memory`, which every request for room goes through.
"""

import functools
from typing import Any

import comfy.model_management as management
from comfy.cli_args import args as arguments

from ...runtime import boundary
from ...runtime.engine import DEFAULT
from . import contract

# What dynamic VRAM keeps free by default, and adds to that for an allocation by torch's own allocator.
_HEADROOM, _MARGIN = 256 * 2**20, 128 * 2**20
# A process's context on a card, and its samples.
_WORKER_BYTES = 2**30

_wrapper: Any = None


def kept_free() -> float:
    """With less free memory than this on a card, the host evicts weights."""
    reserved = getattr(management, "extra_reserved_memory", int)()
    return float(max(reserved, _HEADROOM) + _MARGIN + getattr(arguments, "vram_headroom", 0) * 2**30)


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
    if device is None:
        return
    # Between replays torch counts their memory as cached, and the host takes that for free.
    held = 0 if management.is_device_cpu(device) else DEFAULT.pool_sizes().get(f"{device} graphs", 0)
    if memory_required + held > management.get_free_memory(device):
        # Unload Models asks for more than any device has, and then every pool goes.
        DEFAULT.empty_pool(device if memory_required < 1e29 else None)
        if not management.is_device_cpu(device):
            DEFAULT.jobs.make_way()


def make_for_workers() -> None:
    """A model that fills the card leaves a worker none, and would so never get its graphs in the background."""
    DEFAULT.jobs.resume(lambda backend: boundary.harmlessly(management.free_memory, _WORKER_BYTES, backend.device))


def unwatch() -> None:
    """If another pack has wrapped the wrapper since, it has to stay. It then finds nothing to free."""
    global _wrapper
    if _wrapper is not None and management.free_memory is _wrapper:
        management.free_memory, _wrapper = _wrapper.__wrapped__, None
