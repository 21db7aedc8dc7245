"""The buffer through which tensors enter and leave captures, whose addresses are fixed."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ...ir.execute import copy_into
from ...ir.sizes import span
from ...private import foreach_copy_

_ALIGNMENT = 512


class Place(NamedTuple):
    start: int
    end: int
    view: torch.Tensor


def room_for(tensor: torch.Tensor) -> int:
    return -(-max(span(tensor.shape, tensor.stride()), 1) * tensor.element_size() // _ALIGNMENT) * _ALIGNMENT


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """In one launch for each type, if they are dense."""
    groups = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        if 0 in target.stride():
            copy_into(target, source)
        else:
            groups[target.dtype, target.numel() == span(target.shape, target.stride())].append((target, source))
    for pairs in groups.values():
        pairs[0][0].copy_(pairs[0][1]) if len(pairs) == 1 else foreach_copy_(*zip(*pairs, strict=True))


class Staging:
    """A result may be lent where it lies. Its place is taken for as long as anyone has that tensor, or a view of it."""

    def __init__(self, size: int, device: torch.device) -> None:
        # An ordinary tensor, so that threads in and out of inference mode can both write to it.
        with torch.inference_mode(False):
            self._bytes = torch.empty(size, dtype=torch.uint8, device=device)
        self.size, self._address = size, self._bytes.data_ptr()
        self._loans: list[tuple[int, int, weakref.ref[Any]]] = []

    def offset_of(self, tensor: torch.Tensor) -> int | None:
        offset = tensor.data_ptr() - self._address
        return offset if 0 <= offset < self.size else None

    def plan(self, tensors: Iterable[torch.Tensor]) -> list[int]:
        """For each, the first start at which it would fit if the buffer had no end."""
        taken, starts = self._taken(), []
        for length in map(room_for, tensors):
            start = 0
            for first, last in sorted(taken):
                start = start if start + length <= first else max(start, last)
            taken.append((start, start + length))
            starts.append(start)
        return starts

    def place(self, start: int, like: torch.Tensor) -> Place:
        end = start + room_for(like)
        with torch.inference_mode(False):
            return Place(start, end, self._bytes[start:end].view(like.dtype).as_strided(like.shape, like.stride()))

    def are_free(self, places: Iterable[Place]) -> bool:
        taken = self._taken()
        return not any(start < last and first < end for start, end, _ in places for first, last in taken)

    def spoil(self, places: Iterable[Place]) -> None:
        for start, end, _ in places:
            self._bytes[start:end].fill_(255)

    def storage(self, place: Place) -> Any:
        return self._bytes.untyped_storage()[place.start : place.end]

    def lend(self, place: Place) -> torch.Tensor:
        """With a storage of its own, whose life tells when the loan ends."""
        storage, view = self.storage(place), place.view
        self._loans.append((place.start, place.end, weakref.ref(storage)))
        return view.new_empty(0).set_(storage, 0, view.shape, view.stride())

    def _taken(self) -> list[tuple[int, int]]:
        self._loans = [loan for loan in self._loans if loan[2]() is not None]
        return [(start, end) for start, end, _ in self._loans]
