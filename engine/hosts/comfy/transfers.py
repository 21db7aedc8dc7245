"""Dynamic VRAM: brings a block's layers to the card in one transfer, as the host's own prefetching does.

Cast one by one, later layers would overwrite the stream buffers that earlier ones still lie in. For each layer in a
transfer the host keeps a record, `_prefetch`, and one that is left behind makes it read a stale buffer for good.
"""

import functools
import importlib
import math
import sys
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import comfy.model_management as management
import comfy.ops
import torch

from ...trace.host import Cast, Substitute
from . import contract, overlap

_PINNED = 2


@functools.cache
def _prefetching() -> Any:
    return contract.find("comfy.model_prefetch")


def _prefetched(cards: Container[int | None]) -> list[Any]:
    """The layers that the host has brought to these cards ahead of their call. Other cards have other threads."""
    heads = [head for queue in getattr(_prefetching(), "PREFETCH_QUEUES", ()) for head in queue[:1]]
    try:
        layers = [layer for head in heads if isinstance(head, tuple) for layer in head[1][1]]
    except (TypeError, IndexError):
        raise RuntimeError("its record of a prefetch has changed") from None
    return [layer for layer in layers if "_v" in vars(layer) and _card(layer) in cards]


def _card(layer: Any) -> int:
    return int(layer._v[0].device)


def substitutes() -> list[Substitute]:
    """A dry run goes through the model's loop over its blocks, which must start no transfer and open no scope."""

    def nothing(*args: Any, **kwargs: Any) -> None:
        return None

    def run_core(*args: Any, core: Any = None, **kwargs: Any) -> None:
        if core is not None:
            core()

    functions = dict.fromkeys(("make_prefetch_queue", "malloc_graph_begin", "malloc_graph_end"), nothing)
    functions["prefetch_queue_pop"] = run_core
    return [Substitute(_prefetching(), *pair) for pair in functions.items() if hasattr(_prefetching(), pair[0])]


class _Staged(dict[str, Any]):
    """The host's record of a transfer, for a layer whose LoRA it would add into the transfer buffer at every cast."""

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        return value.clone() if key == "xfer_dest" else value


def _patches(layer: Any) -> list[Any]:
    return [patch for name in ("weight", "bias") if (patch := getattr(layer, f"{name}_lowvram_function", None))]


def allow_repeats(layers: Iterable[Any]) -> None:
    """Lets layers be cast more than once from one transfer. The host drops its record when the block is done."""
    for layer in layers:
        staged = vars(layer).get("_prefetch")
        # With a signature the layer has a place in VRAM, and the host knows that it is patched after the first cast.
        if type(staged) is dict and staged["signature"] is None and _patches(layer):
            layer._prefetch = _Staged(staged)


class Transfer:
    def __init__(self, casts: Sequence[Cast]) -> None:
        self._uses = Counter(cast.layer for cast in casts)
        # Layers that the host has prefetched are its own to clean up. It may yet run them, and so may a second gather.
        self._layers = [layer for layer in self._uses if "_prefetch" not in vars(layer)]
        self._device: torch.device = casts[0].arguments["device"]
        self._stream: Any = None

    def start(self) -> None:
        if self._layers:
            non_blocking = management.device_supports_non_blocking(self._device)
            overlap.hold_back_if_off(self._device)
            # One of the host's streams may hold a block that it has prefetched in its buffer.
            with overlap.on_spare_stream.entered() if _prefetched({_card(self._layers[0])}) else nullcontext():
                self._stream = comfy.ops.cast_modules_with_vbar(self._layers, None, self._device, None, non_blocking)
            management.sync_stream(self._device, self._stream)
            if not all({"signature", "resident"} <= layer._prefetch.keys() for layer in self._layers):
                raise RuntimeError("its record of a transfer has changed")
        once = {layer for layer in self._layers if self._uses[layer] == 1}
        allow_repeats(layer for layer in self._uses if layer not in once)

    def finish(self) -> None:
        if self._stream is not None:
            # The next transfer on this stream overwrites the buffer, so it has to wait for the graph.
            self._stream.wait_stream(management.current_stream(self._device))
        if self._layers:
            clean_up = _prefetching().cleanup_prefetched_modules
            clean_up(None, self._layers) if _takes_block(clean_up) else clean_up(self._layers)


@functools.lru_cache(1)
def _takes_block(clean_up: Any) -> bool:
    return not contract.fits(clean_up, contract.CLEAN_UP_LAYERS)


def abandon(layers: list[Any]) -> None:
    """Called while a failure is handled, makes the host transfer these layers anew. It does without the host's casts.

    What the host has prefetched goes too, since the casts that follow reuse its buffers.
    """
    if not (layers and torch.cuda.is_initialized()):
        cards = set[int]()
    else:
        cards = {_card(layer) for layer in layers if "_v" in vars(layer)} or {torch.cuda.current_device()}
    for card in cards:
        # In place of the waits between streams that have not been made.
        with suppress(RuntimeError):
            torch.cuda.synchronize(card)
    with suppress(RuntimeError):
        layers = layers + _prefetched(cards)
    layers = [layer for layer in dict.fromkeys(layers) if "_v" in vars(layer)]
    # The host looks for a Cancel only between layers. Any other failure may have come in mid-transfer.
    if not isinstance(sys.exc_info()[1], management.InterruptProcessingException):
        _drop_copies_in_ram(set(layers))
    for layer in layers:
        if (record := vars(layer).pop("_prefetch", None)) is None:
            continue
        # The host marks a layer as resident before it has added the LoRA.
        layer._v_signature = None
        if record.get("signature") is not None:
            _unpin(layer)
    for layer in layers:
        for patch in _patches(layer):
            patch.prepared_patches = None
        # A layer is pinned before it has a record, and after that is gone.
        with suppress(Exception):
            if any(page & _PINNED for page in layer._v[0].get_residency()):
                _unpin(layer)


def _drop_copies_in_ram(layers: set[Any]) -> None:
    """The host lists a layer's pinned copy before it fills it, and would go on reading one that was left half full."""
    for patcher in management.loaded_models():
        if patcher and patcher.is_dynamic() and not layers.isdisjoint(patcher.model.modules()):
            patcher.partially_unload_ram(math.inf)


def _unpin(layer: Any) -> None:
    # A page that stays pinned costs memory, and changes no result.
    with suppress(Exception):
        importlib.import_module("comfy_aimdo.model_vbar").vbar_unpin(layer._v)
