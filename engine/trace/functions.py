"""Functions that close over objects, as patches do. A trace runs a copy, which closes over their proxies."""

import types
from collections.abc import Callable, Container
from typing import Any

from ..guard.reads import MISSING, READERS


class Functions:
    """A function is named by its read."""

    def __init__(self, proxies: Any) -> None:
        """`proxies` is the factory that this is a part of."""
        self._proxies, self._reads, self._recorder = proxies, proxies.reads, proxies.recorder
        # The ids of the code that is cut out, and what takes such a function's proxy, code and arguments.
        self.callees: Container[int] = ()
        self.call_out: Callable[..., Any] | None = None
        self._copies: dict[int, types.FunctionType] = {}
        self._cells: list[tuple[int, types.CellType, Any]] = []

    def changed_cells(self) -> list[int]:
        return [index for index, cell, before in self._cells if READERS["content"](cell, "") is not before]

    def attribute(self, index: int, name: str) -> Any:
        read = self._reads.read(index, "attr", name)
        if name == "__code__":
            self._reads.expect_identical(read)
            return self._reads.equal[read]
        if (value := self._proxies.proxy(read)) is MISSING:
            raise AttributeError(f"'function' object has no attribute {name!r}")
        return value

    def call(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        code, candidates = self.attribute(index, "__code__"), self._recorder.watcher.candidates
        if id(code) in self.callees and self.call_out:
            return self.call_out(self._proxies.proxy(index), code, args, kwargs)
        if index not in self._copies:
            candidates.give(code, is_patch=True)
            candidates.copied.add(id(code))
            with self._recorder.blaming(code):
                self._copies[index] = self._copy(index, code)
        return self._copies[index](*args, **kwargs)

    def _copy(self, index: int, code: types.CodeType) -> types.FunctionType:
        reads, cells = self._reads, []
        reads.expect_identical(reads.read(index, "attr", "__globals__"))
        for position, name in enumerate(code.co_freevars):
            read = reads.read(reads.read(reads.read(index, "attr", "__closure__"), "item", position), "content", name)
            value = self._proxies.proxy(read)
            cells.append(types.CellType() if value is MISSING else types.CellType(value))
            self._cells.append((read, cells[-1], value))
        defaults, keywords = self.attribute(index, "__defaults__"), self.attribute(index, "__kwdefaults__")
        function = types.FunctionType(code, reads.values[index].__globals__, None, defaults, tuple(cells))
        function.__kwdefaults__ = keywords and {**keywords}
        return function
