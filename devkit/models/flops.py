"""Counts the FLOPs that the host runs itself. Torch's own counter hooks every module, which Kiln would not compile."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.flop_counter import flop_registry, sdpa_flop_count


class _Counter(TorchDispatchMode):
    total = operators = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, packet = kwargs or {}, func.overloadpacket
        self.operators += 1
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented
        if any(word in func.namespace for word in ("c10d", "fsdp", "profiler")):
            return func(*args, **kwargs)
        if func.namespace != "aten" and packet not in flop_registry:
            return self._inside(func, args, kwargs)
        if packet is torch.ops.aten._int_mm:
            self.total += 2 * args[0].numel() * args[1].shape[1]
        elif packet is torch.ops.aten.scaled_dot_product_attention:
            query, key, value = (tensor.shape for tensor in args[:3])
            self.total += sdpa_flop_count(query, (*query[:2], *key[2:]), (*query[:2], *value[2:]))
        elif packet not in flop_registry:
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        if packet in flop_registry:
            self.total += flop_registry[packet](*args, **kwargs, out_val=result)
        return result

    def _inside(self, custom: Any, args: Any, kwargs: Any) -> Any:
        before = self.operators
        with self:
            result = custom.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        if self.operators == before:
            raise NotImplementedError(f"{custom} works outside torch's operators, so it needs a formula of its own")
        return result


def uncounted(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes():
            return function(*args, **kwargs)

    return call


def flops_outside_graphs(run: Callable[[], Any]) -> int:
    """Matrix products, convolutions and attention. Graphs must exist already, or their verification counts too."""

    from kiln.engine.runtime.execution import Compiled

    with mock.patch.object(Compiled, "__call__", uncounted(Compiled.__call__)), _Counter() as counter:
        run()
    return counter.total
