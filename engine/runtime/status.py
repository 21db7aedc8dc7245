"""The state of an engine, as `GET /kiln/status` and `kiln.status()` give it."""

from typing import Any

from .. import settings
from ..store import cache
from .engine import Engine
from .traces import TraceCache


def _graphs(engine: Engine, traces: TraceCache) -> list[dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {}
    bound = {binding: trace for trace in traces.traces() for binding in list(trace.bindings.values())}
    for binding, trace in bound.items():
        graph = binding.graph
        if not graph.failure:
            row = {"key": graph.name, "block": binding.block, "resolution": traces.resolution, "calls": 0}
            row |= {"model": traces.model, "generic": graph.artifact.program is not None}
            row["slow_precision"] = engine.backend(trace.device).has_slow_precision(trace.program)
            rows.setdefault(graph.name, row)["calls"] += binding.calls
    return sorted(rows.values(), key=lambda row: (row["block"], row["key"]))


def status(engine: Engine) -> dict[str, Any]:
    every, pools = engine.traces.every(), engine.pool_sizes()
    return {
        "counters": engine.stats.counters(),
        "graphs": [row for traces in every for row in _graphs(engine, traces)],
        "fallbacks": engine.stats.fallbacks(),
        "pool": {"bytes": sum(pools.values()), "devices": pools},
        "disk": {"path": str(settings.cache_dir()), "bytes": cache.size()},
        "gains": [gain.fields() for gain in engine.stats.timings.gains()],
        "compiling": engine.jobs.pending(),
        "shares": [
            {"model": traces.model, "resolution": traces.resolution, "in_graphs": traces.share}
            for traces in every
            if traces.share is not None
        ],
    }
