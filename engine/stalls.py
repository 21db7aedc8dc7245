"""Tells whether a thread in a model call may be waiting for a helper thread, which must then not wait for it.

Nothing marks a helper as one, so this goes by where the other thread stands. A wrong guess costs one call's speed.
"""

import sys
from types import CodeType, FrameType

POLL_S = 0.02
# A thread that stays in one of the model's functions for this many looks is taken to be waiting there.
_PATIENCE = 100
_WAITS = {("threading", name) for name in ("wait", "join", "_wait_for_tstate_lock")} | {("selectors", "select")}
_ENGINE = __name__.rpartition(".")[0]
# Generated code has the last two names.
_OWN = (f"{_ENGINE}.", "kiln_graph", "None")

Place = tuple[CodeType, int]


class StallDetector:
    """For one wait. `known` has the places at which threads have proved to be waiting for a helper."""

    def __init__(self, known: set[Place]) -> None:
        self._known = known
        self._seen: dict[int, tuple[FrameType | None, int]] = {}

    def is_stalled(self, thread: int) -> bool:
        frame, is_waiting = _standing(thread)
        last, looks = self._seen.get(thread, (None, 0))
        looks = looks + 1 if frame is last else 0
        self._seen[thread] = frame, looks
        return frame is not None and (is_waiting or looks >= _PATIENCE or (frame.f_code, frame.f_lineno) in self._known)

    def learn(self) -> None:
        """After a call that went ahead. A thread that has still not moved was waiting, and not computing."""
        for thread, (frame, looks) in self._seen.items():
            if frame and looks >= _PATIENCE and _standing(thread)[0] is frame:
                self._known.add((frame.f_code, frame.f_lineno))


def _standing(thread: int) -> tuple[FrameType | None, bool]:
    """The innermost frame outside the standard library, or None in work that ends by itself; and whether it waits."""
    frame = sys._current_frames().get(thread)
    is_waiting = frame is not None and (_module(frame), frame.f_code.co_name) in _WAITS
    while frame and (package := _module(frame).partition(".")[0]) in sys.stdlib_module_names:
        frame = None if "importlib" in package else frame.f_back
    # Two threads may each be waiting for the other's model.
    if frame and _module(frame).startswith(_OWN) and _module(frame) != f"{_ENGINE}.threads":
        return None, False
    return frame, is_waiting


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
