"""Walks the whole model on fake tensors when the first graph is missing, to learn which others will be.

That lets graphs compile side by side and gives the progress message its total. It runs no foreign code and changes
nothing. Wherever it cannot go on it stops, and the remaining graphs are compiled as the real call reaches them.
"""

import threading
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor, nn

from ..callouts.callees import CallOut, Known
from ..errors import CompileError
from ..ir.program import Program
from ..report.reasons import LeftToHost
from ..report.stats import log
from ..trace import tracer
from ..trace.blocks import BlockFinder
from ..trace.dry_run import dry_run
from ..trace.host import Host
from ..trace.signature import Refusal, Trace
from . import other_sizes
from .resolver import Resolver, TraceGeneric

# Is told of each kind of block call: the block's path, its program, and a way to trace it for any size.
Found = Callable[[str, Program, TraceGeneric], None]


class LookAhead:
    def __init__(self, host: Host, resolver: Resolver, blocks: BlockFinder) -> None:
        self._host, self._resolver, self._blocks = host, resolver, blocks
        self._root: nn.Module | None = None
        self._outermost: tuple[nn.Module, tuple[Any, ...], dict[str, Any]] | None = None
        self._single_layers = False
        # Whether it has had examples, for each time that it has run in this call of the model.
        self._tried: set[bool] = set()
        self._varied: set[bool] = set()

    @contextmanager
    def watching(
        self, root: nn.Module, entry_points: "list[weakref.ref[nn.Module]]", single_layers: bool
    ) -> Iterator[None]:
        """Notes the arguments of the outermost call: the root's, or its encoder's or decoder's."""
        watched = {}
        for reference in entry_points:
            if (module := reference()) is not None and "forward" not in vars(module):
                vars(module)["forward"] = watched[module] = self._watcher(module)
        self._root, self._single_layers = root, single_layers
        try:
            yield
        finally:
            self._root = self._outermost = None
            for module, watcher in watched.items():
                if vars(module).get("forward") is watcher:
                    del vars(module)["forward"]

    def _watcher(self, module: nn.Module) -> Any:
        thread = threading.get_ident()

        def forward(*args: Any, **kwargs: Any) -> Any:
            if self._outermost is not None or threading.get_ident() != thread:
                return type(module).forward(module, *args, **kwargs)
            # Lists are copied because the real call will have advanced the counters in them.
            self._outermost = (module, tuple(map(_before, args)), {k: _before(v) for k, v in kwargs.items()})
            self._tried, self._varied = set(), set()
            try:
                return type(module).forward(module, *args, **kwargs)
            finally:
                self._outermost = None

        forward.__wrapped__ = types.MethodType(type(module).forward, module)  # type: ignore[attr-defined]
        return forward

    def run(self, examples: Sequence[CallOut]) -> bool:
        """Returns whether it has just asked for the graph of every block. It makes no call-out, and has to guess."""
        if self._outermost is None or bool(examples) in self._tried:
            return False
        self._tried |= {False, bool(examples)}

        def request(*block: Any) -> None:
            with suppress(CompileError, LeftToHost):
                self._resolver.request(*block)

        if is_complete := self._walk(*self._outermost, examples, request):
            self._tried.add(True)
        return is_complete

    def at_other_sizes(self, examples: Sequence[CallOut], found: Found) -> None:
        """Once in a call of the model, or twice if the first time had no examples."""
        if self._outermost is None or bool(examples) in self._varied:
            return
        self._varied |= {False, bool(examples)}
        model, args, kwargs = self._outermost
        # A video's encoder and decoder get it a piece at a time.
        for arguments in other_sizes.variations((args, kwargs), varies_frames=model is self._root):
            self._walk(model, *arguments, examples, found)

    def _walk(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], examples: Sequence[CallOut], found: Found
    ) -> bool:
        assert self._root is not None
        listed = [
            block for block in self._blocks.inside(self._root) if self._single_layers or not block.is_single_layer
        ]
        paths = {id(block.module()): block.path for block in listed}
        known: dict[Any, Trace] = {}
        thread = threading.get_ident()

        def visit(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], is_guess: bool) -> Trace | None:
            if threading.get_ident() != thread:
                # A helper thread would wait for the trace lock, whose holder is waiting for it.
                return None
            self._host.check_cancel()
            tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
            key = (type(module), *((t.shape, t.stride(), t.dtype) for t in (*tensors, *module.parameters())))
            ahead = Known(examples=examples, is_ahead=True)
            trace = known.get(key) or tracer.trace(self._host, module, args, kwargs, ahead)
            if (obstacle := _obstacle(trace)) or not isinstance(trace, Trace):
                log.debug("Kiln looks no further than %s: %s", paths[id(module)], obstacle)
                return None
            if key not in known and not is_guess:
                found(
                    paths[id(module)],
                    trace.program,
                    lambda: tracer.trace_generic(self._host, module, args, kwargs, trace),
                )
            # What a block writes into its arguments, such as its place in a list of caches, differs from call to call.
            if not trace.results.changes:
                known[key] = trace
            return trace

        return dry_run(self._host, model, args, kwargs, set(paths), visit)


def _obstacle(trace: Trace | Refusal) -> str | None:
    if isinstance(trace, Refusal):
        return trace.reason.text
    if trace.results.changes and any(read.key is threading.get_ident for read in trace.guard.reads):
        # That state is the real call's, which is under way.
        return "it keeps state for its thread"
    return "a call-out" if trace.is_unfinished else None


def _before(value: Any) -> Any:
    return list(value) if type(value) is list else value
