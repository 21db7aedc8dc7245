"""Tells the user what a compile node is doing: on the node, and once for each run in the log."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...diagnostics.stats import log
from . import contract

if TYPE_CHECKING:
    from ...runtime.run import Run


def _server() -> Any:
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


@dataclass(frozen=True)
class Display:
    node_id: str | None = None
    # Said along with every summary, such as why a graph file was not used.
    notes: tuple[str, ...] = ()

    def show(self, text: str) -> None:
        if (server := _server()) is not None and self.node_id is not None and not contract.problem(contract.STATUS):
            # Not the host's progress text, which its front end renders as markup. web/status.js shows this.
            server.send_sync("kiln.status", {"node": self.node_id, "text": text}, server.client_id)

    def left_alone(self, given: Any, why: str) -> Any:
        """For an object that the node can do nothing with, and hands on."""
        text = f"Left as it is: this {type(given).__name__} {why}."
        log.warning("Kiln: %s", text)
        self.show(text)
        return given

    def progress(self, number: int, total: int) -> None:
        self.show(f"Compiling graph {number} of {total}")

    def finish(self, name: str, run: "Run") -> None:
        changes = contract.problems(contract.ATTENTION, contract.ROOM, *([contract.PROMPTS] if _server() else []))
        text = " ".join((str(run.finish()), *self.notes, *changes))
        run.engine.stats.runs.append(f"{name}: {text}")
        log.info("Kiln: %s: %s", name, text)
        self.show(text)
