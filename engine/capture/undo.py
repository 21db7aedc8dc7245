"""Takes back what a trace wrote to state outside the block, so that no proxy is left where the host finds it."""

import types
from collections.abc import Set
from typing import Any

from .reads import MISSING


class Undo:
    def __init__(self) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._namespaces: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._cells: list[tuple[types.CellType, Any]] = []

    def container(self, holder: Any) -> None:
        container = holder if isinstance(holder, dict | list | set) else getattr(holder, "__dict__", None)
        if isinstance(container, dict | list | set):
            self._containers.append((container, container.copy()))

    def namespace(self, holder: Any) -> None:
        """A module, a class or a function. Other threads write to these too, so only named attributes are put back."""
        if id(holder) not in self._namespaces:
            self._namespaces[id(holder)] = (holder, dict(vars(holder)))

    def cell(self, cell: types.CellType) -> None:
        self._cells.append((cell, _contents(cell)))

    def restore(self, stored_names: Set[str]) -> bool:
        """Returns whether anything had changed."""
        changed = False
        for container, before in reversed(self._containers):
            if _identities(container) != _identities(before):
                changed = True
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(before)
        attributes = [
            (holder, name, before.get(name, MISSING))
            for holder, before in self._namespaces.values()
            for name in stored_names
            if vars(holder).get(name, MISSING) is not before.get(name, MISSING)
        ]
        attributes += [(cell, "cell_contents", before) for cell, before in self._cells if _contents(cell) is not before]
        for holder, name, value in attributes:
            if value is MISSING:
                delattr(holder, name)
            else:
                setattr(holder, name, value)
        return changed or bool(attributes)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _identities(container: Any) -> Any:
    if isinstance(container, dict):
        return [(id(key), id(value)) for key, value in container.items()]
    return set(map(id, container)) if isinstance(container, set) else list(map(id, container))
