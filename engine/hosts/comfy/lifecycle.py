"""Follows the host's prompts, and frees memory when one starts that is another workflow than the last."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import folder_paths

from ...errors import KilnError
from ...report.stats import log
from . import contract, workflow
from .board import SWITCH, Message
from .boards import boards, send, server
from .switch import Choice, Switch

_MODEL_SUFFIXES = (".gguf", ".onnx", ".engine")
_PART_NODES = ("KilnCompileVAE", "KilnCompileCLIP", "KilnCompileControlNet")
_WAKE_S, _WAKES = 0.05, 200

# The nodes of the prompt that is running, or that ran last.
running: workflow.Prompt = {}
_last: str | None = None
_used_kiln = False
switch = Switch()
# The switch changes on another thread than the prompts'.
_lock = threading.Lock()
_is_in_prompt = _is_auto = False


def _is_model_file(value: str) -> bool:
    if not value.lower().endswith((*folder_paths.supported_pt_extensions, *_MODEL_SUFFIXES)):
        return False
    # A text prompt may end like a file name.
    folders = (folder for paths, _ in folder_paths.folder_names_and_paths.values() for folder in paths)
    return any(os.path.isfile(os.path.join(folder, value)) for folder in folders)


def prompt_starts(prompt: workflow.Prompt, outputs: Iterable[str], is_off: Callable[[], Any] = bool) -> None:
    global running, _last, _used_kiln, _is_auto
    running = workflow.nodes_that_run(prompt, outputs)
    is_auto = switch.choice.on and not switch_problem(is_off)
    has_kiln = is_auto or any(str(node.get("class_type")).startswith("Kiln") for node in running.values())
    if not (has_kiln or _used_kiln) or is_off():
        return
    from ...runtime.engine import DEFAULT
    from . import auto, methods

    current = workflow.identity(running, _is_model_file)
    if not has_kiln:
        _let_go(spare_background=True)
    elif current != _last:
        DEFAULT.prebuilds.drop()
        DEFAULT.empty_pool()
    # The host may have kept such a node's result from an earlier workflow, and then does not run the node.
    if any(node.get("class_type") in _PART_NODES for node in running.values()):
        methods.watch()
    if is_auto:
        auto.watch(switch, lambda: running)
    _last, _used_kiln, _is_auto = current, has_kiln, is_auto or _is_auto


def _let_go(spare_background: bool) -> None:
    """Leaves the host as it is without Kiln."""
    global _is_auto
    from ...runtime.engine import DEFAULT
    from . import auto, methods, room, scopes

    for wrappers in (*[auto] * _is_auto, room, scopes, methods):
        wrappers.unwatch()
    _is_auto = False
    DEFAULT.free(spare_background=spare_background, retry=False)


def switch_problem(is_off: Callable[[], Any]) -> str | None:
    """Why the switch can do nothing here. This imports the engine."""
    return contract.problem(contract.BLOCKS, contract.MODEL, contract.PROMPTS, contract.SWITCH) or is_off() or None


def set_switch(fields: Any, is_off: Callable[[], Any]) -> None:
    """Raises KilnError. A sampler that is running keeps what it has until it ends."""
    before = switch.choice
    if before.changed(fields).on and (problem := contract.problem(contract.PROMPTS)):
        # No prompt would be heard of, so nothing could say later that it has no effect.
        raise KilnError(problem)
    if (after := switch.change(fields)).on:
        # So that the first image does not wait for the imports.
        switch_problem(is_off)
    with _lock:
        if not _is_in_prompt:
            _follow_switch()
    _drop_results(before, after)
    send("kiln.auto", after.fields(), None)


def _follow_switch() -> None:
    if _is_auto and not switch.choice.on:
        _let_go(spare_background=False)
        boards.freed()


def _drop_results(before: Choice, after: Choice) -> None:
    """The switch is no input of any node, so the host would reuse an image that was made with its earlier setting."""
    made = [(choice.on, choice.options.precision, choice.skip) for choice in (before, after)]
    if not switch.has_served or made[0] == made[1]:
        return
    switch.has_served, queue = False, server().prompt_queue
    # The host's worker takes this after a prompt. It sleeps through a request that comes while it collects garbage.
    queue.set_flag("free_memory", True)
    for _ in range(_WAKES):
        time.sleep(_WAKE_S)
        if _is_in_prompt or not queue.get_flags(reset=False).get("free_memory"):
            return
        queue.set_flag("free_memory", True)


def _notify(item: Any, is_off: Callable[[], Any]) -> None:
    global _is_in_prompt
    with _lock:
        _is_in_prompt, is_on = True, switch.choice.on
        try:
            _follow_switch()
            prompt_starts(item[2], item[4], is_off)
        except Exception:
            log.exception("Kiln could not tell whether the workflow has changed")
    boards.begin(item[1], item[3].get("client_id"), running, is_on)
    if is_on and (problem := switch_problem(is_off)):
        log.warning("Kiln: %s", problem)
        boards.add(SWITCH, Message(problem, label="cannot run here"), SWITCH)


def _prompt_ends() -> None:
    global _is_in_prompt
    boards.end()
    # The next prompt would take the room again.
    if f"{__package__}.room" in sys.modules and server().prompt_queue.get_tasks_remaining() <= 1:
        from . import room

        room.make_for_workers()
    with _lock:
        _is_in_prompt = False
        _follow_switch()


async def install(server: Any, is_off: Callable[[], Any]) -> None:
    """`is_off` tells whether the engine cannot run here. It imports the engine, so it is asked late."""
    switch.load()
    if switch.choice.on:
        # So that the first image does not wait for the imports.
        is_off()
    if problem := contract.problem(contract.PROMPTS):
        log.warning("Kiln: %s", problem)
        switch.choice, switch.problem = switch.choice.changed({"on": False}), problem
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
            _prompt_ends()

    await ComfyAPI().caching.register_provider(PromptListener())
