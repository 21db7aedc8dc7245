"""Puts Kiln on the parts of a pipeline. The pipeline object itself is not changed."""

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from ... import forks, settings
from ...options import Options
from ...runtime.engine import DEFAULT
from .. import attach
from ..console import Console
from . import arguments, parts
from .host import HOST

PipeT = TypeVar("PipeT")


class PipelineSetup:
    """What was asked for one pipeline. It outlasts the parts, so that one swapped in is treated as the last was."""

    def __init__(self, pipe: Any) -> None:
        self.options: Options | None = None
        self.ignores: tuple[str, ...] = ()
        # What `load_pipe` brought, by part.
        self.saved: dict[str, dict[str, bytes]] = {}
        self._pipe = reference = weakref.ref(pipe)
        self._console = Console(lambda: bool(getattr(reference(), "_progress_bar_config", {}).get("disable")))
        self._parts: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
        self._attached: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._lock = forks.new_lock()

    def apply(self, options: Options | None, ignores: tuple[str, ...]) -> None:
        with self._lock:
            self.options, self.ignores = options or self.options, ignores
            for name, module in parts.find(self._pipe()).items():
                if parts.is_ignored(name, ignores) and module in self._attached:
                    self._detach(module)
            self._parts.clear()
            self.follow()

    def follow(self) -> dict[str, nn.Module]:
        """Takes on the parts that are new since the last look, and returns all that are not ignored."""
        pipe = self._pipe()
        with self._lock:
            found = {} if pipe is None else parts.find(pipe)
            wanted = {name: module for name, module in found.items() if not parts.is_ignored(name, self.ignores)}
            for name, module in wanted.items():
                if self._parts.get(name) is not module:
                    self._parts[name] = module
                    if not attach.steps_aside(module, self._console):
                        DEFAULT.state_of(module).saved.update(self.saved.get(name, {}))
                        attach.attach(module, HOST, self._options_for(name), self._console).observers.add(self)
                        self._attached.add(module)
            return wanted

    def _options_for(self, part: str) -> Options | None:
        """As in ComfyUI, fewer bits are for the models that run at every step."""
        as_given = self.options is None or not parts.runs_once_per_image(part)
        return self.options if as_given else dataclasses.replace(self.options, precision="exact")  # type: ignore[type-var]

    def before_call(self, attachment: attach.Attachment) -> None:
        current = {name: attach.attachment_of(module) for name, module in self.follow().items()}
        # An encoder or the decoder at work is the only sign that one image has ended and the next begins.
        if any(found is attachment and parts.runs_once_per_image(name) for name, found in current.items()):
            for other in current.values():
                if other is not None and other is not attachment:
                    other.end_runs()

    def undo(self) -> None:
        with self._lock:
            for module in list(self._attached):
                self._detach(module)

    def _detach(self, module: nn.Module) -> None:
        attach.detach(module)
        self._attached.discard(module)


_setups: weakref.WeakKeyDictionary[Any, PipelineSetup] = weakref.WeakKeyDictionary()


def setup_of(pipe: Any) -> PipelineSetup | None:
    return _setups.get(pipe)


def compile_pipe(
    pipe: PipeT,
    *,
    backend: str | None = None,
    options: arguments.GivenOptions = None,
    ignores: Iterable[str] = (),
    fuse_qkv_projections: bool = False,
) -> PipeT:
    """Graphs are built as the pipeline's parts are first called. Returns the same pipeline.

    `ignores` names parts to leave alone, such as "text_encoder" or "vae". With no `options`, earlier ones are kept.
    """
    parts.check_pipeline(pipe)
    settings.check()
    ignored = parts.read_ignores(pipe, ignores)
    chosen = arguments.read(options, backend, fuse_qkv_projections)
    _setups.setdefault(pipe, PipelineSetup(pipe)).apply(chosen, ignored)
    return pipe


def uncompile_pipe(pipe: PipeT) -> PipeT:
    """Undoes `compile_pipe`, also for other pipelines that share these parts. Returns the same pipeline."""
    parts.check_pipeline(pipe)
    if setup := _setups.pop(pipe, None):
        setup.undo()
    for module in parts.find(pipe).values():
        attach.detach(module)
    return pipe
