"""Sums up the runs of a model whose guidance the host splits among cards, each of which has a copy and a thread."""

from dataclasses import replace

import torch

from ...report import gain
from ...report.summary import Summary, plural
from ...runtime.runner import Runner

_ADDED = ("graph_calls", "eager_calls", "call_outs", "compiled", "loaded")


class SplitRun:
    """Stands for those runs when they have ended."""

    def __init__(self, runs: dict[torch.device, Runner]) -> None:
        self._runs, self.engine = runs, next(iter(runs.values())).engine

    def finish(self) -> Summary:
        by_card = {str(card): run.finish() for card, run in self._runs.items()}
        parts = list(by_card.values())
        total = Summary(**{name: sum(getattr(each, name) for each in parts) for name in _ADDED})  # type: ignore[arg-type]
        # The cards wait for the compiler at the same time.
        total.compile_seconds = max(each.compile_seconds for each in parts)
        total.background = list(dict.fromkeys(ended for each in parts for ended in each.background))
        total.eight_bits = next((each.eight_bits for each in parts if each.eight_bits), None)
        shares = ", ".join(f"{each.graph_calls} on {card}" for card, each in sorted(by_card.items()))
        total.note(f"That is for {plural(len(parts), 'card')}: {shares}.")
        for each in parts:
            total.graph_costs |= each.graph_costs
            for reason, blocks in each.fallbacks.items():
                total.fallbacks.setdefault(reason, set()).update(blocks)
            for note in each.notes:
                total.note(note)
        if gains := [each.gain for each in parts if each.gain]:
            total.gain = whole = _together(gains, gain.total_cost(total.graph_costs))
            self.engine.stats.timings.publish(whole.model, whole.resolution, lambda: whole)
        return total


def _together(gains: list[gain.Gain], cost: float | None) -> gain.Gain:
    """A step ends when its slowest card does, with Kiln and without."""
    if unknown := next((each for each in gains if each.seconds is None), None):
        return replace(unknown, compile_seconds=cost)
    slowest = max(gains, key=lambda each: each.seconds or 0)
    kiln, host = slowest.seconds or 0, max((each.seconds or 0) + (each.saved_seconds or 0) for each in gains)
    speedup = host / kiln
    return replace(
        slowest, state=gain.verdict(speedup), compile_seconds=cost, speedup=speedup, saved_seconds=host - kiln
    )
