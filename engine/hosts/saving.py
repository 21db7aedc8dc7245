"""Moves the graphs of models into and out of a graph file."""

import hashlib
import math
import re
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from .. import ranks
from ..compile import failures
from ..compile.jobs import Urgency
from ..errors import CompileError, GraphFileError
from ..ir.program import digest
from ..report.stats import log
from ..runtime.engine import Engine
from ..runtime.models import ModelState
from ..store import graph_file, locks
from ..store.graph_file import Part

_POLL_S = 0.1
_LOCK = ".kiln-lock"
_HOLDING_UP = (
    "Kiln: rank %d is still waiting for its graphs, and another rank that waits for it gives up after %g s. "
    "Call save_pipe or wait_until_built on every rank, or raise the process group's timeout."
)
_ADDED_LATER = re.compile(r"lora_|_scale$|_ip\.|encoder_hid_proj|\.to_(added_)?q?kv\.")


def architecture(root: nn.Module) -> str:
    """The same for every checkpoint, precision and LoRA of one model."""
    # Quantised layers and adapters bring parameters of their own.
    own = (tensor for name, tensor in root.named_parameters() if not _ADDED_LATER.search(name))
    matrices = (tensor for tensor in own if tensor.dim() > 1)
    return digest(type(root).__name__, sorted(tuple(tensor.shape) for tensor in matrices))


def save(engine: Engine, path: Path, models: Mapping[str, nn.Module]) -> int:
    """Writes the graphs that have served these models or were built ahead for them, and returns their number.

    With none, it writes nothing.
    """
    parts: dict[str, Part] = {}
    payloads: dict[str, bytes] = {}
    for role, root in models.items():
        state = engine.state_of(root)
        used, held = dict(state.used), {name: job.payload for name, job in list(state.awaited.items()) if job.payload}
        used = {name: job.backend for name, job in engine.prebuilds.jobs_for(used, engine.stats).items()} | used
        found = {name: engine.graphs.payload(backend, name, state.saved | held) for name, backend in used.items()}
        kept = {name: payload for name, payload in found.items() if payload and not engine.graphs.failure(name)}
        if kept:
            hashes = {name: hashlib.sha256(payload).hexdigest() for name, payload in kept.items()}
            facts = used[next(reversed(kept))].facts
            parts[role] = Part(type(root).__name__, architecture(root), facts, hashes)
            payloads |= kept
    if payloads:
        graph_file.write(path, parts, payloads)
    return len(payloads)


def add_to(engine: Engine, path: Path, role: str, root: nn.Module) -> int:
    """As `save`, for one of several ranks. Their shapes may differ, so each keeps the graphs that the file has."""
    if not engine.state_of(root).used:
        return 0
    # Beside the file, since ranks on several machines may share nothing else.
    with locks.locked(path.with_name(_LOCK), lambda: True):
        with suppress(GraphFileError):
            load(engine, path, root, None)
        return save(engine, path, {role: root})


def wait_until_built(engine: Engine, states: Sequence[ModelState], timeout: float = math.inf) -> bool:
    """For the graphs that these models' runs have asked for or planned. Returns whether it has seen all of them end."""
    deadline, wanted = time.monotonic() + timeout, []
    for state in states:
        planned = engine.prebuilds.jobs_for(dict(state.used), engine.stats).values()
        wanted += [job for job in planned if not (job.backend.cache.has(job.name) or job.name in state.saved)]
        for job in list(state.awaited.values()):
            engine.jobs.hurry(job, Urgency.WAITED_FOR)
    can_build = (
        job for job in wanted if not (failures.recall(job.backend, job.name) or job.backend.missing_toolchain())
    )
    jobs = [*map(engine.jobs.submit, can_build), *(job for state in states for job in list(state.awaited.values()))]
    if jobs:
        engine.jobs.make_way()
    warns_at = time.monotonic() + ranks.patience() - engine.stats.seconds_since_collective()
    while wait([job.ended for job in jobs], _POLL_S).not_done:
        if time.monotonic() > deadline:
            return False
        if time.monotonic() > warns_at:
            warns_at = math.inf
            log.warning(_HOLDING_UP, ranks.fields()["rank"], ranks.timeout())
    for job in jobs:
        try:
            job.wait(lambda: None)
        except CompileError as error:
            # As text, because a log handler may keep its records, and the traceback holds the model.
            log.warning("Kiln could not build one of the graphs: %s", str(error))
    return True


def load(engine: Engine, path: Path, root: nn.Module, device: torch.device | None) -> dict[str, bytes]:
    """The file's graphs for this model. Raises GraphFileError, with the cause, if it has none that can run here.

    With no device given, the part's own kind of device is assumed. Any card will do: a model may use several.
    """
    parts = list(graph_file.read_parts(path).values())
    wanted = architecture(root)
    matching = [part for part in parts if part.architecture == wanted]
    if not matching:
        made_for = ", ".join(dict.fromkeys(part.model for part in parts))
        raise GraphFileError(
            f"it was made for another model ({made_for}), and this {type(root).__name__} has another architecture."
        )
    payloads: dict[str, bytes] = {}
    for part in matching:
        devices = _devices_for(part)
        backends = list(map(engine.backend, devices if device is None or device in devices else [device]))
        backend = next((each for each in backends if each.facts.items() <= part.machine.items()), backends[0])
        for fact, value in backend.facts.items():
            if part.machine.get(fact) != value:
                raise GraphFileError(f"it was made for {fact} {part.machine.get(fact)}, and this is {fact} {value}.")
        payloads |= graph_file.read_graphs(path, part)
    # Saving again, perhaps with more sizes, keeps what the file had.
    state = engine.state_of(root)
    state.saved |= payloads
    state.used |= dict.fromkeys(payloads, backend)
    return payloads


def _devices_for(part: Part) -> list[torch.device]:
    """The current one comes first."""
    kind = part.machine.get("device", "").partition(" ")[0]
    if kind not in ("cuda", "xpu") or not (module := getattr(torch, kind)).is_available():
        return [torch.device("cpu")]
    return [torch.device(kind, index) for index in (module.current_device(), *range(module.device_count()))]
