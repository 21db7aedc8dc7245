"""Traces one call of one block."""

import dataclasses
import functools
import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType
from typing import Any

import torch

from .. import forks, leftovers
from ..callouts.callees import Callee, CallOut, Known
from ..callouts.candidates import package_of
from ..callouts.redirect import redirected
from ..errors import Code, GatherError, first_line, is_out_of_memory
from ..guard.guard import Guard
from ..guard.reads import MISSING, Reads
from ..ir import flags, ones, sizes
from ..ir.program import InputType, Operand, Program
from ..private import FakeTensor, tree_leaves
from ..report.reasons import Reason
from ..report.stats import log
from .call_outs import CallOuts, UnknownOutcome
from .host import Cast, Host, Substitute
from .proxies import TrackedDict
from .proxy_factory import ProxyFactory
from .recorder import Integers, Recorder, Varies
from .refusal import Uncapturable
from .renaming import exchanged
from .results import Results, describe
from .signature import ARGS, KWARGS, MODULE, CastGroup, Refusal, Replacement, Signature, Trace, call_block

# Substitutes are put into the host's modules, so only one trace runs at a time.
lock = forks.new_lock(delays_fork=True)

_STANDS_FOR: dict[type, type] = {
    FakeTensor: torch.Tensor,
    torch.SymInt: int,
    torch.SymFloat: float,
    torch.SymBool: bool,
}


def trace(
    host: Host, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], known: Known | None = None
) -> Trace | Refusal:
    """Each try that is refused inside foreign code adds a cut to `known`, for the next to call out there."""
    known, is_first = known or Known(), True
    before_cuts: Guard | None = None
    while True:
        tracer = Tracer(host, module, args, kwargs, known)
        try:
            found = tracer.exact()
            if tracer.may_know_labels():
                known.labels = frozenset()
            # A process's first attention reorders torch's kernels on some cards. The graph is for the calls after it.
            elif is_first and tracer.recorder.reordered_attention:
                is_first = False
            else:
                return found
        except Uncapturable as ending:
            reason = tracer.recorder.refusal or ending.reason
            if callees := {} if tracer.may_know_labels() else tracer.further_callees(reason):
                log.debug(
                    "Kiln calls out to %s: %s", ", ".join(each.code.co_name for each in callees.values()), reason.text
                )
                known.callees |= callees
                before_cuts = before_cuts or Guard(tracer.reads)
            elif tracer.proxies.labels.given:
                known.labels = frozenset()
            else:
                # A try that ends at once has read next to nothing, and would refuse calls that need no cut.
                guard = before_cuts if before_cuts and not tracer.recorder.ops else Guard(tracer.reads)
                return Refusal(guard, flags.current(), reason)
        finally:
            tracer.release()


def trace_whole(
    host: Host, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], call_outs: Iterable[CallOut] = ()
) -> tuple[Signature, list[InputType | None], list[int]]:
    """A trace, the type of each of its values and each op's first result, or else a refusal.

    `call_outs` are those of its blocks, in order. It may call no other function that cannot be traced.
    """
    tracer = Tracer(host, model, args, kwargs, _knowing(call_outs))
    try:
        if (found := tracer.exact()).is_unfinished:
            raise Uncapturable("it calls foreign code", Code.FOREIGN_CODE)
        return (
            found,
            [each if each is None else type_of(each) for each in tracer.recorder.values],
            tracer.recorder.starts,
        )
    except Uncapturable as ending:
        return Refusal(Guard(tracer.reads), flags.current(), tracer.recorder.refusal or ending.reason), [], []
    finally:
        tracer.release()


def renamed(host: Host, module: torch.nn.Module, args: Any, kwargs: dict[str, Any], trace: Trace) -> Trace | None:
    """The trace for a call that may differ from its own in the names of LoRAs alone. Its guard has to tell."""
    if not (template := trace.template) or not (repeated := template.repeated(host, module, args, kwargs)):
        return None
    reads, exchange = repeated
    if (guard := Guard(reads, template.used, host.keeps_writing_to)).slots != trace.guard.slots:
        return None
    casts = [
        (slot, asked | {"key": exchanged(asked["key"], exchange)} if "key" in asked else asked)
        for slot, asked in trace.casts
    ]
    watched = list(_watched(reads, guard)) if trace.call_outs else []
    return dataclasses.replace(trace, guard=guard, casts=casts, watched=watched, template=None)


