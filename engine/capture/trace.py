"""Traces one call of one block."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from .. import forks, leftovers
from ..diagnostics.reasons import Reason
from ..diagnostics.stats import log
from ..errors import Code, GatherError, first_line, is_out_of_memory
from ..ir import flags, sizes
from ..ir.program import InputType, Operand, Program
from .guard import Guard, picker
from .host import Cast, Host, Substitute
from .proxies import TrackedDict
from .proxy_factory import ProxyFactory
from .reads import Reads
from .recorder import Recorder
from .refusal import Uncapturable
from .results import Results, describe

# Substitutes are put into the host's modules, so only one trace runs at a time.
lock = forks.new_lock(delays_fork=True)

MODULE, ARGS, KWARGS = range(3)
_STANDS_FOR: dict[type, type] = {
    FakeTensor: torch.Tensor,
    torch.SymInt: int,
    torch.SymFloat: float,
    torch.SymBool: bool,
}


@dataclass(eq=False)
class Signature:
    guard: Guard
    flags: tuple[Any, ...]

    def match(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        return self.guard.match(module, args, kwargs) if flags.current() == self.flags else None


@dataclass(eq=False)
class Refusal(Signature):
    """Calls that match are left to the host."""

    reason: Reason

    @property
    def is_passing(self) -> bool:
        """Whether the cause lay outside the block, so that the next call may fare better."""
        return self.reason.code in (Code.OUT_OF_MEMORY, Code.HOST_FAILED)


@dataclass(eq=False)
class Trace(Signature):
    program: Program
    results: Results
    # The slot of each layer that casts its weights, with the arguments; and a guard for what the casts return.
    casts: list[tuple[int, dict[str, Any]]]
    cast_guard: Guard
    literals: list[torch.Tensor]
    # Where each input stands in the guard's values, the cast guard's values and the literals, laid end to end.
    input_slots: list[int]
    output_types: list[InputType]
    # Of the Python code that gave the program.
    code_hash: str
    # The runtime's own notes on which graph serves this trace.
    bindings: dict[Any, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.pick_inputs = picker(self.input_slots)
        self.device: torch.device = self.program.device
        self.autocasts = flags.autocasting()
        self.activations = sorted(set(range(len(self.input_slots))) - set(self.program.weights))
        self.pick_activations = picker([self.input_slots[index] for index in self.activations])
        self.written = [self.input_slots[index] for index in self.program.written]
        self.returns_only_output = self.results.is_first_output and not self.written
        self.is_on_one_device = all(kind[3] == self.device and 0 not in kind[0] for kind in self.program.inputs)
        self.cast_dtypes = self.guard.dtypes | self.cast_guard.dtypes if self.casts else set()
        self._pick_layers = picker([slot for slot, _ in self.casts])
        self._cast_arguments = [arguments for _, arguments in self.casts]

    def casts_for(self, values: Sequence[Any]) -> list[Cast]:
        return list(map(tuple.__new__, repeat(Cast), zip(self._pick_layers(values), self._cast_arguments)))  # noqa: B905


def trace(host: Host, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace | Refusal:
    found, settled = _trace_once(host, module, args, kwargs)
    # A process's first attention reorders torch's kernels on some cards. The graph is for the calls after that one.
    return found if settled else _trace_once(host, module, args, kwargs)[0]


def _trace_once(host: Host, module: torch.nn.Module, args: Any, kwargs: Any) -> tuple[Trace | Refusal, bool]:
    tracer = Tracer(host, module, args, kwargs)
    try:
        return tracer.exact(), not tracer.recorder.reordered_attention
    except Uncapturable as ending:
        return Refusal(Guard(tracer.reads), flags.current(), tracer.recorder.refusal or ending.reason), True
    finally:
        tracer.release()


def trace_generic(
    host: Host, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], exact: Program
) -> Program | None:
    """The same call with symbols for its sizes, or None if the block's code does not take symbols."""
    for vary_integers in (True, False):
        tracer = Tracer(host, module, args, kwargs, generic=True, vary_integers=vary_integers)
        try:
            program = tracer.generic()
        except (Uncapturable, ValueError) as reason:
            log.debug("Kiln found no graph for any size of %s: %s", type(module).__name__, reason)
            continue
        finally:
            tracer.release()
        if program.symbols and program.sizes_for(exact) is not None:
            return program
        log.debug("Kiln found no graph for any size of %s: it takes another path with symbols", type(module).__name__)
    return None


