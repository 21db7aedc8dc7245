"""ComfyUI as the engine sees it."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import comfy.memory_management
import comfy.model_management
import comfy.ops
import torch

from ...guard.plain import unwrapped
from ...trace.host import Buffers, Cast, Host, RecordCast, Substitute, Weights
from . import attention, contract, in_place, kitchen, overlap, room, scopes, transfers, weights

# comfy_kitchen's operators that are only elementwise arithmetic, which Inductor fuses with their neighbours.
_OPENED = frozenset(
    f"{stem}{split}{one}" for stem in ("apply_rope", "rms_rope") for split in ("", "_split_half") for one in ("", "1")
)


def _innermost(function: Any) -> Any:
    """Packs put partials around the host's functions, and decorators, whose code other functions share."""
    function = inspect.unwrap(function)
    return _innermost(function.func) if isinstance(function, functools.partial) else function


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


class ComfyHost(Host):
    name = "ComfyUI"
    labels = frozenset({"block", "block_index", "transformer_index"})

    def unsupported(self, root: torch.nn.Module, device: torch.device) -> str | None:
        if problem := contract.problem(contract.BLOCKS):
            return problem
        # A VAE's layers are handed to dynamic VRAM only after its run has begun.
        may_stream = not comfy.model_management.is_device_cpu(device) and comfy.memory_management.aimdo_enabled
        problem = contract.problem(contract.DYNAMIC_VRAM)
        return problem if problem and (may_stream or any(map(weights.is_dynamic, root.modules()))) else None

    def begin_step(self) -> None:
        overlap.begin_step()

    def outside_scopes(self) -> AbstractContextManager[bool]:
        return scopes.outside()

    def spare_memory(self, device: torch.device) -> float:
        return super().spare_memory(device) - room.kept_free()

    def without_evictions(self) -> AbstractContextManager[None]:
        return in_place.without_evictions()

    def recover(self, module: torch.nn.Module) -> None:
        transfers.abandon(list(module.modules()))

    def check_cancel(self) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()

    def is_busy(self) -> bool:
        server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
        return bool(server and server.prompt_queue.get_tasks_remaining())

    def makes_room_for_workers(self) -> bool:
        # At the end of a prompt.
        return self.is_busy() and not contract.problem(contract.PROMPTS, contract.ROOM)

    def is_cancelling(self) -> bool:
        return bool(comfy.model_management.processing_interrupted())

    def is_cancel(self, error: BaseException) -> bool:
        return isinstance(error, comfy.model_management.InterruptProcessingException)

    def substitutes(self, record_cast: RecordCast) -> list[Substitute]:
        return [
            Substitute(comfy.ops, "cast_bias_weight", weights.recorded_cast(record_cast)),
            Substitute(comfy.ops, "uncast_bias_weight", _nothing),
            Substitute(comfy.ops, "run_every_op", _nothing),
            *attention.substitutes(),
            *kitchen.substitutes(),
            *transfers.substitutes(),
        ]

    def low_memory_substitutes(self) -> list[Substitute]:
        return attention.in_small_chunks()

    def untraceable(self) -> list[Callable[..., Any]]:
        casts = [unwrapped(comfy.ops.cast_bias_weight), contract.find("comfy.ops:cast_modules_with_vbar")]
        own = map(_innermost, filter(None, (*casts, comfy.model_management.get_free_memory)))
        return list(filter(inspect.isfunction, own))

    def open_operator(self, operator: Any, args: Sequence[Any]) -> Callable[..., Any] | None:
        name = operator.overloadpacket.__name__
        if operator.namespace != "comfy_kitchen" or name not in _OPENED:
            return None
        return getattr(importlib.import_module("comfy_kitchen.backends.eager"), name, None)

    def keeps_writing_to(self, layer: Any) -> bool:
        return weights.is_dynamic(layer)

    def gather(self, casts: Sequence[Cast]) -> AbstractContextManager[Weights]:
        return weights.gather(casts)

    def gather_in_place(self, casts: Sequence[Cast], buffers: Buffers) -> AbstractContextManager[Weights | None]:
        return in_place.gather(casts, buffers)

    def allow_repeats(self, casts: Sequence[Cast]) -> None:
        transfers.allow_repeats(cast.layer for cast in casts)

    def weight_mode(self, casts: Sequence[Cast]) -> str:
        return weights.mode(casts)


HOST = ComfyHost()
