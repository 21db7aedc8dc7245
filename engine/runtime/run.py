"""One run of a model, such as a sampling run or a decode: puts Kiln in front of its blocks for each call."""

import threading
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .. import machine, stats
from ..errors import CompileError, KilnError
from ..host import Host
from . import blocks, memory, replay, shelves
from .dispatch import Dispatcher, LeftToHost, NotBuiltError
from .model import Setup, state_of
from .stopwatch import Stopwatch
from .summary import Summary

_REPLACED = "another patch has replaced its forward"


def _serves_lone_layers(device: torch.device) -> bool:
    return device.type == "cpu"


class Run:
    """`progress` is told which graph of how many is being compiled. Use one run on one thread at a time."""

    def __init__(
        self, host: Host, root: nn.Module, setup: Setup, progress: Callable[[int, int], None] = lambda *_: None
    ) -> None:
        self._host, self._root = host, weakref.ref(root)
        self._problems: dict[torch.device, str | None] = {}
        self._state = state_of(root)
        self._options = setup.options
        self._name = type(root).__name__
        self._dispatcher = Dispatcher(host, setup, self._state, progress)
        self._kind: Any = None
        # With `when: background` a run that lacks graphs only asks for them. None until its first block decides.
        self._preparing: bool | None = None if setup.options.when == "background" else False
        self._stepped = False
        self._with_lone_layers = False
        self._blocks: list[blocks.Block] = []
        self._entry_points: list[weakref.ref[nn.Module]] = []
        # Of the last two steps. When they differ, a patch may have replaced a block, and the blocks are listed again.
        self._calls_in_steps: tuple[Any, Any] = (None, ())
        self._thread: int | None = None
        self.summary: Summary = self._dispatcher.summary

    @contextmanager
    def step(self, resolution: str, device: torch.device, kind: Any = None) -> Iterator[None]:
        """Graphs serve the root's blocks inside this context. `kind` tells apart runs that need other graphs."""
        root = self._root()
        if root is None or self._thread == threading.get_ident():
            yield
            return
        if device not in self._problems:
            self._problems[device] = machine.unsupported(device) or self._host.unsupported(root, device)
        if problem := self._problems[device]:
            self._fall_back(self._name, CompileError(problem))
            yield
            return
        # In this order, or a free that is waiting could hold up a thread that has the lock.
        with memory.step(), self._state.lock:
            self._begin(root, resolution, device, kind)
            dispatcher, shelf = self._dispatcher, shelves.get(self._name, resolution)
            dispatcher.begin_step(shelf)
            if shelf.share is None and shelf.recent:
                dispatcher.stopwatch = Stopwatch(device)
            before = self.summary.graph_calls, self.summary.eager_calls
            try:
                watching = dispatcher.rehearsal.watching(root, self._entry_points, self._with_lone_layers)
                with self._serving(self._blocks, ""), watching:
                    yield
                self._stepped = True
                if dispatcher.stopwatch and not self._preparing:
                    shelf.share = dispatcher.stopwatch.share()
            except BaseException:
                self._host.recover(root)
                raise
            finally:
                self._thread = dispatcher.stopwatch = None
                calls = self.summary.graph_calls - before[0], self.summary.eager_calls - before[1]
                self._calls_in_steps = self._calls_in_steps[1], calls
                stats.count("graph_calls", calls[0])
                stats.count("eager_calls", calls[1])
                if not self._preparing:
                    dispatcher.end_step()

    def _begin(self, root: nn.Module, resolution: str, device: torch.device, kind: Any) -> None:
        self._thread, self._with_lone_layers = threading.get_ident(), _serves_lone_layers(device)
        if self._calls_in_steps[0] != self._calls_in_steps[1]:
            blocks.refresh(root)
            self._blocks = blocks.of_model(root)
            self._entry_points = list(map(weakref.ref, blocks.entry_points(root)))
        if self._kind is None:
            self._kind = (resolution, kind, self._options.sizes, self._options.autotune)
            if self._options.mode == "reduce-overhead" and not replay.available(device):
                self.summary.note("reduce-overhead needs CUDA, so it acts as default here.")

    def _has_its_graphs(self) -> bool:
        """Whether a background run can go through graphs without waiting for the compiler."""
        resolver, awaited = self._dispatcher.resolver, self._state.awaited.get(self._kind)
        resolver.low_priority = True
        if awaited is None:
            # They may be on disk from an earlier start, from a graph file or from Warm Up.
            with self._dispatcher.own_work():
                is_complete = self._dispatcher.rehearsal.look_ahead()
            ready = not resolver.jobs
            if ready and not is_complete:
                # A refused block has hidden the rest of the model. The run goes on graphs for as long as it finds them.
                self._dispatcher.may_wait = False
                return True
        elif ready := all(job.done.is_set() for job in awaited):
            ready = resolver.adopt(awaited)
            del self._state.awaited[self._kind]
        if ready:
            self._state.awaited[self._kind], resolver.low_priority = [], False
        return ready

    def finish(self) -> Summary:
        resolver, summary = self._dispatcher.resolver, self.summary
        if self._preparing:
            # A run that was cut short in its first step has not met all of its blocks.
            if self._stepped:
                self._state.awaited[self._kind] = list(resolver.jobs.values())
            summary.in_background = len(resolver.jobs)
            if resolver.jobs or resolver.found:
                summary.note("Graphs take over in a later run.")
        summary.loaded = resolver.loaded
        summary.compile_seconds = resolver.waited
        return summary

    @contextmanager
    def _serving(self, listed: list[blocks.Block], prefix: str) -> Iterator[None]:
        installed: list[tuple[dict[str, Any], Any, Any]] = []
        try:
            self._install(listed, prefix, installed)
            yield
        finally:
            for attributes, ours, previous in installed:
                # A patch that set its own `forward` in mid-step keeps it.
                if attributes.get("forward") is ours:
                    del attributes["forward"]
                    if previous is not None:
                        attributes["forward"] = previous

    def _install(self, listed: list[blocks.Block], prefix: str, installed: list[Any]) -> None:
        for path, reference, lone in listed:
            module = reference()
            if module is None or (lone and not self._with_lone_layers):
                continue
            attributes = module.__dict__
            previous = attributes.get("forward")
            if previous is None or previous == types.MethodType(type(module).forward, module):
                attributes["forward"] = ours = _Forward(self, module, prefix + path)
                installed.append((attributes, ours, previous))
            elif not isinstance(previous, _Forward):
                self._fall_back(prefix + path, LeftToHost(_REPLACED))
                self._install(blocks.inside(module), f"{prefix}{path}.".lstrip("."), installed)

    def call(self, module: nn.Module, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward = type(module).forward
        if self._thread != threading.get_ident() or torch.is_grad_enabled():
            return forward(module, *args, **kwargs)
        try_children = False
        try:
            if self._preparing is None:
                # If this is cancelled, the jobs that it has started go on.
                self._preparing = True
                self._preparing = not self._has_its_graphs()
            if not self._preparing:
                try:
                    return self._dispatcher.call(module, path, args, kwargs)
                except NotBuiltError:
                    self._preparing = True
            self._dispatcher.prepare(module, path, args, kwargs)
        except (LeftToHost, CompileError) as reason:
            self._fall_back(path, reason)
            try_children = isinstance(reason, LeftToHost) and reason.try_children
        self.summary.eager_calls += 1
        with self._serving(blocks.inside(module) if try_children else [], f"{path}.".lstrip(".")):
            return forward(module, *args, **kwargs)

    def _fall_back(self, path: str, cause: Exception) -> None:
        block, reason = path or self._name, str(cause)
        if not reason or block in self.summary.fallbacks.get(reason, ()):
            return
        self.summary.fallbacks.setdefault(reason, set()).add(block)
        stats.record_fallback(block, reason)
        if isinstance(cause, CompileError) and self._options.on_failure == "stop":
            raise KilnError(
                f"Kiln could not compile {block}: {reason.rstrip('.')}. "
                "Set on_failure to 'fall back' to run such blocks without Kiln."
            ) from cause


class _Forward:
    """Stands as a block's `forward` for the length of one model call."""

    __slots__ = ("_module", "_path", "_run")

    def __init__(self, run: Run, module: nn.Module, path: str) -> None:
        self._run, self._module, self._path = run, module, path

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run.call(self._module, self._path, args, kwargs)

    @property
    def __wrapped__(self) -> Any:
        """For hosts that inspect a block's signature."""
        return types.MethodType(type(self._module).forward, self._module)
