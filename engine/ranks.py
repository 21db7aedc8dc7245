"""What Kiln knows of the other processes of torch.distributed. It starts none, and sends them nothing."""

import math
from contextlib import suppress
from typing import Any

import torch

_HOMES = ("torch.distributed.", "torch._C._distributed")
_GROUPS = ("ProcessGroup", "DeviceMesh")


def _is_on() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def has_others() -> bool:
    return _is_on() and torch.distributed.get_world_size() > 1


def fields() -> dict[str, int]:
    """For the status."""
    rank, size = (torch.distributed.get_rank(), torch.distributed.get_world_size()) if _is_on() else (0, 1)
    return {"rank": rank, "world_size": size}


def timeout() -> float:
    """The seconds after which another rank may give up waiting for this one."""
    if not has_others():
        return math.inf
    from .private import world

    backends = (group._get_backend(device) for group in world.pg_map for device in group._device_types)
    limits = (each.options._timeout for each in backends if hasattr(getattr(each, "options", None), "_timeout"))
    return float(min((each.total_seconds() for each in limits), default=math.inf))


def patience() -> float:
    """The seconds that this rank may spend on Kiln's work between two collectives."""
    return timeout() / 2


def collectives() -> int | None:
    """How many this rank has issued, in the groups that count them. None without other ranks."""
    if not has_others():
        return None
    from .private import world

    count = 0
    for group in list(world.pg_map):
        with suppress(RuntimeError, AttributeError):
            count += group._get_sequence_number_for_group()
    return count


def is_group(value: Any) -> bool:
    """Whether it says who takes part in a collective. Such a value never changes."""
    return _is_a(value, _GROUPS)


def is_layout(value: Any) -> bool:
    """That, or how a tensor is split among them."""
    return _is_a(value, (*_GROUPS, "Placement"))


def _is_a(value: Any, names: tuple[str, ...]) -> bool:
    """By name, since their modules are slow to import, and builds of torch may lack them."""
    kind = type(value)
    return str(kind.__module__).startswith(_HOMES) and any(each.__name__ in names for each in kind.__mro__)