def known_from(exact: Trace) -> Known:
    """For tracing the same call again."""
    return dataclasses.replace(_knowing(exact.call_outs), widens=exact.is_newer)


def _knowing(call_outs: Iterable[CallOut]) -> Known:
    made = [(callee, outcome) for _, callee, outcome, *_ in call_outs if callee and outcome]
    return Known({id(callee.code): callee for callee, _ in made}, [(callee.code, outcome) for callee, outcome in made])


def trace_generic(
    host: Host, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], exact: Trace
) -> Program | None:
    """The same call with symbols for its sizes, or None if the block's code does not take symbols."""
    known = known_from(exact)
    is_single = [exact.program.inputs[number][0][:1] for number in exact.activations[:1]] == [(1,)]
    is_single &= not ones.may_squeeze_batch(exact.program)
    # Integers that bound no slice are more often a count of heads, which is better known to the compiler.
    most = Integers.ALL if any(exact.program.bounds()) else Integers.ARGUMENTS
    for batch in dict.fromkeys((is_single, False)):
        integers: int = most
        while integers >= Integers.NONE:
            tracer = Tracer(host, module, args, kwargs, known, Varies(batch, Integers(integers)))
            try:
                program = tracer.generic()._replace(flags=exact.program.flags).with_any_tables()
                if program.symbols and program.sizes_for(exact.program) is not None:
                    return program
                reason = "it takes another path with symbols"
            except (Uncapturable, ValueError) as error:
                reason = str(error)
            finally:
                tracer.release()
            log.debug("Kiln found no graph for any size of %s: %s", type(module).__name__, reason)
            integers = tracer.recorder.varied - 1
    return None


