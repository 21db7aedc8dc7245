"""Takes a model through one run, such as a sampling run or a decode: puts Kiln in front of its blocks for each step."""

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from .. import settings
from ..compile.resolver import Resolver
from ..compile.supplier import Supplier
from ..errors import UnsupportedError
from ..report.measuring import Measuring
from ..report.peak_memory import trim_heap
from ..report.summary import Summary
from ..trace import other_compilers
from ..trace.blocks import Block
from ..trace.host import Host
from . import boundary
from .dispatch import Dispatcher
from .engine import Setup
from .lookup import Lookup
from .models import CALLS_PER_RUN
from .run import Run, Step
from .whole_steps import WholeSteps


class Runner:
    """`progress` is told which graph of how many is being compiled. Use one runner on one thread at a time."""

    def __init__(
        self, host: Host, root: nn.Module, setup: Setup, progress: Callable[[int, int], None] = lambda *_: None
    ) -> None:
        self._root, self._run = weakref.ref(root), (run := Run(host, root, setup))
        self.engine, self.summary = (engine := setup.engine), run.summary
        engine.stats.forget_deleted_models()
        resolver = Resolver(engine.graphs, engine.jobs, engine.stats, run.backend_for, host, run.options, setup.saved)
        resolver.is_holding_up = functools.partial(engine.steps.is_holding_up, run.model)
        self._supplier = Supplier(resolver, engine.prebuilds, engine.blocks, run.summary, run.model.awaited, progress)
        self.measuring = Measuring(engine.stats.timings, run.summary, run.name, run.model.history)
        self._dispatcher = Dispatcher(run, Lookup(run, self._supplier), self.measuring)
        self._whole_steps = WholeSteps(run, self._dispatcher)
        # The one that is in a step.
        self._thread: int | None = None
        self._problems: dict[torch.device, str | None] = {}
        # Whether nothing will tell it that an image has ended.
        self.is_endless = False
        # Whether it is replaced when an image has ended, though it cannot count on that.
        self.ends_with_image = False
        self._has_begun = self._is_aside = False
        self._slower = run.model.slower
        self._blocks: list[Block] = []
        self._entry_points: list[weakref.ref[nn.Module]] = []

    @contextmanager
    def step(self, resolution: str, device: torch.device) -> Iterator[None]:
        """Graphs serve the root's blocks inside this context."""
        root, run = self._root(), self._run
        if root is None or not self._may_serve(root, device):
            yield
            return
        # In this order, or a free that is waiting could hold up a thread that has the lock.
        with self.engine.step(run.model) as is_first, run.model.lock if is_first else nullcontext():
            if not is_first:
                yield
                return
            step = None
            try:
                self._thread = threading.get_ident()
                step = self._begin(root, resolution, device)
                with (
                    self._measured(step),
                    self._whole_steps.step(step, root, functools.partial(self._serving, step, root)),
                ):
                    yield
            except BaseException:
                run.host.recover(root)
                raise
            finally:
                self._thread = None
                if step:
                    self._count(step)
                self._supplier.end_step()

    def _may_serve(self, root: nn.Module, device: torch.device) -> bool:
        run = self._run
        if not (self._problems or self._is_aside) and (other_compilers.is_running() or other_compilers.is_in_use(root)):
            self.step_aside()
        if self._is_aside or self._thread == threading.get_ident():
            return False
        if device not in self._problems:
            self._problems[device] = run.backend_for(device).unsupported() or run.host.unsupported(root, device)
        if problem := self._problems[device]:
            run.fall_back("", UnsupportedError(problem))
        return not problem

    def step_aside(self) -> None:
        """For another compiler, which then runs the model."""
        self._is_aside = True
        self.summary.note(other_compilers.STEPPED_ASIDE)

    def _begin(self, root: nn.Module, resolution: str, device: torch.device) -> Step:
        run, blocks, backend = self._run, self.engine.blocks, self._run.backend_for(device)
        if (found := blocks.of_model(root)) is not self._blocks:
            self._blocks = found
            self._entry_points = list(map(weakref.ref, blocks.entry_points(root)))
        if not self._has_begun or (self.is_endless and run.model.history.steps >= CALLS_PER_RUN):
            for part in (run.model.audits, self.measuring, self._whole_steps):
                part.begin_run()
            if not self.ends_with_image:
                self._slower = run.model.slower
                self._dispatcher.begin_image()
        if self.is_endless:
            self._dispatcher.forget_setbacks()
        if not self._has_begun and run.replays_blocks and not backend.can_replay:
            self.summary.note("reduce-overhead needs CUDA, so it acts as default here.")
        self._has_begun = True
        run.host.begin_step()
        audit = "off" if run.setup.is_trial else settings.audit()
        set_aside = frozenset() if "never-slower" in run.disabled else self._slower
        step = Step(run, backend, self.engine.entries.get(run.name, resolution), audit, set_aside)
        self._dispatcher.variants.begin_step(step)
        return step

    @contextmanager
    def _measured(self, step: Step) -> Iterator[None]:
        # Between the calls of a module that is no pipeline's, anything may happen.
        counts_gaps = not self.is_endless or self.ends_with_image
        audits = step.audit == "all" or self._run.model.audits.is_due
        settings = step.backend, step.entries.resolution, step.audit != "off", audits, counts_gaps, self.is_endless
        with self.measuring.step(*settings) as note:
            yield
            note(Counter(entry.key for entry in step.served), step.is_one_off, bool(step.linked))

    @contextmanager
    def _serving(self, step: Step, root: nn.Module) -> Iterator[None]:
        with (
            self._dispatcher.serving(step, self._blocks),
            self._supplier.look_ahead.watching(root, self._entry_points, step.backend.serves_single_layers),
        ):
            yield

    def _count(self, step: Step) -> None:
        summary, served = self.summary, [*step.served, *step.linked]
        step.entries.has_served |= bool(served) and not summary.background
        for entry, calls in Counter(served).items():
            entry.calls += calls
        for name, count in dict(
            graph_calls=len(served), eager_calls=step.eager_calls, call_outs=step.call_outs
        ).items():
            setattr(summary, name, getattr(summary, name) + count)
            self.engine.stats.count(name, count)
        if (shown := self.engine.stats.eight_bits).get(self._run.name) is not summary.eight_bits:
            shown.pop(self._run.name, None)
            if summary.eight_bits:
                shown[self._run.name] = summary.eight_bits
        if step.is_one_off:
            trim_heap()

    def finish(self) -> Summary:
        for part in (self._supplier, self.measuring):
            boundary.harmlessly(part.finish)
        return self.summary
