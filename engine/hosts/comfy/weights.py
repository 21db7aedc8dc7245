"""Gets a block's weights through the host's own cast path, all valid at once."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import comfy.model_management as management
import comfy.ops
from comfy.cli_args import args

from ...errors import GatherError, first_line, is_out_of_memory
from ...guard.plain import unwrapped
from ...report.stats import log
from ...trace.host import Cast, RecordCast
from . import in_place, transfers, uploads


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
    return not management.is_device_cpu(device) and layer.weight.device != device


def mode(casts: Sequence[Cast]) -> str:
    streamed = any(is_dynamic(cast.layer) for cast in casts)
    patched = any(cast.layer.weight_function or getattr(cast.layer, "weight_lowvram_function", None) for cast in casts)
    return ("dynamic" if streamed else "cast") + (", patched" if patched else "")


def gather(casts: Sequence[Cast]) -> AbstractContextManager[list[tuple[Any, ...]]]:
    return _Gathering(casts)


class _Gathering:
    _transfer: transfers.Transfer | None = None
    _upload: uploads.Upload | None = None

    def __init__(self, casts: Sequence[Cast]) -> None:
        self._casts = casts
        self._weights: list[Any] = []
        self._pins: list[Any] = []
        # The arguments of each `uncast_bias_weight` that is owed.
        self._held: list[tuple[Any, ...]] = []

    def __enter__(self) -> list[tuple[Any, ...]]:
        try:
            self._gather()
        except BaseException as error:
            self._abandon()
            is_cancel = isinstance(error, management.InterruptProcessingException)
            if is_cancel or not isinstance(error, Exception) or is_out_of_memory(error):
                raise
            raise GatherError(f"the host failed to cast its weights ({first_line(error)})") from error
        return self._weights

    def __exit__(self, *raised: object) -> None:
        try:
            self._release()
        except BaseException as error:
            self._abandon()
            if not isinstance(error, Exception):
                raise
            log.warning("Kiln has cleaned up after a block itself, because the host failed to: %s", first_line(error))

    def _gather(self) -> None:
        cast_bias_weight, casts, pins = unwrapped(comfy.ops.cast_bias_weight), self._casts, self._pins
        is_own = in_place.has_hosts_cast()
        weights = self._weights = [in_place.take(*cast, pins) if is_own else None for cast in casts]
        if None not in weights:
            return
        due = {place: cast for place, cast in enumerate(casts) if weights[place] is None}
        streamed = [cast for cast in due.values() if is_dynamic(cast.layer) and _is_streamed(cast)]
        if streamed:
            self._transfer = transfers.Transfer(streamed)
            self._transfer.start()
        offloaded = [cast for cast in due.values() if not is_dynamic(cast.layer) and uploads.is_offloaded(cast)]
        if offloaded and is_own:
            self._upload = uploads.Upload(offloaded)
            self._upload.start()
        for place, cast in due.items():
            weights[place] = self._cast(cast_bias_weight, cast)

    def _cast(self, cast_bias_weight: Any, cast: Cast) -> tuple[Any, ...]:
        layer = self._upload.arrived.get(cast.layer, cast.layer) if self._upload else cast.layer
        weight, bias, receipt = cast_bias_weight(layer, offloadable=True, **cast.arguments)
        self._held.append((layer, weight, bias, receipt))
        if layer is not cast.layer:
            return weight, bias
        if self._is_in_shared_buffer(cast):
            weight, bias = (None if each is None else each.clone() for each in (weight, bias))
            unwrapped(comfy.ops.uncast_bias_weight)(*self._held[-1])
            self._held.pop()
        in_place.note(layer, weight, bias)
        return weight, bias

    def _is_in_shared_buffer(self, cast: Cast) -> bool:
        """A stream's buffer goes to the next layer but one. With CUDA's own allocator each layer gets new memory."""
        if is_dynamic(cast.layer) or args.cuda_malloc or not management.NUM_STREAMS:
            return False
        stored = (cast.layer.weight, cast.layer.bias)
        return any(each is not None and each.device != cast.arguments["device"] for each in stored)

    def _release(self) -> None:
        """Has the host's streams wait for the graph before they free or overwrite what it reads."""
        for held in self._held:
            unwrapped(comfy.ops.uncast_bias_weight)(*held)
        if self._transfer:
            self._transfer.finish()
        if self._upload:
            self._upload.finish()
        in_place.unpin(self._pins)
        self._let_go()

    def _abandon(self) -> None:
        with suppress(Exception):
            in_place.unpin(self._pins)
        transfers.abandon([cast.layer for cast in self._casts])
        self._let_go()

    def _let_go(self) -> None:
        self._held.clear()
        self._weights.clear()
        if self._upload:
            self._upload.arrived.clear()
