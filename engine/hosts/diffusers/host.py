"""What the engine needs to know about the libraries under diffusers: PEFT, accelerate and transformers."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from ...trace.host import Buffers, Cast, Host, Onload, Weights
from ..interrupts import HeldInterrupt
from . import memory_savers

_RECORDING_HOOK = ("transformers.utils.output_capturing", "output_capturing_hook")


def _records_nothing(hook: Any) -> bool:
    """Once asked for hidden states, transformers leaves hooks for all kinds of output, which act only on request."""
    if (getattr(hook, "__module__", None), getattr(hook, "__name__", None)) != _RECORDING_HOOK:
        return False
    try:
        kind = hook.__closure__[hook.__code__.co_freevars.index("key")].cell_contents
        return kind not in (hook.__globals__["_active_collector"].get() or ())
    except (AttributeError, LookupError, TypeError, ValueError):
        return False


class DiffusersHost(Host):
    name = "diffusers"

    def __init__(self) -> None:
        # Kept between calls, because making one on a GPU is a copy, and a CUDA graph needs its address to stay.
        self._strengths: weakref.WeakKeyDictionary[nn.Module, dict[str, tuple[float, torch.Tensor]]]
        self._strengths = weakref.WeakKeyDictionary()
        self._interrupt = HeldInterrupt()

    @contextmanager
    def outside_scopes(self) -> Iterator[bool]:
        # In a trace torch might swallow Ctrl-C, or be left making fake tensors.
        with self._interrupt.holding():
            yield False

    def check_cancel(self) -> None:
        self._interrupt.deliver()

    def are_idle(self, hooks: dict[int, Callable[..., Any]]) -> bool:
        return all(map(_records_nothing, hooks.values()))

    def holds_strengths(self, layer: Any, name: Any) -> bool:
        # As an input of the graph, a LoRA's strength can change without a compile.
        return name == "scaling" and isinstance(layer, nn.Module) and "lora_A" in layer._modules

    def adapter_names(self, layer: Any) -> tuple[str, ...]:
        if not type(layer).__module__.startswith("peft.tuners.lora.") or "lora_A" not in getattr(layer, "_modules", ()):
            return ()
        names = tuple(layer.active_adapters)
        return () if any(hasattr(layer, name) for name in names) else names

    def is_factor(self, holder: Any, name: Any) -> bool:
        return name == "scale" and isinstance(holder, nn.Module) and "to_k_ip" in holder._modules

    def onload(self, layer: Any) -> Onload | None:
        return memory_savers.onload(layer)

    @contextmanager
    def gather(self, casts: Sequence[Cast]) -> Iterator[Weights]:
        with ExitStack() as onloads:
            yield [
                (self._strength(layer, arguments["key"], arguments["device"]),)
                if "key" in arguments
                else onloads.enter_context(memory_savers.onloaded(layer, arguments["names"]))
                for layer, arguments in casts
            ]

    def gather_in_place(self, casts: Sequence[Cast], buffers: Buffers) -> AbstractContextManager[Weights | None]:
        return self.gather(casts) if all("key" in arguments for _, arguments in casts) else nullcontext()

    def _strength(self, layer: Any, adapter: str, device: torch.device) -> torch.Tensor:
        value = layer.scaling[adapter]
        weight = layer.lora_A[adapter].weight if adapter in layer.lora_A else layer.lora_embedding_A[adapter]
        dtype = torch.promote_types(weight.dtype, torch.float32)
        known = self._strengths.setdefault(layer, {})
        old, tensor = known.get(adapter, (None, weight))
        if old != value or tensor.device != device or tensor.dtype != dtype:
            tensor = torch.full((), value, dtype=dtype, device=device)
            known[adapter] = value, tensor
        return tensor


HOST = DiffusersHost()
