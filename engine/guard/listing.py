"""A guard in words, for KILN_DUMP."""

import reprlib
import types
from contextlib import suppress
from typing import Any

import torch

from .reads import MISSING, READERS, Reads, layout


class Listing:
    def __init__(self, reads: Reads) -> None:
        self._steps, self._types, self._equal, self._tensors = reads.steps, reads.types, reads.equal, reads.tensors
        self._same = reads.same

    def __str__(self) -> str:
        lines = [f"{self._name(index)}: {self._expected(index)}" for index in range(len(self._steps))]
        return "\n".join([*lines, *(f"{self._name(one)} is {self._name(other)}" for one, other in self._same)])

    def difference(self, *roots: Any) -> str | None:
        """The first read that gives something else for this call."""
        values: list[Any] = []
        for index, (parent, kind, key) in enumerate(self._steps):
            value = roots[index] if kind == "root" else key if parent is None else MISSING
            with suppress(Exception):
                value = value if parent is None else READERS[kind](values[parent], key)
                values.append(value)
                is_alike = type(value) is self._types[index] and bool(
                    index not in self._equal or value == self._equal[index]
                )
                if is_alike and (index not in self._tensors or layout(value) == self._tensors[index]):
                    continue
            found = _short(value)
            with suppress(Exception):
                found = _tensor(layout(value))
            return f"{self._name(index)} was {self._expected(index)}, and is {found}"
        return None

    def _name(self, index: int) -> str:
        parent, kind, key = self._steps[index]
        if kind == "root":
            return ("block", "args", "kwargs")[index]
        if parent is None:
            name = key.get("__name__", "dict") if type(key) is dict else getattr(key, "__name__", type(key).__name__)
            return f"<{name}>"
        holder = self._name(parent)
        return (
            f"{holder}.{key}"
            if kind == "attr"
            else f"{holder}[{key!r}]"
            if kind in ("key", "item")
            else f"{kind}({holder})"
        )

    def _expected(self, index: int) -> str:
        if index in self._tensors:
            return _tensor(self._tensors[index])
        if index in self._equal:
            return _short(self._equal[index])
        return {type(None): "None", type(MISSING): "absent"}.get(self._types[index], f"a {self._types[index].__name__}")


def _tensor(described: tuple[Any, ...]) -> str:
    _, shape, dtype, device, strides, _ = described
    return f"{dtype}{list(shape)} with strides {list(strides)} on {device}"


def _short(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        # Its values would show weights, and make a GPU wait.
        return f"a {value.layout} tensor"
    if isinstance(value, types.FunctionType):
        return f"{value.__module__}.{value.__qualname__}"
    return "absent" if value is MISSING else reprlib.repr(value)
