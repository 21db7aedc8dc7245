"""Torch's versions of dicts, which rise at each write."""

import gc
from collections.abc import Iterable
from typing import Any

from ..private import dict_version
from .reads import HEAP_TYPE

__all__ = ["RELIABLE", "class_dicts", "dict_version"]


def class_dicts(classes: Iterable[type]) -> list[dict[str, Any]]:
    """The dicts behind these classes and their bases, where those can be written to."""
    bases = {base for kind in classes for base in kind.__mro__ if base.__flags__ & HEAP_TYPE}
    return gc.get_referents(*map(vars, bases))


def _see_every_write() -> bool:
    """Early releases of Python 3.13 set attributes without telling torch. Writes seen often take a way of their own."""

    class Probe:
        value = 0

    def write(target: Any, value: int) -> None:
        target.value = value

    instance, versions = Probe(), []
    for value in range(100):
        write(instance, value)
        versions.append(dict_version(vars(instance)))
    for change in (lambda: setattr(instance, "other", 0), lambda: delattr(instance, "value")):
        change()
        versions.append(dict_version(vars(instance)))
    for value in (1, 2):
        write(Probe, value)
        versions.append(dict_version(class_dicts([Probe])[0]))
    return versions == sorted(set(versions))


RELIABLE = _see_every_write()
