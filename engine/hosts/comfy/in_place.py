"""Weights that already lie on the device as they are needed, for which the host's cast would only cost time.

No weight is remembered here. Each call reads the layer afresh, and asks dynamic VRAM whether its pages have stayed.
"""

import functools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import comfy.ops

from ...capture.host import Cast
from ...capture.plain import unwrapped
from . import contract

# The layers for which the host's cast has been seen to hand back the very tensors that `take` would.
_handed_back: weakref.WeakSet[Any] = weakref.WeakSet()


@functools.cache
def _pages() -> Any:
    return contract.find("comfy_aimdo.model_vbar")


def has_hosts_cast() -> bool:
    """A pack that has replaced the cast gets every call, with the layer itself."""
    return getattr(unwrapped(comfy.ops.cast_bias_weight), "__globals__", None) is comfy.ops.__dict__


def _stored(layer: Any) -> tuple[Any, Any]:
    state = layer.__dict__
    return (state.get("_v_weight"), state.get("_v_bias")) if "_v" in state else (layer.weight, layer.bias)


def note(layer: Any, weight: Any, bias: Any) -> None:
    """With the results of the host's cast."""
    stored = _stored(layer)
    if weight is not None and weight is stored[0] and bias is stored[1]:
        _handed_back.add(layer)


def take(layer: Any, arguments: dict[str, Any], pins: list[Any]) -> tuple[Any, Any] | None:
    """None if the host has work to do. Either way, `pins` may have gained an entry for `unpin`."""
    if layer not in _handed_back or layer.weight_function or layer.bias_function:
        return None
    state, device = layer.__dict__, arguments["device"]
    weight, bias = stored = _stored(layer)
    if weight is None or weight.dtype != arguments["dtype"] or weight.device != device:
        return None
    if bias is not None and (bias.dtype != arguments["bias_dtype"] or bias.device != device):
        return None
    if "_v" not in state:
        return stored
    # The host drops the signature when the layer's LoRA changes, and a page that was evicted comes back with another.
    known = state["_v_signature"]
    if known is None or "_prefetch" in state or layer.weight.device == device:
        return None
    if (signature := _pages().vbar_fault(state["_v"])) is None:
        return None
    pins.append(state["_v"])
    return stored if _pages().vbar_signature_compare(signature, known) else None


@contextmanager
def gather(casts: Sequence[Cast]) -> Iterator[list[tuple[Any, ...]] | None]:
    """Gives None unless all are in place."""
    pins: list[Any] = []
    try:
        weights: list[Any] = list(takewhile(bool, (take(*cast, pins) for cast in casts))) if has_hosts_cast() else []
        yield weights if len(weights) == len(casts) else None
    finally:
        unpin(pins)


def unpin(pins: list[Any]) -> None:
    while pins:
        _pages().vbar_unpin(pins.pop())
