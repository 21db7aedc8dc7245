"""The path of one block call: signature, then trace, compile and verify as far as needed, then the graph."""

import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from torch import nn

from .. import flags, stats
from ..capture import trace as capture
from ..capture.trace import Refusal, Trace
from ..compiler.inductor import Kernel
from ..compiler.jobs import Job
from ..errors import CompileError, GatherError, first_line
from ..host import Host
from . import call, graphs, memory, replay, verify
from .graphs import Binding
from .lanes import Site, Sites
from .model import ModelState, Setup
from .rehearsal import Rehearsal
from .resolve import ChangingValueError, Resolver
from .shelves import Shelf, shapes_of
from .stopwatch import Stopwatch
from .summary import Summary

# A block gets this many traces in a run, and one more for every so many calls.
_FREE_TRACES = 8
_CALLS_PER_EXTRA_TRACE = 16
# After running out of memory in this many calls, a graph waits for the next run.
_MAX_SHORTAGES = 2
_CHANGING = "something that it reads changes from call to call"


class LeftToHost(Exception):  # noqa: N818
    """Not a failure: the host runs this call. With no message there is nothing to report."""

    def __init__(self, reason: str, try_children: bool = True) -> None:
        super().__init__(reason)
        self.try_children = try_children


class NotBuiltError(Exception):
    """A graph is missing, in a run that may not wait for it. Its job has been started."""


