"""Traces by model and resolution. They alone hold the loaded graphs, so dropping a cache frees what only it used."""

from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any

import torch

from .. import forks, settings
from ..capture.signature import Refusal, Trace

_MAX_SHAPES = 256
_MAX_TRACES_PER_SHAPE = 256
RECENT = 4


def shapes_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
    return tuple(tensor.shape for tensor in tensors if not tensor.is_nested)


class TraceCache:
    """For one kind of model at one resolution."""

    def __init__(self, model: str, resolution: str) -> None:
        self.model = model
        self.resolution = resolution
        # What each block matched last, to be tried first. Replaced and never changed, so any thread may read it.
        self.recent: dict[str, tuple[Trace | Refusal, ...]] = {}
        # The share of a step's time that graphs took, once it has been measured.
        self.share: float | None = None
        # For whole steps: whether the last one called all its blocks from the model's `forward`, and the links.
        self.goes_through_root = False
        self.links: tuple[Any, ...] = ()
        self.links_made = 0
        self._lock = forks.new_lock()
        self._by_shape: OrderedDict[Any, deque[Trace | Refusal]] = OrderedDict()

    def candidates(self, key: Any) -> list[Trace | Refusal]:
        with self._lock:
            if key in self._by_shape:
                self._by_shape.move_to_end(key)
            return list(self._by_shape.get(key, ()))

    def add(self, key: Any, trace: Trace | Refusal) -> None:
        with self._lock:
            self._by_shape.setdefault(key, deque(maxlen=_MAX_TRACES_PER_SHAPE)).appendleft(trace)
            if len(self._by_shape) > _MAX_SHAPES:
                self._by_shape.popitem(last=False)

    def prefer(self, path: str, trace: Trace | Refusal) -> None:
        others = (other for other in self.recent.get(path, ()) if other is not trace)
        self.recent[path] = (trace, *others)[:RECENT]

    def traces(self) -> Iterator[Trace]:
        with self._lock:
            listed = [trace for traces in self._by_shape.values() for trace in traces]
        return (trace for trace in listed if isinstance(trace, Trace))


class TraceCaches:
    def __init__(self) -> None:
        self._lock = forks.new_lock()
        self._caches: OrderedDict[tuple[str, str], TraceCache] = OrderedDict()

    def get(self, model: str, resolution: str) -> TraceCache:
        """Each kind of model keeps its most recently used resolutions, so two models never evict each other."""
        with self._lock:
            key = (model, resolution)
            if key in self._caches:
                self._caches.move_to_end(key)
            else:
                self._caches[key] = TraceCache(model, resolution)
                for old in [other for other in self._caches if other[0] == model][: -settings.resolutions()]:
                    del self._caches[old]
            return self._caches[key]

    def every(self) -> list[TraceCache]:
        with self._lock:
            return list(self._caches.values())

    def clear(self) -> None:
        with self._lock:
            self._caches.clear()
