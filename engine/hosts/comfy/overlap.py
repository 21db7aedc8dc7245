"""Whether a block's weights may come to the card while the block before it still runs.

The processor is far ahead of the card, so nothing has to be fetched early, and no next block has to be guessed. It is
enough that each block's weights take one of the host's streams in turn: that stream has last waited for the block
before the last.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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


@functools.cache
def _spare_stream(device: torch.device) -> torch.cuda.Stream:
    # Torch hands out a priority's streams in turn, so one of the host's priority might be one of the host's.
    stream: Any = torch.cuda.Stream(device, priority=-1)
    stream.as_context = torch.cuda.stream
    return stream  # type: ignore[no-any-return]


@contextmanager
def _lending_a_stream() -> Iterator[None]:
    """To the threads that ask. It has a buffer of its own, which the host frees with its others.

    No stream at all will not do: comfy-aimdo then reads a weight into RAM, and never copies it to the card.
    """

    def get_offload_stream(device: torch.device) -> Any:
        if not on_spare_stream.is_this_threads():
            return own(device)
        _spare_stream(device).wait_stream(management.current_stream(device))
        return _spare_stream(device)

    own, management.get_offload_stream = management.get_offload_stream, get_offload_stream
    try:
        yield
    finally:
        management.get_offload_stream = own


on_spare_stream = SharedChange(_lending_a_stream)
