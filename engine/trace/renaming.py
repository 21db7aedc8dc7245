"""Makes a block's trace serve under new names of its LoRAs, by repeating its reads with the names exchanged.

That is right only if nothing but the layers' own `forward` has seen a name, since those use it only as a key.
"""

import itertools
from typing import Any, NamedTuple

from torch import nn

from ..callouts.candidates import package_of, stack
from ..guard.libraries import is_foreign
from ..guard.reads import Read, Reads
from .host import Host

_MAY_HOLD_NAMES = dict | list | set | tuple | str | nn.ModuleDict | nn.ParameterDict
# From a layer to a name: an attribute, through torch's tables, and an entry or item of it.
_DEPTH = 5


class Names:
    """Watches who reads the tables of the layers that have named adapters."""

    def __init__(self, host: Host, reads: Reads) -> None:
        self._host, self._reads = host, reads
        self._layers: dict[int, tuple[str, ...]] = {}
        self._are_seen = False

    def note(self, index: int, value: Any) -> None:
        """`value` has been read from an object's attribute."""
        layer = self._reads.values[index]
        if isinstance(value, _MAY_HOLD_NAMES) and (names := self._host.adapter_names(layer)):
            self._layers[index], own = names, package_of(type(layer).__module__)
            frames = (each for each in stack() if is_foreign(each.f_globals.get("__name__")))
            inside = itertools.takewhile(lambda each: package_of(each.f_globals["__name__"]) == own, frames)
            self._are_seen |= not any(each.f_code.co_name == "forward" for each in inside)

    def template(self, used: tuple[int, ...]) -> "Template | None":
        if self._are_seen or len(set(self._layers.values())) != 1:
            return None
        reads, depths = self._reads, dict.fromkeys(self._layers, 0)
        owners, named, lists = {layer: layer for layer in self._layers}, set(), set()
        for index, read in enumerate(reads.steps):
            parent = reads.values[read.parent] if read.parent in depths else None
            is_table = isinstance(parent, _MAY_HOLD_NAMES) or read.parent in self._layers
            if index not in depths and is_table and depths[read.parent] < _DEPTH:  # type: ignore[index]
                depths[index] = depths[read.parent] + 1  # type: ignore[index]
                owners[index] = owner = owners[read.parent]  # type: ignore[index]
                if type(value := reads.equal.get(index)) is str and value in self._layers[owner]:
                    named.add(owner)
                    lists.add(read.parent)
        # `set_adapters` gives all layers one list, whose items are read once.
        named |= {owners[other] for first, other in reads.same if first in lists and other in owners}
        # A layer that has not asked which are active has had its names from the call, and those stay as they are.
        if named != self._layers.keys():
            return None
        # Other code holds one of the tables, and the names that it looks up there are its own.
        if any((a in depths) != (b in depths) and isinstance(reads.values[a], _MAY_HOLD_NAMES) for a, b in reads.same):
            return None
        without_values = Reads()
        vars(without_values).update(vars(reads), values=[], _known={})
        return Template(without_values, used, *next(iter(self._layers.items())), frozenset(depths))


class Template(NamedTuple):
    """It holds no more of a call than a guard does."""

    reads: Reads
    used: tuple[int, ...]
    # The read of one of the layers, its names, and the reads of all those layers' tables.
    layer: int
    names: tuple[str, ...]
    tables: frozenset[int]

    def repeated(self, host: Host, *roots: Any) -> tuple[Reads, dict[str, str]] | None:
        """For another call: its reads with what to expect of them, and each old name's new one."""
        old, new, exchange = self.reads, Reads(*roots), dict[str, str]()
        if new.types != old.types[: len(roots)]:
            return None
        for index, read in enumerate(old.steps[len(roots) :], len(roots)):
            if index in self.tables and read.kind == "key":
                read = Read(read.parent, read.kind, exchanged(read.key, exchange))
            try:
                made = new.fixed(read.key) if read.parent is None else new.read(*read)  # type: ignore[arg-type]
            except Exception:
                return None
            if made != index or new.types[index] is not old.types[index]:
                return None
            if index >= self.layer and not exchange:
                names = host.adapter_names(new.values[self.layer])
                if names == self.names or len(names) != len(self.names):
                    return None
                exchange = dict(zip(self.names, names, strict=True))
        new.equal = {i: exchanged(value, exchange) if i in self.tables else value for i, value in old.equal.items()}
        for name in ("identical", "tensors", "same", "distinct", "wanted"):
            setattr(new, name, getattr(old, name))
        return new, exchange


def exchanged(value: Any, exchange: dict[str, str]) -> Any:
    if type(value) is tuple:
        return tuple(exchanged(each, exchange) for each in value)
    return exchange.get(value, value) if type(value) is str else value
