"""What the parts of one run share."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import settings
from ..backends.base import Backend
from ..backends.graph import Binding
from ..capture.host import Cast, Host
from ..capture.signature import Trace
from ..diagnostics.reasons import LeftToHost, Reason
from ..diagnostics.summary import Summary
from ..errors import Code, CompileError, KilnError
from . import boundary
from .compare import Comparison
from .engine import Setup
from .stopwatch import Stopwatch
from .tape import Tape
from .traces import TraceCache

_CAPTURING = Reason(Code.HOST_FAILED, "the host was capturing a CUDA graph of its own before Kiln's was ready")


class Served(NamedTuple):
    """A block call. One that has been set aside has no binding."""

    trace: Trace
    binding: Binding | None
    casts: list[Cast]


class RunState:
    # For the length of a step.
    backend: Backend
    traces: TraceCache

    def __init__(self, host: Host, root: nn.Module, setup: Setup) -> None:
        self.host, self.options, self.engine = host, setup.options, setup.engine
        self.setup = setup
        self.name, self.model = type(root).__name__, setup.engine.state_of(root)
        self.backend_kind = "interpreter" if setup.is_trial else settings.backend()
        self.disabled = frozenset() if setup.is_trial else settings.disabled()
        self.audit = "off" if setup.is_trial else settings.audit()
        self.replays_blocks = self.options.mode == "reduce-overhead"
        # While it is a list, each block call is added.
        self.served: list[Served] | None = None
        self.summary = Summary()
        self.begin_image()
        # Dropped as soon as a step does anything that later steps will not.
        self.stopwatch: Stopwatch | None = None

    def begin_image(self) -> None:
        # The keys of the bindings whose calls go to the host.
        self.set_aside = frozenset() if "never-slower" in self.disabled else self.model.speeds.slower

    def backend_for(self, device: torch.device) -> Backend:
        return self.engine.backend(device, self.backend_kind)

    def own_work(self) -> AbstractContextManager[bool]:
        """For all that allocates or waits and is not the block's own arithmetic."""
        self.interrupt_step()
        return self.host.outside_scopes()

    def interrupt_step(self) -> None:
        """Before work that later steps will not do."""
        self.stopwatch = None
        if self.backend.is_capturing():
            raise LeftToHost(_CAPTURING)

    def comparison(self, trace: Trace, binding: Binding, values: list[Any], tape: Tape) -> Comparison:
        return Comparison(self.host, self.backend_for(trace.device), trace, binding, values, tape)

    def fall_back(self, path: str, cause: LeftToHost | CompileError) -> None:
        """Reports each block's reason once. With `on_failure: stop`, a failure raises."""
        block = path or self.name
        reason = cause.reason if isinstance(cause, LeftToHost) else Reason(cause.code, str(cause))
        if reason is None or block in self.summary.fallbacks.get(reason, ()):
            return
        self.summary.fallbacks.setdefault(reason, set()).add(block)
        record_fallback(self.setup, self.host, block, reason, cause)


def record_fallback(setup: Setup, host: Host, block: str, reason: Reason, cause: Exception) -> None:
    boundary.harmlessly(setup.engine.stats.record_fallback, block, reason, host.name)
    if isinstance(cause, CompileError) and setup.options.on_failure == "stop":
        what = "stopped at" if cause.code is Code.AUDIT else "could not compile"
        raise KilnError(
            f"Kiln {what} {block}: {reason.text.rstrip('.')}. "
            "Set on_failure to 'fall back' to run such blocks without Kiln."
        ) from cause


def record_failure(setup: Setup, host: Host, model: str, failure: CompileError) -> str:
    """For one that has cost a whole model call its graphs, or has come after it. Gives words for the user."""
    record_fallback(setup, host, model, Reason(failure.code, str(failure)), failure)
    setup.engine.unpatch_idle_models()
    return f"{model} runs without Kiln: {str(failure).rstrip('.')}."
