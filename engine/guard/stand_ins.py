"""Puts a function of Kiln's under a name that traced code uses, to learn the arguments that no hook is told."""

import types
from collections.abc import Callable
from typing import Any

from .reads import MISSING

Place = dict[str, Any] | types.CellType


class StandIn:
    """Acts as `target`, except for the trace that put it there."""

    def __init__(
        self, target: Any, function: Callable[..., Any], is_tracing: Callable[[], bool], previous: Any
    ) -> None:
        self._target, self._function, self._is_tracing = target, function, is_tracing
        self.kiln_original = previous

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._function if self._is_tracing() else self._target)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    # `type` is not only called.
    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, self._target)

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(kind, self._target)

    def __getitem__(self, item: Any) -> Any:
        return self._target[item]


class StandIns:
    """Use it under the trace lock."""

    def __init__(self, is_tracing: Callable[[], bool]) -> None:
        self._is_tracing = is_tracing
        self._placed: dict[tuple[int, str], tuple[Place, StandIn]] = {}

    def put(self, place: Place, name: str, target: Any, function: Callable[..., Any]) -> None:
        if (id(place), name) not in self._placed:
            stand_in = StandIn(target, function, self._is_tracing, _get(place, name))
            self._placed[id(place), name] = place, stand_in
            _set(place, name, stand_in)

    def remove(self) -> None:
        for (_, name), (place, stand_in) in self._placed.items():
            # Another thread may have put its own value there.
            if _get(place, name) is stand_in:
                _set(place, name, stand_in.kiln_original)
        self._placed.clear()


def _get(place: Place, name: str) -> Any:
    return place.get(name, MISSING) if isinstance(place, dict) else place.cell_contents


def _set(place: Place, name: str, value: Any) -> None:
    if not isinstance(place, dict):
        place.cell_contents = value
    elif value is MISSING:
        del place[name]
    else:
        place[name] = value
