"""Gets a block's weights through the host's own cast path, all valid at once."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import comfy.model_management
import comfy.ops
import torch

from ..capture.plain import unwrapped
from ..cpu import pool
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


def is_dynamic(layer: Any) -> bool:
    """Whether dynamic VRAM manages the layer. The host then notes each transfer on it."""
    return "_v" in layer.__dict__


def _is_streamed(cast: Cast) -> bool:
    """For a layer under dynamic VRAM: whether its weights reach the device only for the length of a cast."""
    layer, device = cast.layer, cast.arguments["device"]
    return not comfy.model_management.is_device_cpu(device) and layer.weight.device != device


def mode(casts: Sequence[Cast]) -> str:
    streamed = any(is_dynamic(cast.layer) for cast in casts)
    patched = any(cast.layer.weight_function or getattr(cast.layer, "weight_lowvram_function", None) for cast in casts)
    return ("dynamic" if streamed else "cast") + (", patched" if patched else "")


class _Staged(dict[str, Any]):
    """The host's record of a transfer, for a layer whose LoRA it would add into the transfer buffer at every cast."""

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        return value.clone() if key == "xfer_dest" else value


def allow_repeats(layers: Iterable[Any]) -> None:
    """Lets layers be cast more than once from one transfer. The host drops its record when the block is done."""
    for layer in layers:
        staged = vars(layer).get("_prefetch")
        # With a signature the layer has a place in VRAM, and the host knows that it is patched after the first cast.
        if type(staged) is dict and staged["signature"] is None:
            if getattr(layer, "weight_lowvram_function", None) or getattr(layer, "bias_lowvram_function", None):
                layer._prefetch = _Staged(staged)


@contextmanager
def gather(casts: Sequence[Cast]) -> Iterator[list[tuple[Any, ...]]]:
    streamed = [cast for cast in casts if is_dynamic(cast.layer) and _is_streamed(cast)]
    if streamed:
        yield from _gather_streamed(casts, streamed)
        return
    # On a CPU the casts share the pool's pages. From the C heap they would leave it larger after every block.
    served = pool.enter()
    try:
        gathered = _cast_each(casts)
    finally:
        pool.leave(served)
    try:
        yield gathered
    finally:
        gathered.clear()


def _gather_streamed(casts: Sequence[Cast], streamed: list[Cast]) -> Iterator[list[tuple[Any, ...]]]:
    """Casting layer by layer as the host does would reuse its stream buffers while earlier layers still need them."""
    in_one_transfer = hasattr(comfy.ops, "cast_modules_with_vbar")
    # Layers that the host has prefetched are its own to clean up. It may yet run them, and so may a second gather.
    ours = {id(cast.layer): cast for cast in streamed if in_one_transfer and "_prefetch" not in vars(cast.layer)}
    uses = Counter(id(cast.layer) for cast in streamed)
    with _streamed_in(list(ours.values())):
        allow_repeats(layer for layer, _ in streamed if id(layer) not in ours or uses[id(layer)] > 1)
        if in_one_transfer:
            gathered = _cast_each(casts)
        else:
            gathered = [_copy(cast) if id(cast.layer) in uses else _cast_each([cast])[0] for cast in casts]
        try:
            yield gathered
        finally:
            gathered.clear()


def _cast_each(casts: Sequence[Cast]) -> list[tuple[Any, ...]]:
    cast_bias_weight = unwrapped(comfy.ops.cast_bias_weight)
    return [tuple(cast_bias_weight(layer, **arguments)) for layer, arguments in casts]


def _copy(cast: Cast) -> tuple[Any, ...]:
    """Older hosts stream one layer at a time, so each is copied out of the buffer before the next comes."""
    weight, bias, stream = unwrapped(comfy.ops.cast_bias_weight)(cast.layer, offloadable=True, **cast.arguments)
    try:
        return weight.clone(), None if bias is None else bias.clone()
    finally:
        unwrapped(comfy.ops.uncast_bias_weight)(cast.layer, weight, bias, stream)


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
        with _sparing_prefetched(comfy.model_prefetch.PREFETCH_QUEUES):
            non_blocking = management.device_supports_non_blocking(device)
            stream = comfy.ops.cast_modules_with_vbar(layers, None, device, None, non_blocking)
        management.sync_stream(device, stream)
        yield
    finally:
        if stream is not None:
            # The next transfer on this stream overwrites the buffer, so it has to wait for the graph.
            stream.wait_stream(management.current_stream(device))
        comfy.model_prefetch.cleanup_prefetched_modules(layers)


@contextmanager
def _sparing_prefetched(queues: list[list[Any]]) -> Iterator[None]:
    """While a stream's buffer holds a block that the host has prefetched, transfer without the streams."""
    management = comfy.model_management
    if not any(queue and isinstance(queue[0], tuple) for queue in queues):
        yield
        return
    streams, management.NUM_STREAMS = management.NUM_STREAMS, 0
    try:
        yield
    finally:
        management.NUM_STREAMS = streams
