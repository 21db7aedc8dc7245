"""Without dynamic VRAM: brings a block's offloaded layers to the card on one stream.

The host's cast changes streams at each layer. All of them would then wait for this block's graph, and the next block's
weights could not start before it has ended.
"""

from collections.abc import Sequence
from typing import Any

import comfy.model_management as management
import torch

from ...trace.host import Cast
from . import overlap


class _Arrived:
    """A layer as it would be on the card. The host's cast converts and patches it there, on the current stream."""

    def __init__(self, layer: Any, weight: Any, bias: Any) -> None:
        self._layer, self.weight, self.bias = layer, weight, bias

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def is_offloaded(cast: Cast) -> bool:
    layer, device = cast.layer, cast.arguments["device"]
    stored = (each.device for each in (layer.weight, layer.bias) if each is not None)
    return not management.is_device_cpu(device) and all(map(management.is_device_cpu, stored))


def _size(tensor: Any) -> int:
    # A quantised weight gives the size that it would have unpacked.
    return 0 if tensor is None else int(getattr(tensor, "_qdata", tensor).nbytes)


class Upload:
    def __init__(self, casts: Sequence[Cast]) -> None:
        self._layers = list(dict.fromkeys(cast.layer for cast in casts))
        self._device: torch.device = casts[0].arguments["device"]
        self._stream: Any = None
        self.arrived: dict[Any, _Arrived] = {}

    def start(self) -> None:
        device = self._device
        if overlap.has_room(sum(_size(layer.weight) + _size(layer.bias) for layer in self._layers), device):
            self._stream = management.get_offload_stream(device)
        non_blocking = management.device_supports_non_blocking(device)

        def send(tensor: Any) -> Any:
            if tensor is None:
                return None
            return management.cast_to(tensor, None, device, non_blocking=non_blocking, stream=self._stream)

        for layer in self._layers:
            self.arrived[layer] = _Arrived(layer, send(layer.weight), send(layer.bias))
        management.sync_stream(device, self._stream)

    def finish(self) -> None:
        if self._stream is not None:
            # The memory goes back to this stream, whose next upload would overwrite what the graph reads.
            self._stream.wait_stream(management.current_stream(self._device))
