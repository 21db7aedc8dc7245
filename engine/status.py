"""The state of the engine, as `GET /kiln/status` and `kiln.status()` give it."""

from typing import Any

from . import settings, stats
from .compiler import jobs
from .runtime import memory, shelves
from .store import cache


def _graphs(shelf: shelves.Shelf) -> list[dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {}
    for binding in {binding for trace in shelf.traces() for binding in list(trace.bindings.values())}:
        graph = binding.graph
        if not graph.failure:
            row = {"key": graph.name, "block": binding.block, "resolution": shelf.resolution, "calls": 0}
            row |= {"model": shelf.model, "generic": graph.artifact.program is not None}
            rows.setdefault(graph.name, row)["calls"] += binding.calls
    return sorted(rows.values(), key=lambda row: (row["block"], row["key"]))


def status() -> dict[str, Any]:
    every, pools = shelves.every(), memory.pool_sizes()
    return {
        "counters": stats.counters(),
        "graphs": [row for shelf in every for row in _graphs(shelf)],
        "fallbacks": stats.fallbacks(),
        "pool": {"bytes": sum(pools.values()), "devices": pools},
        "disk": {"path": str(settings.cache_dir()), "bytes": cache.size()},
        "compiling": jobs.pending(),
        "shares": [
            {"model": shelf.model, "resolution": shelf.resolution, "in_graphs": shelf.share}
            for shelf in every
            if shelf.share is not None
        ],
    }
