"""Each trace with what serves it, by model and resolution. Entries alone hold the loaded graphs."""

import enum
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .. import forks, settings
from ..backends.executable import Executable
from ..backends.graph import Graph
from ..ir.distance import Tolerance
from ..report.reasons import Reason
from ..report.stats import log
from ..trace.host import Buffers
from ..trace.signature import Refusal, Trace

_MAX_SHAPES = 256
_MAX_ENTRIES_PER_SHAPE = 256
# Traces are small and slow to make, so they are kept for this many times the resolutions that keep their graphs.
_TRACED_PER_LOADED = 8
_MAX_FORGOTTEN = 1024
RECENT = 4


class State(enum.Enum):
    BUILDING = "building"
    UNVERIFIED = "unverified"
    READY = "ready"
    LEFT_TO_HOST = "left to the host"


class Entry:
    """`policy` has the options that decide which graph serves a trace, and how it is launched."""

    # Unless its signature is a refusal.
    trace: Trace
    # From when it is built. `plain` is the executable without its check of indices and its replay.
    executable: Executable
    plain: Executable

    def __init__(self, signature: Trace | Refusal, block: str, policy: Hashable, reason: Reason | None = None) -> None:
        self.signature, self.block, self.policy = signature, block, policy
        if isinstance(signature, Trace):
            self.trace = signature
        # Why the host runs its calls.
        self.reason = signature.reason if isinstance(signature, Refusal) else reason
        # Whether later calls need a new entry.
        self.is_superseded = False
        self.graph: Any = None
        self.sizes: list[int] = []
        # It outlasts the loaded graph.
        self.key: tuple[Any, ...] = ()
        # Around gathering the weights and running the executable.
        self.scope: Callable[[], AbstractContextManager[Any]] = nullcontext
        # Only where the weights have to stay at their addresses.
        self.buffers: Buffers | None = None
        # The weight modes in which it has been verified.
        self.verified: set[str] = set()
        # For each result, how far rounding alone moved the host's at the last comparison that measured it.
        self.tolerances: list[Tolerance] = []
        self.calls = 0
        # The entry for another graph of its trace, or why there is none. A variant refers back to the exact one.
        self.variant: Entry | str | None = None
        self.exact: weakref.ref[Entry] | None = None
        # For a variant in fewer bits: what it is verified against in place of the host.
        self.reference: Entry | None = None
        # Once memory has been short: the block's children that run in chunks, in the trace of another entry.
        self.token_wise: list[str] | None = None

    @property
    def state(self) -> State:
        if self.reason:
            return State.LEFT_TO_HOST
        if self.graph is None or self.graph.failure:
            return State.BUILDING
        return State.READY if self.verified else State.UNVERIFIED

    def attach(self, graph: Graph, sizes: list[int], plain: Executable, executable: Executable) -> None:
        self.plain, self.executable, self.sizes, self.key = plain, executable, sizes, (graph.name, *sizes)
        # Last, since another thread may be asking for its state.
        self.verified, self.tolerances, self.graph = set(), [], graph

    def holds_memory(self) -> bool:
        """Beyond its trace, and a graph that other sizes share."""
        if self.graph is None:
            return False
        is_plain = self.executable is self.plain and not self.trace.call_outs
        has_variant = isinstance(self.variant, Entry) and self.variant.holds_memory()
        return has_variant or not (is_plain and self.graph.is_generic)

    def unloaded(self) -> "Entry":
        if not self.holds_memory():
            return self
        copy = Entry(self.signature, self.block, self.policy, self.reason)
        copy.is_superseded = self.is_superseded
        return copy


class Link(Entry):
    """For a whole call of a model."""

    def __init__(self, signature: Trace | Refusal, model: str, policy: Hashable) -> None:
        super().__init__(signature, model, policy)
        self.buffers = weakref.WeakKeyDictionary()
        # What served each block call when it was made. None for one that has been set aside.
        self.blocks: list[Entry | None] = []
        self.graphs: list[Graph] = []

    def is_current(self) -> bool:
        """Whether its blocks still have the graphs that it runs."""
        pairs = zip(filter(None, self.blocks), self.graphs, strict=True)
        return all(entry.graph is graph and not graph.failure for entry, graph in pairs)


