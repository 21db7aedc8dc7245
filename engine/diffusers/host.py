"""Makes the strength of a PEFT LoRA an input of the graph, so that another strength compiles nothing."""

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from ..host import Cast, Host


class PeftHost(Host):
    def __init__(self) -> None:
        # Kept between calls, because making one on a GPU is a copy, and a CUDA graph needs its address to stay.
        self._strengths: weakref.WeakKeyDictionary[nn.Module, dict[str, tuple[float, torch.Tensor]]]
        self._strengths = weakref.WeakKeyDictionary()

    def holds_strengths(self, layer: Any, name: Any) -> bool:
        return name == "scaling" and isinstance(layer, nn.Module) and "lora_A" in layer._modules

    def gather(self, casts: Sequence[Cast]) -> AbstractContextManager[list[tuple[Any, ...]]]:
        return nullcontext([(self._strength(layer, arguments["key"]),) for layer, arguments in casts])

    def _strength(self, layer: Any, adapter: str) -> torch.Tensor:
        value = layer.scaling[adapter]
        weight = layer.lora_A[adapter].weight if adapter in layer.lora_A else layer.lora_embedding_A[adapter]
        dtype = torch.promote_types(weight.dtype, torch.float32)
        known = self._strengths.setdefault(layer, {})
        old, tensor = known.get(adapter, (None, weight))
        if old != value or tensor.device != weight.device or tensor.dtype != dtype:
            tensor = torch.full((), value, dtype=dtype, device=weight.device)
            known[adapter] = value, tensor
        return tensor


HOST = PeftHost()
