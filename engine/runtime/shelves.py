"""Traces by model and resolution. They alone hold the loaded graphs, so dropping a shelf frees what only it used."""

import threading
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any

import torch

from .. import settings
from ..capture.trace import Refusal, Trace

_MAX_SHAPES = 256
_MAX_TRACES_PER_SHAPE = 256
RECENT = 4


def shapes_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
    return tuple(tensor.shape for tensor in tensors if not tensor.is_nested)


class Shelf:
    def __init__(self, model: str, resolution: str) -> None:
        self.model = model
        self.resolution = resolution
        # What each block matched last, to be tried first. Replaced and never changed, so any thread may read it.
        self.recent: dict[str, tuple[Trace | Refusal, ...]] = {}
        # The share of a step's time that graphs took, once it has been measured.
        self.share: float | None = None
        self._by_shape: OrderedDict[Any, deque[Trace | Refusal]] = OrderedDict()

    def candidates(self, key: Any) -> list[Trace | Refusal]:
        with _lock:
            if key in self._by_shape:
                self._by_shape.move_to_end(key)
            return list(self._by_shape.get(key, ()))

    def add(self, key: Any, trace: Trace | Refusal) -> None:
        with _lock:
            self._by_shape.setdefault(key, deque(maxlen=_MAX_TRACES_PER_SHAPE)).appendleft(trace)
            if len(self._by_shape) > _MAX_SHAPES:
                self._by_shape.popitem(last=False)

    def prefer(self, path: str, trace: Trace | Refusal) -> None:
        others = (other for other in self.recent.get(path, ()) if other is not trace)
        self.recent[path] = (trace, *others)[:RECENT]

    def traces(self) -> Iterator[Trace]:
        with _lock:
            listed = [trace for traces in self._by_shape.values() for trace in traces]
        return (trace for trace in listed if isinstance(trace, Trace))


_lock = threading.RLock()
_shelves: OrderedDict[tuple[str, str], Shelf] = OrderedDict()


def get(model: str, resolution: str) -> Shelf:
    """Each kind of model keeps its most recently used resolutions, so two models never evict each other."""
    with _lock:
        key = (model, resolution)
        if key in _shelves:
            _shelves.move_to_end(key)
        else:
            _shelves[key] = Shelf(model, resolution)
            for old in [other for other in _shelves if other[0] == model][: -settings.resolutions()]:
                del _shelves[old]
        return _shelves[key]


def every() -> list[Shelf]:
    with _lock:
        return list(_shelves.values())


def clear() -> None:
    with _lock:
        _shelves.clear()
