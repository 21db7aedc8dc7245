"""Follows the host's prompts, and frees memory when one starts that is another workflow than the last."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import folder_paths

from ...report.stats import log
from . import contract, workflow
from .boards import boards

_MODEL_SUFFIXES = (".gguf", ".onnx", ".engine")
_PART_NODES = ("KilnCompileVAE", "KilnCompileCLIP", "KilnCompileControlNet")

# The nodes of the prompt that is running, or that ran last.
running: workflow.Prompt = {}
_last: str | None = None
_used_kiln = False


def _is_model_file(value: str) -> bool:
    if not value.lower().endswith((*folder_paths.supported_pt_extensions, *_MODEL_SUFFIXES)):
        return False
    # A text prompt may end like a file name.
    folders = (folder for paths, _ in folder_paths.folder_names_and_paths.values() for folder in paths)
    return any(os.path.isfile(os.path.join(folder, value)) for folder in folders)


def prompt_starts(prompt: workflow.Prompt, outputs: Iterable[str], is_off: Callable[[], Any] = bool) -> None:
    global running, _last, _used_kiln
    running = workflow.nodes_that_run(prompt, outputs)
    has_kiln = any(str(node.get("class_type")).startswith("Kiln") for node in running.values())
    if not (has_kiln or _used_kiln) or is_off():
        return
    from ...runtime.engine import DEFAULT
    from . import methods, room, scopes

    current = workflow.identity(running, _is_model_file)
    if not has_kiln:
        DEFAULT.free(retry=False)
        room.unwatch()
        scopes.unwatch()
        methods.unwatch()
    elif current != _last:
        DEFAULT.prebuilds.drop()
        DEFAULT.empty_pool()
    # The host may have kept such a node's result from an earlier workflow, and then does not run the node.
    if any(node.get("class_type") in _PART_NODES for node in running.values()):
        methods.watch()
    _last, _used_kiln = current, has_kiln


def _notify(item: Any, is_off: Callable[[], Any]) -> None:
    try:
        prompt_starts(item[2], item[4], is_off)
    except Exception:
        log.exception("Kiln could not tell whether the workflow has changed")
    boards.begin(item[1], item[3].get("client_id"), running)


async def install(server: Any, is_off: Callable[[], Any]) -> None:
    """`is_off` tells whether the engine cannot run here. It imports the engine, so it is asked late."""
    if problem := contract.problem(contract.PROMPTS):
        log.warning("Kiln: %s", problem)
        return
    from comfy_api.latest import ComfyAPI
    from comfy_api.latest._caching import CacheProvider

    queue = server.prompt_queue

    class PromptListener(CacheProvider):  # type: ignore[misc]
        """Caches nothing. This is the host's one public notice that a prompt is starting."""

        async def on_lookup(self, context: Any) -> None:
            return None

        async def on_store(self, context: Any, value: Any) -> None:
            return None

        def should_cache(self, context: Any, value: Any = None) -> bool:
            return False

        def on_prompt_start(self, prompt_id: str) -> None:
            for item in queue.get_current_queue_volatile()[0]:
                if item[1] == prompt_id:
                    _notify(item, is_off)

        def on_prompt_end(self, prompt_id: str) -> None:
            boards.end()

    await ComfyAPI().caching.register_provider(PromptListener())
