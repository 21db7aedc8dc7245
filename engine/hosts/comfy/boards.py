"""The boards of the latest prompts. Each change goes to the client that queued the prompt."""

import functools
import sys
from collections import deque
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from ... import forks
from ...report.stats import log
from . import contract, workflow
from .board import STOPPED, SWITCH, Board, Message

_KEPT = 256
_CLEARED = "Kiln's cache has been freed."

Arguments = ParamSpec("Arguments")
ResultT = TypeVar("ResultT")


def harmless(function: Callable[Arguments, ResultT]) -> Callable[Arguments, ResultT | None]:
    """For code that only informs, and must not cost the image."""

    @functools.wraps(function)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> ResultT | None:
        try:
            return function(*args, **kwargs)
        except Exception:
            log.exception("Kiln could not update the text on its nodes")
            return None

    return guarded


def server() -> Any:
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def send(event: str, data: dict[str, Any], client_id: str | None) -> None:
    if server() is not None and not contract.problem(contract.STATUS):
        # Not the host's progress text, which its front end renders as markup.
        server().send_sync(event, data, client_id)


def executing_node() -> str | None:
    """The context is not handed on to the threads that a node starts."""
    context = contract.find("comfy_execution.utils:get_executing_context", lambda: None)()
    return getattr(context, "node_id", None) or getattr(server(), "last_node_id", None)


class Boards:
    def __init__(self) -> None:
        self.running: Board | None = None
        self._lock = forks.new_lock()
        self._kept: deque[Board] = deque(maxlen=_KEPT)
        self._at_end: list[Callable[[], None]] = []

    @harmless
    def begin(self, prompt_id: str, client_id: str | None, prompt: workflow.Prompt, is_auto: bool = False) -> None:
        self.end()
        with self._lock:
            board = self.running = Board(prompt_id, client_id, prompt, is_auto)
            board.inherit(reversed(self._kept))
            # A prompt without Kiln matters only as the end of an earlier one's texts.
            if board.cards or any(each.cards and each.client_id == client_id for each in self._kept):
                self._kept.append(board)
                self._publish(board, [])

    @harmless
    def end(self) -> None:
        calls, self._at_end = self._at_end, []
        for call in calls:
            harmless(call)()
        with self._lock:
            if (board := self.running) is None:
                return
            unfinished = [owner for owner, card in board.cards.items() if card.progress]
            for owner in unfinished:
                board.add(owner, Message(STOPPED, is_finished=False), executing_node())
            self.running = None
            board.end()
            if board.cards:
                self._publish(board, unfinished + board.rewrite())

    def at_end(self, call: Callable[[], None]) -> None:
        if self.running:
            self._at_end.append(call)

    def _publish(self, board: Board, changed: list[str]) -> None:
        """web/status.js shows the second kind of message, which also tells what is gone."""
        for owner in changed:
            send("kiln.status", board.message(owner), board.client_id)
        send("kiln.texts", board.snapshot(), board.client_id)

    def add(self, signature: str, entry: Message, executing: str | None = None) -> None:
        with self._lock:
            if board := self.running:
                executing = executing or executing_node()
                for owner in (owners := board.owners(signature, executing)):
                    board.add(owner, entry, executing)
                self._publish(board, owners)

    def progress(self, signature: str, text: str) -> None:
        with self._lock:
            if board := self.running:
                for owner in (owners := board.owners(signature, executing_node())):
                    board.cards[owner].progress = text
                self._publish(board, owners)

    @harmless
    def refresh(self, entry: Message) -> None:
        """When what it tells of has changed."""
        with self._lock:
            for board in self._kept:
                cards = board.cards.items()
                if owners := [owner for owner, card in cards if any(each[0] is entry for each in card.entries)]:
                    self._publish(board, owners + board.rewrite())

    @harmless
    def freed(self) -> None:
        """Earlier prompts lose their texts. The running one's are still news, and get a remark."""
        with self._lock:
            for board in self._kept:
                owners = [owner for owner, card in board.cards.items() if card.entries]
                for owner in owners:
                    if board.is_running:
                        for entry, *_ in board.cards[owner].entries:
                            entry.is_freed = True
                    else:
                        board.cards[owner].entries = []
                        # A client that reads only the text may count on there being some.
                        send("kiln.status", board.message(owner) | {"text": _CLEARED}, board.client_id)
                if owners:
                    self._publish(board, owners if board.is_running else [])

    def snapshots(self, client_id: str) -> list[dict[str, Any]]:
        with self._lock:
            return [board.snapshot() for board in self._kept if board.client_id == client_id]

    def find(self, prompt_id: str) -> Board | None:
        with self._lock:
            return next((board for board in reversed(self._kept) if board.prompt_id == prompt_id), None)

    def of_switch(self) -> dict[str, Any]:
        """What the indicator shows, for the latest prompt of any client."""
        with self._lock:
            ours = [board for board in self._kept if SWITCH in board.cards]
            latest = ours[-1].message(SWITCH) | {"brief": ours[-1].briefly(SWITCH)} if ours else None
            return {"building": len(set().union(*(board.builds(SWITCH) for board in ours))), "latest": latest}


boards = Boards()
