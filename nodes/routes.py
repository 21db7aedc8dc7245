"""The routes under `/kiln`. They work off the event loop, which must never wait for a step."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiohttp import web

from ..engine import self_test
from ..engine.hosts.comfy.lifecycle import boards
from .upkeep import SCOPES

_MAX_BODY_BYTES = 1024
_EXPECTED = 'Send no body, or {"scope": "memory"} or {"scope": "memory and disk"}.'
# Requests that wait for a long step must not use up the threads that the host's own routes share.
_freeing = ThreadPoolExecutor(1, "kiln-free")


def _status() -> dict[str, Any]:
    from .. import status

    return status()


def _free(scope: str) -> dict[str, int]:
    if self_test.problem():
        from ..engine.idle_api import free_cache as free
    else:
        from ..engine.runtime.engine import DEFAULT

        # Unlike `free_cache`, this knows that no step is waiting for it.
        free = DEFAULT.free  # type: ignore[assignment]
    freed = free(disk=scope == SCOPES[1])
    boards.freed()
    return freed


async def _get_texts(request: web.Request) -> web.Response:
    return web.json_response(await asyncio.to_thread(boards.snapshots, request.query.get("client_id", "")))


async def _get_status(request: web.Request) -> web.Response:
    return web.json_response(await asyncio.to_thread(_status))


async def _post_free(request: web.Request) -> web.Response:
    body = b""
    while len(body) <= _MAX_BODY_BYTES and (more := await request.content.read(_MAX_BODY_BYTES)):
        body += more
    if len(body) > _MAX_BODY_BYTES:
        return web.json_response({"error": f"The body is over {_MAX_BODY_BYTES} bytes. {_EXPECTED}"}, status=413)
    try:
        fields = json.loads(body) if body.strip() else {}
    except (ValueError, RecursionError):
        return web.json_response({"error": f"The body is not JSON. {_EXPECTED}"}, status=400)
    if not isinstance(fields, dict) or fields.keys() - {"scope"} or fields.get("scope", SCOPES[0]) not in SCOPES:
        return web.json_response({"error": f"Kiln does not understand this body. {_EXPECTED}"}, status=400)
    scope = fields.get("scope", SCOPES[0])
    return web.json_response(await asyncio.get_running_loop().run_in_executor(_freeing, _free, scope))


def register(routes: web.RouteTableDef) -> None:
    routes.get("/kiln/status")(_get_status)
    routes.get("/kiln/texts")(_get_texts)
    routes.post("/kiln/free")(_post_free)