class Tracer:
    def __init__(
        self,
        host: Host,
        module: torch.nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        known: Known,
        varies: Varies | None = None,
    ) -> None:
        self.host, self._known = host, known
        self.reads = Reads(module, args, kwargs)
        self.casts: list[tuple[int, dict[str, Any]]] = []
        forbidden = [function.__code__ for function in host.untraceable()]
        self.recorder = recorder = Recorder(host, self.reads, forbidden, varies)
        self.proxies = ProxyFactory(self.reads, recorder, (ARGS, KWARGS), known.labels)
        self.call_outs = CallOuts(self.proxies, known)
        self.proxies.record_cast, self.proxies.widens = self._record_cast, known.widens
        self.proxies.functions.callees, self.proxies.functions.call_out = known.callees, self.call_outs.function
        # For each piece of the program: the number of its first cast, and the proxies of what its casts return.
        self._gathered: list[tuple[int, ProxyFactory]] = []
        self.has_returned = False
        recorder.call_operator = self.call_outs.operator
        recorder.exchanges.issue, recorder.exchanges.wait = self.call_outs.collective, self.call_outs.wait
        recorder.watcher.real, recorder.watcher.type_of = self._real, self._real_type
        if known.labels:
            labels = self.proxies.labels
            recorder.watcher.before_line, recorder.watcher.after_line = labels.hide_empty_tables, labels.show_tables
        recorder.watcher.namespaces.outside.is_ahead = known.is_ahead
        recorder.watcher.check_copies = self.proxies.check_copies
        recorder.watcher.candidates.own_package = package_of(type(module).__module__)

    def exact(self) -> Trace:
        results, outputs = self.run()
        program, made = self._program(outputs, lambda operand: operand), self.call_outs.made
        used = (*results.passed_on, *(index for index, _ in self.casts))
        guard = Guard(self.reads, used, self.host.keeps_writing_to)
        groups: list[CastGroup] = []
        places = {id(self.reads): (0, guard.slots)}
        self._cast_proxies()
        starts = [*(start for start, _ in self._gathered), len(self.casts)]
        for number, (_, proxies) in enumerate(self._gathered):
            cast_guard, first = Guard(proxies.reads), groups[-1].slots.stop if groups else len(guard.reads)
            places[id(proxies.reads)] = first, cast_guard.slots
            groups.append(
                CastGroup(range(*starts[number : number + 2]), cast_guard, range(first, first + len(cast_guard.reads)))
            )
        literals: list[torch.Tensor] = []
        slots = []
        for source in self.recorder.inputs:
            if source.literal is not None:
                slots.append(groups[-1].slots.stop + len(literals))
                literals.append(source.literal)
            else:
                first, among = places[id(source.reads)]
                slots.append(first + among[source.read])
        casts = [(guard.slots[index], arguments) for index, arguments in self.casts]
        types, code_hash = list(map(type_of, outputs)), self.recorder.watcher.code_hash()
        watched = list(_watched(self.reads, guard)) if made else []
        patches = self._callees(self.recorder.watcher.candidates.ran.values(), False)
        inputs = casts, groups, literals, slots
        found = Trace(guard, flags.current(), program, results, *inputs, types, code_hash, made, patches, watched)
        found.is_newer, found.template = self.proxies.is_newer, self.proxies.names.template(used)
        owners = (each for each in self.recorder.values if each is not None and self.recorder.owner(each) is each)
        found.largest_bytes = max((each.numel() * each.element_size() for each in owners), default=0)
        return found

    def may_know_labels(self) -> bool:
        """A patch that is called out to may act otherwise in each block, and only a trace's first call is searched."""
        labels = self.proxies.labels
        return labels.may_be_known() or any(
            not callee.is_native or not labels.given.isdisjoint(arguments.passed_on)
            for arguments, callee, *_ in self.call_outs.made
            if callee and labels.given
        )

    def further_callees(self, reason: Reason) -> dict[int, Callee]:
        """After a refusal: the functions to call out to, if that may help."""
        recorder, watcher = self.recorder, self.recorder.watcher
        if reason.code in (Code.OUT_OF_MEMORY, Code.HOST_FAILED, Code.NOTHING_TO_COMPUTE):
            return {}
        args = self.reads.values[ARGS]
        has_block = any(self.proxies.origin(each) == MODULE for each in recorder.culprits_arguments)
        if args and type(args[0]) is Replacement and (has_block or not recorder.ops):
            # Such code is likely to wrap the whole block, and is better left to run around its graph.
            return {}
        # What is found only at the end may have been any patch's doing.
        codes = [recorder.culprit] if recorder.culprit else list(watcher.candidates.ran.values()) * self.has_returned
        return self._callees(codes, reason.code is Code.NATIVE_CODE)

    def _callees(self, codes: Iterable[CodeType], is_native: bool) -> dict[int, Callee]:
        """Those that are new."""
        callees = (Callee(code, self.recorder.watcher.namespaces.functions_with(code), is_native) for code in codes)
        return {
            id(callee.code): callee
            for callee in callees
            if self._known.callees.get(id(callee.code), (None,))[:2] != callee[:2]
        }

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
        returned = None
        with lock:
            try:
                with (
                    substituted(self._substitutes()),
                    redirected(
                        (each for callee in self._known.callees.values() for each in callee.functions),
                        self.call_outs.held_function,
                    ),
                    recorder.recording(),
                    suppress(UnknownOutcome),
                ):
                    returned = self._call()
                    self.proxies.layers.check_restored()
                    recorder.exchanges.finish()
                self.has_returned = not self.call_outs.is_unfinished
                with torch.inference_mode():
                    described = describe(self.proxies, returned if describing and self.has_returned else None)
            except Exception as error:
                if self.host.is_cancel(error):
                    raise
                self._refuse_if_passing(error)
                frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
                try:
                    recorder.refuse(f"it cannot be traced ({first_line(error)})", frames=frames[::-1])
                finally:
                    # They hold this frame, and with it the call's tensors.
                    del frames
            finally:
                changed = recorder.watcher.writes.remove_strays(self._is_of_trace)
            if changed or recorder.refusal:
                recorder.refuse("it changes global state")
            self._finish_guard(described[0])
        return described

    def _substitutes(self) -> list[Substitute]:
        def noted(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.proxies.is_newer = True
            return function(*args, **kwargs)

        return [
            each._replace(function=functools.partial(noted, each.function)) if each.is_newer else each
            for each in self.host.substitutes(self._record_cast)
            if self._known.widens or not each.is_newer
        ]

    def _finish_guard(self, results: Results) -> None:
        watcher = self.recorder.watcher
        if any(not watcher.reflection.stored.isdisjoint(vars(tensor)) for tensor in self.recorder.tensors()):
            self.recorder.refuse("it sets an attribute of a tensor")
        watcher.guard_switches()
        self.call_outs.check_shared()
        if self.call_outs.made and self.recorder.reshapes_in_place:
            self.recorder.refuse("it reshapes a tensor in place, and calls foreign code")
        if self.call_outs.made and not all(map(self.proxies.from_call, self.proxies.changes())):
            self.recorder.refuse("it keeps state for its thread, and calls foreign code")
        for proxies in self._all_proxies():
            proxies.guard_tensor_attributes()
        if any(type(each) is type(torch.FloatTensor) for each in watcher.namespaces.held.values()):
            # `isinstance` reads a tensor's dtype and device for such a class, and tells no one.
            for tensor in self.recorder.tensors():
                self.recorder.look_at(tensor)
        self.proxies.guard_copied_arguments()
        for kind in watcher.compared:
            self.proxies.guard_identities(kind)
        written = (self.recorder.inputs[position].read for position in self.recorder.written)
        for index in (*written, *(index for index, _ in results.changes)):
            self.proxies.guard_identities(type(self.reads.values[index]), index)

    def _all_proxies(self) -> list[ProxyFactory]:
        return [self.proxies, *(proxies for _, proxies in self._gathered)]

    def _cast_proxies(self) -> tuple[int, ProxyFactory]:
        """Those of the piece at hand."""
        while len(self._gathered) <= len(self.call_outs.made):
            self._gathered.append((len(self.casts), ProxyFactory(Reads([]), self.recorder)))
        return self._gathered[-1]

    def _real(self, value: Any) -> Any:
        for proxies in self._all_proxies():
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
        self.proxies.labels.is_over = True
        for _, proxies in self._gathered:
            proxies.reads.values[0].clear()
            proxies.reads.values.clear()
        self.reads.values.clear()

    def _call(self) -> Any:
        forward = self.proxies.class_member(type(self.reads.values[MODULE]), "forward")
        return call_block(self.proxies.proxy(MODULE), self.proxies.proxy(ARGS), {**self.proxies.proxy(KWARGS)}, forward)

    def _record_cast(self, layer: Any, arguments: dict[str, Any]) -> tuple[Any, ...]:
        index = self.proxies.origin(layer)
        if index is None:
            self.recorder.refuse("it casts the weights of a layer that is not part of the block")
        self.proxies.layers.check_restored()
        first, proxies = self._cast_proxies()
        if (index, arguments) in (earlier := self.casts[first:]):
            # A layer that is called twice gets its weights once.
            return tuple(proxies.proxy(proxies.reads.read(0, "item", earlier.index((index, arguments)))))
        # Only the real cast can tell what form the weights arrive in. Nothing is computed with them.
        try:
            with self.recorder.left(), self.host.gather([Cast(self.reads.values[index], arguments)]) as gathered:
                proxies.reads.values[0].append(gathered[0])
                weights = proxies.proxy(proxies.reads.read(0, "item", len(earlier)))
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
        if self.call_outs.made and not recorder.inputs:
            # A program tells its device by its inputs.
            recorder.operand(next(iter(recorder.tensors()), None))
        if not recorder.inputs or not (outputs or recorder.written or self.call_outs.made):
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


def _watched(reads: Reads, guard: Guard) -> Iterator[tuple[int, str, Any, int | None, Any]]:
    for index, (parent, how, key) in enumerate(reads.steps):
        value = reads.values[index]
        if (
            index in guard.slots
            and type(reads.equal.get(index)) in (list, set, dict, OrderedDict)
            and key != "__globals__"
        ):
            yield guard.slots[index], "whole", None, None, reads.equal[index]
        if parent is not None and index in guard.slots:
            yield guard.slots[parent], how, key, guard.slots[index], None
        elif parent is not None and (value is None or value is MISSING or index in reads.equal):
            yield guard.slots[parent], how, key, None, reads.equal.get(index, value)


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

    originals = [getattr(holder, name) for holder, name, *_ in substitutes]

    def put_back() -> None:
        for (holder, name, *_), original in zip(substitutes, originals, strict=True):
            setattr(holder, name, original)

    with leftovers.undoing(put_back):
        for (holder, name, function, _), original in zip(substitutes, originals, strict=True):
            setattr(holder, name, stand_in(original, function))
        yield
