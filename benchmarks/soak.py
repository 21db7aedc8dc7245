"""Whether a server's memory, threads, processes and handles stay flat over many changes."""

import itertools
import random
from collections.abc import Callable
from typing import Any

import psutil

from devkit import prompts
from devkit.prompts import Prompt

from . import scale
from .contenders import Contender, started

_MODELS = ("sd15", "flux", "wan")


def _state(contender: Contender) -> dict[str, float]:
    process = psutil.Process(contender.server.pid)
    handles = process.num_fds() if hasattr(process, "num_fds") else process.num_handles()
    return {
        "MiB": process.memory_info().rss / 2**20,
        "threads": process.num_threads(),
        "processes": len(process.children(recursive=True)),
        "handles": handles,
    }


def _drift(contender: Contender, prompt: Callable[[int], Prompt], warm_up: int, runs: int) -> dict[str, Any]:
    for number in range(warm_up):
        contender.server.run(prompt(number))
    contender.wait_for_builds()
    before, counted = _state(contender), contender.counters()
    for number in range(warm_up, warm_up + runs):
        contender.server.run(prompt(number))
    contender.wait_for_builds()
    row: dict[str, Any] = {f"{name} drift": value - before[name] for name, value in _state(contender).items()}
    after = contender.counters()
    return row | {name: after[name] - counted[name] for name in ("compiles", "graph_calls", "pool_frees")}


def soak() -> dict[str, Any]:
    compiled = prompts.compile_model()
    sizes = list(itertools.product(range(256, 128, -16), repeat=2))
    random.Random(0).shuffle(sizes)

    def workflow(number: int) -> Prompt:
        return prompts.sampling(_MODELS[number % len(_MODELS)], compiled, seed=number, size=scale.side(256), steps=1)

    def resolution(number: int) -> Prompt:
        return prompts.sampling("sd15", compiled, size=sizes[number], steps=1)

    with started(["Kiln"]) as contenders:
        return {
            "100 workflow changes": _drift(contenders["Kiln"], workflow, scale.choose(9, 3), runs=scale.choose(100, 3)),
            "50 resolutions": _drift(contenders["Kiln"], resolution, scale.choose(10, 2), runs=scale.choose(50, 2)),
        }
