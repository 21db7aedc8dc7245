"""Faults for each stage of Kiln's own work, as the functions that are made to raise."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

STAGES = {
    "starting": ["runtime.run:Run.__init__", "runtime.run:Run._begin", "runtime.other_compilers:is_in_use"],
    "finding": ["capture.blocks:BlockFinder.of_model", "runtime.forwards:Forwards._install"],
    "tracing": ["capture.trace:Tracer.run", "capture.recorder:Recorder.record", "build.look_ahead:LookAhead.run"],
    "guarding": ["capture.guard:Guard.__init__", "ir.flags:current", "capture.quick_guard:QuickGuard.match"],
    "building": ["build.resolver:Resolver.request", "backends.base:Backend.compile", "store.cache:Cache.write"],
    "loading": ["backends.base:Backend.kernel", "store.cache:Cache.read", "runtime.launch:add_index_check"],
    "verifying": ["runtime.compare:Comparison.run", "runtime.compare:between", "runtime.audit:Auditor.check"],
    "launching": ["runtime.launch:run_kernel", "runtime.launch:deliver", "runtime.steady:SteadyCalls.note"],
    "timing": ["runtime.meter:Meter.timed", "runtime.meter:Meter.end_step", "runtime.stopwatch:Stopwatch.share"],
    "ending": ["runtime.binder:Binder.end_step", "build.ahead:Prebuilds.start", "runtime.measuring:Measuring.finish"],
    "reporting": ["diagnostics.stats:Stats.count", "diagnostics.summary:Summary.remarks"],
}
FUNCTIONS = [function for functions in STAGES.values() for function in functions]
WORDS = "torch has moved this"


@contextmanager
def failing(function: str, after: int = 0) -> Iterator[list[int]]:
    """It works `after` times. The list gets an item for each time that it has raised."""
    module, _, path = function.partition(":")
    holder: Any = importlib.import_module(f"kiln.engine.{module}")
    *outer, name = path.split(".")
    for each in outer:
        holder = getattr(holder, each)
    real, calls, raised = getattr(holder, name), list[int](), list[int]()

    def fault(*args: Any, **kwargs: Any) -> Any:
        calls.append(1)
        if len(calls) <= after:
            return real(*args, **kwargs)
        raised.append(1)
        raise AttributeError(WORDS)

    with mock.patch.object(holder, name, fault):
        yield raised


def residue(model: Any) -> list[str]:
    return [name for name, module in model.named_modules() if "forward" in vars(module)]
