"""Faults for each stage of Kiln's own work, as the functions that are made to raise."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

STAGES = {
    "starting": ["runtime.runner:Runner.__init__", "runtime.runner:Runner._begin", "trace.other_compilers:is_in_use"],
    "finding": ["trace.blocks:BlockFinder.of_model", "runtime.forwards:Forwards._install"],
    "tracing": ["trace.tracer:Tracer.run", "trace.recorder:Recorder.record", "compile.look_ahead:LookAhead.run"],
    "guarding": ["guard.guard:Guard.__init__", "ir.flags:current", "guard.quick_guard:QuickGuard.match"],
    "building": ["compile.resolver:Resolver.request", "backends.base:Backend.compile", "store.cache:Cache.write"],
    "loading": ["backends.base:Backend.kernel", "store.cache:Cache.read", "runtime.lookup:with_index_check"],
    "verifying": ["runtime.compare:Comparison.run", "runtime.compare:between", "runtime.audit:Auditor.audit"],
    "launching": [
        "runtime.execution:Compiled.__call__",
        "runtime.dispatch:deliver",
        "guard.quick_guard:QuickGuards.note",
    ],
    "timing": ["report.meter:Meter.timed", "report.meter:Meter.end_step", "report.measuring:Measuring.meet"],
    "ending": [
        "compile.supplier:Supplier.end_step",
        "compile.ahead:Prebuilds.start",
        "report.measuring:Measuring.finish",
    ],
    "reporting": ["report.stats:Stats.count", "report.summary:Summary.remarks"],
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