class Tracer:
    def __init__(
        self,
        host: Host,
        module: torch.nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        generic: bool = False,
        vary_integers: bool = False,
    ) -> None:
        self.host = host
        self.reads = Reads(module, args, kwargs)
        self.cast_reads = Reads([])
        self.casts: list[tuple[int, dict[str, Any]]] = []
        forbidden = [function.__code__ for function in host.untraceable()]
        self.recorder = Recorder(host, self.reads, forbidden, generic, vary_integers)
        self.proxies = ProxyFactory(self.reads, self.recorder, call_roots=(ARGS, KWARGS))
        self.proxies.record_cast = self._record_cast
        self.cast_proxies = ProxyFactory(self.cast_reads, self.recorder)
        self.recorder.watcher.real, self.recorder.watcher.type_of = self._real, self._real_type

    def exact(self) -> Trace:
        results, outputs = self.run()
        program = self._program(outputs, lambda operand: operand)
        used = (*results.passed_on, *(index for index, _ in self.casts))
        guard, cast_guard = Guard(self.reads, used, self.host.keeps_writing_to), Guard(self.cast_reads)
        literals: list[torch.Tensor] = []
        slots = []
        for source in self.recorder.inputs:
            if source.literal is not None:
                slots.append(len(guard.reads) + len(cast_guard.reads) + len(literals))
                literals.append(source.literal)
            elif source.reads is self.reads:
                slots.append(guard.slots[source.read])
            else:
                slots.append(len(guard.reads) + cast_guard.slots[source.read])
        casts = [(guard.slots[index], arguments) for index, arguments in self.casts]
        types, code_hash = list(map(type_of, outputs)), self.recorder.watcher.code_hash()
        return Trace(guard, flags.current(), program, results, casts, cast_guard, literals, slots, types, code_hash)

    def generic(self) -> Program:
        _, outputs = self.run()
        env: Any = self.recorder.mode.shape_env
        names: dict[Any, str] = {}

        def settle(operand: Operand) -> Operand:
            if isinstance(operand, tuple):
                return tuple(map(settle, operand))
            if not isinstance(operand, torch.SymInt | torch.SymFloat):
                return operand
            expr = sizes.from_sympy(operand.node.expr, lambda symbol: names.setdefault(symbol, f"n{len(names)}"))
            return expr if isinstance(expr, int | float) else ("sym", expr)

        program = self._program(outputs, settle)
        values = env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val
        if not names.keys() <= values.keys():
            raise Uncapturable("a size depends on a tensor's values")
        return program._replace(symbols=tuple((name, int(values[symbol])) for symbol, name in names.items()))

    def run(self, describing: bool = True) -> tuple[Results, list[Any]]:
        recorder = self.recorder
        if flags.global_hooks():
            recorder.refuse("it calls foreign code (a hook on every module)", Code.FOREIGN_CODE)
        for mode in flags.function_modes():
            if not isinstance(mode, torch.device):
                recorder.refuse(
                    f"it calls foreign code (the torch function mode {mode.__name__})",
                    Code.FOREIGN_CODE,
                    mode.__module__,
                )
        with lock:
            try:
                with substituted(self.host.substitutes(self._record_cast)), recorder.recording():
                    returned = self._call()
                with torch.inference_mode():
                    described = describe(self.proxies, returned if describing else None)
            except Exception as error:
                if self.host.is_cancel(error):
                    raise
                self._refuse_if_passing(error)
                recorder.refuse(f"it cannot be traced ({first_line(error)})")
            finally:
                changed = recorder.watcher.writes.remove_strays(self._is_of_trace)
            if changed or recorder.refusal:
                recorder.refuse("it changes global state")
            self._finish_guard(described[0])
        return described

    def _finish_guard(self, results: Results) -> None:
        watcher = self.recorder.watcher
        if any(not watcher.reflection.stored.isdisjoint(vars(tensor)) for tensor in self.recorder.tensors()):
            self.recorder.refuse("it sets an attribute of a tensor")
        watcher.guard_switches()
        self.proxies.guard_tensor_attributes()
        self.cast_proxies.guard_tensor_attributes()
        for kind in watcher.compared:
            self.proxies.guard_identities(kind)
        written = (self.recorder.inputs[position].read for position in self.recorder.written)
        for index in (*written, *(index for index, _ in results.changes)):
            self.proxies.guard_identities(type(self.reads.values[index]), index)

    def _real(self, value: Any) -> Any:
        for proxies in (self.proxies, self.cast_proxies):
            if (index := proxies.origin(value)) is not None:
                return proxies.reads.values[index]
        return value

    def _real_type(self, value: Any) -> type:
        kind = type(self._real(value))
        return value.__class__ if kind is TrackedDict else _STANDS_FOR.get(kind, kind)

    def _is_of_trace(self, value: Any) -> bool:
        if self._real(value) is not value:
            return True
        return any(type(leaf) is FakeTensor for leaf in tree_leaves(value))

    def release(self) -> None:
        """Proxies form cycles, which would keep the call's tensors and cast weights until the collector runs."""
        self.cast_reads.values[0].clear()
        self.cast_reads.values.clear()
        self.reads.values.clear()

    def _call(self) -> Any:
        # The instance's own `forward` is Kiln's at this point.
        forward = self.proxies.class_member(type(self.reads.values[MODULE]), "forward")
        return forward(self.proxies.proxy(MODULE), *self.proxies.proxy(ARGS), **self.proxies.proxy(KWARGS))

    def _record_cast(self, layer: Any, arguments: dict[str, Any]) -> tuple[Any, ...]:
        index = self.proxies.origin(layer)
        if index is None:
            self.recorder.refuse("it casts the weights of a layer that is not part of the block")
        if (index, arguments) in self.casts:
            # A layer that the block calls twice gets its weights once.
            position = self.casts.index((index, arguments))
            return tuple(self.cast_proxies.proxy(self.cast_reads.read(0, "item", position)))
        # Only the real cast can tell what form the weights arrive in. Nothing is computed with them.
        try:
            with self.recorder.paused(), self.host.gather([Cast(self.reads.values[index], arguments)]) as gathered:
                self.cast_reads.values[0].append(gathered[0])
                weights = self.cast_proxies.proxy(self.cast_reads.read(0, "item", len(self.casts)))
        except Exception as error:
            # Here, because a layer may catch the error and go another way, which the graph would then always go.
            self._refuse_if_passing(error)
            raise
        self.casts.append((index, arguments))
        return tuple(weights)

    def _refuse_if_passing(self, error: Exception) -> None:
        if isinstance(error, GatherError):
            self.recorder.refuse(str(error), Code.HOST_FAILED)
        if is_out_of_memory(error):
            self.recorder.refuse("memory ran out while its weights were gathered", Code.OUT_OF_MEMORY)

    def _program(self, outputs: list[Any], settle: Callable[[Operand], Operand]) -> Program:
        recorder = self.recorder
        if not recorder.inputs or not (outputs or recorder.written):
            recorder.refuse("it computes nothing", Code.NOTHING_TO_COMPUTE)
        program = Program(
            inputs=settle(tuple(type_of(source.tensor) for source in recorder.inputs)),
            ops=settle(tuple(recorder.ops)),
            outputs=tuple(map(recorder.operand, outputs)),
            written=tuple(sorted(recorder.written)),
            weights=tuple(index for index, source in enumerate(recorder.inputs) if source.is_weight),
            flags=(),
        )
        return program._replace(flags=flags.for_compiler(program.device))


def type_of(tensor: torch.Tensor) -> InputType:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device


@contextmanager
def substituted(substitutes: list[Substitute]) -> Iterator[None]:
    """Call it under `lock`. Other threads go on getting the host's functions."""
    tracing_thread = threading.get_ident()

    def stand_in(original: Any, function: Any) -> Any:
        def choose(*args: Any, **kwargs: Any) -> Any:
            return (function if threading.get_ident() == tracing_thread else original)(*args, **kwargs)

        choose.kiln_original = original  # type: ignore[attr-defined]
        return choose

    originals = [getattr(holder, name) for holder, name, _ in substitutes]

    def put_back() -> None:
        for (holder, name, _), original in zip(substitutes, originals, strict=True):
            setattr(holder, name, original)

    with leftovers.undoing(put_back):
        for (holder, name, function), original in zip(substitutes, originals, strict=True):
            setattr(holder, name, stand_in(original, function))
        yield
