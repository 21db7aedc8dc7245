"""Graphs by name: loaded ones, and the ones that failed."""

import itertools
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from .. import forks
from ..backends.base import Backend
from ..backends.graph import Artifact, Graph
from ..errors import CompileError, PassingError, WorkerLostError, first_line, is_out_of_memory
from ..ir.program import Program, digest
from ..report.stats import log
from . import migrations

_MAX_FAILURES = 1024
_MAX_HISTORY = 20_000


def exact_name(backend: Backend, program: Program, autotune: bool) -> str:
    return digest(program.key(), backend.facts, autotune)


def generic_prefix(backend: Backend, program: Program, autotune: bool) -> str:
    """Shared by all generic graphs that might serve a program, so that they can be found from its exact trace."""
    return digest(program.outline(), backend.facts, autotune) + "-"


def generic_name(backend: Backend, program: Program, autotune: bool) -> str:
    # The sizes seen while compiling count, because they decide which guards the compiler adds.
    return generic_prefix(backend, program, autotune) + digest(program.key(), program.symbols)[:8]


def is_generic(name: str) -> bool:
    return "-" in name


class GraphTable:
    """Equal cards share a name, a payload and a failure. Each loads the graph for itself."""

    def __init__(self) -> None:
        self._lock = forks.new_lock()
        self._loaded: weakref.WeakValueDictionary[tuple[str, torch.device], Graph] = weakref.WeakValueDictionary()
        self._devices: frozenset[torch.device] = frozenset()
        self._failures: dict[str, tuple[CompileError, int]] = {}
        # The hashes of the stored copies that did not load.
        self._unloadable: dict[str, set[int]] = {}
        self._first_shapes: dict[str, tuple[object, ...]] = {}

    def has_varied(self, block: str, shapes: tuple[object, ...]) -> bool:
        """Whether the block of an architecture was first seen with other shapes."""
        if len(self._first_shapes) > _MAX_HISTORY:
            self._first_shapes.clear()
        return self._first_shapes.setdefault(block, shapes) != shapes

    def load(self, backend: Backend, name: str, payload: bytes, artifact: Artifact | None = None) -> Graph:
        with self._lock:
            graph = self._loaded.get(key := (name, backend.device))
            if graph is None:
                self._devices |= {backend.device}
                try:
                    artifact = artifact or migrations.unpack(backend, payload)
                    graph = Graph(name, payload, artifact, migrations.load(backend, artifact))
                    # Code that has been moved to another card is verified there too.
                    graph.checksum += f" on {backend.device}" if backend.device.index else ""
                    self._loaded[key] = graph
                except Exception as error:
                    if is_out_of_memory(error):
                        raise
                    raise CompileError(f"its graph could not be loaded ({first_line(error)})") from error
            return graph

    def _copies(self, name: str) -> list[Graph]:
        return [graph for device in self._devices if (graph := self._loaded.get((name, device)))]

    def payload(self, backend: Backend, name: str, saved: Mapping[str, bytes]) -> bytes | None:
        if graph := self._loaded.get((name, backend.device)):
            return graph.payload
        stored = (read(name) for read in (saved.get, backend.cache.read))
        copies = itertools.chain((graph.payload for graph in self._copies(name)), stored)
        return next((copy for copy in copies if copy and hash(copy) not in self._unloadable.get(name, ())), None)

    def find(
        self, backend: Backend, name: str, exact: Program, saved: Mapping[str, bytes]
    ) -> tuple[Graph, list[int]] | None:
        """The graph of this name and its sizes, from memory, a saved file or the cache, if it serves `exact`."""
        if name in self._failures:
            return None
        graph = self._loaded.get((name, backend.device))
        if graph:
            sizes = graph.artifact.sizes_for(exact)
            return None if sizes is None else (graph, sizes)
        while stored := self.payload(backend, name, saved):
            try:
                artifact = migrations.unpack(backend, stored)
                sizes = artifact.sizes_for(exact)
                return None if sizes is None else (self.load(backend, name, stored, artifact), sizes)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                log.warning("Kiln cannot use a stored graph, and builds it again: %s", first_line(error))
                self._unloadable.setdefault(name, set()).add(hash(stored))
        return None

    def serves(self, backend: Backend, name: str, exact: Program, saved: Mapping[str, bytes]) -> bool:
        stored = self.payload(backend, name, saved)
        return stored is not None and migrations.unpack(backend, stored).sizes_for(exact) is not None

    def needs_rebuilding(self, name: str) -> bool:
        return name in self._unloadable and not self.is_loaded(name) and name not in self._failures

    def is_loaded(self, name: str) -> bool:
        """On any card."""
        return bool(self._copies(name))

    def names(self, backend: Backend, prefix: str, saved: Mapping[str, bytes]) -> list[str]:
        with self._lock:
            known = [*(name for name, _ in self._loaded), *saved, *self._failures]
        return sorted({name for name in known if name.startswith(prefix)}.union(backend.cache.names(prefix)))

    def failure(self, name: str) -> CompileError | None:
        """One that is due to the machine earns one more try. Any other stands until the cache is freed."""
        error, times = self._failures.get(name, (None, 0))
        return None if isinstance(error, WorkerLostError | PassingError) and times < 2 else error

    def record_failure(self, name: str, error: CompileError) -> None:
        with self._lock:
            # A copy, because the original's traceback holds the model.
            self._failures[name] = (type(error)(str(error)), self._failures.get(name, (None, 0))[1] + 1)
            if len(self._failures) > _MAX_FAILURES:
                del self._failures[next(iter(self._failures))]

    def record_success(self, name: str) -> None:
        self._failures.pop(name, None)
        self._unloadable.pop(name, None)

    def drop(self, backend: Backend, graph: Graph, error: CompileError) -> None:
        """For a graph that gave a wrong result or raised."""
        self.record_failure(graph.name, error)
        with self._lock:
            for each in filter(None, [graph, *(self._loaded.pop((graph.name, card), None) for card in self._devices)]):
                each.failure, each.kernel = self.failure(graph.name), _dropped
        backend.cache.remove(graph.name)

    def forget_failures(self) -> None:
        self._failures.clear()
        self._unloadable.clear()

    def count(self) -> int:
        return len(self._loaded)


def _dropped(inputs: list[Any]) -> Any:
    raise CompileError("its graph was dropped")
