"""Nodes that only the benchmarks need: a counter and an input."""

from typing import Any

import torch
from aiohttp import web
from comfy.patcher_extension import WrappersMP
from server import PromptServer
from torch.utils.flop_counter import FlopCounterMode

_counted = {"flops": 0}


@PromptServer.instance.routes.get("/bench/flops")
async def _flops(request: web.Request) -> web.Response:
    return web.json_response(_counted)


class CountFlops:
    """Counts a whole run's matmuls, convolutions and attention."""

    CATEGORY, FUNCTION, RETURN_TYPES = "benchmarks", "patch", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:  # noqa: N802
        return {"required": {"model": ("MODEL",)}}

    def patch(self, model: Any) -> tuple[Any]:
        def count(executor: Any, *args: Any, **kwargs: Any) -> Any:
            with FlopCounterMode(display=False) as counter:
                result = executor(*args, **kwargs)
            _counted["flops"] += counter.get_total_flops()
            return result

        model = model.clone()
        model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "flops", count)
        return (model,)


class SeededLatent:
    CATEGORY, FUNCTION, RETURN_TYPES = "benchmarks", "make", ("LATENT",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:  # noqa: N802
        return {"required": {"seed": ("INT", {}), "side": ("INT", {})}}

    def make(self, seed: int, side: int) -> tuple[dict[str, torch.Tensor]]:
        return ({"samples": torch.randn(1, 4, side, side, generator=torch.Generator().manual_seed(seed))},)


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (CountFlops, SeededLatent)}
