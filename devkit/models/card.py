"""A pretend graphics card, on which the host's own offloading code runs without CUDA.

The card is the device `cpu:0`, which torch tells apart from `cpu`. Only what needs the driver is replaced: streams and
the memory of dynamic VRAM. Transfers finish at once, so a buffer that the host reuses is overwritten straight away.

It serves where the mock card cannot: for the oldest host, which needs an older comfy_aimdo, and on other systems.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import pytest
import torch

CARD = torch.device("cpu", 0)


class Stream(nullcontext[None]):
    def wait_stream(self, other: Any) -> None:
        pass

    def synchronize(self) -> None:
        pass


class Buffer:
    """A stream's transfer buffer: the same offset is the same memory every time."""

    def __init__(self, *args: Any) -> None:
        self._bytes = torch.zeros(2**26, dtype=torch.uint8)

    def size(self) -> int:
        return self._bytes.numel()

    def get(self, size: int, offset: int = 0) -> torch.Tensor:
        return self._bytes[offset : offset + size]


class Card:
    """`room` is the share of a model that dynamic VRAM can keep on the card. The rest is streamed at each call."""

    def __init__(self, patch: pytest.MonkeyPatch, room: float = 0.0) -> None:
        import comfy.model_management as management
        import comfy.ops
        import comfy_aimdo.host_buffer
        import comfy_aimdo.model_vbar
        import comfy_aimdo.torch
        import comfy_aimdo.vram_buffer

        from kiln.engine.hosts.comfy import weights

        self.room = room
        self.pins: Counter[int] = Counter()
        self.faults = 0
        self._places: list[torch.Tensor] = []
        self._patch = patch
        is_cpu, current, cast, gather = management.is_device_cpu, Stream(), comfy.ops.cast_bias_weight, weights.gather

        def cast_to_card(s: Any, input: Any = None, dtype: Any = None, device: Any = None, *a: Any, **k: Any) -> Any:
            return cast(s, input, dtype, CARD, *a, **k)

        def gather_on_card(casts: Any) -> Any:
            return gather([each._replace(arguments=each.arguments | {"device": CARD}) for each in casts])

        # Activations forget the index of their device, so requests for weights are pointed at the card here.
        patch.setattr(comfy.ops, "cast_bias_weight", cast_to_card)
        patch.setattr(weights, "gather", gather_on_card)
        if hasattr(comfy.ops, "cast_modules_with_vbar"):
            import comfy.model_prefetch

            for name in ("make_prefetch_queue", "prefetch_queue_pop"):
                patch.setattr(comfy.model_prefetch, name, _on_card(getattr(comfy.model_prefetch, name)))
            patch.setattr(management, "STREAM_AIMDO_CAST_BUFFERS", {})
        patch.setattr(management, "is_device_cpu", lambda device: device != CARD and is_cpu(device))
        patch.setattr(management, "current_stream", lambda device: current)
        patch.setattr(management, "NUM_STREAMS", 2)
        patch.setattr(management, "STREAMS", {CARD: [Stream(), Stream()]})
        patch.setattr(management, "STREAM_CAST_BUFFERS", {})
        patch.setattr(management, "vram_state", management.VRAMState.NORMAL_VRAM)
        patch.setattr(management.args, "disable_pinned_memory", True)
        patch.setattr(comfy_aimdo.model_vbar, "ModelVBAR", lambda size, index: self)
        patch.setattr(comfy_aimdo.torch, "aimdo_to_tensor", self._tensor)
        patch.setattr(comfy_aimdo.vram_buffer, "VRAMBuffer", Buffer)
        patch.setattr(comfy_aimdo.host_buffer, "HostBuffer", _NoHostBuffer)

    def load(self, patcher: Any, dynamic: bool) -> Any:
        """A patcher for this card, which takes over the model of one that has just been loaded."""
        import comfy.model_patcher

        kind = comfy.model_patcher.ModelPatcherDynamic if dynamic else comfy.model_patcher.ModelPatcher
        return kind(patcher.model, CARD, torch.device("cpu"))

    def fit(self, weight_bytes: float) -> None:
        """Without dynamic VRAM: leaves so little free that only this much is there for weights and activations."""
        import comfy.model_management as management

        def get_free_memory(device: Any = None, torch_free_too: bool = False) -> Any:
            if torch_free_too:  # the default attention, choosing its chunks
                return 2**32, 2**32
            return weight_bytes - sum(loaded.model.loaded_size() for loaded in management.current_loaded_models)

        self.unload()
        self._patch.setattr(management, "get_free_memory", get_free_memory)
        self._patch.setattr(management, "minimum_inference_memory", lambda: 0)
        self._patch.setattr(management, "extra_reserved_memory", lambda: 0)
        self._patch.setattr(management, "MIN_WEIGHT_MEMORY_RATIO", 0)

    def unload(self) -> None:
        import comfy.model_management as management

        management.free_memory(1e30, CARD)

    def _tensor(self, place: Any, device: Any) -> torch.Tensor:
        return place if isinstance(place, torch.Tensor) else self._places[place[1]]

    # The rest stands for comfy_aimdo's ModelVBAR.

    def alloc(self, size: int) -> tuple[Any, int, int]:
        self._places.append(torch.zeros(size, dtype=torch.uint8))
        return self, len(self._places) - 1, size

    def fault(self, place: int, size: int) -> bytes | None:
        self.faults += 1
        if place % 4 >= 4 * self.room:
            return None
        self.pins[place] += 1
        return b"mapped"

    def unpin(self, place: int, size: int) -> None:
        self.pins[place] -= 1

    def prioritize(self) -> None:
        pass

    def loaded_size(self) -> int:
        return 0

    def free_memory(self, size: int) -> int:
        return 0


class _NoHostBuffer:
    size = 0

    def __init__(self, *args: Any) -> None:
        pass


def _on_card(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda queue, device, *rest, **named: function(queue, CARD, *rest, **named)
