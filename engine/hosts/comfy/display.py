"""Tells the user what a Kiln node is doing: on the node, and once for each run in the log."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...report.stats import log
from ...report.summary import Summary
from . import contract
from .board import Message
from .boards import STOPPED, boards, harmless, send, server

if TYPE_CHECKING:
    from ...runtime.runner import Runner

_BUILT = "The compiler has ended since, and the next run uses the graphs that it has built."


@dataclass(frozen=True)
class Display:
    """It stays with a node's result in the host's cache, so it knows its node by signature."""

    signature: str | None = None
    # Only where the running prompt is not known.
    node_id: str | None = None
    # Said along with every summary, such as why a graph file was not used.
    notes: tuple[str, ...] = ()
    # For a node that samples by itself, and is given each summary in place of showing it.
    collect: Callable[[Summary], None] | None = None

    @classmethod
    def of(cls, node_id: str | None, *notes: str) -> "Display":
        """For the node that is executing."""
        board = boards.running
        return cls(board.signature(node_id), None, notes) if board else cls(None, node_id, notes)

    @harmless
    def show(self, text: str) -> None:
        if self.signature:
            boards.add(self.signature, Message(text))
        elif self.node_id is not None:
            send("kiln.status", {"node": self.node_id, "text": text}, getattr(server(), "client_id", None))

    @harmless
    def busy(self, text: str) -> None:
        """Shown until the next result, and no longer than the prompt runs."""
        if self.signature:
            boards.progress(self.signature, text)
        else:
            self.show(text)

    def left_alone(self, given: Any, why: str) -> Any:
        """For an object that the node can do nothing with, and hands on."""
        text = f"Left as it is: this {type(given).__name__} {why}."
        log.warning("Kiln: %s", text)
        self.show(text)
        return given

    def progress(self, number: int, total: int) -> None:
        self.busy(f"Compiling graph {number} of {total}")

    def finish(self, name: str, run: "Runner", is_finished: bool = True) -> None:
        self._tell(name, run, run.finish(), is_finished)

    @harmless
    def _tell(self, name: str, run: "Runner", summary: Summary, is_finished: bool) -> None:
        changes = contract.problems(contract.ATTENTION, contract.ROOM, *([contract.PROMPTS] if server() else []))
        remarks = (*self.notes, *changes, *[STOPPED] * (not is_finished))
        entry = Message(" ".join((str(summary), *remarks)), summary, is_finished)
        run.engine.stats.runs.append(f"{name}: {entry.text}")
        log.info("Kiln: %s: %s", name, entry.text)
        if self.collect:
            self.collect(summary)
        elif self.signature:
            boards.add(self.signature, entry)
            for ended in summary.background:
                ended.add_done_callback(lambda _: _follow(entry, summary, remarks))
        else:
            self.show(f"{entry.text}\n{entry.gain}" if entry.gain else entry.text)


@harmless
def _follow(entry: Message, summary: Summary, remarks: tuple[str, ...]) -> None:
    if all(ended.done() for ended in summary.background):
        past = dataclasses.replace(summary, background=[])
        boards.reword(entry, " ".join((str(past), _BUILT, *remarks)))
