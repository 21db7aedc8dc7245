"""The routes under `/kiln`. They work off the event loop, which must never wait for a step."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiohttp import web

from ..engine import self_test
from ..engine.errors import KilnError
from ..engine.hosts.comfy import lifecycle
from ..engine.hosts.comfy.boards import boards
from ..engine.hosts.comfy.switch import EXAMPLE, Choice
from ..engine.options import CHOICES
from .common import TOOLTIPS
from .upkeep import SCOPES

_MAX_BODY_BYTES = 4096
_EXPECTED = 'Send no body, or {"scope": "memory"} or {"scope": "memory and disk"}.'
# Requests that wait for a long step must not use up the threads that the host's own routes share.
_changing = ThreadPoolExecutor(1, "kiln-routes")


def _status() -> dict[str, Any]:
    from .. import status

    switch = lifecycle.switch
    return status() | {"auto": switch.choice.fields() | {"problem": switch.problem} | boards.of_switch()}


def _report(prompt_id: str) -> str:
    from .. import report

    if self_test.problem() or not (board := boards.find(prompt_id)):
        return report()
    from ..engine.hosts.comfy import prompt_report

    return prompt_report.of_prompt(board)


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


def _refusal(text: str, kind: Any = web.HTTPBadRequest, *args: int) -> Exception:
    return kind(*args, text=json.dumps({"error": text}), content_type="application/json")  # type: ignore[no-any-return]


async def _read(request: web.Request, expected: str) -> Any:
    body = b""
    while len(body) <= _MAX_BODY_BYTES and (more := await request.content.read(_MAX_BODY_BYTES)):
        body += more
    if len(body) > _MAX_BODY_BYTES:
        text = f"The body is over {_MAX_BODY_BYTES} bytes. {expected}"
        raise _refusal(text, web.HTTPRequestEntityTooLarge, _MAX_BODY_BYTES, len(body))
    try:
        return json.loads(body) if body.strip() else {}
    except (ValueError, RecursionError):
        raise _refusal(f"The body is not JSON. {expected}") from None


async def _post_free(request: web.Request) -> web.Response:
    fields = await _read(request, _EXPECTED)
    if not isinstance(fields, dict) or fields.keys() - {"scope"} or fields.get("scope", SCOPES[0]) not in SCOPES:
        raise _refusal(f"Kiln does not understand this body. {_EXPECTED}")
    scope = fields.get("scope", SCOPES[0])
    return web.json_response(await asyncio.get_running_loop().run_in_executor(_changing, _free, scope))


async def _get_report(request: web.Request) -> web.Response:
    return web.json_response({"text": await asyncio.to_thread(_report, request.query.get("prompt_id", ""))})


async def _get_auto(request: web.Request) -> web.Response:
    """Every page asks for this, so it must not import the engine."""
    defaults = Choice().fields()
    options = {name: {"choices": CHOICES[name], "default": defaults[name], "help": TOOLTIPS[name]} for name in CHOICES}
    return web.json_response(lifecycle.switch.choice.fields() | {"options": options})


async def _post_auto(request: web.Request) -> web.Response:
    # It outlasts a restart. A browser lets no other site send this type unasked.
    if request.content_type != "application/json":
        raise _refusal("Send the header Content-Type: application/json.", web.HTTPUnsupportedMediaType)
    fields = await _read(request, EXAMPLE)
    try:
        await asyncio.get_running_loop().run_in_executor(_changing, lifecycle.set_switch, fields, self_test.problem)
    except KilnError as error:
        raise _refusal(str(error)) from None
    return web.json_response(lifecycle.switch.choice.fields())


def register(routes: web.RouteTableDef) -> None:
    routes.get("/kiln/status")(_get_status)
    routes.get("/kiln/texts")(_get_texts)
    routes.get("/kiln/report")(_get_report)
    routes.post("/kiln/free")(_post_free)
    routes.get("/kiln/auto")(_get_auto)
    routes.post("/kiln/auto")(_post_auto)
