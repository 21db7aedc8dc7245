"""Stand-ins for a GPU, where Python and not arithmetic sets the pace."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from devkit.meter import loaded_graphs
from devkit.models import Case, load_case

from . import in_process, scale

_TINY = 32
# The first steps of a run take the full guard, and the later ones the quick one.
_OPENING_STEPS = 2


def _against_eager(family: str, rounds: int) -> dict[str, float]:
    case = in_process.narrow(family)
    ways = (case.model, in_process.compiled(case.model))
    turns = range(1 + scale.choose(5, 1) * rounds)
    times = [[in_process.step_seconds(case, model, 10, size=_TINY) for model in ways] for _ in turns]
    eager, kiln = map(statistics.median, zip(*times[1:], strict=True))
    return {"eager ms": eager * 1e3, "Kiln ms": kiln * 1e3, "speed-up": statistics.median(a / b for a, b in times[1:])}


@contextmanager
def _returning_at_once() -> Iterator[None]:
    """Graphs hand back their first results, as a GPU's return before their work is done and leave the caches warm."""

    def remembering(kernel: Callable[..., Any]) -> Callable[..., Any]:
        results: list[Any] = []

        def call(inputs: list[Any]) -> Any:
            if not results:
                results.extend(kernel(inputs))
            return results

        return call

    with ExitStack() as stack:
        for graph in loaded_graphs():
            stack.enter_context(patch.object(graph, "kernel", remembering(graph.kernel)))
        yield


def _own_python(case: Case, model: Any, steps: int) -> float:
    """Milliseconds a step in Kiln's wrapper and its block calls, less those in the graphs and in the host's casts."""
    import comfy.model_base

    from kiln.engine.hosts.comfy import weights
    from kiln.engine.runtime.dispatch import Dispatcher

    spent = [0.0]

    def timed(holder: Any, name: str, sign: int) -> Any:
        function = getattr(holder, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            spent[-1] += sign * (time.perf_counter() - start)
            return result

        return patch.object(holder, name, call)

    with ExitStack() as stack:
        stack.enter_context(timed(comfy.model_base.BaseModel, "apply_model", 1))
        stack.enter_context(timed(comfy.model_base.BaseModel, "_apply_model", -1))
        stack.enter_context(timed(Dispatcher, "call", 1))
        stack.enter_context(timed(weights._Gathering, "_cast", -1))
        for graph in loaded_graphs():
            stack.enter_context(timed(graph, "kernel", -1))
        case.sample(model, size=scale.side(512), steps=_OPENING_STEPS + steps, callback=lambda *_: spent.append(0.0))
    return statistics.median(spent[_OPENING_STEPS:-1]) * 1e3


def narrow_models(rounds: int) -> dict[str, Any]:
    rows = {family: _against_eager(family, rounds) for family in ("sdxl", "flux")}
    in_process.require_graphs()
    return rows


def _audit_share(case: Case, model: Any) -> float:
    """Of a run of 20 steps. The graph's own call is left out, since the audit hands its result on."""
    from kiln.engine.runtime.audit import Auditor

    audit, spent = Auditor._compare, []

    def timed(auditor: Any, comparison: Any) -> Any:
        start = time.perf_counter()
        outputs = audit(auditor, comparison)
        spent.append(time.perf_counter() - start - (0 if outputs is None else comparison.seconds[0]))
        return outputs

    with patch.object(Auditor, "_compare", timed):
        start = time.perf_counter()
        case.sample(model, size=scale.choose(128, _TINY), steps=20)
        (seconds,) = spent
        return float(seconds / (time.perf_counter() - start))


def audit_cost(rounds: int) -> dict[str, Any]:
    rows = {}
    for family in ("sdxl", "flux"):
        case = in_process.narrow(family)
        case.sample(model := in_process.compiled(case.model), size=scale.choose(128, _TINY), steps=1)
        # Each run audits another graph.
        shares = [100 * _audit_share(case, model) for _ in range(3 * rounds)]
        rows[family] = {"least %": min(shares), "median %": statistics.median(shares), "most %": max(shares)}
    in_process.require_graphs()
    return rows


def own_python(rounds: int) -> dict[str, Any]:
    case, rows = load_case(scale.family("sd15_full")), {}
    for name in ("resident weights", "cast weights"):
        model = in_process.compiled(case.model)
        if name == "cast weights":
            model.set_model_compute_dtype(torch.float32)
        case.sample(model, size=scale.side(512), steps=1)
        rows[name] = {"ms, graphs running": _own_python(case, model, rounds)}
        # An audit would find those results wrong.
        with _returning_at_once(), patch.dict(os.environ, KILN_AUDIT="off"):
            rows[name]["ms, graphs returning at once"] = _own_python(case, model, 20 * rounds)
    in_process.require_graphs()
    return rows
