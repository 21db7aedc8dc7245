"""Remembers what a block call has overwritten, so that the call can start again from the same state."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..ir.execute import copy_into, copy_like

# A tensor's memory, and a content for it.
Content = tuple[Tensor, Tensor]


def saved(tensor: Tensor) -> Content:
    """It stays with the memory, also if the tensor is given another."""
    return (memory := tensor.data), copy_like(memory, memory)


def is_unchanged(memory: Tensor, content: Tensor) -> bool:
    """Bit for bit. It waits for the device."""
    flat = (each.reshape(-1) for each in (memory, content))
    dense = (each if each.stride() == (1,) else each.clone(memory_format=torch.contiguous_format) for each in flat)
    return torch.equal(*(each.view(torch.uint8) for each in dense))


class Journal:
    def __init__(self) -> None:
        self._before: list[Content] = []
        # What the last foreign call may have written into, where its records belong, and the list for its changes.
        self._unread: tuple[list[Content], int, list[Content]] | None = None

    def note(self, tensor: Tensor) -> None:
        """Before Kiln writes into it."""
        self.settle()
        self._before.append(saved(tensor))

    def write(self, tensor: Tensor, content: Tensor) -> None:
        self.note(tensor)
        copy_into(tensor, content)

    @contextmanager
    def watching(self, tensors: Iterable[Tensor], changes: list[Content]) -> Iterator[None]:
        """Around foreign code. `changes` gets what that wrote only when it is needed, so a GPU seldom has to wait."""
        if not (tensors := list(tensors)):
            yield
            return
        self.settle()
        unread = list(map(saved, tensors)), len(self._before), changes
        yield
        self.settle()
        self._unread = unread

    def settle(self) -> None:
        if self._unread:
            watched, place, changes = self._unread
            written = [each for each in watched if not is_unchanged(*each)]
            changes += [saved(memory) for memory, _ in written]
            self._before[place:place], self._unread = written, None

    def undo(self) -> None:
        self.settle()
        while self._before:
            copy_into(*self._before.pop())

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Afterwards all is as it was before, unless something was raised."""
        self.settle()
        before, after = list(self._before), [saved(memory) for memory, _ in self._before]
        self.undo()
        yield
        self.undo()
        for each in after:
            copy_into(*each)
        self._before = before
