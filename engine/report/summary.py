"""What one run did, in a line or two."""

from concurrent.futures import Future
from dataclasses import dataclass, field

from ..errors import Code
from .eight_bits import EightBits
from .gain import Gain
from .reasons import Reason

# How a build has ended, unless it has failed.
BUILT, CANCELLED = "built", "cancelled"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


@dataclass
class Summary:
    graph_calls: int = 0
    eager_calls: int = 0
    call_outs: int = 0
    compiled: int = 0
    loaded: int = 0
    compile_seconds: float = 0.0
    # One for each graph that is being built in the background, done when its build has ended in any way.
    background: "list[Future[str]]" = field(default_factory=list)
    # For each reason, the blocks that the host ran because of it.
    fallbacks: dict[Reason, set[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # What each graph that served it took to build, where that is known.
    graph_costs: dict[str, float | None] = field(default_factory=dict)
    gain: Gain | None = None
    # Only if they were asked for.
    eight_bits: EightBits | None = None

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    @property
    def building(self) -> int:
        return sum(not ended.done() for ended in self.background)

    def outlook(self) -> tuple[str, str] | None:
        """What has become of its background builds by now: in a few words, and in a sentence."""
        if count := self.building:
            return f"building {plural(count, 'graph')}", "Graphs take over in a later run."
        outcomes = {ended.result() for ended in self.background}
        if errors := outcomes - {BUILT, CANCELLED}:
            return "a build failed", f"A build in the background has failed: {min(errors).rstrip('.')}."
        if CANCELLED in outcomes:
            return "the build was stopped", "The build in the background was stopped, and the next run starts it again."
        ready = (
            "ready for the next run",
            "The compiler has ended since, and the next run uses the graphs that it built.",
        )
        return ready if outcomes else None

    def remarks(self) -> list[str]:
        return [*(self.outlook() or ())[1:]] + self.notes + ([str(self.eight_bits)] if self.eight_bits else [])

    def __str__(self) -> str:
        parts = []
        if self.compiled:
            parts.append(f"compiled {plural(self.compiled, 'graph')} in {self.compile_seconds:.0f} s")
        if self.loaded:
            parts.append(f"loaded {plural(self.loaded, 'graph')} from disk")
        if building := self.building:
            parts.append(f"compiling {plural(building, 'graph')} in the background")
        parts.append(f"graphs ran {self.graph_calls} of {plural(self.graph_calls + self.eager_calls, 'block call')}")
        if self.call_outs:
            parts[-1] += f" with {plural(self.call_outs, 'call-out')} to other code"
        text = ", ".join(parts)
        sentences = [text[0].upper() + text[1:] + "."]
        if self.fallbacks:
            # Only one is told, and none matters as much as a failed audit.
            reason, blocks = min(self.fallbacks.items(), key=lambda item: item[0].code is not Code.AUDIT)
            others = len(set().union(*self.fallbacks.values())) - 1
            subject = min(blocks) + (f" and {plural(others, 'other block')}" if others else "")
            sentences.append(
                f"{'Partly eager' if self.graph_calls else 'Eager'} ({subject}): {reason.text.rstrip('.')}."
            )
            sentences += [f"It comes from {reason.pack}."] if reason.pack else []
        return " ".join(sentences + self.remarks())