class EntryCache:
    """For one kind of model at one resolution."""

    def __init__(self, model: str, resolution: str) -> None:
        self.model, self.resolution = model, resolution
        # What each block matched last, to be tried first. Replaced and never changed, so any thread may read it.
        self.recent: dict[str, tuple[Entry, ...]] = {}
        # For whole steps: whether the last one called all its blocks from the model's `forward`, and the links.
        self.goes_through_root = False
        self.links: tuple[Link, ...] = ()
        self.links_made = 0
        # Whether graphs have served a whole step, with none still to come.
        self.has_served = False
        # Whether it has been used since `unloaded` gave it.
        self.is_loaded = True
        self._lock = forks.new_lock()
        self._by_shape: OrderedDict[Any, deque[Entry]] = OrderedDict()

    def candidates(self, key: Any) -> list[Entry]:
        with self._lock:
            if key in self._by_shape:
                self._by_shape.move_to_end(key)
            return list(self._by_shape.get(key, ()))

    def add(self, key: Any, entry: Entry) -> None:
        with self._lock:
            self._by_shape.setdefault(key, deque(maxlen=_MAX_ENTRIES_PER_SHAPE)).appendleft(entry)
            if len(self._by_shape) > _MAX_SHAPES:
                self._by_shape.popitem(last=False)

    def prefer(self, path: str, entry: Entry) -> None:
        others = (other for other in self.recent.get(path, ()) if other is not entry)
        self.recent[path] = (entry, *others)[:RECENT]

    def with_graphs(self) -> list[Entry]:
        with self._lock:
            listed = [entry for entries in self._by_shape.values() for entry in entries]
        return [each for entry in listed for each in (entry, entry.variant) if isinstance(each, Entry) and each.graph]

    def unloaded(self) -> "EntryCache":
        """With the same traces. It is a copy where anything has to go, since another thread may be in a call."""
        if not (self.links or any(entry.holds_memory() for entry in self.with_graphs())):
            return self
        copy = EntryCache(self.model, self.resolution)
        copy.has_served = self.has_served
        with self._lock:
            for key, entries in self._by_shape.items():
                copy._by_shape[key] = deque((entry.unloaded() for entry in entries), _MAX_ENTRIES_PER_SHAPE)
        return copy


class EntryCaches:
    """Each kind of model keeps its most recently used resolutions, so two models never evict each other."""

    def __init__(self) -> None:
        self._lock = forks.new_lock()
        self._caches: OrderedDict[tuple[str, str], EntryCache] = OrderedDict()
        self._forgotten: deque[tuple[str, str]] = deque(maxlen=_MAX_FORGOTTEN)
        self._has_warned = False
        # How often a resolution has lost its graphs or its traces.
        self.evictions = 0

    def get(self, model: str, resolution: str) -> EntryCache:
        with self._lock:
            key = (model, resolution)
            if next(reversed(self._caches), None) != key:
                if key not in self._caches:
                    self._note_new(key)
                    self._caches[key] = EntryCache(model, resolution)
                self._caches.move_to_end(key)
                self._evict([other for other in self._caches if other[0] == model])
            return self._caches[key]

    def has_served(self, model: str, resolution: str) -> bool:
        return (cache := self._caches.get((model, resolution))) is not None and cache.has_served

    def _note_new(self, key: tuple[str, str]) -> None:
        if key in self._forgotten and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Kiln traces %s at %s again, because over %d sizes are in use. Raise KILN_RESOLUTIONS to keep them.",
                *key,
                _TRACED_PER_LOADED * settings.resolutions(),
            )

    def _evict(self, keys: list[tuple[str, str]]) -> None:
        loaded = settings.resolutions()
        for key in keys[:-loaded]:
            if (cache := self._caches[key]).is_loaded:
                self._caches[key] = unloaded = cache.unloaded()
                self.evictions += unloaded is not cache
                unloaded.is_loaded = False
        for key in keys[: -_TRACED_PER_LOADED * loaded]:
            del self._caches[key]
            self._forgotten.append(key)
            self.evictions += 1
        self._caches[keys[-1]].is_loaded = True

    def every(self) -> list[EntryCache]:
        with self._lock:
            return list(self._caches.values())

    def clear(self) -> None:
        with self._lock:
            self._caches.clear()
            self._forgotten.clear()
