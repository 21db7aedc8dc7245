"""What a user of full-size SD1.5 waits for, with building ahead: the first image, a restart and new sizes."""

import os
import statistics
import time
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import psutil

from devkit import prompts
from devkit.compiler import workers_of
from devkit.lab import fresh

from . import scale
from .contenders import Contender, started

_NEW_SIZES = ((576, 448), (448, 576), (512, 448), (448, 512), (576, 512), (512, 576))


def _prompt(size: tuple[int, int], *chain: prompts.Node, steps: int = 1) -> prompts.Prompt:
    family, sides = scale.choose("sd15_full", "flux"), scale.choose(size, (size[0] // 4, size[1] // 4))
    return prompts.sampling(family, *chain, seed=fresh(), size=sides, steps=steps, cfg=1.0)


def _seconds(contender: Contender, size: tuple[int, int] = (512, 512)) -> float:
    return contender.run(_prompt(size, *contender.way.chain), waits=False)[0]


def _first_and_steady(kiln: Contender, size: tuple[int, int] = (512, 512)) -> tuple[float, float]:
    """The run between them times the host, for the gain on the node."""
    first, _, steady = (_seconds(kiln, size) for _ in range(3))
    return first, steady


def _restart_adds(kiln: Contender) -> float:
    kiln.restart()
    # The host's own loading and warming up are no cost of Kiln's.
    kiln.run(_prompt((512, 512)))
    first, steady = _first_and_steady(kiln)
    return first - steady


def _slowdown(kiln: Contender) -> float:
    """Of a run beside the worker, against one for which the worker is held still."""
    beside, held = _seconds(kiln), [*workers_of(kiln.server.pid)]
    held += [child for worker in held for child in worker.children(recursive=True)]
    if not held:
        raise RuntimeError("Building ahead ended too soon to be timed. Ask for fewer rounds.")
    _tell(held, psutil.Process.suspend)
    try:
        return beside / _seconds(kiln)
    finally:
        _tell(held, psutil.Process.resume)


def _tell(processes: list[psutil.Process], action: Any) -> None:
    for process in processes:
        if process.is_running():
            action(process)


def _one_core_free() -> AbstractContextManager[Any]:
    return mock.patch.dict(os.environ, OMP_NUM_THREADS=str(max((psutil.cpu_count(logical=False) or 1) - 1, 1)))


def first_image(rounds: int) -> dict[str, Any]:
    """Of four steps, each on a new server with an empty cache."""

    def seconds(name: str) -> float:
        with _one_core_free(), started([name]) as contenders:
            taken = (contender := contenders[name]).run(_prompt((512, 512), steps=4), waits=False)[0]
            if contender.way.is_kiln and not contender.counters()["traces"]:
                raise RuntimeError("The switch had no effect.")
            return taken

    turns = [{name: seconds(name) for name in ("stock eager", "Kiln's switch")} for _ in range(rounds)]
    return {
        name: {
            "first image s": statistics.median(turn[name] for turn in turns),
            "speed-up": statistics.median(turn["stock eager"] / turn[name] for turn in turns),
        }
        for name in turns[0]
    }


def measure(rounds: int) -> dict[str, Any]:
    """Images of one step."""
    with _one_core_free(), started(("torch.compile on blocks", "Kiln")) as contenders:
        peer, kiln = contenders.values()
        rows: dict[str, Any] = {"torch.compile on blocks": {"first image s": _seconds(peer)}}
        peer.server.stop()
        row = rows["Kiln"] = {"first image s": _seconds(kiln)}
        start = time.perf_counter()
        row["while building ahead"] = statistics.median(_slowdown(kiln) for _ in range(rounds))
        kiln.wait_for_builds()
        row["building ahead s"], before = time.perf_counter() - start, kiln.counters()
        steps = [_first_and_steady(kiln, size) for size in _NEW_SIZES[: rounds + 1]]
        row["second size adds s"], *later = (first - second for first, second in steps)
        row |= {"later sizes add s": statistics.median(later), "step s": statistics.median(each for _, each in steps)}
        row |= {"prebuilds": before["prebuilds"], "later compiles": kiln.counters()["compiles"] - before["compiles"]}
        row["restart adds s"] = statistics.median(_restart_adds(kiln) for _ in range(rounds))
        return rows
