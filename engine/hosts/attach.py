"""Keeps Kiln on a torch module for good, for hosts that have no wrapper of their own to hang it on."""

import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, Protocol

import torch
from torch import nn

from .. import forks, ranks
from ..errors import CompileError
from ..options import Options
from ..runtime import boundary
from ..runtime.engine import DEFAULT, Engine, Setup
from ..runtime.entries import EntryCache
from ..runtime.run import record_failure
from ..runtime.runner import Runner
from ..trace import other_compilers
from ..trace.host import Host
from .console import Console
from .interrupts import Checkpoint

_SLOT = "_compiled_call_impl"
_MAX_RUNS_PER_RESOLUTION = 16
_PAUSE_S = 1.0
# On Windows a wait without a limit does not end at Ctrl-C.
_POLL_S = 0.1


class Observer(Protocol):
    def before_call(self, attachment: "Attachment") -> None: ...


class Attachment:
    """Runs one model's calls under Kiln. It refers to the model weakly, and to no graph."""

    def __init__(self, root: nn.Module, host: Host, options: Options, console: Console, engine: Engine) -> None:
        self.observers: weakref.WeakSet[Observer] = weakref.WeakSet()
        self._root, self._host, self._state = weakref.ref(root), host, engine.state_of(root)
        self._engine, self._last_end = engine, 0.0
        # Kept by trace cache, so that what a run remembers, such as a failure, goes when the cache is freed.
        self._runs: weakref.WeakKeyDictionary[EntryCache, dict[Any, Runner]] = weakref.WeakKeyDictionary()
        self.configure(options, console)
        # The builds that its runs count on are the parent's.
        forks.reset_in_child(self, Attachment.end_runs)

    def configure(self, options: Options, console: Console) -> None:
        # The model's own table of saved graphs, so that a file may be loaded before or after this.
        self.setup, self._console = Setup(options, self._state.saved, self._engine), console
        self.end_runs()

    def end_runs(self) -> None:
        """Until this is called, calls with equal shapes are the steps of one run, which may compile only so much."""
        self._runs, self._may_retry = weakref.WeakKeyDictionary(), True

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        own = functools.partial(module._call_impl, *args, **kwargs)
        kilns = functools.partial(self._call, (*args, *kwargs.values()))
        return boundary.around(self._host, kilns, own, self.report)

    def report(self, failure: CompileError) -> None:
        self._console.say(f"Kiln: {record_failure(self.setup, self._host, type(self._root()).__name__, failure)}")

    def _call(self, arguments: tuple[Any, ...], own: Callable[[], Any]) -> Any:
        root, tensors = self._root(), _tensors(arguments)
        if root is None or not tensors or threading.get_ident() in self._engine.steps.threads(self._state):
            return own()
        before, sample = Checkpoint(), max(tensors, key=torch.Tensor.dim)
        place = type(root).__name__, "x".join(map(str, sample.shape[1:] or sample.shape))
        kind = sample.dtype, sample.device, *(each.shape for each in tensors)
        try:
            with self._engine.steps.entered(self._state, self._engine.entries.has_served(*place), kind) as is_first:
                if not is_first:
                    self._console.say(f"Kiln runs the calls that helper threads of {type(root).__name__} make eagerly.")
                    return own()
                for observer in list(self.observers):
                    observer.before_call(self)
                result, builds = self._step(root, place, kind, own)
            while not all(build.done() for build in builds):
                with self._engine.stats.spending("waiting"):
                    wait(builds, _POLL_S)
            return result
        except BaseException as error:
            # A run raises each failure once, and `on_failure: stop` has to hold for the next call too.
            self.end_runs()
            if not isinstance(error, Exception):
                self._engine.prebuilds.drop()
                before.restore(error)
                self._engine.unpatch_idle_models()
            raise

    def _step(
        self, root: nn.Module, place: tuple[str, str], kind: tuple[Any, ...], own: Callable[[], Any]
    ) -> tuple[Any, list["Future[str]"]]:
        """Also gives the builds to wait for, once the model is free for the calls that they were holding up."""
        (name, resolution), device = place, kind[1]
        runs = self._runs.setdefault(self._engine.entries.get(name, resolution), {})
        if kind in runs and self._has_new_graphs(runs[kind]):
            del runs[kind]
        if kind not in runs:
            if len(runs) >= _MAX_RUNS_PER_RESOLUTION:
                del runs[next(iter(runs))]
            runs[kind] = Runner(
                self._host, root, self.setup, functools.partial(boundary.harmlessly, self._console.progress)
            )
            runs[kind].is_endless, runs[kind].ends_with_image = True, bool(self.observers)
        run, console, ended = runs[kind], self._console, self._engine.jobs.setbacks
        with console.compiling(name), run.step(resolution, device):
            result = own()
        console.tell(name, run.summary)
        self._engine.prebuilds.start()
        self._last_end = time.monotonic()
        if self._may_retry and self._engine.jobs.setbacks != ended:
            # A build that has failed for the machine's state waits for the next run, and this one may never end.
            self._may_retry = False
            del runs[kind]
        if self.setup.options.when == "now" and run.summary.background and not ranks.has_others():
            runs.pop(kind, None)
            return result, run.summary.background
        return result, []

    def _has_new_graphs(self, run: Runner) -> bool:
        """For `when: background`. A pipeline may show no end of an image, but its steps follow each other at once."""
        is_in_image = bool(self.observers) and time.monotonic() - self._last_end < _PAUSE_S
        ends = run.summary.background
        return bool(ends) and not is_in_image and all(end.done() for end in ends)


