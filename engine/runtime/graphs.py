"""Graphs by name: loaded ones, and the ones that failed."""

import hashlib
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .. import machine, stats
from ..compiler import inductor
from ..errors import CompileError, WorkerLostError, first_line
from ..program import Program, digest
from ..store import cache

_MAX_FAILURES = 1024


def exact_name(program: Program, autotune: bool) -> str:
    return digest(program.key(), machine.describe(program.device), autotune)


def generic_prefix(program: Program, autotune: bool) -> str:
    """Shared by all generic graphs that might serve a program, so that they can be found from its exact trace."""
    return digest(program.outline(), machine.describe(program.device), autotune) + "-"


def generic_name(program: Program, autotune: bool) -> str:
    # The sizes seen while compiling count, because they decide which guards the compiler adds.
    return generic_prefix(program, autotune) + digest(program.key(), program.symbols)[:8]


class Graph:
    def __init__(self, name: str, payload: bytes, artifact: inductor.Artifact) -> None:
        self.name = name
        self.payload = payload
        self.artifact = artifact._replace(code=None)
        self.kernel = inductor.load(artifact)
        self.checksum = hashlib.sha256(payload).hexdigest()
        self.failure: CompileError | None = None
        # The sizes and weight modes at which it has been verified.
        self.passed: set[str] = set()

    @property
    def needs_tuning(self) -> bool:
        """Whether its next launch times kernels, which takes memory and waits for the device."""
        return bool(getattr(self.kernel, "needs_tuning", False))


@dataclass(eq=False)
class Binding:
    """A graph as it serves one trace."""

    graph: Graph
    sizes: list[int]
    block: str
    calls: int = 0
    verified: set[str] = field(default_factory=set)


_lock = threading.RLock()
_loaded: weakref.WeakValueDictionary[str, Graph] = weakref.WeakValueDictionary()
_failures: dict[str, tuple[CompileError, int]] = {}
# The hashes of the stored copies that did not load.
_unloadable: dict[str, set[int]] = {}


def load(name: str, payload: bytes, artifact: inductor.Artifact | None = None) -> Graph:
    with _lock:
        graph = _loaded.get(name)
        if graph is None:
            try:
                graph = _loaded[name] = Graph(name, payload, artifact or inductor.Artifact.unpack(payload))
            except Exception as error:
                raise CompileError(f"its graph could not be loaded ({first_line(error)})") from error
        return graph


def payload(name: str, saved: Mapping[str, bytes]) -> bytes | None:
    if graph := _loaded.get(name):
        return graph.payload
    copies = (read(name) for read in (saved.get, cache.read))
    return next((copy for copy in copies if copy and hash(copy) not in _unloadable.get(name, ())), None)


def find(name: str, exact: Program, saved: Mapping[str, bytes]) -> tuple[Graph, list[int]] | None:
    """The graph of this name and its sizes, from memory, a saved file or the cache, if it serves `exact`."""
    if name in _failures:
        return None
    graph = _loaded.get(name)
    if graph:
        sizes = graph.artifact.sizes_for(exact)
        return None if sizes is None else (graph, sizes)
    while stored := payload(name, saved):
        try:
            artifact = inductor.Artifact.unpack(stored)
            sizes = artifact.sizes_for(exact)
            return None if sizes is None else (load(name, stored, artifact), sizes)
        except Exception as error:
            stats.log.warning("Kiln cannot use a stored graph, and builds it again: %s", first_line(error))
            _unloadable.setdefault(name, set()).add(hash(stored))
    return None


def needs_rebuilding(name: str) -> bool:
    return name in _unloadable and name not in _loaded and name not in _failures


def is_loaded(name: str) -> bool:
    return name in _loaded


def names(prefix: str, saved: Mapping[str, bytes]) -> list[str]:
    with _lock:
        known = [*_loaded, *saved, *_failures]
    return sorted({name for name in known if name.startswith(prefix)}.union(cache.names(prefix)))


def failure(name: str) -> CompileError | None:
    """A lost worker earns a graph one more try. Any other failure stands until the cache is freed."""
    error, times = _failures.get(name, (None, 0))
    return None if isinstance(error, WorkerLostError) and times < 2 else error


def record_failure(name: str, error: CompileError) -> None:
    with _lock:
        # A copy, because the original's traceback holds the model.
        _failures[name] = (type(error)(str(error)), _failures.get(name, (None, 0))[1] + 1)
        if len(_failures) > _MAX_FAILURES:
            del _failures[next(iter(_failures))]


def record_success(name: str) -> None:
    _failures.pop(name, None)
    _unloadable.pop(name, None)


def drop(graph: Graph, error: CompileError) -> None:
    """For a graph that gave a wrong result or raised."""
    record_failure(graph.name, error)
    graph.failure, graph.kernel = failure(graph.name), _dropped
    with _lock:
        _loaded.pop(graph.name, None)
    cache.remove(graph.name)


def _dropped(inputs: list[Any]) -> Any:
    raise CompileError("its graph was dropped")


def forget_failures() -> None:
    _failures.clear()
    _unloadable.clear()


def count() -> int:
    return len(_loaded)
