"""Gets a block's weights through the host's own cast path, all valid at once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import comfy.model_management
import comfy.ops
import torch

from ..capture.plain import unwrapped
from ..host import Cast, RecordCast


def recorded_cast(record: RecordCast) -> Any:
    """What a traced layer calls in place of `cast_bias_weight`."""

    def cast_bias_weight(
        s: Any,
        input: Any = None,
        dtype: Any = None,
        device: Any = None,
        bias_dtype: Any = None,
        offloadable: bool = False,
        **others: Any,
    ) -> tuple[Any, ...]:
        if input is not None:
            dtype = dtype or input.dtype
            bias_dtype, device = bias_dtype or dtype, device or input.device
        # Reading these puts them in the signature: they decide the form in which the cast's results arrive.
        for stored in (s.weight, s.bias):
            getattr(stored, "shape", None)
        weight, bias = record(s, {"dtype": dtype, "device": device, "bias_dtype": bias_dtype, **others})
        return (weight, bias, None) if offloadable else (weight, bias)

    return cast_bias_weight


def _is_streamed(cast: Cast) -> bool:
    """Dynamic VRAM: the layer's weights reach the device only for the length of a cast."""
    layer, device = cast.layer, cast.arguments["device"]
    return "_v" in vars(layer) and not comfy.model_management.is_device_cpu(device) and layer.weight.device != device


def mode(casts: Sequence[Cast]) -> str:
    streamed = any("_v" in vars(cast.layer) for cast in casts)
    patched = any(cast.layer.weight_function or getattr(cast.layer, "weight_lowvram_function", None) for cast in casts)
    return ("dynamic" if streamed else "cast") + (", patched" if patched else "")


@contextmanager
def gather(casts: Sequence[Cast]) -> Iterator[list[tuple[Any, ...]]]:
    """Casting layer by layer as the host does would reuse its stream buffers while earlier layers still need them."""
    # Layers that the host has prefetched are its own to clean up.
    streamed = {id(c.layer): c for c in casts if _is_streamed(c) and not hasattr(c.layer, "_prefetch")}
    cast_bias_weight = unwrapped(comfy.ops.cast_bias_weight)
    with _streamed_in(list(streamed.values())):
        gathered = [tuple(cast_bias_weight(layer, **arguments)) for layer, arguments in casts]
        try:
            yield gathered
        finally:
            gathered.clear()


@contextmanager
def _streamed_in(casts: list[Cast]) -> Iterator[None]:
    """One transfer for the whole block, in the way of the host's own prefetching."""
    if not casts:
        yield
        return
    import comfy.model_prefetch

    management = comfy.model_management
    layers = [cast.layer for cast in casts]
    device: torch.device = casts[0].arguments["device"]
    stream = None
    try:
        stream = comfy.ops.cast_modules_with_vbar(
            layers, None, device, None, management.device_supports_non_blocking(device)
        )
        management.sync_stream(device, stream)
        yield
    finally:
        if stream is not None:
            # The next transfer on this stream overwrites the buffer, so it has to wait for the graph.
            stream.wait_stream(management.current_stream(device))
        comfy.model_prefetch.cleanup_prefetched_modules(layers)
