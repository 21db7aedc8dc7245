"""Tells the user what a compile node is doing: on the node, and once for each run in the log."""

import sys
from collections import deque
from dataclasses import dataclass

from ..runtime.run import Run
from ..stats import log

# The latest summaries, for Compile Report.
recent: deque[str] = deque(maxlen=8)


@dataclass(frozen=True)
class Display:
    node_id: str | None = None
    # Said along with every summary, such as why a graph file was not used.
    notes: tuple[str, ...] = ()

    def show(self, text: str) -> None:
        server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
        if server is not None and self.node_id is not None:
            server.send_progress_text(text, self.node_id, server.client_id)

    def progress(self, number: int, total: int) -> None:
        self.show(f"Compiling graph {number} of {total}")

    def finish(self, name: str, run: Run) -> None:
        text = " ".join((str(run.finish()), *self.notes))
        recent.append(f"{name}: {text}")
        log.info("Kiln: %s", recent[-1])
        self.show(text)
