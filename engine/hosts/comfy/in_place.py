"""Weights that already lie on the device as they are needed, for which the host's cast would only cost time.

Each call reads the layer afresh, and asks dynamic VRAM whether its pages have stayed.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import comfy.model_management as management
import comfy.ops
import torch

from ... import forks
from ...callouts.candidates import DYNAMO
from ...guard.plain import unwrapped
from ...private import foreach_copy_
from ...trace.host import Buffers, Cast, Weights
from . import contract

# The layers for which the host's cast has been seen to hand back the very tensors that `take` would.
_handed_back: weakref.WeakSet[Any] = weakref.WeakSet()
# How often `without_evictions` has been entered for each model's pages.
_holds: Counter[Any] = Counter()
_holding = forks.new_lock()


@functools.cache
def _pages() -> Any:
    return contract.find("comfy_aimdo.model_vbar")


def has_hosts_cast() -> bool:
    """A pack that has replaced the cast gets every call, with the layer itself."""
    cast = unwrapped(comfy.ops.cast_bias_weight)
    # Other compile nodes hide it from Dynamo until a restart, which changes no result.
    while (names := getattr(cast, "__globals__", {})).get("__name__") == DYNAMO:
        cast = getattr(cast, "__wrapped__", None)
    return names is vars(comfy.ops)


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
    weight, bias = stored = _stored(layer)
    if layer not in _handed_back or weight is None or weight.dtype != arguments["dtype"]:
        return None
    if bias is not None and bias.dtype != arguments["bias_dtype"]:
        return None
    return stored if _is_on_device(layer, stored, arguments["device"], pins) else None


def _is_on_device(layer: Any, stored: tuple[Any, Any], device: torch.device, pins: list[Any]) -> bool:
    """With its patches, if it has any."""
    state, (weight, bias) = layer.__dict__, stored
    if layer.weight_function or layer.bias_function or weight.device != device:
        return False
    if bias is not None and bias.device != device:
        return False
    if "_v" not in state:
        return True
    # The host drops the signature when the layer's LoRA changes, and a page that was evicted comes back with another.
    known = state["_v_signature"]
    if known is None or "_prefetch" in state or layer.weight.device == device:
        return False
    if (signature := _pages().vbar_fault(state["_v"])) is None:
        return False
    pins.append(state["_v"])
    return bool(_pages().vbar_signature_compare(signature, known))


@contextmanager
def without_evictions() -> Iterator[None]:
    """Short of memory, dynamic VRAM waits for the card, which spoils a capture. It also gives up each pinned page that
    it passes, so with all of them pinned the whole model would go. It catches up at the first allocation afterwards.
    """
    models = (patcher.model for patcher in management.loaded_models() if patcher)
    spaces = {space for model in models for space in getattr(model, "dynamic_vbars", {}).values()}
    try:
        with _holding:
            _holds.update(spaces)
            for space in spaces:
                space.set_watermark_limit(space.max_size)
        yield
    finally:
        with _holding:
            _holds.subtract(spaces)
            for space in (space for space in spaces if _holds[space] <= 0):
                del _holds[space]
                space.set_watermark_limit(0)


@contextmanager
def gather(casts: Sequence[Cast], buffers: Buffers) -> Iterator[Weights | None]:
    """Gives None unless all are in place. Quantised checkpoints often keep their norms in another type."""
    pins: list[Any] = []
    copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def converted(layer: Any, arguments: dict[str, Any]) -> tuple[Any, ...] | None:
        weight, _ = stored = _stored(layer)
        is_plain = all(each is None or type(each) in (torch.Tensor, torch.nn.Parameter) for each in stored)
        if weight is None or not is_plain or weight.dim() != 1:
            return None
        if not _is_on_device(layer, stored, arguments["device"], pins):
            return None
        wanted = list(zip(stored, (arguments["dtype"], arguments["bias_dtype"]), strict=True))
        kind = tuple((each.shape, dtype) for each, dtype in wanted if each is not None)
        if kind not in (kept := buffers.setdefault(layer, {})):
            with torch.inference_mode(False):
                kept[kind] = tuple(each if each is None else torch.empty_like(each, dtype=to) for each, to in wanted)
        copies.extend(pair for pair in zip(kept[kind], stored, strict=True) if pair[1] is not None)
        return kept[kind]  # type: ignore[no-any-return]

    try:
        found = (take(*cast, pins) or converted(*cast) for cast in casts)
        weights: list[Any] = list(takewhile(bool, found)) if has_hosts_cast() else []
        if (is_whole := len(weights) == len(casts)) and copies:
            foreach_copy_([target for target, _ in copies], [source for _, source in copies])
        with without_evictions():
            yield weights if is_whole else None
    finally:
        unpin(pins)


def unpin(pins: list[Any]) -> None:
    while pins:
        _pages().vbar_unpin(pins.pop())
