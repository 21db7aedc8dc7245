"""The Engine owns everything that Kiln keeps between steps, and has the ways to give it back."""

import gc
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import settings
from ..backends import choose
from ..backends.base import Backend
from ..build.graphs import GraphTable
from ..build.jobs import Job, JobQueue
from ..capture.blocks import BlockFinder
from ..diagnostics.peak_memory import trim_heap
from ..diagnostics.stats import Stats
from ..options import Options
from ..store import cache
from .traces import TraceCaches
from .turns import Turns


@dataclass
class ModelState:
    # One call at a time, since the blocks' `forward` is swapped for its length.
    lock: "threading.RLock" = field(default_factory=threading.RLock)
    # The graphs that have served this model, for saving.
    used: dict[str, Backend] = field(default_factory=dict)
    # What graph files have brought for it.
    saved: dict[str, bytes] = field(default_factory=dict)
    # For `when: background`: the jobs that each kind of run is waiting for.
    awaited: dict[Any, list[Job]] = field(default_factory=dict)
    turns: Turns = field(default_factory=Turns)


class Engine:
    def __init__(self) -> None:
        self.stats = Stats()
        self.graphs = GraphTable()
        self.jobs = JobQueue()
        self.traces = TraceCaches()
        self.blocks = BlockFinder()
        self._models: weakref.WeakKeyDictionary[torch.nn.Module, ModelState] = weakref.WeakKeyDictionary()
        self._backends: dict[tuple[str, torch.device], Backend] = {}
        self._idle = threading.Condition()
        self._stepping: list[int] = []
        self._waiting_to_free = 0
        # The status names the CPU's pool from the start.
        self.backend(torch.device("cpu"), settings.BACKENDS[0])

    def backend(self, device: torch.device, kind: str | None = None) -> Backend:
        key = kind or settings.backend(), device
        return self._backends.get(key) or self._backends.setdefault(key, choose.create(*key))

    def state_of(self, root: torch.nn.Module) -> ModelState:
        return self._models.get(root) or self._models.setdefault(root, ModelState())

    @contextmanager
    def step(self) -> Iterator[None]:
        """Marks a model call in progress, so that `free` waits for its end and goes before the next."""
        thread = threading.get_ident()
        with self._idle:
            self._idle.wait_for(lambda: not self._waiting_to_free or thread in self._stepping)
            self._stepping.append(thread)
        try:
            yield
        finally:
            with self._idle:
                self._stepping.remove(thread)
                self._idle.notify_all()

    def pool_sizes(self) -> dict[str, int]:
        return {name: size for each in list(self._backends.values()) for name, size in each.pool_sizes().items()}

    def empty_pool(self, device: torch.device | None = None) -> int:
        """Safe at any moment, also in the middle of a step. Returns the bytes freed."""
        freed = sum(each.release() for each in list(self._backends.values()) if device is None or each.is_for(device))
        if freed:
            self.stats.count("pool_frees")
        return freed

    def end_idle_workers(self, backend: Backend) -> None:
        if backend.worker_uses_device and not self.jobs.pending():
            self.jobs.stop()

    def free(self, disk: bool = False, spare_background: bool = False) -> dict[str, int]:
        """Empties the pool, drops loaded graphs and ends the workers, once no other thread is in a step.

        A workflow that frees on every queue has to spare its background jobs, or they would never finish.
        """
        with self._idle:
            self._waiting_to_free += 1
            try:
                self._idle.wait_for(lambda: set(self._stepping) <= {threading.get_ident()})
                if disk or not spare_background:
                    # These hold their graphs, and stand as proof that a kind of run need not wait.
                    for state in list(self._models.values()):
                        state.awaited.clear()
                    self.jobs.stop()
                elif not self.jobs.pending():
                    self.jobs.stop()
                loaded = self.graphs.count()
                self.traces.clear()
                self.graphs.forget_failures()
                if loaded:
                    gc.collect()
                    trim_heap()
                return {"pool_bytes": self.empty_pool(), "graphs": loaded, "disk_bytes": cache.clear() if disk else 0}
            finally:
                self._waiting_to_free -= 1
                self._idle.notify_all()


# What the nodes and the `kiln` functions use.
DEFAULT = Engine()


@dataclass(frozen=True)
class Setup:
    """What one compile node or call asks for."""

    options: Options = field(default_factory=Options)
    # Graphs from a saved file, by name. Their signature has been checked.
    saved: Mapping[str, bytes] = field(default_factory=dict)
    engine: Engine = DEFAULT

    def __post_init__(self) -> None:
        settings.check()
