"""What Kiln gained in a run, as figures and in words."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

# A smaller difference between two times is a tie.
NOISE = 0.05

State = Literal["measuring", "faster", "tie", "slower", "waiting", "no graphs", "off"]

_WITHOUT_FIGURE = {
    "measuring": "Still measuring the gain.",
    "waiting": "Still measuring the gain, once all graphs run.",
    "no graphs": "No gain in this run, because no graph served it.",
    "off": "The gain is not measured, because KILN_AUDIT is off.",
}
_BRIEFLY = {
    "measuring": "measuring",
    "waiting": "measuring",
    "tie": "no gain",
    "slower": "slower",
    "no graphs": "no graphs ran",
    "off": "not measured",
}


def duration(seconds: float) -> str:
    if seconds >= 120:
        return f"{seconds / 60:.1f} min"
    if seconds >= 0.1:
        return f"{seconds:.{0 if seconds >= 10 else 1}f} s"
    return f"{seconds * 1000:.{0 if seconds >= 0.001 else 2}f} ms"


def verdict(speedup: float) -> State:
    return "faster" if speedup > 1 + NOISE else "slower" if speedup < 1 / (1 + NOISE) else "tie"


def total_cost(costs: Mapping[str, float | None]) -> float | None:
    """Unknown if that of any graph is."""
    known = [seconds for seconds in costs.values() if seconds is not None]
    return sum(known) if costs and len(known) == len(costs) else None


@dataclass(frozen=True)
class Gain:
    model: str
    resolution: str
    state: State
    # Of the model, in this run.
    calls: int
    # What the run's graphs took to build, whenever that was.
    compile_seconds: float | None = None
    # Estimates for the whole run, without work that is done only once.
    speedup: float | None = None
    seconds: float | None = None
    saved_seconds: float | None = None
    # The share of a step's time that is spent in graphs.
    in_graphs: float | None = None
    # For loading graphs that this model had used before, and that were freed since. The estimates include it.
    reload_seconds: float | None = None

    def fields(self) -> dict[str, Any]:
        return asdict(self)

    def briefly(self) -> str:
        return _BRIEFLY.get(self.state) or f"{self._factor()} as fast"

    def _factor(self) -> str:
        speedup = self.speedup or 1
        return f"{speedup:.{1 if speedup >= 1.5 else 2}f}x"

    def __str__(self) -> str:
        if self.state in ("waiting", "no graphs", "off"):
            return _WITHOUT_FIGURE[self.state]
        if self.compile_seconds is None:
            return f"{self._estimate()} What compiling cost is unknown: an older Kiln built the graphs."
        return f"{self._estimate()} Compiling cost {duration(self.compile_seconds)} of the compiler's time."

    def _estimate(self) -> str:
        if self.speedup is None or self.saved_seconds is None:
            return _WITHOUT_FIGURE["measuring"]
        if self.reload_seconds:
            reload = f"it spent {duration(self.reload_seconds)} on loading freed graphs again"
            if self.state == "faster":
                return f"Estimate: this run was about {self._factor()} as fast as without Kiln, although {reload}."
            return f"Estimate: no gain in this run, where {reload}."
        if self.state == "tie":
            return "Estimate: no gain, about as fast as without Kiln."
        subject, difference = "a step" if self.calls > 1 else "a run", duration(abs(self.saved_seconds))
        if self.state == "slower":
            return f"Estimate: no gain, {subject} takes about {1 / self.speedup:.2f}x as long as without Kiln."
        figure = self._factor()
        return f"Estimate: {subject} is about {figure} as fast as without Kiln, which saves {difference} a run."
