"""Eager against Kiln on the user's own model and device."""

import dataclasses
import statistics
import time
from typing import Any

import comfy.model_management
import torch

from ...ir.distance import between
from ...report import payoff
from ...report.peak_memory import PeakMemory
from ...report.summary import Summary
from ...runtime.engine import DEFAULT
from . import model as kiln_model
from . import sampling
from .display import Display

_ROUNDS = 3


def run(patcher: Any, positive: Any, negative: Any, latent: dict[str, Any], steps: int, display: Display) -> str:
    sampling.check(patcher)
    summaries: list[Summary] = []
    compiled = sampling.with_options(patcher, dataclasses.replace(display, collect=summaries.append), when="now")
    models = {"Eager": kiln_model.unpatch(patcher.clone()), "Kiln": compiled}
    empty = sampling.empty_latent(patcher, latent)
    seconds: dict[str, list[float]] = {name: [] for name in models}
    peaks: dict[str, int] = {}
    results: dict[str, torch.Tensor] = {}
    before = DEFAULT.stats.counters()
    # The first round loads the model and compiles, so it is not part of the step time.
    for number in range(1 + _ROUNDS):
        for name, model in models.items():
            display.busy(f"Timing {name}, round {number + 1} of {1 + _ROUNDS}")
            DEFAULT.empty_pool()
            comfy.model_management.soft_empty_cache()
            with PeakMemory(DEFAULT.backend(patcher.load_device).memory_reader()) as peak:
                start = time.perf_counter()
                results[name] = sampling.sample(model, positive, negative, empty, steps).cpu()
                seconds[name].append(time.perf_counter() - start)
            peaks[name] = peak.bytes
    done = {name: count - before[name] for name, count in DEFAULT.stats.counters().items()}
    eager, kiln = (times[1:] for times in seconds.values())
    steady = {"Eager": statistics.median(eager), "Kiln": statistics.median(kiln)}
    costs = {name: cost for summary in summaries for name, cost in summary.graph_costs.items()}
    tie = ", a tie within the noise" if payoff.verdict(eager, kiln) == "tie" or not costs else ""
    return "\n".join(
        [
            *(
                f"{name}: {steady[name] / steps:.3g} s a step, peak memory {peaks[name] / 2**20:,.0f} MiB"
                for name in models
            ),
            f"Speed-up: {steady['Eager'] / steady['Kiln']:.2f}x (median of {_ROUNDS} interleaved rounds){tie}",
            f"Difference in the latent: {between(results['Kiln'], results['Eager']).whole:.1e} (relative L2)",
            f"Compile time: {payoff.compile_time(costs, sum(summary.compiled for summary in summaries))}",
            f"Compiling pays off: {payoff.pays_off(eager, kiln, costs, steps)}",
            f"Graphs ran {done['graph_calls']} of {done['graph_calls'] + done['eager_calls']} block calls",
        ]
    )
