"""Stand-ins for a GPU, where Python and not arithmetic sets the pace. These run ComfyUI in this process."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from devkit.host import import_host
from devkit.models import FAMILIES, load_case

_NARROW = {
    "sdxl_full": {"model_channels": 32, "context_dim": 64, "num_head_channels": 32},
    "flux_full": {"hidden_size": 128, "num_heads": 1, "depth": 19, "depth_single_blocks": 38, "context_in_dim": 64},
}


def _compiled(case: Any) -> Any:
    from kiln.engine.comfy.display import Display
    from kiln.engine.comfy.model import patch as patch_model
    from kiln.engine.runtime.model import Setup

    return patch_model(case.model.clone(), Setup(), Display())


def _step_seconds(case: Any, model: Any, steps: int, **settings: Any) -> float:
    ticks: list[float] = []
    case.sample(model, steps=steps, callback=lambda *_: ticks.append(time.perf_counter()), **settings)
    return (ticks[-1] - ticks[0]) / (steps - 1)


def _narrow(family: str, rounds: int) -> dict[str, float]:
    recipe = FAMILIES[family]
    narrow = replace(recipe, config=recipe.config | _NARROW[family], text_width=64, tokens=8, has_file=False)
    with patch.dict(FAMILIES, narrow=narrow):
        case = load_case("narrow")
        ways = (case.model, _compiled(case))
        times = [[_step_seconds(case, model, 10) for model in ways] for _ in range(1 + rounds)][1:]
    eager, kiln = map(statistics.median, zip(*times, strict=True))
    return {"eager ms": eager * 1e3, "Kiln ms": kiln * 1e3, "speed-up": statistics.median(a / b for a, b in times)}


def _own_python() -> dict[str, float]:
    """The time in block calls, less the time in their graphs."""
    from kiln.engine.runtime import run, shelves

    case = load_case("sd15_full")
    model = _compiled(case)
    case.sample(model, size=512, steps=2)
    spent = [0.0]

    def timed(function: Callable[..., Any], sign: int) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            start = time.perf_counter()
            result = function(*args)
            spent[0] += sign * (time.perf_counter() - start)
            return result

        return call

    for graph in {b.graph for shelf in shelves.every() for trace in shelf.traces() for b in trace.bindings.values()}:
        graph.kernel = timed(graph.kernel, -1)
    with patch.object(run.Run, "call", timed(run.Run.call, 1)):
        case.sample(model, size=512, steps=3)
    return {"Kiln ms": spent[0] / 3 * 1e3}


def overhead(rounds: int) -> dict[str, Any]:
    import_host(args=("--cpu", "--use-pytorch-cross-attention"))
    import kiln

    rows = {f"narrow {family.removesuffix('_full')}": _narrow(family, rounds) for family in _NARROW}
    rows["own Python in an SD1.5 step"] = _own_python()
    if kiln.status()["counters"]["eager_calls"]:
        raise RuntimeError(f"Some blocks did not run through graphs: {kiln.status()['fallbacks']}")
    return rows
