"""A node pack without nodes, which serves the mock card's counters at /card."""

from aiohttp import web
from server import PromptServer

from devkit.card import control

NODE_CLASS_MAPPINGS: dict[str, type] = {}


@PromptServer.instance.routes.get("/card")
async def counters(request: web.Request) -> web.Response:
    return web.json_response(control.counters())
