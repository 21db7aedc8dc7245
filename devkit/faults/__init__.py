"""A node pack that holds up, breaks and inspects a test server from the inside, so that Kiln needs no test hooks."""

import gc
import os
import sys
import threading
from collections import Counter
from typing import Any

import comfy.model_management
from aiohttp import web
from server import PromptServer

_paused, _resumed = threading.Event(), threading.Event()
_originals: dict[str, Any] = {}
routes = PromptServer.instance.routes


def _pause() -> None:
    _paused.set()
    _resumed.wait(600)
    _resumed.clear()


class Pause:
    """Holds the prompt until `POST /faults/resume`. It gives a number, so that other nodes can come after it."""

    CATEGORY = "faults"
    FUNCTION = "run"
    RETURN_TYPES = ("INT",)
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"number": ("INT", {"max": 2**32})}, "optional": {"after": ("LATENT",)}}

    def run(self, number: int, after: Any = None) -> tuple[int]:
        _pause()
        return (number,)


class InMidStep:
    """Pauses or raises between Flux's last two blocks, in one step of each run."""

    CATEGORY = "faults"
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",), "action": (["pause", "raise", "nothing"],), "step": ("INT",)}}

    def patch(self, model: Any, action: str, step: int) -> tuple[Any]:
        def before_block(arguments: dict[str, Any], extra: dict[str, Any]) -> Any:
            options = arguments["transformer_options"]
            if options["sigmas"][0] == options["sample_sigmas"][step - 1]:
                if action == "raise":
                    raise ValueError("a fault in mid-step")
                if action == "pause":
                    _pause()
            return extra["original_block"](arguments)

        model = model.clone()
        model.set_model_patch_replace(before_block, "dit", "single_block", 1)
        return (model,)


@routes.get("/faults/paused")
async def paused(request: web.Request) -> web.Response:
    return web.json_response(_paused.is_set())


@routes.post("/faults/resume")
async def resume(request: web.Request) -> web.Response:
    if _paused.is_set():
        _paused.clear()
        _resumed.set()
    return web.json_response({})


@routes.post("/faults/environment")
async def set_environment(request: web.Request) -> web.Response:
    """Saves a test the boot of another server. Returns the values that were there."""
    wanted = await request.json()
    before = {name: os.environ.pop(name, None) for name in wanted}
    os.environ.update({name: value for name, value in wanted.items() if value is not None})
    return web.json_response(before)


@routes.post("/faults/miscompile")
async def miscompile(request: web.Request) -> web.Response:
    """From now on the graph `key` loads with its results times `factor`. With no key, all load as they were built."""
    fault = await request.json()
    graph = next(module for name, module in sys.modules.items() if name.endswith(".engine.backends.graph")).Graph
    load = _originals.setdefault("load", graph.__init__)

    def load_wrongly(self: Any, name: str, *args: Any) -> None:
        load(self, name, *args)
        if name == fault.get("key"):
            kernel = self.kernel
            self.kernel = lambda inputs: [output * fault["factor"] for output in kernel(inputs)]
            # Other machine code would have another checksum, and so no earlier verification.
            self.checksum += " spoiled"

    graph.__init__ = load_wrongly if fault else load
    return web.json_response({})


@routes.post("/faults/need-room")
async def need_room(request: web.Request) -> web.Response:
    """Asks the host for room, as it does itself before it loads a model: for a multiple of the memory that is free."""
    device = comfy.model_management.get_torch_device()
    needed = (await request.json())["times"] * comfy.model_management.get_free_memory(device)
    comfy.model_management.free_memory(needed, device)
    return web.json_response({})


@routes.post("/faults/wake")
async def wake(request: web.Request) -> web.Response:
    """Wakes the host's worker, and gives the requests to `/free` that it has not taken yet."""
    queue = PromptServer.instance.prompt_queue
    with queue.not_empty:
        queue.not_empty.notify()
        return web.json_response(queue.get_flags(reset=False))


@routes.get("/faults/census")
async def census(request: web.Request) -> web.Response:
    """How many objects of each named class are alive."""
    gc.collect()
    alive = Counter(type(thing).__name__ for thing in gc.get_objects())
    return web.json_response({name: alive[name] for name in request.query})


NODE_CLASS_MAPPINGS = {"Pause": Pause, "InMidStep": InMidStep}
