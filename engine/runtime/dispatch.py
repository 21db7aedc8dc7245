"""The path of one block call, in `Dispatcher.call`, and the `forward` that leads to it."""

import threading
import types
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..backends.graph import Binding
from ..capture.blocks import Block
from ..capture.trace import Trace
from ..diagnostics.peak_memory import trim_heap
from ..diagnostics.reasons import LeftToHost, Reason, pack_of
from ..errors import AuditError, Code, CompileError, GatherError, first_line, is_out_of_memory
from . import launch, verify
from .audit import Auditor
from .binder import Binder
from .compare import HostError
from .matching import Matcher
from .run_state import RunState
from .steady import SteadyCalls
from .traces import TraceCache

# When memory runs out a call gets this many tries, and after this many such calls a graph waits for the next run.
_TRIES = _MAX_SHORTAGES = 2
_NO_MEMORY = Reason(Code.OUT_OF_MEMORY, "memory ran out inside its graph")
_REPLACED = "another patch has replaced its forward"


class Dispatcher:
    # For the length of a step, by each block's path.
    _steady: dict[str, SteadyCalls]

    def __init__(self, run: RunState, binder: Binder) -> None:
        self.thread: int | None = None
        self._run, self._binder, self._matcher = run, binder, Matcher(run)
        self.auditor = Auditor(run)
        self._replays = run.options.mode == "reduce-overhead"
        # They go with their traces.
        self._all_steady: weakref.WeakKeyDictionary[TraceCache, dict[str, SteadyCalls]] = weakref.WeakKeyDictionary()
        self._shortages: Counter[str] = Counter()
        self._has_verified = False

    def call(self, module: nn.Module, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run, forward = self._run, type(module).forward
        if self.thread != threading.get_ident() or torch.is_grad_enabled():
            return forward(module, *args, **kwargs)
        run.host.check_cancel()
        self._matcher.calls[path] += 1
        steady, tries = self._steady[path], 0
        ruled_out: tuple[Trace, ...] = ()
        try:
            while True:
                # A call that is like an earlier one of this run goes straight to its graph.
                is_steady = None if run.stopwatch else steady.match(module, args, kwargs)
                if is_steady:
                    trace, binding, values = is_steady
                else:
                    trace, values = self._matcher.match(path, (module, args, kwargs), ruled_out)
                    binding = self._binder.bind(trace, path, values)
                try:
                    outputs = None if is_steady else self._verify(trace, binding, values)
                    if outputs is None:
                        outputs = self.auditor.check(trace, binding, path, values)
                    if outputs is None:
                        outputs = self._launch(module, trace, binding, values)
                    break
                except LeftToHost:
                    raise
                except Exception as error:
                    # Nothing that the caller can see has changed yet.
                    run.stopwatch = None
                    steady.confirmed.clear()
                    if isinstance(error, launch.WeightsChangedError):
                        ruled_out += (trace,)
                        continue
                    if is_steady and not (run.host.is_cancel(error) or isinstance(error, AuditError)):
                        continue
                    self._raise_unless_out_of_memory(error, trace, binding)
                # Outside the handler, whose traceback holds the tensors of the failed try.
                run.engine.empty_pool()
                run.engine.end_idle_workers(run.backend)
                if (tries := tries + 1) == _TRIES:
                    self._shortages[binding.graph.name] += 1
                    raise LeftToHost(_NO_MEMORY)
        except (LeftToHost, CompileError) as cause:
            run.fall_back(path, cause)
            inside = run.engine.blocks.inside(module) if isinstance(cause, LeftToHost) and cause.try_children else []
        else:
            if not is_steady:
                steady.note(trace, binding, values)
                run.model.used[binding.graph.name] = run.backend_for(trace.device)
            binding.calls += 1
            run.summary.graph_calls += 1
            return launch.deliver(trace, values, outputs)
        run.summary.eager_calls += 1
        with self._serving(inside, f"{path}.".lstrip(".")):
            return forward(module, *args, **kwargs)

    def _verify(self, trace: Trace, binding: Binding, values: list[Any]) -> list[Any] | None:
        """All that precedes a launch. Returns the call's outputs if a comparison with the host has left them."""
        run, graph = self._run, binding.graph
        if self._shortages.get(graph.name, 0) >= _MAX_SHORTAGES:
            raise LeftToHost(_NO_MEMORY)
        # Before verifying, which works on copies.
        launch.check_separate(trace, values)
        weight_mode = run.host.weight_mode(trace.casts_for(values)) if trace.casts else "resident"
        if weight_mode in binding.verified:
            return None
        backend, tunes = run.backend_for(trace.device), graph.needs_tuning
        with run.own_work() as is_outside:
            outputs = verify.verify(run.comparison(trace, binding, values), run.engine.stats, weight_mode)
            if graph.needs_tuning:
                launch.compute(run.host, backend, trace, values, graph.kernel, binding.sizes)
        run.engine.stats.count("tunings", tunes)
        binding.verified.add(weight_mode)
        self._has_verified = True
        # A CUDA graph is captured on a block's second launch, and verification's does not count.
        return None if self._replays or is_outside else outputs

    def _launch(self, module: nn.Module, trace: Trace, binding: Binding, values: list[Any]) -> list[Any]:
        run = self._run
        backend = run.backend_for(trace.device)
        kernel = backend.replayed(run.host, module, trace, binding) if self._replays else binding.graph.kernel
        if run.stopwatch:
            run.stopwatch.mark()
        outputs = launch.compute(run.host, backend, trace, values, kernel, binding.sizes)
        if run.stopwatch:
            run.stopwatch.mark()
        return outputs

    def _raise_unless_out_of_memory(self, raised: Exception, trace: Trace, binding: Binding) -> None:
        run = self._run
        error = raised.__cause__ if isinstance(raised, HostError) and raised.__cause__ else raised
        if run.host.is_cancel(error):
            raise error from None
        if isinstance(error, GatherError):
            raise LeftToHost(Reason(Code.HOST_FAILED, str(error))) from None
        if is_out_of_memory(error):
            return
        if error is not raised:
            # The host will meet its own error again, and report it as it would without Kiln.
            raise LeftToHost(None) from None
        failure = error if isinstance(error, CompileError) else CompileError(f"its graph failed ({first_line(error)})")
        run.engine.graphs.drop(run.backend_for(trace.device), binding.graph, failure)
        raise type(failure)(str(failure)) from None

    @contextmanager
    def step(self, blocks: list[Block]) -> Iterator[None]:
        """Inside, this thread's calls of the blocks come to `call`."""
        self._steady = self._all_steady.setdefault(self._run.traces, defaultdict(SteadyCalls))
        self.thread = threading.get_ident()
        try:
            with self._serving(blocks, ""):
                yield
        finally:
            self.thread = None
            del self._steady
            if self._has_verified:
                self._has_verified = False
                trim_heap()

    @contextmanager
    def _serving(self, blocks: list[Block], prefix: str) -> Iterator[None]:
        installed: list[tuple[dict[str, Any], Any, Any]] = []
        try:
            self._install(blocks, prefix, installed)
            yield
        finally:
            for attributes, ours, previous in installed:
                # A patch that set its own `forward` in mid-step keeps it.
                if attributes.get("forward") is ours:
                    del attributes["forward"]
                    if previous is not None:
                        attributes["forward"] = previous

    def _install(self, blocks: list[Block], prefix: str, installed: list[Any]) -> None:
        run = self._run
        for path, reference, is_single_layer in blocks:
            module = reference()
            if module is None or (is_single_layer and not run.backend.serves_single_layers):
                continue
            attributes = module.__dict__
            previous = attributes.get("forward")
            if previous is None or previous == types.MethodType(type(module).forward, module):
                attributes["forward"] = ours = _Forward(self, module, prefix + path)
                installed.append((attributes, ours, previous))
            elif not isinstance(previous, _Forward):
                run.fall_back(prefix + path, LeftToHost(Reason(Code.REPLACED_FORWARD, _REPLACED, pack_of(previous))))
                self._install(run.engine.blocks.inside(module), f"{prefix}{path}.".lstrip("."), installed)


class _Forward:
    """Stands as a block's `forward` for the length of one model call."""

    __slots__ = ("_dispatcher", "_module", "_path")

    def __init__(self, dispatcher: Dispatcher, module: nn.Module, path: str) -> None:
        self._dispatcher, self._module, self._path = dispatcher, module, path

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher.call(self._module, self._path, args, kwargs)

    @property
    def __wrapped__(self) -> Any:
        """For hosts that inspect a block's signature."""
        return types.MethodType(type(self._module).forward, self._module)
