"""Step time, first compile, restart and peak memory of one piece of work, with the contenders taking turns."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from devkit import models, prompts
from devkit.events import Event, step_seconds
from devkit.prompts import Node, Prompt, node
from kiln.engine.report.peak_memory import PeakMemory
from kiln.engine.runtime.engine import DEFAULT

from . import scale
from .contenders import Contender, started
from .limit import matmul_rate

MIB = 2**20


@dataclass(frozen=True)
class Work:
    family: str
    ways: tuple[str, ...]
    args: tuple[str, ...] = ()
    dtype: torch.dtype = torch.float32
    size: int = 512
    steps: int = 2
    control_net: bool = False
    restart: bool = False
    is_cold: bool = True

    def prompt(self, chain: Sequence[Node], seed: int, **changes: Any) -> Prompt:
        settings: dict[str, Any] = {"size": self.size, "steps": self.steps} | changes
        prompt = prompts.sampling(self.family, *chain, seed=seed, **settings)
        if not self.control_net:
            return prompt
        compiled = [node("KilnCompileControlNet") for link in chain if link["class_type"].startswith("Kiln")]
        return prompts.with_controlnet(prompt, models.controlnet_file(self.family).name, *compiled)

    def seconds(self, events: list[Event]) -> float:
        return step_seconds(events, self.steps)

    def flops(self, contender: Contender) -> float | None:
        contender.server.run(self.prompt([node("CountFlops")], 0, steps=1))
        return float(contender.server.get("/bench/flops")["flops"])


class Decode(Work):
    def prompt(self, chain: Sequence[Node], seed: int, **changes: Any) -> Prompt:
        prompt = {
            "loader": node("VAELoader", vae_name=models.vae_file(self.family).name),
            "latent": node("SeededLatent", seed=seed, side=changes.get("size", self.size) // 8),
            "decode": node("VAEDecode", samples=["latent", 0], vae=["compile" if chain else "loader", 0]),
            "save": node("PreviewImage", images=["decode", 0]),
        }
        return prompt | ({"compile": node("KilnCompileVAE", vae=["loader", 0])} if chain else {})

    def seconds(self, events: list[Event]) -> float:
        starts = {event.data["node"]: event.time for event in events if event.type == "executing"}
        return starts["save"] - starts["decode"]

    def flops(self, contender: Contender) -> None:
        return None


def _load(work: Work, contender: Contender) -> None:
    """Reading the model costs all contenders the same time and memory, so it is kept out of the figures."""
    contender.server.run(work.prompt([], 0, size=64, steps=1))


def _first_run(work: Work, contender: Contender, device: str) -> dict[str, Any]:
    """The other servers are idle, so what the card's memory grows by is this one's, the weights included."""
    used = (lambda: 0) if device == "cpu" else DEFAULT.backend(torch.device(device, 0)).memory_reader()
    before = used()
    _load(work, contender)
    if device == "cpu" and not contender.way.chain:
        return {}
    with PeakMemory(used) as peak:
        row: dict[str, Any] = {"first image s": contender.run(work.prompt(contender.way.chain, 1))[0]}
    return row if device == "cpu" else row | {"card's peak MiB": (peak.bytes - before) // MIB}


def race(work: Work, rounds: int, device: str = "cpu") -> dict[str, Any]:
    with started(work.ways, work.args, device == "cpu", work.is_cold) as contenders:
        rows: dict[str, dict[str, Any]] = {}
        totals: dict[str, list[float]] = {name: [] for name in contenders}
        for name, contender in contenders.items():
            rows[name] = _first_run(work, contender, device)
        rates = []
        for number in range(rounds):
            for name, contender in contenders.items():
                total, events = contender.run(work.prompt(contender.way.chain, 2 + number))
                totals[name].append(total)
                contender.samples.append(work.seconds(events))
            # Only that contender counts the FLOPs which the rate is for.
            if "stock eager" in contenders:
                rates.append(matmul_rate(work.dtype, device))
        peaks = {name: contender.last_peak for name, contender in contenders.items()}
        # Speed-ups are against the faster eager, or where there is none, against the first contender.
        eager = [name for name, contender in contenders.items() if not contender.way.chain] or [work.ways[0]]
        baseline = contenders[min(eager, key=lambda name: statistics.median(contenders[name].samples))]
        flops = work.flops(contenders["stock eager"]) if "stock eager" in contenders else None
        for name, contender in contenders.items():
            row, steady = rows[name], statistics.median(totals[name])
            row["step s"] = statistics.median(contender.samples)
            row["speed-up"] = statistics.median(a / b for a, b in zip(baseline.samples, contender.samples, strict=True))
            if flops:
                row["of the limit"] = statistics.median(
                    flops / r / s for r, s in zip(rates, contender.samples, strict=True)
                )
            row["peak MiB"], row["last run's peak MiB"] = contender.peak // MIB, peaks[name] // MIB
            if contender.way.chain:
                row["first compile s"] = row["first image s"] - steady
                row["compiler's peak MiB"] = contender.workers_peak // MIB
            if contender.way.is_kiln:
                row |= _kiln_counters(contender)
        if work.restart:
            rows["Kiln"] |= _restart(work, contenders["Kiln"])
        if flops:
            limit = flops / statistics.median(rates)
            rows["matmul limit"] = {"step s": limit, "speed-up": statistics.median(baseline.samples) / limit}
        return rows


def _kiln_counters(contender: Contender) -> dict[str, int]:
    counters = contender.counters()
    if not counters["graph_calls"]:
        raise RuntimeError(f"No graph ran, so there is nothing to time: {contender.server.status()['fallbacks']}")
    return {"graphs": counters["compiles"], "eager calls": counters["eager_calls"]}


def _restart(work: Work, contender: Contender) -> dict[str, Any]:
    contender.restart()
    _load(work, contender)
    first, *steady = (contender.run(work.prompt(contender.way.chain, 100 + seed))[0] for seed in range(3))
    return {"restart s": first - statistics.mean(steady), "compiles after restart": contender.counters()["compiles"]}


def peak_memory(work: Work) -> dict[str, Any]:
    """One server at a time, for a model too large for two. Compiling and verifying count."""
    rows = {}
    for name in work.ways:
        with started([name], work.args) as contenders:
            contender = contenders[name]
            _load(work, contender)
            contender.run(work.prompt(contender.way.chain, 1))
            rows[name] = {"peak MiB": contender.peak // MIB}
            if contender.way.is_kiln:
                rows[name] |= {"compiler's peak MiB": contender.workers_peak // MIB} | _kiln_counters(contender)
    return rows


def _change(make: Callable[[int, Sequence[Node], int], Prompt], rounds: int) -> dict[str, Any]:
    """`make` takes a version of the weights, the contender's nodes and a seed. Each round has a new version."""
    with started(("eager", "Kiln")) as contenders:
        extra: dict[str, list[float]] = {name: [] for name in contenders}
        compiles = 0
        for number in range(1 + rounds):
            for name in sorted(contenders, reverse=number % 2 == 1):
                contender = contenders[name]
                changed, same = (contender.run(make(number, contender.way.chain, seed))[0] for seed in (0, 1))
                extra[name].append(changed - same)
                contender.samples.append(changed)
            compiles = compiles or _kiln_counters(contenders["Kiln"])["graphs"]
        rows: dict[str, dict[str, Any]] = {
            name: {"run s": statistics.median(contender.samples[1:]), "change s": statistics.median(extra[name][1:])}
            for name, contender in contenders.items()
        }
        differences = sorted(kiln - eager for eager, kiln in zip(extra["eager"][1:], extra["Kiln"][1:], strict=True))
        rows["Kiln"] |= {
            "more than eager s": statistics.median(differences),
            "range s": f"{differences[0]:.2f} to {differences[-1]:.2f}",
            "new compiles": contenders["Kiln"].counters()["compiles"] - compiles,
        }
        return rows


def lora_change(family: str, rounds: int) -> dict[str, Any]:
    """What a run costs more after a change of LoRA: of its strength in one round, and of its file in the next."""

    def make(number: int, chain: Sequence[Node], seed: int) -> Prompt:
        lora = prompts.lora(family, 1 - number / 100, seed=number // 2 % 2)
        return prompts.sampling(family, lora, *chain, seed=seed, size=scale.side(256), steps=1)

    return _change(make, rounds)


def checkpoint_change(family: str, rounds: int) -> dict[str, Any]:
    def make(number: int, chain: Sequence[Node], seed: int) -> Prompt:
        return prompts.sampling(family, *chain, seed=seed, size=scale.side(256), steps=1, model_seed=number % 2)

    return _change(make, rounds)
