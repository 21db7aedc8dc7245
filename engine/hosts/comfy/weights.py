"""Gets a block's weights through the host's own cast path, all valid at once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import comfy.model_management as management
import comfy.ops
from comfy.cli_args import args

from ...capture.host import Cast, RecordCast
from ...capture.plain import unwrapped
from ...diagnostics.stats import log
from ...errors import GatherError, first_line, is_out_of_memory
from . import transfers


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


@contextmanager
def gather(casts: Sequence[Cast]) -> Iterator[list[tuple[Any, ...]]]:
    gathering = _Gathering(casts)
    try:
        gathering.cast()
    except BaseException as error:
        gathering.abandon()
        is_cancel = isinstance(error, management.InterruptProcessingException)
        if is_cancel or not isinstance(error, Exception) or is_out_of_memory(error):
            raise
        raise GatherError(f"the host failed to cast its weights ({first_line(error)})") from error
    try:
        yield gathering.weights
    finally:
        try:
            gathering.release()
        except BaseException as error:
            gathering.abandon()
            if not isinstance(error, Exception):
                raise
            log.warning("Kiln has cleaned up after a block itself, because the host failed to: %s", first_line(error))


class _Gathering:
    def __init__(self, casts: Sequence[Cast]) -> None:
        self.weights: list[tuple[Any, ...]] = []
        self._casts = casts
        self._transfer: transfers.Transfer | None = None
        # The arguments of each `uncast_bias_weight` that is owed.
        self._held: list[tuple[Any, ...]] = []

    def cast(self) -> None:
        streamed = [cast for cast in self._casts if is_dynamic(cast.layer) and _is_streamed(cast)]
        if streamed and transfers.available():
            self._transfer = transfers.Transfer(streamed)
            self._transfer.start()
        cast_bias_weight = unwrapped(comfy.ops.cast_bias_weight)
        for cast in self._casts:
            weight, bias, receipt = cast_bias_weight(cast.layer, offloadable=True, **cast.arguments)
            self._held.append((cast.layer, weight, bias, receipt))
            if self._is_in_shared_buffer(cast):
                weight, bias = (None if each is None else each.clone() for each in (weight, bias))
                unwrapped(comfy.ops.uncast_bias_weight)(*self._held[-1])
                self._held.pop()
            self.weights.append((weight, bias))

    def _is_in_shared_buffer(self, cast: Cast) -> bool:
        """A stream's buffer goes to the next layer but one. With CUDA's own allocator each layer gets new memory."""
        if is_dynamic(cast.layer):
            return self._transfer is None and _is_streamed(cast)
        if args.cuda_malloc or not management.NUM_STREAMS:
            return False
        stored = (cast.layer.weight, cast.layer.bias)
        return any(each is not None and each.device != cast.arguments["device"] for each in stored)

    def release(self) -> None:
        """Has the host's streams wait for the graph before they free or overwrite what it reads."""
        uncast_bias_weight = unwrapped(comfy.ops.uncast_bias_weight)
        for held in self._held:
            uncast_bias_weight(*held)
        if self._transfer:
            self._transfer.finish()
        self._let_go()

    def abandon(self) -> None:
        transfers.abandon([cast.layer for cast in self._casts])
        self._let_go()

    def _let_go(self) -> None:
        self._held.clear()
        self.weights.clear()
