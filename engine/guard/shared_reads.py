"""The reads of globals and classes that are the same for every block. A guard repeats them only after a write."""

import operator
from typing import Any

from . import versions
from .reads import Reads
from .stable_reads import StableReads
from .versions import class_dicts, dict_version

_bases = operator.attrgetter("__mro__")


class SharedReads:
    def __init__(self, reads: Reads, stable: StableReads, kept: set[int]) -> None:
        """`kept` are the reads whose values are needed afterwards."""
        self._stable = stable
        self.indices: list[int] = []
        holders: dict[int, Any] = {}
        for index in sorted(stable.proven - kept) if versions.RELIABLE else ():
            parent = reads.steps[index].parent
            if parent is not None and reads.steps[parent].kind == "fixed":
                holder = reads.values[parent]
                # From Python 3.12 on, filling an empty dict in one go leaves its version as it was.
                if isinstance(holder, type) or (type(holder) is dict and holder):
                    self.indices.append(index)
                    holders[parent] = holder
        self._own = [holder for holder in holders.values() if type(holder) is dict]
        self._classes = list(
            {*(kind for one in holders.values() if isinstance(one, type) for kind in (one, type(one)))}
        )
        self._seen: tuple[list[Any], int, list[Any]] = [], -1, []

    def stand(self) -> bool:
        dicts, total, bases = self._seen
        # Versions never fall, so their sum stays only if each does.
        return sum(map(dict_version, dicts)) == total and list(map(_bases, self._classes)) == bases

    def before(self) -> tuple[list[Any], int, list[Any]]:
        bases, dicts = list(map(_bases, self._classes)), [*self._own, *class_dicts(self._classes)]
        return dicts, sum(map(dict_version, dicts)), bases

    def passed(self, before: tuple[list[Any], int, list[Any]]) -> None:
        if self._stable.holds_for([]):
            self._seen = before
