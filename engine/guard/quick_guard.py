"""A quick guard for one block that has matched a trace in full: it sees that nothing was written to since.

Torch keeps a version for any dict, which rises at each write. So a few hundred reads come down to a few passes in C.
"""

import operator
import weakref
from typing import Any

from ..ir import flags
from . import versions
from .guard import Guard
from .versions import dict_version

# A block gets this many quick guards in a run, and one more for every so many calls that need the full guard. They
# are of no use where the host writes to a block's layers at every call.
_FREE_GUARDS = 6
_CALLS_PER_EXTRA_GUARD = 16

_referent = getattr(operator, "call", weakref.ref.__call__)
_own_dict = operator.attrgetter("__dict__")
_bases = operator.attrgetter("__mro__")


class QuickGuard:
    """It is made from the values of one full match, and may be used once a later one has confirmed it.

    Objects are held weakly. Their dicts are let go when one of them dies, so a replaced layer is freed as usual.
    """

    __slots__ = (
        "_bases",
        "_classes",
        "_dicts",
        "_empties",
        "_flags",
        "_guard",
        "_own",
        "_refs",
        "_seen",
        "_sum",
        "_types",
    )

    def __init__(self, guard: Guard, settings: tuple[Any, ...], values: list[Any]) -> None:
        self._guard, self._flags, self._classes = guard, settings, guard.stable.classes
        objects, dicts, empties = guard.watched(values)
        self._seen = list(map(id, (*objects, *dicts, *empties)))
        self._bases = list(map(_bases, self._classes))
        self._dicts = held = [*dicts, *guard.stable.namespaces()]
        # From Python 3.12 on, filling an empty dict in one go leaves its version as it was.
        self._empties = list({id(one): one for one in (*empties, *filter(operator.not_, held))}.values())

        def let_go(_: Any) -> None:
            held.clear()

        self._refs = [weakref.ref(one, let_go) for one in (*objects, values[0])]
        self._types = list(map(type, (*objects, values[0])))
        self._own = list(map(dict_version, map(_own_dict, objects)))
        # Versions never fall, so their sum stays only if each does.
        self._sum = sum(map(dict_version, held))

    def confirm(self, values: list[Any]) -> bool:
        """The first match is not enough: something may have been written between it and the taking of the versions."""
        objects, dicts, empties = self._guard.watched(values)
        is_same = self._seen == list(map(id, (*objects, *dicts, *empties)))
        return is_same and self._guard.stable.holds_for(objects) and self.match(*values[:3]) is not None

    def match(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        """As the guard's, but None proves nothing, and values that the call does not need are left out."""
        objects = list(map(_referent, self._refs))
        if (
            list(map(type, objects)) == self._types
            and objects.pop() is module
            and list(map(dict_version, map(_own_dict, objects))) == self._own
            and sum(map(dict_version, self._dicts)) == self._sum
            and not any(self._empties)
            and list(map(_bases, self._classes)) == self._bases
            and flags.current() == self._flags
        ):
            return self._guard.match_rest(objects, self._dicts, module, args, kwargs)
        return None


class QuickGuards:
    """Of one block, for one run: kept with the traces, a quick guard could keep a model alive."""

    def __init__(self, most: int) -> None:
        # Each with what it stands for.
        self.confirmed: list[tuple[QuickGuard, Any]] = []
        self._unconfirmed: dict[Any, QuickGuard] = {}
        self._most, self._credit = most, _FREE_GUARDS * _CALLS_PER_EXTRA_GUARD

    def note(self, owner: Any, guard: Guard, settings: tuple[Any, ...], values: list[Any]) -> None:
        """For a call that has matched the full guard and run. The second such call confirms its quick guard."""
        confirmed = [pair for pair in self.confirmed if pair[1] is not owner]
        quick = self._unconfirmed.pop(owner, None)
        self._credit += 1
        if quick and quick.confirm(values):
            confirmed.insert(0, (quick, owner))
        elif self._credit >= _CALLS_PER_EXTRA_GUARD and versions.RELIABLE:
            self._credit -= _CALLS_PER_EXTRA_GUARD
            latest = [(owner, QuickGuard(guard, settings, values)), *self._unconfirmed.items()]
            self._unconfirmed = dict(latest[: self._most])
        self.confirmed = confirmed[: self._most]
