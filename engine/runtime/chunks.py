"""Runs a block's token-wise children in chunks when the block would not fit the device's memory.

For the length of a call each has another `forward`. The trace goes through that, and so does the host's own block when
the two are compared.
"""

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from .. import leftovers
from ..report.stats import log
from ..trace import token_wise
from .entries import Entry
from .run import Call, Run

# Comparing a block with the host takes about this many times its largest tensor.
_NEEDED = 3
_LEAST_BYTES = 2**20
# A host that streams weights fills the device, and gives way on demand. There only a large share of it counts.
_LARGE_SHARE = 1 / 16


def _in_chunks(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # Foreign code may call the child in ways that no trace has seen.
    if kwargs or len(args) != 1 or not isinstance(args[0], torch.Tensor) or args[0].dim() < 2:
        return forward(*args, **kwargs)
    return torch.cat([forward(chunk) for chunk in token_wise.chunks_of(args[0])], -2)


class Chunks:
    """Lives for one run."""

    def __init__(self, run: Run, is_saved: Callable[[Any], bool]) -> None:
        self._run, self._is_saved = run, is_saved
        self._looked_at: weakref.WeakSet[Entry] = weakref.WeakSet()

    def begin(self, entry: Entry, call: Call) -> bool:
        """Whether the call goes on in chunks from here, for which it needs another entry."""
        if call.chunks is not None:
            return False
        if entry.token_wise is None and entry not in self._looked_at and not call.step.backend.is_capturing():
            self._looked_at.add(entry)
            if self._is_short(entry, call):
                self.find(entry, call)
        if not entry.token_wise:
            return False
        self._run.summary.note(
            f"Memory is short, so {entry.block} runs its widest layers on a part of the tokens at a time."
        )
        call.chunks = ExitStack()
        for child in map(call.module.get_submodule, entry.token_wise):
            call.chunks.enter_context(leftovers.undoing(functools.partial(vars(child).pop, "forward", None)))
            vars(child)["forward"] = functools.partial(_in_chunks, child.forward)
        return True

    def find(self, entry: Entry, call: Call) -> bool:
        """Whether there are children to run in chunks from now on."""
        entry = (entry.exact and entry.exact()) or entry
        if entry.token_wise is not None or call.chunks is not None or entry.trace.largest_bytes < _LEAST_BYTES:
            return False
        try:
            with call.step.own_work():
                entry.token_wise = token_wise.parts_of(self._run.host, *call.arguments, entry.trace)
        except Exception as error:
            if self._run.host.is_cancel(error):
                raise
            log.debug("Kiln could not look for layers of %s to run in chunks", entry.block, exc_info=True)
        return bool(entry.token_wise)

    def _is_short(self, entry: Entry, call: Call) -> bool:
        trace, run = entry.trace, self._run
        # Whoever loads a file counts on not compiling.
        if trace.largest_bytes < _LEAST_BYTES or (run.setup.saved and self._is_saved(trace)):
            return False
        free, total = run.backend_for(trace.device).memory()
        streams = bool(trace.casts) and "dynamic" in run.host.weight_mode(trace.casts_for(call.values))
        return _NEEDED * trace.largest_bytes > free and (not streams or trace.largest_bytes > _LARGE_SHARE * total)
