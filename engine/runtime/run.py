"""What is handed down: a run, one of its steps, and one call in that step."""

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .. import settings
from ..backends.base import Backend
from ..callouts.tape import Tape
from ..errors import Code, CompileError, KilnError
from ..report.eight_bits import EightBits
from ..report.reasons import LeftToHost, Reason
from ..report.summary import Summary
from ..trace.host import Host
from . import boundary
from .engine import Setup
from .entries import Entry, EntryCache

_CAPTURING = Reason(Code.HOST_FAILED, "the host was capturing a CUDA graph of its own before Kiln's was ready")
# For calls that need none of their own. It stays empty.
NO_TAPE = Tape()


class Run:
    """One image: the model, its options and its counters. Only the counters change."""

    def __init__(self, host: Host, root: nn.Module, setup: Setup) -> None:
        self.host, self.setup, self.options, self.engine = host, setup, setup.options, setup.engine
        self.name, self.model = type(root).__name__, setup.engine.state_of(root)
        self.backend_kind = "interpreter" if setup.is_trial else settings.backend()
        self.disabled = frozenset() if setup.is_trial else settings.disabled()
        self.replays_blocks = self.options.mode == "reduce-overhead"
        self.summary = Summary(eight_bits=EightBits() if self.options.precision == "int8" else None)

    def backend_for(self, device: torch.device) -> Backend:
        return self.engine.backend(device, self.backend_kind)

    def fall_back(self, path: str, cause: LeftToHost | CompileError) -> None:
        """Reports each block's reason once. With `on_failure: stop`, a failure raises."""
        block = path or self.name
        reason = cause.reason if isinstance(cause, LeftToHost) else Reason(cause.code, str(cause))
        if reason is None or block in self.summary.fallbacks.get(reason, ()):
            return
        self.summary.fallbacks.setdefault(reason, set()).add(block)
        _record_fallback(self.setup, self.host, block, reason, cause, self.model)


@dataclass(eq=False)
class Step:
    """One call of the model, and what happens in it."""

    run: Run
    backend: Backend
    entries: EntryCache
    audit: str
    # The keys of the entries whose calls go to the host.
    set_aside: frozenset[Hashable]
    # For each block call that a graph has served: by itself, and as part of a whole step.
    served: list[Entry] = field(default_factory=list)
    linked: list[Entry] = field(default_factory=list)
    eager_calls: int = 0
    call_outs: int = 0
    # Whether it has done work that later steps will not.
    is_one_off: bool = False
    # Whether kernels from outside torch are left uncalled, because the results will only be compared.
    has_stand_ins: bool = False

    @contextmanager
    def own_work(self) -> Iterator[bool]:
        """For tracing, loading and verifying. Gives whether that is outside a scope of the host's."""
        self.check_not_capturing()
        with self.run.host.outside_scopes() as is_outside:
            yield is_outside
        self.is_one_off = True

    def check_not_capturing(self) -> None:
        if self.backend.is_capturing():
            raise LeftToHost(_CAPTURING)


@dataclass(slots=True, eq=False)
class Call:
    """Of a block or of a whole model, through all its tries."""

    step: Step
    path: str
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    may_capture: bool = True
    # What its entry's guard has read.
    values: Any = None
    tape: Tape = NO_TAPE
    # Whether a quick guard has matched it.
    is_steady: bool = False
    # From the look-up until its results are delivered.
    entry: Entry | None = None
    ruled_out: tuple[Entry, ...] = ()
    shortages: int = 0
    # While its block's children run in chunks.
    chunks: ExitStack | None = None

    @property
    def arguments(self) -> tuple[nn.Module, tuple[Any, ...], dict[str, Any]]:
        return self.module, self.args, self.kwargs

    def own_tape(self) -> Tape:
        if self.tape is NO_TAPE:
            self.tape = Tape(self.step.run.host.untraceable)
        return self.tape

    def outside_scopes(self) -> AbstractContextManager[bool]:
        return self.step.run.host.outside_scopes()

    def without_evictions(self) -> AbstractContextManager[None]:
        return self.step.run.host.without_evictions()

    def spare_memory(self, device: torch.device) -> float:
        return self.step.run.host.spare_memory(device)


def _record_fallback(
    setup: Setup, host: Host, block: str, reason: Reason, cause: Exception, model: object = None
) -> None:
    boundary.harmlessly(setup.engine.stats.record_fallback, block, reason, host.name, model)
    if isinstance(cause, CompileError) and setup.options.on_failure == "stop":
        what = "stopped at" if cause.code is Code.AUDIT else "could not compile"
        raise KilnError(
            f"Kiln {what} {block}: {reason.text.rstrip('.')}. "
            "Set on_failure to 'fall back' to run such blocks without Kiln."
        ) from cause


def record_failure(setup: Setup, host: Host, model: str, failure: CompileError) -> str:
    """For one that has cost a whole model call its graphs, or has come after it. Gives words for the user."""
    _record_fallback(setup, host, model, Reason(failure.code, str(failure)), failure)
    setup.engine.unpatch_idle_models()
    return f"{model} runs without Kiln: {str(failure).rstrip('.')}."
