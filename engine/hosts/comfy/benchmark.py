"""Eager against Kiln on the user's own model and device."""

import math
import statistics
import time
from typing import Any

import comfy.model_management
import torch

from ...diagnostics.peak_memory import PeakMemory
from ...diagnostics.summary import plural
from ...ir.distance import relative_error
from ...runtime.engine import DEFAULT
from . import model as kiln_model
from . import sampling
from .display import Display

_ROUNDS = 3


def run(patcher: Any, positive: Any, negative: Any, latent: dict[str, Any], steps: int, display: Display) -> str:
    sampling.check(patcher)
    models = {"Eager": kiln_model.unpatch(patcher.clone()), "Kiln": sampling.with_options(patcher, display, when="now")}
    empty = sampling.empty_latent(patcher, latent)
    seconds: dict[str, list[float]] = {name: [] for name in models}
    peaks: dict[str, int] = {}
    results: dict[str, torch.Tensor] = {}
    before = DEFAULT.stats.counters()
    # The first round loads the model and compiles, so it is not part of the step time.
    for number in range(1 + _ROUNDS):
        for name, model in models.items():
            display.show(f"Timing {name}, round {number + 1} of {1 + _ROUNDS}")
            DEFAULT.empty_pool()
            comfy.model_management.soft_empty_cache()
            with PeakMemory(DEFAULT.backend(patcher.load_device).memory_reader()) as peak:
                start = time.perf_counter()
                results[name] = sampling.sample(model, positive, negative, empty, steps).cpu()
                seconds[name].append(time.perf_counter() - start)
            peaks[name] = peak.bytes
    done = {name: count - before[name] for name, count in DEFAULT.stats.counters().items()}
    steady = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    preparing, saving = max(seconds["Kiln"][0] - steady["Kiln"], 0), steady["Eager"] - steady["Kiln"]
    pays = (
        f"after {plural(max(math.ceil(preparing / saving), 1), 'image')} of {plural(steps, 'step')}"
        if saving > 0
        else "never"
    )
    return "\n".join(
        [
            *(
                f"{name}: {steady[name] / steps:.3g} s a step, peak memory {peaks[name] / 2**20:,.0f} MiB"
                for name in models
            ),
            f"Speed-up: {steady['Eager'] / steady['Kiln']:.2f}x (median of {_ROUNDS} interleaved rounds)",
            f"Difference in the latent: {relative_error(results['Kiln'], results['Eager']):.1e} (relative L2)",
            f"Compile time: {preparing:.1f} s ({done['compiles']} compiled, {done['disk_loads']} loaded from disk)",
            f"Compiling pays off: {pays}",
            f"Graphs ran {done['graph_calls']} of {done['graph_calls'] + done['eager_calls']} block calls",
        ]
    )
