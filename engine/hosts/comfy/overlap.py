"""Whether a block's weights may come to the card while the block before it still runs.

The processor is far ahead of the card, so nothing has to be fetched early, and no next block has to be guessed. It is
enough that each block's weights take one of the host's streams in turn: that stream has last waited for the block
before the last.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import comfy.model_management as management
import torch

from ... import settings
from ...shared import SharedChange


class _StepState(threading.local):
    is_on = True
    # Bytes on the card. Asking takes long, so a step asks once.
    room: float | None = None


_step = _StepState()


def is_wanted() -> bool:
    return "overlap" not in settings.disabled()


def begin_step() -> None:
    _step.is_on, _step.room = is_wanted(), None


def has_room(size: int, device: torch.device) -> bool:
    """Without dynamic VRAM: whether two blocks' weights of this size fit beside what the user keeps free."""
    if not _step.is_on:
        return False
    if _step.room is None:
        _step.room = management.get_free_memory(device) - management.extra_reserved_memory()
    return 2 * size <= _step.room


def hold_back_if_off(device: torch.device) -> None:
    """Under dynamic VRAM the host picks the stream, and evicts weights to make room for its buffer."""
    if not _step.is_on:
        for stream in management.STREAMS.get(device, ()):
            stream.wait_stream(management.current_stream(device))


@contextmanager
def _withholding_streams() -> Iterator[None]:
    """Only from the threads that ask. The host's own switch, `NUM_STREAMS`, holds for all cards."""
    own = management.get_offload_stream
    management.get_offload_stream = lambda *args, **named: (
        None if without_streams.is_this_threads() else own(*args, **named)
    )
    try:
        yield
    finally:
        management.get_offload_stream = own


without_streams = SharedChange(_withholding_streams)
