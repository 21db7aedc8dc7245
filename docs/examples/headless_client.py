"""Queue a workflow on a ComfyUI server, follow its progress and print Kiln's report. Needs aiohttp.

python docs/examples/headless_client.py workflows/api/sd15.json --server http://127.0.0.1:8188
"""

import argparse
import asyncio
import json
import sys
import uuid
from pathlib import Path

import aiohttp


async def follow(socket: aiohttp.ClientWebSocketResponse, prompt_id: str) -> None:
    async for message in socket:
        if message.type != aiohttp.WSMsgType.TEXT:  # a preview image
            continue
        event = message.json()
        kind, data = event["type"], event["data"]
        if kind == "kiln.status":
            print(f"[{data['node']}] {data['text'].splitlines()[0]}", flush=True)
        elif kind == "progress":
            print(f"[{data['node']}] step {data['value']} of {data['max']}", flush=True)
        elif kind == "executing" and data["node"] is None and data.get("prompt_id") == prompt_id:
            return
    sys.exit("The server closed the connection.")


async def run(server: str, prompt: dict) -> None:
    client = uuid.uuid4().hex
    async with aiohttp.ClientSession() as http, http.ws_connect(f"{server}/ws?clientId={client}") as socket:
        await socket.receive()  # the greeting: from here on the server knows this client
        async with http.post(f"{server}/prompt", json={"prompt": prompt, "client_id": client}) as response:
            queued = await response.json()
        # The server runs the outputs that are valid, even if others are not.
        if problem := queued.get("node_errors") or queued.get("error"):
            sys.exit(f"The server found errors in the workflow: {json.dumps(problem, indent=2)}")
        await follow(socket, queued["prompt_id"])
        async with http.get(f"{server}/history/{queued['prompt_id']}") as response:
            entry = (await response.json())[queued["prompt_id"]]
    if entry["status"]["status_str"] != "success":
        error = dict(entry["status"]["messages"]).get("execution_error", {})
        sys.exit(f"The workflow failed: {error.get('exception_message', 'it was interrupted')}")
    for node, output in entry["outputs"].items():
        for image in output.get("images", ()):
            print(f"Saved {image['filename']}")
        if prompt[node]["class_type"] == "KilnReport":
            print(f"\n{output['text'][0]}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run a workflow and print Kiln's report.")
    parser.add_argument("workflow", type=Path, help="a workflow in API format")
    parser.add_argument("--server", default="http://127.0.0.1:8188")
    options = parser.parse_args()
    try:
        asyncio.run(run(options.server.rstrip("/"), json.loads(options.workflow.read_text(encoding="utf-8"))))
    except (OSError, aiohttp.ClientError) as error:
        sys.exit(str(error))
