"""The Engine owns everything that Kiln keeps between steps, and has the ways to give it back."""

import gc
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import forks, settings
from ..backends import choose
from ..backends.base import Backend
from ..compile import failures
from ..compile.ahead import Prebuilds
from ..compile.graphs import GraphTable
from ..compile.jobs import JobQueue
from ..options import Options
from ..report.peak_memory import trim_heap
from ..report.stats import Stats
from ..store import cache
from ..threads import ModelCalls
from ..trace.blocks import BlockFinder
from .entries import EntryCache, EntryCaches
from .models import ModelState

# The modules whose objects stand as a block's `forward` for the length of a step.
_PATCHING = tuple(f"{__name__.rsplit('.', 2)[0]}.{name}" for name in ("runtime.forwards", "compile.look_ahead"))


class Engine:
    def __init__(self) -> None:
        self.stats = Stats()
        self.graphs = GraphTable()
        self.jobs = JobQueue()
        self.entries = EntryCaches()
        self.blocks = BlockFinder()
        self._models: weakref.WeakKeyDictionary[torch.nn.Module, ModelState] = weakref.WeakKeyDictionary()
        self._backends: dict[tuple[str, torch.device], Backend] = {}
        self.steps = steps = ModelCalls()
        self.prebuilds = Prebuilds(self.jobs, lambda: bool(steps.threads()))
        forks.reset_in_child(self, Engine._after_fork)
        # The status names the CPU's pool from the start.
        self.backend(torch.device("cpu"), settings.BACKENDS[0])

    def backend(self, device: torch.device, kind: str | None = None) -> Backend:
        key = kind or settings.backend(), device
        return self._backends.get(key) or self._backends.setdefault(key, choose.create(*key))

    def state_of(self, root: torch.nn.Module) -> ModelState:
        return self._models.get(root) or self._models.setdefault(root, ModelState())

    def models(self) -> list[ModelState]:
        return list(self._models.values())

    def step(self, model: ModelState | None = None) -> AbstractContextManager[bool]:
        """Marks a model call in progress, so that `free` waits for its end and goes before the next.

        With a model it also waits for that model's other calls. It gives False to what may be a helper thread of such
        a call, and the host then has to run this one.
        """
        return self.steps.entered(model)

    def _after_fork(self) -> None:
        if self.steps.forget_other_threads():
            self.unpatch_idle_models()
            # The runs that were cut short go with these.
            self.entries.clear()

    def unpatch_idle_models(self) -> None:
        """For steps that were cut off before they had cleaned up."""
        for root, state in list(self._models.items()):
            if not state.lock._is_owned() and state.lock.acquire(blocking=False):  # type: ignore[attr-defined]
                try:
                    for module in root.modules():
                        if getattr(ours := vars(module).get("forward"), "__module__", None) in _PATCHING:
                            del vars(module)["forward"]
                            if previous := getattr(ours, "previous", None):
                                vars(module)["forward"] = previous
                finally:
                    state.lock.release()

    def pool_sizes(self) -> dict[str, int]:
        return {name: size for each in list(self._backends.values()) for name, size in each.pool_sizes().items()}

    def empty_pool(self, device: torch.device | None = None) -> int:
        """Safe at any moment, also in the middle of a step. Returns the bytes freed."""
        freed = sum(each.release() for each in list(self._backends.values()) if device is None or each.is_for(device))
        if freed:
            self.stats.count("pool_frees")
        return freed

    def make_room(self, backend: Backend) -> None:
        """After memory has run out."""
        self.empty_pool()
        if backend.worker_uses_device:
            self.jobs.end_idle_workers()

    def status(self) -> dict[str, Any]:
        """As `GET /kiln/status` and `kiln.status()` give it."""
        pools, gains = self.pool_sizes(), [gain.fields() for gain in self.stats.timings.gains()]
        shares = ({name: row[name] for name in ("model", "resolution", "in_graphs")} for row in gains)
        return {
            "counters": self.stats.counters(),
            "graphs": [row for entries in self.entries.every() for row in self._graph_rows(entries)],
            "fallbacks": self.stats.fallbacks(),
            "pool": {"bytes": sum(pools.values()), "devices": pools},
            "disk": {"path": str(settings.cache_dir()), "bytes": cache.size()},
            "gains": gains,
            "int8": [{"model": name, **each.fields()} for name, each in list(self.stats.eight_bits.items())],
            "compiling": self.jobs.pending(),
            "evictions": self.entries.evictions,
            **self.stats.alerts(),
            "shares": [row for row in shares if row["in_graphs"] is not None],
        }

    def _graph_rows(self, entries: EntryCache) -> list[dict[str, Any]]:
        rows: dict[str, dict[str, Any]] = {}
        for entry in entries.with_graphs():
            if (graph := entry.graph) and not graph.failure:
                row = {"key": graph.name, "block": entry.block, "resolution": entries.resolution, "calls": 0}
                row |= {"model": entries.model, "generic": graph.is_generic}
                row["slow_precision"] = self.backend(entry.trace.device).has_slow_precision(entry.trace.program)
                rows.setdefault(graph.name, row)["calls"] += entry.calls
        return sorted(rows.values(), key=lambda row: (row["block"], row["key"]))

    def free(
        self, disk: bool = False, spare_background: bool = False, retry: bool = True, may_be_helper: bool = False
    ) -> dict[str, int]:
        """Empties the pool, drops loaded graphs and ends the workers, once no other thread is in a step.

        A workflow that frees on every queue has to spare its background jobs, or they would never finish. With
        `retry`, graphs that the compiler has rejected get another try.
        """
        return self.steps.between(lambda: self._free(disk, spare_background, retry), may_be_helper)

    def _free(self, disk: bool, spare_background: bool, retry: bool) -> dict[str, int]:
        self.prebuilds.drop(forget=disk)
        if disk or not spare_background:
            # These hold their graphs.
            for state in list(self._models.values()):
                state.awaited.clear()
            self.jobs.stop()
        else:
            self.jobs.end_idle_workers()
        loaded = self.graphs.count()
        self.entries.clear()
        self.graphs.forget_failures()
        if retry:
            failures.forget_all()
        if loaded:
            gc.collect()
            trim_heap()
        self.stats.forget_deleted_models()
        return {"pool_bytes": self.empty_pool(), "graphs": loaded, "disk_bytes": cache.clear() if disk else 0}


# What the nodes and the `kiln` functions use.
DEFAULT = Engine()


@dataclass(frozen=True)
class Setup:
    """What one compile node or call asks for."""

    options: Options = field(default_factory=Options)
    # Graphs from a saved file, by name. Their signature has been checked.
    saved: Mapping[str, bytes] = field(default_factory=dict)
    engine: Engine = DEFAULT
    # For the self-test, which has the interpreter and no audit, whatever the variables say.
    is_trial: bool = False

    def __post_init__(self) -> None:
        if not self.is_trial:
            settings.check()
