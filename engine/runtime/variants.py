"""Chooses for each block between its exact graph and a variant, such as the one in eight bits.

The device decides whether the variant is faster. The block's own inputs decide whether it is near enough.
"""

import dataclasses
import weakref
from contextlib import suppress
from typing import Any

import torch

from ..backends.graph import Artifact, Graph
from ..errors import CompileError, GatherError, first_line, is_out_of_memory
from ..ir.distance import checksum
from ..ir.program import digest
from ..passes.int8 import is_approximate
from ..report import eight_bits
from ..report.reasons import LeftToHost, Withdrawn
from ..report.stats import log
from .audit import Auditor
from .compare import Comparison, root_cause
from .entries import Entry, State
from .execution import MismatchError
from .lookup import Lookup
from .pieces import Pieces
from .run import Call, Run, Step

# One block's error is measured again in one of this many calls of the model.
_WATCH_EVERY = 7
_EXACT, _VARIANT = "exact", "variant"
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Variants:
    """Lives for one run."""

    def __init__(self, run: Run, lookup: Lookup, auditor: Auditor) -> None:
        self._run, self._lookup, self._auditor = run, lookup, auditor
        # For each exact entry and block: None if it stays exact, and else the name under which its error is kept.
        self._chosen: weakref.WeakKeyDictionary[Entry, dict[str, str | None]] = weakref.WeakKeyDictionary()
        # Memory may have been short, so the next image tries these again.
        self._untimed: weakref.WeakKeyDictionary[Entry, str] = weakref.WeakKeyDictionary()
        self._record = run.summary.eight_bits or eight_bits.EightBits()
        # The blocks whose error this step measures.
        self.watched: set[str] = set()

    def begin_image(self) -> None:
        self._chosen.clear()
        self._untimed.clear()
        self._record.errors.clear()
        self._record.exact.clear()

    def begin_step(self, step: Step) -> None:
        model, blocks = self._run.model, list(self._record.errors)
        if self._run.options.precision == "int8" and not self._chosen:
            # An image's first step may be its only one.
            blocks = [path for path, each in list(step.entries.recent.items()) if any(map(_has_fewer_bits, each))]
        self.watched = set(blocks) if step.audit == "all" else set()
        if blocks and step.audit == "default":
            rounds, rest = divmod(model.int8_steps, _WATCH_EVERY)
            model.int8_steps += 1
            # The place moves on, or images of some lengths would always be met at the same step.
            self.watched = {blocks[rounds % len(blocks)]} if rest == -(rounds + 1) % _WATCH_EVERY else set()

    def choose(self, exact: Entry, call: Call) -> Entry:
        """The same for a block until the image ends, unless the variant fails."""
        if (variant := exact.variant or self._untimed.get(exact)) is None:
            variant = self._look_for_variant(exact, call)
        if isinstance(variant, str):
            if _is_block(call):
                self._record.exact[call.path] = variant
            return exact
        if call.path not in (chosen := self._chosen.setdefault(exact, {})):
            chosen[call.path] = self._decide(exact, variant, call)
        elif chosen[call.path] and (call.shortages or variant.state is not State.READY):
            # Otherwise the host would get the call, and it needs more memory than the exact graph or its chunks.
            chosen[call.path] = None
            self._record.exact[call.path] = eight_bits.NO_MEMORY if call.shortages else eight_bits.DROPPED
            if not any(each.get(call.path) for each in self._chosen.values()):
                self._record.errors.pop(call.path, None)
        return variant if chosen[call.path] else exact

    def _look_for_variant(self, exact: Entry, call: Call) -> Entry | str:
        call.step.check_not_capturing()
        try:
            with call.outside_scopes():
                exact.variant = self._variant_of(exact, call)
            return exact.variant
        except Exception as error:
            if self._run.host.is_cancel(error):
                raise
            return self._untimed.setdefault(exact, f"its kernels could not be timed ({first_line(error)})")

    def _variant_of(self, exact: Entry, call: Call) -> Entry | str:
        """Or else why it has none."""
        run, program = self._run, exact.trace.program
        wants_int8 = run.options.precision == "int8" and _is_block(call)
        if isinstance(flags := run.backend_for(program.device).variant(program, wants_int8), str):
            return flags
        trace = dataclasses.replace(exact.trace, program=program._replace(flags=(*program.flags, *flags)))
        if run.setup.saved and not is_approximate(trace.program) and not self._lookup.is_saved(trace):
            # Whoever loads a file counts on not compiling.
            return eight_bits.TOO_SMALL
        variant = Entry(trace, exact.block, exact.policy)
        variant.exact = weakref.ref(exact)
        return variant

    def _decide(self, exact: Entry, variant: Entry, call: Call) -> str | None:
        run, backend = self._run, self._run.backend_for(exact.trace.device)
        call.entry = exact
        self._auditor.verify(exact, call)
        run.model.used[exact.graph.name] = backend
        try:
            verdict = self._measure(exact, variant, call)
        except Exception as raised:
            if run.host.is_cancel(error := root_cause(raised)) or isinstance(error, Withdrawn):
                raise
            verdict = self._give_up(variant, call, error)
            del error
        call.entry = None
        # Those have had the exact graph's arguments, and they alone may be called again.
        if call.tape.has_only_kernels:
            call.tape.forget()
        if isinstance(verdict, str):
            self._record.exact[call.path] = verdict
            return None
        run.summary.graph_costs[exact.graph.name] = exact.graph.artifact.seconds
        name, error = verdict
        if error is None:
            self._record.exact[call.path] = eight_bits.TOO_SMALL
        else:
            self._note_error(call.path, error)
        return name

    def _give_up(self, variant: Entry, call: Call, error: Exception) -> str:
        run = self._run
        if is_out_of_memory(error):
            return eight_bits.NO_MEMORY
        if isinstance(error, LeftToHost | MismatchError | GatherError):
            return eight_bits.NOT_READY
        failure = CompileError(first_line(error))
        if variant.graph and not variant.graph.failure:
            run.engine.graphs.drop(run.backend_for(variant.trace.device), variant.graph, failure)
        if run.options.on_failure == "stop":
            # The exact graph is not at fault, and stays.
            call.entry = None
            raise failure from error
        log.debug("Kiln keeps the exact graph of %s", call.path, exc_info=error)
        return str(failure).rstrip(".")

    def _measure(self, exact: Entry, variant: Entry, call: Call) -> tuple[str, float | None] | str:
        """The name of its error and that error, which is None for a variant that only rounds. Or else why not."""
        program, tuner = variant.trace.program, self._run.backend_for(variant.trace.device).tuner
        sizes = [[size.bit_length() for size in program.inputs[index][0]] for index in variant.trace.activations]
        race = _VARIANT, program.outline(), sizes, self._auditor.weight_mode(exact, call)
        if (winner := tuner.recall(race)) == _EXACT:
            return eight_bits.NOT_FASTER
        if not self._lookup.build(variant, call):
            return eight_bits.NOT_READY
        if is_approximate(program) and variant.reference is None:
            variant.reference = self._interpreted(variant)
        self._auditor.verify(variant, call)
        if winner is None:
            self._fill_tape(exact, call)
            with call.step.own_work():
                sides = {_EXACT: Comparison(exact, call), _VARIANT: Comparison(variant, call)}
                winner = tuner.choose(
                    race, {name: side.time_candidate for name, side in sides.items()}, lambda *_: True
                )
        if winner == _EXACT:
            return eight_bits.NOT_FASTER
        if variant.reference is None:
            return _VARIANT, None
        with call.outside_scopes():
            name = digest("error", program.outline(), self._weights(exact, call))
        if (error := self._recall(name, variant)) is None:
            self._fill_tape(exact, call)
            with call.step.own_work():
                self._remember(name, variant, error := Comparison(variant, call, exact).error())
        return (name, error) if error <= eight_bits.BUDGET else eight_bits.OVER_BUDGET

    def _interpreted(self, variant: Entry) -> Entry:
        """The same quantised arithmetic in torch's own operators, which the graph has to match up to rounding."""
        trace = variant.trace
        backend, reference = self._run.engine.backend(trace.device, "interpreter"), Entry(trace, variant.block, None)
        artifact = Artifact.unpack(backend.compile(trace.program, False))
        self._lookup.attach(reference, Graph("", b"", artifact, backend.kernel(artifact)), [], may_replay=False)
        return reference

    def _fill_tape(self, exact: Entry, call: Call) -> None:
        if isinstance(exact.plain, Pieces):
            call.step.check_not_capturing()
            exact.plain.fill_tape(exact, call)
            call.tape.rewind()

    def _weights(self, exact: Entry, call: Call) -> list[int]:
        """As the graph gets them, with their LoRAs, and its numbers, such as strengths. It waits for the device."""
        trace, values = exact.trace, call.values
        call.step.check_not_capturing()
        slots = (trace.input_slots[index] for index in trace.program.weights)
        sums = [*(checksum(values[slot]) for slot in slots if slot < len(values)), *map(checksum, trace.literals)]
        for positions, guard, _ in trace.cast_groups if trace.casts else ():
            with self._run.host.gather([trace.casts_for(values)[at] for at in positions]) as gathered:
                tensors = (each for each in guard.match(gathered) or () if type(each) in _PLAIN)
                sums += [checksum(each) for each in tensors]
        return torch.stack([each.to(trace.device) for each in sums]).tolist() if sums else []

    def _recall(self, name: str, variant: Entry) -> float | None:
        known = self._run.model.errors
        if name not in known and (stored := self._run.backend_for(variant.trace.device).cache.read(name)):
            known[name] = float(stored)
        return known.get(name)

    def _remember(self, name: str, variant: Entry, error: float) -> None:
        self._run.model.remember_error(name, error)
        self._run.backend_for(variant.trace.device).cache.write(name, repr(error).encode())

    def _note_error(self, path: str, error: float) -> None:
        self._record.errors[path] = max(error, self._record.errors.get(path, 0))

    def watch(self, variant: Entry, call: Call) -> None:
        """After the variant has run. A block that is over the budget now is exact from the next image on."""
        exact: Any = variant.exact and variant.exact()
        name = exact and variant.reference and self._chosen.get(exact, {}).get(call.path)
        if not name or exact.state is not State.READY or call.step.backend.is_capturing():
            return
        with call.own_tape().journal.undone(), self._auditor.aside(call, is_audit=True):
            try:
                with suppress(LeftToHost):
                    if (error := Comparison(variant, call, exact).error()) > (self._recall(name, variant) or 0):
                        self._remember(name, variant, error)
                        self._note_error(call.path, error)
            except Exception as failure:
                if not is_out_of_memory(failure):
                    raise


def _has_fewer_bits(exact: Entry) -> bool:
    return isinstance(exact.variant, Entry) and exact.variant.reference is not None


def _is_block(call: Call) -> bool:
    """The single layers between blocks are a small part of the work, and their error is not damped."""
    return not call.path or bool(call.module._modules)