class _CompiledCall:
    """Takes the place that `Module.compile` uses, so hooks, `forward`, pickling and copying are not disturbed."""

    def __init__(self, module: nn.Module, attachment: Attachment) -> None:
        self._module, self.attachment = weakref.ref(module), attachment

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.jit.is_tracing() or _is_in_dynamo():
            return module._call_impl(*args, **kwargs)
        return self.attachment.call(module, args, kwargs)

    def __bool__(self) -> bool:
        # PEFT takes a true value for torch.compile's, and then refuses to prepare adapters for swapping.
        return False


def _is_in_dynamo() -> bool:
    """If torch cannot be asked, a run will meet the same error and report it."""
    try:
        return other_compilers.is_running()
    except Exception:
        return False


def _tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple | dict):
            items = value.values() if isinstance(value, dict) else value
            found += [item for item in items if isinstance(item, torch.Tensor)]
    return [tensor for tensor in found if not tensor.is_nested]


def steps_aside(root: nn.Module, console: Console) -> bool:
    is_compiled = False
    # If torch cannot be asked, a run will meet the same error and report it.
    with suppress(Exception):
        is_compiled = other_compilers.is_in_use(root)
    if is_compiled:
        console.say(f"Kiln: {type(root).__name__}: {other_compilers.STEPPED_ASIDE}")
    return is_compiled


def attach(
    root: nn.Module, host: Host, options: Options | None, console: Console, engine: Engine = DEFAULT
) -> Attachment:
    """With no options, a module that is attached already keeps its own."""
    attachment = attachment_of(root)
    if attachment is None:
        attachment = Attachment(root, host, options or Options(), console, engine)
        vars(root)[_SLOT] = _CompiledCall(root, attachment)
    elif options is not None:
        attachment.configure(options, console)
    # Methods such as a VAE's `decode` pass by the root's `__call__`, and reach its parts directly.
    # If they cannot be found, a run will meet the same error and report it.
    with suppress(Exception):
        for part in engine.blocks.entry_points(root):
            vars(part).setdefault(_SLOT, _CompiledCall(part, attachment))
    return attachment


def attachment_of(root: nn.Module) -> Attachment | None:
    entry = vars(root).get(_SLOT)
    return entry.attachment if isinstance(entry, _CompiledCall) and entry.attachment._root() is root else None


def detach(root: nn.Module) -> None:
    attachment = attachment_of(root)
    for module in root.modules():
        entry = vars(module).get(_SLOT)
        if isinstance(entry, _CompiledCall) and entry.attachment is attachment:
            del vars(module)[_SLOT]
