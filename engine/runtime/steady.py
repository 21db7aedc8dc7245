"""The short way for a block that is as it was at an earlier call of the run: a quick guard in place of the full one."""

from dataclasses import dataclass, field
from typing import Any

from ..backends.graph import Binding
from ..capture import versions
from ..capture.quick_guard import QuickGuard
from ..capture.signature import Trace
from ..ir import flags
from .traces import RECENT

# A block gets this many quick guards in a run, and one more for every so many calls that need the full guard. They
# are of no use where the host writes to a block's layers at every call.
_FREE_GUARDS = 6
_CALLS_PER_EXTRA_GUARD = 16


@dataclass(slots=True)
class SteadyCalls:
    """Of one block, for one run: kept with the traces, a quick guard could keep a model alive."""

    confirmed: list[tuple[QuickGuard, Trace, Binding]] = field(default_factory=list)
    _unconfirmed: dict[Trace, QuickGuard] = field(default_factory=dict)
    _credit: int = _FREE_GUARDS * _CALLS_PER_EXTRA_GUARD

    def match(self, module: Any, args: Any, kwargs: Any) -> tuple[Trace, Binding, list[Any]] | None:
        for guard, trace, binding in self.confirmed:
            if not binding.graph.failure and (values := guard.match(module, args, kwargs)):
                if flags.current() == trace.flags:
                    return trace, binding, values
        return None

    def note(self, trace: Trace, binding: Binding, values: list[Any]) -> None:
        """For a call that has matched the full guard and run. The second such call of a trace confirms its guard."""
        confirmed = [entry for entry in self.confirmed if entry[1] is not trace]
        guard = self._unconfirmed.pop(trace, None)
        self._credit += 1
        if guard and guard.confirm(values):
            confirmed.insert(0, (guard, trace, binding))
        elif self._credit >= _CALLS_PER_EXTRA_GUARD and versions.RELIABLE:
            self._credit -= _CALLS_PER_EXTRA_GUARD
            self._unconfirmed = dict([(trace, QuickGuard(trace.guard, values)), *self._unconfirmed.items()][:RECENT])
        self.confirmed = confirmed[:RECENT]
