"""One run of a model, such as a sampling run or a decode: puts Kiln in front of its blocks for each step."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from .. import settings
from ..capture.blocks import Block
from ..capture.host import Host
from ..diagnostics.summary import Summary
from ..errors import UnsupportedError
from . import boundary, other_compilers
from .binder import Binder
from .dispatch import Dispatcher
from .engine import Setup
from .measuring import Measuring
from .meter import Meter
from .run_state import RunState
from .stopwatch import Stopwatch
from .turns import CALLS_PER_RUN
from .whole_steps import WholeSteps


class _TimedDispatcher(Dispatcher):
    meter: Meter

    def call(self, module: nn.Module, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.meter.times_calls and self.thread == threading.get_ident():
            run, call = self._run, functools.partial(super().call, module, path, args, kwargs)
            return boundary.around(run.host, self.meter.timed, call, functools.partial(run.fall_back, path))
        return super().call(module, path, args, kwargs)


class Run:
    """`progress` is told which graph of how many is being compiled. Use one run on one thread at a time."""

    def __init__(
        self, host: Host, root: nn.Module, setup: Setup, progress: Callable[[int, int], None] = lambda *_: None
    ) -> None:
        self._root, self._state = weakref.ref(root), RunState(host, root, setup)
        self.engine, self.summary = setup.engine, self._state.summary
        self._binder = Binder(self._state, setup.saved, progress)
        self._dispatcher = _TimedDispatcher(self._state, self._binder)
        self.measuring = Measuring(self._state)
        self._dispatcher.meter = self.measuring.meter
        self._whole_steps = WholeSteps(self._state, self._binder)
        # The one that is in a step.
        self._thread: int | None = None
        self._problems: dict[torch.device, str | None] = {}
        # Whether nothing will tell it that an image has ended.
        self.is_endless = False
        # Whether it is replaced when an image has ended, though it cannot count on that.
        self.ends_with_image = False
        self._has_begun = self._is_aside = False
        self._blocks: list[Block] = []
        self._entry_points: list[weakref.ref[nn.Module]] = []

    @contextmanager
    def step(self, resolution: str, device: torch.device) -> Iterator[None]:
        """Graphs serve the root's blocks inside this context."""
        root, state, binder = self._root(), self._state, self._binder
        if root is not None and not self._problems and not self._is_aside:
            if other_compilers.is_running() or other_compilers.is_in_use(root):
                self.step_aside()
        if root is None or self._is_aside or self._thread == threading.get_ident():
            yield
            return
        backend = state.backend_for(device)
        if device not in self._problems:
            self._problems[device] = backend.unsupported() or state.host.unsupported(root, device)
        if problem := self._problems[device]:
            state.fall_back("", UnsupportedError(problem))
            yield
            return
        # In this order, or a free that is waiting could hold up a thread that has the lock.
        with self.engine.step(state.model) as has_turn, state.model.lock if has_turn else nullcontext():
            if not has_turn:
                yield
                return
            state.backend, state.traces = backend, self.engine.traces.get(state.name, resolution)
            before = self.summary.graph_calls, self.summary.eager_calls, self.summary.call_outs
            try:
                self._thread = threading.get_ident()
                self._begin(root)
                # Between the calls of a module that is no pipeline's, anything may happen.
                counts_gaps = not self.is_endless or self.ends_with_image
                with (
                    self.measuring.step(resolution, not self.is_endless, counts_gaps),
                    self._whole_steps.step(root, functools.partial(self._serving_blocks, root)),
                ):
                    yield
                if state.stopwatch and not binder.only_asks:
                    state.traces.share = state.stopwatch.share()
            except BaseException:
                state.host.recover(root)
                raise
            finally:
                state.stopwatch = self._thread = None
                del state.traces
                calls = self.summary.graph_calls - before[0], self.summary.eager_calls - before[1]
                self.engine.stats.count("graph_calls", calls[0])
                self.engine.stats.count("eager_calls", calls[1])
                self.engine.stats.count("call_outs", self.summary.call_outs - before[2])
                binder.end_step()

    @contextmanager
    def _serving_blocks(self, root: nn.Module) -> Iterator[None]:
        single_layers = self._state.backend.serves_single_layers
        with (
            self._dispatcher.step(self._blocks),
            self._binder.look_ahead.watching(root, self._entry_points, single_layers),
        ):
            yield

    def step_aside(self) -> None:
        """For another compiler, which then runs the model."""
        self._is_aside = True
        self.summary.note(other_compilers.STEPPED_ASIDE)

    def _begin(self, root: nn.Module) -> None:
        state, options, blocks = self._state, self._state.options, self.engine.blocks
        if (found := blocks.of_model(root)) is not self._blocks:
            self._blocks = found
            self._entry_points = list(map(weakref.ref, blocks.entry_points(root)))
        turns = state.model.turns
        if not self._has_begun or (self.is_endless and turns.calls >= CALLS_PER_RUN):
            turns.begin_run()
            self.measuring.begin_run()
            self._whole_steps.begin_run()
            if not self.ends_with_image:
                state.begin_image()
        turns.calls += 1
        state.host.begin_step()
        state.audit = state.audit if state.setup.is_trial else settings.audit()
        if self.is_endless:
            self._dispatcher.forget_setbacks()
        if not self._has_begun:
            self._has_begun = True
            if options.mode == "reduce-overhead" and not state.backend.can_replay:
                self.summary.note("reduce-overhead needs CUDA, so it acts as default here.")
        if state.traces.share is None and state.traces.recent:
            state.stopwatch = Stopwatch(state.backend)

    def finish(self) -> Summary:
        for part in (self._binder, self.measuring):
            boundary.harmlessly(part.finish)
        return self.summary
