"""Ends a trace before it writes to state outside the block.

Taking writes back afterwards would also take back those of other threads, so the target of each is looked at first.
"""

import types
from collections.abc import Callable
from typing import Any, NoReturn

from ..guard.libraries import Role, role_of
from ..guard.namespaces import Namespaces
from ..guard.outside import CONTAINERS, changes_its_owner
from ..guard.reads import MISSING, class_member
from .bytecode import Line, Operand

UNKNOWN = object()
_REASON = "it changes global state"


class Writes:
    def __init__(self, namespaces: Namespaces, refuse: Callable[..., NoReturn], real: Callable[[Any], Any]) -> None:
        """`real` gives the object that a proxy stands for, and any other as it is."""
        self._namespaces, self._outside, self._refuse, self._real = namespaces, namespaces.outside, refuse, real
        # The frames whose current line writes to what a call or a property is going to give.
        self._unsure: set[int] = set()

    def check_line(self, frame: types.FrameType, line: Line) -> None:
        self._unsure.discard(id(frame))
        if line.sets_global:
            self._refuse(f"{frame.f_code.co_name} sets the global {line.sets_global}")
        for function, first in line.writers:
            is_unbound = self._written_by(frame, function, first) is first
            if (
                is_unbound
                and (value := self.values(frame, first)[-1]) is not self._real(value)
                and type(value) is not list
            ):
                self._refuse(f"it keeps state between calls in {first.name}")
        if line.nonlocals and self._namespaces.has_function(frame.f_code):
            self._refuse(f"{_REASON} ({line.nonlocals[0]})")
        for target in (*line.targets, *(self._written_by(frame, *call) for call in line.writers)):
            values = self.values(frame, target)
            if target.scope == "global" or any(map(self.is_outside, values)):
                self._refuse(f"{_REASON} ({target.name})")
            if not target.is_exact or values[-1] is UNKNOWN:
                self._unsure.add(id(frame))
                if not target.is_exact and any(self._holds_outside(value, depth=3) for value in values):
                    self._refuse(f"{_REASON} ({target.name})")
        for target in line.updated:
            value = self.values(frame, target)[-1]
            if issubclass(type(value), CONTAINERS) and self.is_outside(value):
                self._refuse(f"{_REASON} ({target.name})")
        for target in line.lent:
            values = self.values(frame, target)
            for value in values[-1:] if target.is_exact else values:
                kind = value if issubclass(type(value), type) else type(value)
                is_outside = issubclass(kind, CONTAINERS) and self.is_outside(value)
                if is_outside or (not target.is_exact and self._holds_outside(value, depth=3)):
                    self._refuse(f"{_REASON} ({target.name})")

    def _written_by(self, frame: types.FrameType, function: Operand, first: Operand) -> Operand:
        """`table` in both `table.__setitem__(key, value)` and `dict.__setitem__(table, key, value)`."""
        holder = function._replace(attributes=function.attributes[:-1])
        is_unbound = not function.attributes or issubclass(
            type(self.values(frame, holder)[-1]), type | types.ModuleType
        )
        return first if is_unbound else holder

    def check_result(self, frame: types.FrameType, value: Any) -> None:
        self._unsure.discard(id(frame))
        if not self._unsure:
            return
        caller = frame.f_back
        # A proxy's property is called by the proxy.
        while caller and role_of(caller.f_globals.get("__name__")) is Role.ENGINE:
            caller = caller.f_back
        if id(caller) in self._unsure and self.is_outside(value):
            self._refuse(f"{_REASON} (what {frame.f_code.co_name} returns)")

    def check_method(self, method: Any) -> None:
        """For a native method that is about to be called."""
        if changes_its_owner(method):
            self.check(method.__self__)

    def check(self, target: Any) -> None:
        if self.is_outside(target):
            self._refuse(f"{_REASON} (a {type(target).__name__})")

    def is_outside(self, value: Any) -> bool:
        is_shared = issubclass(type(value), type | types.ModuleType)
        if is_shared or id(value) in self._outside.objects or id(value) in self._namespaces.held:
            return True
        # Looking a key up is enough to add an entry to these.
        return any(value is entry for table in self._outside.growing for entry in list(dict.values(table)))

    def values(self, frame: types.FrameType, operand: Operand) -> list[Any]:
        """The variable's value and each attribute in turn, found without running any code."""
        if operand.scope == "global":
            found = [frame.f_globals.get(operand.name, frame.f_builtins.get(operand.name, UNKNOWN))]
        else:
            found = [frame.f_locals.get(operand.name, UNKNOWN) if operand.scope == "local" else UNKNOWN]
        for name in operand.attributes:
            found.append(_peek(self._real(found[-1]), name))
        return found

    def _holds_outside(self, value: Any, depth: int) -> bool:
        if not depth or type(value) not in (dict, list, tuple):
            return False
        items = list(value.values() if isinstance(value, dict) else value)
        items = [item for item in items if type(item) not in (types.FunctionType, types.BuiltinFunctionType)]
        return any(self.is_outside(item) or self._holds_outside(item, depth - 1) for item in items)

    def remove_strays(self, is_of_trace: Callable[[Any], bool]) -> bool:
        """For a write by a way that none of the above knows. Returns whether any container has changed."""
        changed = False
        for container, before in self._outside.containers:
            if not isinstance(container, dict | list):
                continue
            now, then = (
                dict(dict.items(one) if isinstance(one, dict) else enumerate(one[:])) for one in (container, before)
            )
            differing = [key for key in now if now[key] is not then.get(key, MISSING)]
            changed |= bool(differing) or len(now) != len(then)
            for key in reversed(differing):
                if is_of_trace(now[key]) and key in then:
                    container[key] = then[key]
                elif is_of_trace(now[key]):
                    del container[key]
        return changed


def _peek(holder: Any, name: str) -> Any:
    if holder is UNKNOWN:
        return UNKNOWN
    if name == "__class__":
        return type(holder)
    own = vars(holder) if type(holder).__dictoffset__ else {}
    if name == "__dict__":
        return own
    for table in (own, *(own.get(table, ()) for table in ("_modules", "_parameters", "_buffers"))):
        if name in table:
            return table[name]
    member = class_member(holder if isinstance(holder, type) else type(holder), name)
    return UNKNOWN if member is MISSING or hasattr(member, "__get__") else member
