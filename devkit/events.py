"""What a ComfyUI server says on its websocket while it runs a prompt."""

import asyncio
import json
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import aiohttp


@dataclass(frozen=True)
class Event:
    """One message. What Kiln writes on a node has the type "progress_text", and "node" and "text" in its data."""

    type: str
    data: dict[str, Any]
    time: float  # time.perf_counter() on arrival


def follow(
    url: str, queue: Callable[[str], str], on_event: Callable[[Event], None] | None, timeout: float
) -> tuple[str, list[Event]]:
    """Connect, call `queue(client_id)`, and listen until the prompt whose id it returns has ended."""

    async def listen() -> tuple[str, list[Event]]:
        client_id, events = uuid.uuid4().hex, []
        async with aiohttp.ClientSession() as http, http.ws_connect(f"{url}/ws?clientId={client_id}") as socket:
            await socket.receive()  # the greeting: from here on the server knows this client
            prompt_id = queue(client_id)
            async for message in socket:
                if (event := _decode(message.data)) is None:
                    continue
                events.append(event)
                if on_event:
                    on_event(event)
                if event.type == "executing" and event.data == {"node": None, "prompt_id": prompt_id}:
                    break
        return prompt_id, events

    return asyncio.run(asyncio.wait_for(listen(), timeout))


def progress_texts(events: list[Event], node: str | None = None) -> list[str]:
    """The texts that were written on one node, or on any."""
    return [e.data["text"] for e in events if e.type == "progress_text" and node in (None, e.data["node"])]


def step_seconds(events: list[Event], steps: int, node: str = "sampler") -> float:
    """The mean time of a sampler's steps after the first, which also loads the model and compiles."""
    ticks = [e for e in events if e.type == "progress" and e.data["node"] == node and e.data["max"] == steps]
    ticks = [e for e in ticks if e.data["value"] > 0]
    if len(ticks) < 2:
        raise ValueError(f"Node {node} reported fewer than two steps. Did the host reuse a cached result?")
    first, last = ticks[0], ticks[-1]
    return (last.time - first.time) / (last.data["value"] - first.data["value"])


def _decode(payload: object) -> Event | None:
    if not isinstance(payload, str):  # a preview image
        return None
    message = json.loads(payload)
    kind = "progress_text" if message["type"] == "kiln.status" else message["type"]
    return Event(kind, message["data"], time.perf_counter())
