"""Tells the user what a Kiln node is doing: on the node, and once for each run in the log."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...report.stats import log
from ...report.summary import Summary
from . import contract
from .board import STOPPED, Message
from .boards import boards, harmless, send, server

if TYPE_CHECKING:
    from ...runtime.runner import Runner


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
    # The node whose work it tells of, if that may have ended by then.
    source: str | None = None

    @classmethod
    def of(cls, node_id: str | None, *notes: str) -> "Display":
        """For the node that is executing."""
        board = boards.running
        return cls(board.signature(node_id), None, notes) if board else cls(None, node_id, notes)

    @harmless
    def show(self, text: str, **details: Any) -> None:
        """`details` are a Message's."""
        if self.signature:
            boards.add(self.signature, Message(text, **details), self.source)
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

    def finish(self, name: str, run: "Runner", is_finished: bool, model: int) -> None:
        self._tell(name, run, run.finish(), is_finished, model)

    @harmless
    def _tell(self, name: str, run: "Runner", summary: Summary, is_finished: bool, model: int) -> None:
        changes = contract.problems(contract.ATTENTION, contract.ROOM, *([contract.PROMPTS] if server() else []))
        remarks = (*self.notes, *changes, *[STOPPED] * (not is_finished))
        entry = Message(" ".join(remarks), summary, is_finished, model)
        run.engine.stats.runs.append(f"{name}: {entry.text}")
        log.info("Kiln: %s: %s", name, entry.text)
        if self.collect:
            self.collect(summary)
        elif self.signature:
            boards.add(self.signature, entry, self.source)
            for ended in summary.background:
                ended.add_done_callback(lambda _: boards.refresh(entry))
        else:
            self.show(f"{entry.text}\n{entry.gain}" if entry.gain else entry.text)