class Dispatcher:
    # For the length of a step.
    shelf: Shelf
    _sites: dict[str, Site]

    def __init__(self, host: Host, setup: Setup, state: ModelState, progress: Callable[[int, int], None]) -> None:
        self.summary = Summary()
        self.resolver = Resolver(host, setup.options, setup.saved)
        self.rehearsal = Rehearsal(host, self.resolver)
        self.stopwatch: Stopwatch | None = None
        self.may_wait = True
        self._host, self._state, self._progress = host, state, progress
        self._replays = setup.options.mode == "reduce-overhead"
        self._policy = (setup.options.sizes, setup.options.autotune)
        self._all_sites = Sites()
        self._calls: Counter[str] = Counter()
        self._traces: Counter[str] = Counter()
        self._shortages: Counter[str] = Counter()
        self._failed: weakref.WeakKeyDictionary[Trace, str] = weakref.WeakKeyDictionary()
        self._has_verified = False
        self._prepared: set[Trace] = set()

    def call(self, module: nn.Module, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Raises LeftToHost or CompileError, with the arguments as they were, if the host has to run the block."""
        self._host.check_cancel()
        for witness, trace, binding in () if self.stopwatch else self._sites[path].lanes:
            if binding.graph.failure:
                continue
            if (values := witness.match(module, args, kwargs)) and flags.current() == trace.flags:
                try:
                    outputs = call.compute(
                        self._host, trace, values, self._kernel(module, trace, binding), binding.sizes
                    )
                except Exception as error:
                    if self._host.is_cancel(error):
                        raise
                    # Nothing has changed yet. The long way meets the fault again, and knows what to do about it.
                    self._sites[path].lanes = []
                    break
                self._calls[path] += 1
                binding.calls += 1
                self.summary.graph_calls += 1
                return call.deliver(trace, values, outputs)
        return self._call_the_long_way(module, path, args, kwargs)

    def _kernel(self, module: nn.Module, trace: Trace, binding: Binding) -> Kernel:
        return replay.kernel_for(self._host, module, trace, binding) if self._replays else binding.graph.kernel

    def own_work(self) -> AbstractContextManager[bool]:
        """For all that allocates or waits and is not the block's own arithmetic."""
        if replay.is_capturing():
            raise LeftToHost("the host was capturing a CUDA graph of its own before Kiln's was ready", False)
        return self._host.outside_scopes()

    def _call_the_long_way(self, module: nn.Module, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        ruled_out: tuple[Trace, ...] = ()
        while True:
            trace, values = self._match(module, path, args, kwargs, ruled_out)
            binding = trace.bindings.get(self._policy)
            if binding is None or binding.graph.failure:
                binding = self._bind(trace, path, values)
            try:
                outputs = self._compute(module, trace, binding, values)
                break
            except call.WeightsChangedError:
                self.stopwatch = None
                ruled_out += (trace,)
        self._sites[path].note(trace, binding, values)
        binding.calls += 1
        self.summary.graph_calls += 1
        self._state.used[binding.graph.name] = trace.device
        return call.deliver(trace, values, outputs)

    def prepare(self, module: nn.Module, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Starts building the graph for this call, without waiting for it."""
        trace, values = self._match(module, path, args, kwargs, ())
        if self._policy not in trace.bindings and trace not in self._prepared:
            with self.own_work():
                self._prepared.add(trace)
                self._request(trace, path, values)

    def begin_step(self, shelf: Shelf) -> None:
        self.shelf, self._sites = shelf, self._all_sites.on(shelf)

    def end_step(self) -> None:
        """A run may be kept for long, so between steps it holds no graph and no job."""
        if self.resolver.jobs or self.resolver.found:
            self._settle_jobs()
        if self._has_verified:
            self._has_verified = False
            memory.trim_heap()
        del self.shelf, self._sites

    def _settle_jobs(self) -> None:
        devices = {job.program.device for job in self.resolver.jobs.values() if job.built}
        self.summary.compiled += self.resolver.settle()
        for device in devices:
            memory.end_idle_workers(device)

    def _match(
        self, module: nn.Module, path: str, args: tuple[Any, ...], kwargs: dict[str, Any], ruled_out: tuple[Trace, ...]
    ) -> tuple[Trace, list[Any]]:
        self._calls[path] += 1
        for found in self.shelf.recent.get(path, ()):
            if found not in ruled_out and (values := found.match(module, args, kwargs)):
                break
        else:
            self.stopwatch = None
            # While another thread traces, the host's functions are swapped and no guard would match.
            with capture.lock:
                found, values = self._search(module, path, args, kwargs, ruled_out)
            self.shelf.prefer(path, found)
        if isinstance(found, Refusal):
            raise LeftToHost("" if found.reason == capture.NOTHING_TO_COMPUTE else found.reason)
        return found, values

    def _search(
        self, module: nn.Module, path: str, args: tuple[Any, ...], kwargs: dict[str, Any], ruled_out: tuple[Trace, ...]
    ) -> tuple[Trace | Refusal, list[Any]]:
        key = (type(module).__name__, shapes_of(args, kwargs))
        for found in self.shelf.candidates(key):
            if found not in ruled_out and (values := found.match(module, args, kwargs)):
                return found, values
        if self._traces[path] >= _FREE_TRACES + self._calls[path] // _CALLS_PER_EXTRA_TRACE:
            raise LeftToHost(_CHANGING)
        with self.own_work():
            self._traces[path] += 1
            stats.count("traces")
            found = capture.trace(self._host, module, args, kwargs)
        if isinstance(found, Refusal) and found.is_passing:
            raise LeftToHost(found.reason, try_children=False)
        values = found.match(module, args, kwargs)
        if values is None:
            raise LeftToHost(found.reason if isinstance(found, Refusal) else _CHANGING)
        self.shelf.add(key, found)
        return found, values

    def _request(self, trace: Trace, path: str, values: list[Any]) -> Any:
        module, args, kwargs = values[:3]
        try:
            return self.resolver.request(
                path, trace.program, lambda: capture.trace_generic(self._host, module, args, kwargs, trace.program)
            )
        except ChangingValueError:
            raise LeftToHost(_CHANGING) from None

    def _bind(self, trace: Trace, path: str, values: list[Any]) -> Binding:
        self.stopwatch = None
        if stale := trace.bindings.pop(self._policy, None):
            self._failed[trace] = str(stale.graph.failure)
        if trace in self._failed:
            raise CompileError(self._failed[trace])
        try:
            with self.own_work():
                found = self._await_graph(trace, path, values)
        except CompileError as error:
            self._failed[trace] = str(error)
            raise
        binding = trace.bindings[self._policy] = Binding(*found, block=type(values[0]).__name__)
        if self._policy[0] == "per-resolution":
            # A resolution that was warmed up uses its own graphs from then on.
            trace.bindings[("auto", self._policy[1])] = binding
        return binding

    def _await_graph(self, trace: Trace, path: str, values: list[Any]) -> tuple[graphs.Graph, list[int]]:
        while isinstance(found := self._request(trace, path, values), Job):
            if not self.may_wait:
                raise NotBuiltError
            self.rehearsal.look_ahead()
            self._await_jobs()
            try:
                self.resolver.collect(found)
            except CompileError:
                # A block that cannot be compiled for any size may still compile for this one.
                if not found.program.symbols:
                    raise
        return found  # type: ignore[no-any-return]

    def _await_jobs(self) -> None:
        """All of them, before any block runs: sharing the cores with the compiler slows both many times over."""
        jobs = list(self.resolver.jobs.values())
        for number, job in enumerate(jobs, 1):
            if job.name not in self.resolver.found and job.error is None and not job.cancelled:
                self._progress(number, len(jobs))
                # A failure is reported by the block that needs the graph.
                with suppress(CompileError):
                    self.resolver.collect(job)

    def _compute(self, module: nn.Module, trace: Trace, binding: Binding, values: list[Any]) -> list[Any]:
        for _ in range(2 if self._shortages.get(binding.graph.name, 0) < _MAX_SHORTAGES else 0):
            try:
                return self._attempt(module, trace, binding, values)
            except (call.WeightsChangedError, LeftToHost):
                raise
            except GatherError as cause:
                raise LeftToHost(str(cause), try_children=False) from None
            except call.SharedMemoryError:
                reason = "it writes into an argument that shares memory with another"
                raise LeftToHost(reason, try_children=False) from None
            except Exception as raised:
                self.stopwatch = None
                error = raised.__cause__ if isinstance(raised, verify.HostError) and raised.__cause__ else raised
                if self._host.is_cancel(error):
                    raise error from None
                if not self._host.is_out_of_memory(error):
                    if error is not raised:
                        # The host will meet its own error again, and report it as it would without Kiln.
                        raise LeftToHost("", try_children=False) from None
                    known = isinstance(error, CompileError)
                    failure = CompileError(str(error) if known else f"its graph failed ({first_line(error)})")
                    graphs.drop(binding.graph, failure)
                    raise failure from None
                del error
            # Outside the handler, whose traceback holds the tensors of the failed attempt.
            memory.make_room(trace.device)
        self._shortages[binding.graph.name] += 1
        raise LeftToHost("memory ran out inside its graph", try_children=False)

    def _attempt(self, module: nn.Module, trace: Trace, binding: Binding, values: list[Any]) -> list[Any]:
        # Before verifying, which works on copies.
        call.check_separate(trace, values)
        weight_mode = self._host.weight_mode(trace.casts_for(values)) if trace.casts else "resident"
        if weight_mode not in binding.verified:
            self.stopwatch = None
            with self.own_work() as is_outside:
                checked = verify.verify(self._host, trace, binding, values, weight_mode)
                if binding.graph.needs_tuning:
                    call.compute(self._host, trace, values, binding.graph.kernel, binding.sizes)
            binding.verified.add(weight_mode)
            self._has_verified = True
            # A CUDA graph is captured on a block's second launch, and verification's does not count.
            if checked is not None and not (self._replays or is_outside):
                return checked
            del checked
        kernel = self._kernel(module, trace, binding)
        if self.stopwatch:
            self.stopwatch.mark()
        outputs = call.compute(self._host, trace, values, kernel, binding.sizes)
        if self.stopwatch:
            self.stopwatch.mark()
        return outputs
